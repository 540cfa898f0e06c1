"""PyTorch's files, read by torch itself and turned into graphs by way of ONNX."""
