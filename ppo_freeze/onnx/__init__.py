"""All that knows ONNX: a graph as a JAX function, and a JAX function as a graph.

An imported graph is plain data (`graph.py`, `spec.py`), which runs through `operators/` without the
onnx library. That library is slow to import, so only `protos.py`, `to_jax/` and `from_jax/` use it.
"""
