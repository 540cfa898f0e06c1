"""Exporting: a policy's jaxpr becomes an ONNX model. Start at `model.py`."""
