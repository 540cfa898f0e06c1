"""A run around the algorithm: setting up, the host loop, checkpoints. Start with `run.py`."""
