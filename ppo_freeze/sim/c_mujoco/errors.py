"""The one way in which this package refuses an env."""


class UnsupportedError(Exception):
    """C MuJoCo can't take this env's steps faithfully. The message says why."""
