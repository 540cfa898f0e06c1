"""Readers of the deploy stacks' configs. Each only translates into the table of a robot's TOML."""
