"""The command line. `commands/` has a file for each command, and the rest is what they share.

These files import JAX and Brax only inside functions, so that `--help` and typos answer at once.
"""
