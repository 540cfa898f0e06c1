"""Which episode each step belongs to, from the marks that a file has."""

import math

import numpy as np

from ppo_freeze.bc.columns import EPISODES, Column, Columns, one_of, per_step
from ppo_freeze.errors import UsageError

# These have a flag for each step.
_ENDS = (
    *("terminals", "terminations", "terminated", "dones", "done"),
    *("timeouts", "truncations", "truncated"),
)
# These are flags only where there is one for each step.
_MAYBE_ENDS = ("terminal", "termination", "timeout", "truncation", "is_last", "episode_ends")
_MAYBE_STARTS = ("episode_starts", "episode_start", "is_first")
# These may have a number for each episode.
_OFFSETS = ("episode_starts", "episode_ends")
_LENGTHS = ("episode_lengths", "traj_lengths")


def has_marks(columns: Columns, steps: int) -> bool:
    """Returns whether some column marks the episodes of exactly this many steps."""
    names = (*EPISODES, *_ENDS, *_MAYBE_STARTS)
    return any(_size(columns[x]) == steps for x in columns if x.lower() in names)


def episodes_of(columns: Columns, rows: tuple[int, ...]) -> np.ndarray:
    """Returns each step's episode, numbered from 0. `rows` is [step] or [episode, time]."""
    steps = math.prod(rows)
    if numbers := one_of(columns, EPISODES):
        # In their own type, since large whole numbers would merge as floats.
        return np.unique(per_step(numbers, steps, None).ravel(), return_inverse=True)[1]
    starts = np.zeros(steps + 1, bool)
    starts[:: rows[-1]] = True
    for key, column in columns.items():
        name = key.lower()
        if name in _ENDS or (name in _MAYBE_ENDS + _MAYBE_STARTS and _size(column) == steps):
            starts[np.flatnonzero(per_step(column, steps)) + (name not in _MAYBE_STARTS)] = True
        # The imitation library writes `indices` beside `terminal`. Alone, it could mean anything.
        elif name in _OFFSETS or (name == "indices" and "terminal" in columns):
            starts[_offsets(column, steps, lengths=False)] = True
        elif name in _LENGTHS and _size(column) < steps:
            starts[_offsets(column, steps, lengths=True)] = True
    return np.cumsum(starts[:-1]) - 1


def _size(column: Column) -> int:
    return math.prod(column.shape)


def _offsets(column: Column, steps: int, lengths: bool) -> np.ndarray:
    """Returns the steps at which episodes begin, from a number for each episode."""
    if _size(column) <= steps + 1:
        values = column.read(float).ravel()
        offsets = np.cumsum(values) if lengths else values
        rising = (np.diff(offsets, prepend=-1) > 0) & (offsets % 1 == 0) & (offsets <= steps)
        if rising.all() and (not lengths or values.sum() == steps):
            return offsets.astype(int)
    raise UsageError(
        f"{column.name}, of shape {column.shape}, doesn't divide {steps} steps into episodes"
    )
