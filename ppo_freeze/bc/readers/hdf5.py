"""HDF5, in three layouts.

D4RL:       observations, actions, terminals and timeouts, with the episodes end to end
Minari:     episode_N/{observations, actions}, with the final observation as an extra row
robomimic:  data/demo_N/{obs/KEY, actions}
"""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ppo_freeze.bc.columns import EPISODES, Column, Columns, check_numeric, in_order
from ppo_freeze.errors import UsageError, brief

_MAX_DEPTH = 5  # links can make a group contain itself


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[Columns]:
    """The layout is told from the names of the groups."""
    try:
        with h5py.File(path, "r") as file:
            yield _columns(file)
    except (OSError, RuntimeError) as error:
        raise UsageError(f"cannot read it as HDF5: {brief(error)}") from None


def _columns(file: h5py.File) -> Columns:
    if episodes := _numbered(file, "episode"):
        return _joined(episodes, final_observation=True)
    if episodes := _numbered(file.get("data"), "demo"):
        if "obs" not in episodes[0]:
            raise UsageError(
                f"{episodes[0].name} has no obs; robomimic's dataset_states_to_obs.py adds them"
            )
        # `states` is the simulator's own state, or dummy values: not what a policy sees.
        columns = _joined(episodes, final_observation=False)
        return {name: column for name, column in columns.items() if name != "states"}
    return {name: _Whole(name, data) for key in file for name, data in _datasets(file, key)}


def _numbered(parent: Any, stem: str) -> list[h5py.Group]:
    names = list(parent) if isinstance(parent, h5py.Group) else []
    names = in_order(name for name in names if re.fullmatch(rf"{stem}_\d+", name))
    return [_member(parent, name, h5py.Group) for name in names]


def _member(group: h5py.Group, name: str, kind: type) -> Any:
    member = group.get(name)
    if not isinstance(member, kind):
        raise UsageError(f"{group.name} has no {kind.__name__.lower()} named {name}")
    return member


def _datasets(root: h5py.Group, name: str) -> Iterator[tuple[str, h5py.Dataset]]:
    """The datasets at or under `name`, by their paths from `root`."""
    member = root.get(name)
    if isinstance(member, h5py.Dataset):
        yield name, member
    elif isinstance(member, h5py.Group) and name.count("/") < _MAX_DEPTH:
        for key in member:
            yield from _datasets(root, f"{name}/{key}")


def _joined(episodes: list[h5py.Group], final_observation: bool) -> Columns:
    lengths = [(_member(group, "actions", h5py.Dataset).shape or (0,))[0] for group in episodes]
    # From every episode, so that weights which only some have can't go unnoticed.
    holders = {key: group for group in reversed(episodes) for key in group}
    columns: dict[str, Column] = {"episode": _EpisodeNumbers(lengths)}
    for key in holders:
        spare = final_observation and key == "observations"
        for name, data in _datasets(holders[key], key) if key.lower() not in EPISODES else ():
            columns[name] = _Joined(name, episodes, lengths, (data.shape or ())[1:], spare)
    return columns


class _Whole(Column):
    def __init__(self, name: str, data: h5py.Dataset) -> None:
        super().__init__(name)
        self._data = data

    @property
    def shape(self) -> tuple[int, ...]:
        check_numeric(self.name, self._data.dtype)
        return self._data.shape or ()

    def load(self, dtype: Any) -> np.ndarray:
        return np.asarray(self._data[()], dtype)


class _Joined(Column):
    """The same dataset of every episode, end to end, with each step flattened."""

    def __init__(
        self,
        name: str,
        episodes: list[h5py.Group],
        lengths: list[int],
        step_shape: tuple[int, ...],
        spare_row: bool,
    ) -> None:
        super().__init__(name)
        self._episodes, self._lengths = episodes, lengths
        self._step_shape, self._spare_row = step_shape, spare_row

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(self._lengths), math.prod(self._step_shape)

    def load(self, dtype: Any) -> np.ndarray:
        values, start = np.empty(self.shape, dtype), 0
        for group, length in zip(self._episodes, self._lengths, strict=True):
            data = _member(group, self.name, h5py.Dataset)
            check_numeric(data.name, data.dtype)
            expected = (length + self._spare_row, *self._step_shape)
            if data.shape not in (expected, (length, *self._step_shape)):
                raise UsageError(
                    f"{data.name} has shape {data.shape}; expected {expected}, "
                    f"going by its {length} actions and the first episode"
                )
            values[start : start + length] = data[:length].reshape(length, values.shape[1])
            start += length
        return values

    def place(self, index: list[int]) -> str:
        episode = int(np.searchsorted(np.cumsum(self._lengths), index[0], side="right"))
        within = np.unravel_index(index[1], self._step_shape)
        inner = [index[0] - sum(self._lengths[:episode]), *map(int, within)]
        return f"{self._episodes[episode].name}/{self.name}{inner}"


class _EpisodeNumbers(Column):
    def __init__(self, lengths: list[int]) -> None:
        super().__init__("episode")
        self._lengths = lengths

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self._lengths),)

    def load(self, dtype: Any) -> np.ndarray:
        return np.repeat(np.arange(len(self._lengths), dtype=dtype), self._lengths)
