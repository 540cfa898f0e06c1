"""Values that change with the number of env steps.

They are worked out on the host and passed to the device as numbers, so a schedule may be any
Python function, never causes a compilation, and has no counter to overflow.
"""

from collections.abc import Callable, Sequence

import jax
import numpy as np

Schedule = float | Callable[[float], float] | Sequence[tuple[int, float]]


def value_at(schedule: Schedule, step: int) -> float:
    """Points are joined by straight lines, and the first and last values hold beyond them."""
    if callable(schedule):
        with jax.enable_x64():  # or JAX would refuse a schedule's own lengths past 2^31
            return float(schedule(float(step)))
    if isinstance(schedule, Sequence):
        steps, values = zip(*schedule, strict=True)
        return float(np.interp(step, steps, values))
    return schedule


def peak(schedule: Schedule, last_step: int) -> float:
    """Returns the largest value.

    A function is sampled at 0 and at a hundred steps up to `last_step`.
    """
    if callable(schedule):
        return max(value_at(schedule, step) for step in np.linspace(0, last_step, 101))
    return max(value for _, value in schedule) if isinstance(schedule, Sequence) else schedule
