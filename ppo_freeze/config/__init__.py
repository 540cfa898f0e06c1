"""Declaring and parsing an option, and a run's complete config. Nothing here imports JAX."""
