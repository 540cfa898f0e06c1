"""All that knows ONNX: a graph as a JAX function, a JAX function as a graph, and that as TorchScript.

An imported graph is plain data (`graph.py`, `spec.py`), which runs through `operators/` without the
onnx library. That library is slow to import, so only `protos.py` and the packages `to_jax`,
`from_jax` and `to_torch` use it.
"""
