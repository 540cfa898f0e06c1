"""A policy as one file that runs without this package: ONNX, or JAX's own format."""
