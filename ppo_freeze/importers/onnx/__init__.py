"""ONNX files, turned into the plain graphs that `networks/graph` runs."""
