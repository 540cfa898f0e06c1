"""What is kept on disk: policies, resume state, the run folder, and Brax's checkpoints."""
