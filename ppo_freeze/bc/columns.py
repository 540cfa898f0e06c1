"""What the readers give: arrays by name, each read only if it is used."""

import abc
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ppo_freeze.errors import UsageError

MAX_BYTES = 2**34
OBSERVATIONS = ("observations", "observation", "obs", "states", "state")
ACTIONS = ("actions", "action", "acts", "act")
EPISODES = ("episode", "episodes", "episode_id", "episode_ids", "episode_index")
WEIGHTS = ("weights", "weight", "sample_weights", "sample_weight")
ENDS = (
    *("terminals", "terminations", "terminated", "dones", "done"),
    *("timeouts", "truncations", "truncated"),
)
_MAX_LISTED = 40


class Column(abc.ABC):
    """One array of a file."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """As the file declares it."""

    @abc.abstractmethod
    def load(self, dtype: Any) -> np.ndarray:
        """The values, unchecked."""

    def place(self, index: list[int]) -> str:
        """Where the file's owner would look for a value."""
        return f"{self.name}{index}"

    def read(self, dtype: Any = np.float32) -> np.ndarray:
        """The values, all finite."""
        with np.errstate(over="ignore"):
            values = self.load(dtype)
        self.require(values, np.isfinite(values), "a finite number within ±3e38")
        return values

    def require(self, values: np.ndarray, sound: np.ndarray, expected: str) -> None:
        """Refuses the first of `values` that isn't `sound`."""
        if not sound.all():
            index = [int(i) for i in np.unravel_index(sound.argmin(), sound.shape)]
            raise UsageError(
                f"{self.place(index)} is {values[tuple(index)]:g}; expected {expected}"
            )


Columns = Mapping[str, Column]


def check_numeric(name: str, dtype: np.dtype) -> None:
    """Refuses text, objects, and the types in which npz and HDF5 keep ragged rows."""
    if dtype.kind not in "biuf":
        raise UsageError(f"{name} is no array of numbers; its rows may differ in length")


def check_size(size: int) -> None:
    """Refuses more than `MAX_BYTES`."""
    if size > MAX_BYTES:
        raise UsageError(f"it holds {size / 2**30:,.1f} GiB; the limit is {MAX_BYTES >> 30}")


def in_order(names: Iterable[str]) -> list[str]:
    """Sorted so that `demo_10` follows `demo_9`."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))


def listing(names: Iterable[str]) -> str:
    """Names for a message."""
    names = list(names)
    return ", ".join(names[:_MAX_LISTED]) + ", ..." * (len(names) > _MAX_LISTED) or "nothing"
