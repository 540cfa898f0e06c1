"""Episodes that are stored apart, in groups or in files, as columns that run end to end."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ppo_freeze.bc.columns import EPISODES, WEIGHTS, Column, Columns, action_names
from ppo_freeze.errors import UsageError


def joined(episodes: Mapping[str, Columns]) -> Columns:
    """Returns a column for each name that any episode has, and the episode of each step."""
    lengths = {}
    for label, columns in episodes.items():
        with naming(label):
            lengths[label] = (columns[action_names(columns)[0]].shape or (0,))[0]
    # From every episode, so that weights which only some have can't go unnoticed.
    names = {name: None for columns in episodes.values() for name in columns}
    exact = {*action_names(names), *(name for name in names if name.lower() in WEIGHTS)}
    return {"episode": _EpisodeNumbers(list(lengths.values()))} | {
        name: _Joined(name, episodes, lengths, spare_row=name not in exact)
        for name in names
        if name.lower() not in EPISODES
    }


@contextlib.contextmanager
def naming(label: str) -> Iterator[None]:
    """Makes a refusal say which episode it is about."""
    try:
        yield
    except UsageError as error:
        raise UsageError(str(error) if label in str(error) else f"{label}: {error}") from None


class _Joined(Column):
    """The same array of every episode, with each step flattened and any final row dropped."""

    def __init__(
        self, name: str, episodes: Mapping[str, Columns], lengths: dict[str, int], spare_row: bool
    ) -> None:
        super().__init__(name)
        self._episodes, self._lengths, self._spare_row = episodes, lengths, spare_row

    @functools.cached_property
    def _step_shape(self) -> tuple[int, ...]:
        step = None
        for label, length in self._lengths.items():
            if self.name not in self._episodes[label]:
                raise UsageError(f"{label} has no dataset named {self.name}")
            with naming(label):
                shape = self._episodes[label][self.name].shape
            step = shape[1:] if step is None else step
            expected = [(length + 1, *step)] * self._spare_row + [(length, *step)]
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

    def load(self, dtype: Any) -> np.ndarray:
        values, start = np.empty(self.shape, dtype), 0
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

    def load(self, dtype: Any) -> np.ndarray:
        return np.repeat(np.arange(len(self._lengths), dtype=dtype), self._lengths)
