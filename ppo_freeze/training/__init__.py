"""A run around the algorithm: set-up, the host loop, metrics, checkpoints and resuming."""
