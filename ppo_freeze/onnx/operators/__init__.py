"""ONNX's operators in JAX.

An operator is a function of a node's inputs and attributes. Opsets have moved many settings from
the second to the first, so each parameter has the attribute's name and the input's position.
"""
