"""The command line, a file for each command.

These files import JAX and Brax only inside functions, so that `--help` and typos answer at once.
"""
