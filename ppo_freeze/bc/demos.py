"""Demonstrations from a file's columns: a row for each step, with its episode and its weight."""

import math
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from ppo_freeze import kinds
from ppo_freeze.bc.columns import (
    ACTIONS,
    ENDS,
    EPISODES,
    OBSERVATIONS,
    WEIGHTS,
    Column,
    Columns,
    check_size,
    in_order,
    listing,
)
from ppo_freeze.bc.readers.csv import open_csv
from ppo_freeze.bc.readers.hdf5 import open_hdf5
from ppo_freeze.bc.readers.npz import open_npz
from ppo_freeze.errors import UsageError, brief, suggestion


class Demos(NamedTuple):
    observations: np.ndarray  # [step, observation]
    actions: np.ndarray  # [step, action]
    episodes: np.ndarray  # [step]: numbered from 0
    weights: np.ndarray | None  # [step]
    obs_keys: tuple[str, ...]  # what `observations` joins, in order
    weights_name: str | None


def read_demos(source: str, obs_key: str = "state", sample_weights: str = "auto") -> Demos:
    """Reads an npz, HDF5 or CSV file, or a Minari folder. The rest is as in `Cloning`."""
    path, keys = Path(source).expanduser(), kinds.listed(kinds.text)(obs_key)
    if not keys or len({key.lower() for key in keys}) < len(keys):
        raise UsageError(f"`obs_key`: expected names, each once, got {obs_key!r}")
    try:
        with _open(path) as columns:
            return _demos(columns, keys, sample_weights)
    except UsageError as error:
        cause = str(error)
    except OSError as error:
        cause = error.strerror or brief(error)
    except MemoryError:
        cause = "it doesn't fit in memory"
    raise UsageError(f"`demos`: {path}: {cause}")


def _open(path: Path) -> AbstractContextManager[Columns]:
    if path.is_dir():
        for inner in (path / "data/main_data.hdf5", path / "main_data.hdf5"):
            if inner.is_file():
                return open_hdf5(inner)
        raise UsageError("it is a folder, and has no data/main_data.hdf5 as a Minari dataset does")
    if path.exists() and not path.is_file():
        raise UsageError("it is a pipe or a device; save the data to a file")
    with path.open("rb") as file:
        zipped = file.read(4) == b"PK\x03\x04"
    suffix = path.suffix.lower()
    if not zipped and (h5py.is_hdf5(path) or suffix in (".h5", ".hdf5")):
        return open_hdf5(path)
    return open_npz(path) if zipped or suffix in (".npz", ".npy") else open_csv(path)


def _demos(columns: Columns, keys: Sequence[str], sample_weights: str) -> Demos:
    parts, actions = _observations(columns, keys), _needed(columns, ACTIONS)
    weights = _weights_column(columns, sample_weights)
    rows = _rows(list(parts.values()), actions)
    steps = math.prod(rows)
    # By the shapes, before anything is read: float32 values, and an int64 episode for each step.
    check_size(4 * sum(math.prod(part.shape) for part in [*parts.values(), actions]) + 8 * steps)
    seen = [part.read().reshape(steps, -1) for part in parts.values()]
    return Demos(
        np.hstack(seen) if len(seen) > 1 else seen[0],
        actions.read().reshape(steps, -1),
        _episodes(columns, rows),
        _weights(weights, steps) if weights else None,
        tuple(parts),
        weights.name if weights else None,
    )


def _observations(columns: Columns, keys: Sequence[str]) -> dict[str, Column]:
    """By key. A key names an entry of a dict of observations, or else any array."""
    prefixes = [name + joint for name in OBSERVATIONS for joint in "/_"]
    entries = {
        name[len(prefix) :]: columns[name]
        for name in in_order(columns)
        for prefix in prefixes
        if name.lower().startswith(prefix)
    }

    def find(key: str) -> Column:
        plain = OBSERVATIONS if key == "state" else (key.lower(),)
        keyed = _one_of(columns, [prefix + key.lower() for prefix in prefixes])
        if found := keyed or _one_of(columns, plain):
            return found
        if not entries:
            return _needed(columns, plain)
        cause = f"it has no observation named {key!r}.{suggestion(key, entries)}"
        sizes = (f"{name} ({_size(entry)})" for name, entry in entries.items())
        raise UsageError(
            f"{'its observations are a dict.' if key == 'state' else cause} Choose with `obs_key`, "
            f"as in {','.join(list(entries)[:2])}\n  keys and sizes: {listing(sizes)}"
        )

    lone = len(entries) == 1 and "/" in next(iter(entries.values())).name
    if lone and tuple(keys) == ("state",) and not _one_of(columns, OBSERVATIONS):
        return entries
    return {key: find(key) for key in keys}


def _size(column: Column) -> str:
    try:
        return str(column.shape[-1] if len(column.shape) > 1 else 1)
    except UsageError:
        return "unreadable"


def _rows(parts: list[Column], actions: Column) -> tuple[int, ...]:
    """The leading axes that all share: [step], or [episode, time]."""
    lead = max(parts, key=lambda part: len(part.shape))
    rows = lead.shape[:-1] or lead.shape
    for other in [actions, *parts]:
        fits = other.shape[: len(rows)] == rows and len(other.shape) <= len(rows) + 1
        if not (fits and len(rows) in (1, 2)):
            raise UsageError(
                f"expected {lead.name} and {other.name} with a row for each step, "
                f"got shapes {lead.shape} and {other.shape}"
            )
        if 0 in other.shape:
            raise UsageError("it holds no steps" if 0 in rows else f"{other.name} is empty")
    return rows


def _episodes(columns: Columns, rows: tuple[int, ...]) -> np.ndarray:
    steps = math.prod(rows)
    if numbers := _one_of(columns, EPISODES):
        return np.unique(_per_step(numbers, steps).ravel(), return_inverse=True)[1]
    ends = np.arange(1, steps + 1) % rows[-1] == 0
    for name in (name for name in columns if name.lower() in ENDS):
        ends |= _per_step(columns[name], steps).ravel() != 0
    return np.cumsum(ends) - ends


def _weights_column(columns: Columns, choice: str) -> Column | None:
    if choice == "none":
        return None
    return _one_of(columns, WEIGHTS) if choice == "auto" else _needed(columns, [choice.lower()])


def _weights(column: Column, steps: int) -> np.ndarray:
    try:
        weights = _per_step(column, steps)
        column.require(weights, weights >= 0, "a weight of 0 or more")
        if not weights.any():
            raise UsageError(f"{column.name} is 0 for every step, which leaves nothing to learn")
    except UsageError as error:
        raise UsageError(f"{error}. To clone without weights: `sample_weights` none") from None
    return weights.ravel()


def _per_step(column: Column, steps: int) -> np.ndarray:
    if math.prod(column.shape) != steps:
        raise UsageError(f"{column.name} has shape {column.shape}, but there are {steps} steps")
    return column.read(float)


def _one_of(columns: Columns, spellings: Collection[str]) -> Column | None:
    found = [name for name in columns if name.lower() in spellings]
    if len(found) > 1:
        raise UsageError(f"it has both {found[0]} and {found[1]}, and either could be meant")
    return columns[found[0]] if found else None


def _needed(columns: Columns, spellings: Sequence[str]) -> Column:
    if column := _one_of(columns, spellings):
        return column
    raise UsageError(
        f"it has none of the arrays {', '.join(spellings)}. It has: {listing(columns)}"
    )
