"""Envs: loading, shifting, vectorizing and restarting them, and their physics."""
