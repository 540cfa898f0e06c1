"""Limits on what a policy file may hold, which are checked before anything is allocated."""

from ppo_freeze.errors import UsageError

MAX_BYTES = 2**30  # for the file, for all its weights, and for what is computed from them
MAX_NODES = 10_000  # with its functions spelled out. Each node is traced and compiled.
MAX_DEPTH = 100  # of functions that call functions


def check_size(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise UsageError(
            f"{what} would take {size / 2**30:,.1f} GiB, past the limit of {MAX_BYTES >> 30} GiB"
        )
