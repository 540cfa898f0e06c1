"""What the readers give: arrays by name, each read only if it is used."""

import abc
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppo_freeze.errors import UsageError

MAX_BYTES = 2**34
OBSERVATIONS = ("observations", "observation", "obs", "states", "state")
ACTIONS = ("actions", "action", "acts", "act")
EPISODES = ("episode", "episodes", "episode_id", "episode_ids", "episode_index")
WEIGHTS = ("weights", "weight", "sample_weights", "sample_weight")
_MAX_LISTED = 40


class Column(abc.ABC):
    """One array of a file."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """As the file declares it."""

    @property
    def missing(self) -> int:
        """How many values the file declares and doesn't hold."""
        return 0

    @abc.abstractmethod
    def load(self, dtype: Any) -> np.ndarray:
        """Returns the values, unchecked. With a `dtype` of None they keep their own."""

    def place(self, index: list[int]) -> str:
        """Returns where the file's owner would look for a value."""
        return f"{self.name}{index}"

    def read(self, dtype: Any = np.float32) -> np.ndarray:
        """Returns the values, all finite."""
        with np.errstate(over="ignore"):
            values = self.load(dtype)
        self.require(values, np.isfinite(values), "a finite number within ±3e38")
        return values

    def require(self, values: np.ndarray, valid: np.ndarray, expected: str) -> None:
        """Refuses the first of `values` that isn't `valid`."""
        if not valid.all():
            index = [int(i) for i in np.unravel_index(valid.argmin(), valid.shape)]
            raise UsageError(
                f"{self.place(index)} is {values[tuple(index)]:g}; expected {expected}"
            )


Columns = Mapping[str, Column]


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    held: int  # the most values that the file can have stored


class Stored(Column):
    """An array of a binary file, which is opened at each use, since a folder may have thousands."""

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(name)
        self.path = path

    @property
    @abc.abstractmethod
    def header(self) -> Header:
        """What the file says of the array."""

    @property
    def shape(self) -> tuple[int, ...]:
        # npz and HDF5 keep ragged rows as objects.
        if self.header.dtype.kind not in "biuf":
            raise UsageError(f"{self.name} is no array of numbers; its rows may differ in length")
        return self.header.shape

    @property
    def missing(self) -> int:
        return max(math.prod(self.shape) - self.header.held, 0)


def _name_among(names: Iterable[str], spellings: Collection[str]) -> str | None:
    found = [name for name in names if name.lower() in spellings]
    if len(found) > 1:
        raise UsageError(f"it has both {found[0]} and {found[1]}, and either could be meant")
    return found[0] if found else None


def needed(names: Collection[str], spellings: Sequence[str]) -> str:
    """Returns the name that has one of these spellings."""
    if name := _name_among(names, spellings):
        return name
    raise UsageError(f"it has none of the arrays {', '.join(spellings)}. It has: {listing(names)}")


def one_of(columns: Columns, spellings: Collection[str]) -> Column | None:
    """Returns the column that has one of these spellings, if any does."""
    name = _name_among(columns, spellings)
    return columns[name] if name else None


def action_names(names: Collection[str]) -> list[str]:
    """Returns the name of the actions, or of their parts in the order that Gymnasium flattens."""
    parts = [name for name in names if name.lower().partition("/")[0] in ACTIONS]
    if not parts or _name_among(names, ACTIONS):
        return [needed(names, ACTIONS)]
    # A Dict's keys are sorted as text. Minari stores a Tuple as `_index_0`, `_index_1`, ...
    return sorted(parts, key=lambda name: _padded(r"(?<=/_index_)\d+", name).split("/"))


def per_step(column: Column, steps: int, dtype: Any = float) -> np.ndarray:
    """Returns the values of a column that must have one for each step."""
    if math.prod(column.shape) != steps:
        raise UsageError(f"{column.name} has shape {column.shape}, but there are {steps} steps")
    return column.read(dtype)


def check_size(size: int) -> None:
    """Refuses more than `MAX_BYTES`."""
    if size > MAX_BYTES:
        raise UsageError(f"it holds {size / 2**30:,.1f} GiB; the limit is {MAX_BYTES >> 30}")


def in_order(names: Iterable[str]) -> list[str]:
    """Sorts names so that `demo_10` follows `demo_9`."""
    return sorted(names, key=lambda name: _padded(r"\d+", name))


def _padded(numbers: str, name: str) -> str:
    return re.sub(numbers, lambda found: found[0].zfill(20), name)


def listing(names: Iterable[str]) -> str:
    """Names for a message."""
    names = list(names)
    return ", ".join(names[:_MAX_LISTED]) + ", ..." * (len(names) > _MAX_LISTED) or "nothing"
