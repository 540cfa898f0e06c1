"""HDF5, with the arrays at the top of the file or in a group for each episode.

D4RL:       observations, actions, terminals and timeouts, with the episodes end to end
Minari:     episode_N/{observations, actions, infos}
ManiSkill:  traj_N/{obs, actions}
robomimic:  data/demo_N/{obs/KEY, actions}
"""

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ppo_freeze.bc.columns import Column, Columns, Header, Stored, in_order
from ppo_freeze.errors import UsageError, brief

_MAX_DEPTH = 7  # links can make a group contain itself
_IN_EPISODE = re.compile(r"((?:data/)?(?:episode|traj|trajectory|demo)_\d+)/(.+)")


def read_hdf5(path: Path) -> dict[str, Columns]:
    """Returns the columns of each episode's group, or else those of the whole file under ""."""
    with _opened(path) as file:
        names = [name for key in file for name in _dataset_names(file, key)]
    groups: dict[str, dict[str, Column]] = {}
    for found in filter(None, map(_IN_EPISODE.fullmatch, names)):
        groups.setdefault(f"/{found[1]}", {})[found[2]] = _Dataset(path, f"/{found[0]}")
    for label, columns in groups.items():
        # In robomimic, `states` is the simulator's own state or dummy values, not an observation.
        if label.startswith("/data/demo_"):
            columns.pop("states", None)
            if not any(name.startswith("obs") for name in columns):
                raise UsageError(
                    f"{label} has no obs; robomimic's dataset_states_to_obs.py adds them"
                )
    if not groups:
        return {"": {name: _Dataset(path, name) for name in names}}
    return {label: groups[label] for label in in_order(groups)}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, RuntimeError, KeyError) as error:
        raise UsageError(f"cannot read it as HDF5: {brief(error)}") from None


def _dataset_names(file: h5py.File, name: str) -> Iterator[str]:
    """Yields the paths of the datasets at or under `name`."""
    member = file.get(name)
    if isinstance(member, h5py.Dataset):
        yield name
    elif isinstance(member, h5py.Group) and name.count("/") < _MAX_DEPTH:
        for key in member:
            yield from _dataset_names(file, f"{name}/{key}")


class _Dataset(Stored):
    @functools.cached_property
    def header(self) -> Header:
        with _opened(self.path) as file:
            data = file[self.name]
            return Header(data.shape or (), data.dtype, self._held(data))

    def _held(self, data: h5py.Dataset) -> int:
        """Returns how many values are stored. HDF5 would read the rest as a fill value."""
        if data.is_virtual:
            found = (x for x in data.virtual_sources() if (self.path.parent / x.file_name).exists())
            return sum(source.vspace.get_select_npoints() for source in found)
        if data.chunks:
            return data.id.get_num_chunks() * math.prod(data.chunks)
        return data.size if data.id.get_storage_size() else 0

    def load(self, dtype: Any) -> np.ndarray:
        with _opened(self.path) as file:
            return np.asarray(file[self.name][()], dtype)
