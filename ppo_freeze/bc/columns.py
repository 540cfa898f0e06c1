"""What the readers give: arrays by name, each read only if it is used.

Episodes that are stored apart, in groups or in files, are joined into columns that run end to end.
"""

import abc
import contextlib
import functools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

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
    def load(self, dtype: DTypeLike | None) -> np.ndarray:
        """Returns the values, unchecked. With a `dtype` of None they keep their own."""

    def place(self, index: list[int]) -> str:
        """Returns where the file's owner would look for a value."""
        return f"{self.name}{index}"

    def read(self, dtype: DTypeLike | None = np.float32) -> np.ndarray:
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


class Recording(NamedTuple):
    """The columns of a file or a folder, and what else it says of them."""

    columns: Columns
    held_out: tuple[int, ...] | None = None  # the values of the column `episode` to validate on
    note: str = ""
    cameras: tuple[str, ...] = ()  # its images and videos, which are not among the columns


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


def per_step(column: Column, steps: int, dtype: DTypeLike | None = float) -> np.ndarray:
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
    """Returns the names as text for a message."""
    names = list(names)
    if len(names) > _MAX_LISTED:
        names = [*names[:_MAX_LISTED], "..."]
    return ", ".join(names) or "nothing"


def joined(episodes: Mapping[str, Columns]) -> Columns:
    """Returns a column for each name that any episode has, and the episode of each step."""
    lengths = {}
    for label, columns in episodes.items():
        with naming(label):
            shape = columns[action_names(columns)[0]].shape
        lengths[label] = shape[0] if shape else 0
    # From every episode, so that weights which only some have can't go unnoticed.
    names = {name: None for columns in episodes.values() for name in columns}
    actions = action_names(names)
    whole: dict[str, Column] = {"episode": _EpisodeNumbers(list(lengths.values()))}
    for name in names:
        if name.lower() not in EPISODES:
            is_exact = name in actions or name.lower() in WEIGHTS
            whole[name] = _Joined(name, episodes, lengths, spare_row=not is_exact)
    return whole


@contextlib.contextmanager
def naming(label: str) -> Iterator[None]:
    """Makes a refusal say which episode it is about."""
    try:
        yield
    except UsageError as error:
        if label in str(error):
            raise
        raise UsageError(f"{label}: {error}") from None


class _Joined(Column):
    """The same array of every episode, with each step flattened and any final row dropped."""

    def __init__(
        self, name: str, episodes: Mapping[str, Columns], lengths: dict[str, int], spare_row: bool
    ) -> None:
        super().__init__(name)
        self._episodes = episodes
        self._lengths = lengths
        self._spare_row = spare_row  # whether an episode may have one more row than actions

    @functools.cached_property
    def _step_shape(self) -> tuple[int, ...]:
        step = None
        for label, length in self._lengths.items():
            if self.name not in self._episodes[label]:
                raise UsageError(f"{label} has no dataset named {self.name}")
            with naming(label):
                shape = self._episodes[label][self.name].shape
            if step is None:
                step = shape[1:]
            expected = [(length, *step)]
            if self._spare_row:
                expected.insert(0, (length + 1, *step))
            if shape not in expected:
                raise UsageError(
                    f"{label}/{self.name} has shape {shape}; expected "
                    f"{' or '.join(map(str, expected))}, going by its {length} actions and the "
                    "first episode"
                )
        return step or ()

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(self._lengths.values()), math.prod(self._step_shape)

    @property
    def missing(self) -> int:
        return sum(columns[self.name].missing for columns in self._episodes.values())

    def load(self, dtype: DTypeLike | None) -> np.ndarray:
        values = np.empty(self.shape, dtype)
        start = 0
        for label, length in self._lengths.items():
            with naming(label):
                part = self._episodes[label][self.name].load(dtype)
            values[start : start + length] = part[:length].reshape(length, values.shape[1])
            start += length
        return values

    def place(self, index: list[int]) -> str:
        labels, lengths = zip(*self._lengths.items(), strict=True)
        episode = int(np.searchsorted(np.cumsum(lengths), index[0], side="right"))
        within = np.unravel_index(index[1], self._step_shape)
        inner = [index[0] - sum(lengths[:episode]), *map(int, within)]
        return f"{labels[episode]}/{self.name}{inner}"


class _EpisodeNumbers(Column):
    def __init__(self, lengths: list[int]) -> None:
        super().__init__("episode")
        self._lengths = lengths

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self._lengths),)

    def load(self, dtype: DTypeLike | None) -> np.ndarray:
        return np.repeat(np.arange(len(self._lengths), dtype=dtype), self._lengths)
