"""A policy acting in envs: collecting a batch to learn from, evaluating, recording."""
