"""All that knows ONNX: a graph as a JAX function, and a JAX function as a graph or TorchScript.

An imported graph is plain data (`graph.py`, `spec.py`), which runs through `operators/` without the
onnx library. That library is slow to import, so only `protos.py` and the packages `to_jax`,
`from_jax` and `to_torch` use it.
"""
