"""The command line. It parses flags, calls a command's function, and prints the result.

These files don't import JAX or Brax, so that `--help` and typos answer at once.
"""
