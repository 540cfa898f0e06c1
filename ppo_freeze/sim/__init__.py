"""Envs: loading, shifting, vectorizing and restarting them, and their physics."""

BACKENDS = ("positional", "spring", "generalized", "mjx")
