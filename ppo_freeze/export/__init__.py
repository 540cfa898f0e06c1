"""A policy as one file that runs without this package: ONNX, TorchScript or JAX's own format."""
