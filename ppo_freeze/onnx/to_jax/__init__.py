"""Importing: an ONNX model becomes a `GraphSpec` and its variables. Start at `translate.py`."""
