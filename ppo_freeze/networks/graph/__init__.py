"""An imported policy as a JAX function. Its graph is plain data, in the operators of ONNX.

An operator is a function of a node's inputs and attributes. Opsets have moved many settings from
the second to the first, so each parameter has the attribute's name and the input's position.
"""
