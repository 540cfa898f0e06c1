"""Opening a file or a folder of demonstrations: LeRobot, npz, HDF5, or else CSV.

An HDF5 file has its arrays at the top, or in a group for each episode:

D4RL:       observations, actions, terminals and timeouts, with the episodes end to end
Minari:     episode_N/{observations, actions, infos}
ManiSkill:  traj_N/{obs, actions}
robomimic:  data/demo_N/{obs/KEY, actions}, and lists of demos under mask
"""

import abc
import contextlib
import functools
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike

from ppo_freeze.bc.columns import (
    Column,
    Columns,
    Recording,
    action_names,
    check_size,
    in_order,
    joined,
    naming,
)
from ppo_freeze.bc.csv_file import Score, open_csv, open_titled
from ppo_freeze.bc.lerobot import dataset_folder, read_lerobot, refuse_parquet
from ppo_freeze.bc.masks import choose, refuse_named
from ppo_freeze.errors import UsageError, brief

_HDF5 = (".h5", ".hdf5")
_NPZ = (".npz", ".npy")
_MAX_DEPTH = 7  # links can make a group contain itself
_IN_EPISODE = re.compile(r"((?:data/)?(?:episode|traj|trajectory|demo)_\d+)/(.+)")


@contextlib.contextmanager
def open_recording(path: Path, mask: str) -> Iterator[Recording]:
    """Gives the columns of a file, or of a folder's files, before any values are read."""
    if folder := dataset_folder(path):
        refuse_named(mask)
        yield read_lerobot(folder)
        return
    files = _files_in(path) if path.is_dir() else [path]
    if len(files) > 1:
        refuse_named(mask)
        yield Recording(joined({file.name: _episode(file) for file in files}))
        return
    groups = _groups(files[0])
    if groups and "" not in groups:
        yield _chosen(files[0], groups, mask)
        return
    refuse_named(mask)
    if groups:
        yield Recording(groups[""])
    else:
        refuse_parquet(files[0])
        with open_csv(files[0]) as columns:
            yield Recording(columns)


@contextlib.contextmanager
def open_table(path: Path, score: Score, example: str) -> Iterator[list[Column]]:
    """Gives the arrays at the top of an npz or HDF5 file, or else what `open_titled` does."""
    if groups := _groups(path):
        yield list(groups.get("", {}).values())
    else:
        with open_titled(path, score, example) as columns:
            yield columns


def _chosen(path: Path, groups: dict[str, Columns], mask: str) -> Recording:
    """Joins the episodes of an HDF5 file that `mask` chooses."""
    with _opened_hdf5(path) as file:
        choice = choose(file, list(groups), mask)
    columns = joined({label: groups[label] for label in choice.demos})
    return Recording(columns, choice.held_out, choice.note)


def _files_in(folder: Path) -> list[Path]:
    for inner in (folder / "data/main_data.hdf5", folder / "main_data.hdf5"):
        if inner.is_file():
            return [inner]
    names = [each.name for each in folder.iterdir() if each.suffix.lower() in (*_HDF5, ".npz")]
    if files := [folder / name for name in in_order(names) if not name.startswith(".")]:
        return files
    refuse_parquet(folder)
    raise UsageError(
        "it is a folder, and has no data/main_data.hdf5 as a Minari dataset does, "
        "no meta/info.json as a LeRobot dataset does, nor an HDF5 or npz file for each episode"
    )


def _groups(path: Path) -> dict[str, Columns]:
    """Returns what `_read_hdf5` does, for an npz file too. For any other file it is empty."""
    if path.exists() and not path.is_file():
        raise UsageError("it is a pipe or a device; save the data to a file")
    with path.open("rb") as file:
        zipped = file.read(4) == b"PK\x03\x04"
    if not zipped and (h5py.is_hdf5(path) or path.suffix.lower() in _HDF5):
        return _read_hdf5(path)
    if zipped or path.suffix.lower() in _NPZ:
        return {"": _read_npz(path)}
    return {}


def _episode(path: Path) -> Columns:
    with naming(path.name):
        columns, *others = _groups(path).values()
        if others or len(columns[action_names(columns)[0]].shape) > 2:
            raise UsageError("it holds several episodes; name one such file, and not its folder")
    return columns


class _Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    held: int  # the most values that the file can have stored


class _Stored(Column):
    """An array of a binary file, which is opened at each use, since a folder may have thousands."""

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(name)
        self.path = path

    @property
    @abc.abstractmethod
    def header(self) -> _Header:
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


def _read_npz(path: Path) -> Columns:
    """Returns the file's arrays by name. Nothing is ever unpickled."""
    with _opened_zip(path) as archive:
        members = archive.infolist()
    if any(member.filename in ("xl/workbook.xml", "content.xml") for member in members):
        raise UsageError("it is a spreadsheet; save it as CSV")
    check_size(sum(member.file_size for member in members))
    columns = [_Member(path, member) for member in members]
    return {column.name: column for column in columns}


@contextlib.contextmanager
def _opened_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise UsageError(f"expected an npz file, as numpy.savez writes: {brief(error)}") from None


class _Member(_Stored):
    def __init__(self, path: Path, member: zipfile.ZipInfo) -> None:
        super().__init__(path, member.filename.removesuffix(".npy"))
        self._member = member

    @functools.cached_property
    def header(self) -> _Header:
        with _opened_zip(self.path) as archive, archive.open(self._member) as file:
            if npy.read_magic(file) == (1, 0):
                shape, _, dtype = npy.read_array_header_1_0(file)
            else:
                shape, _, dtype = npy.read_array_header_2_0(file)
        return _Header(shape, dtype, self._member.file_size // (dtype.itemsize or 1))

    def load(self, dtype: DTypeLike | None) -> np.ndarray:
        with _opened_zip(self.path) as archive, archive.open(self._member) as file:
            return np.asarray(npy.read_array(file, allow_pickle=False), dtype)


def _read_hdf5(path: Path) -> dict[str, Columns]:
    """Returns the columns of each episode's group, or else those of the whole file under ""."""
    with _opened_hdf5(path) as file:
        names = [name for key in file for name in _dataset_names(file, key)]
    groups: dict[str, dict[str, Column]] = {}
    for name in names:
        if found := _IN_EPISODE.fullmatch(name):
            episode, inner = found.groups()
            groups.setdefault(f"/{episode}", {})[inner] = _Dataset(path, f"/{name}")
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
def _opened_hdf5(path: Path) -> Iterator[h5py.File]:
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


class _Dataset(_Stored):
    @functools.cached_property
    def header(self) -> _Header:
        with _opened_hdf5(self.path) as file:
            data = file[self.name]
            return _Header(data.shape or (), data.dtype, self._held(data))

    def _held(self, data: h5py.Dataset) -> int:
        """Returns how many values are stored. HDF5 would read the rest as a fill value."""
        if data.is_virtual:
            held = 0
            for source in data.virtual_sources():
                if (self.path.parent / source.file_name).exists():
                    held += source.vspace.get_select_npoints()
            return held
        if data.chunks:
            return data.id.get_num_chunks() * math.prod(data.chunks)
        return data.size if data.id.get_storage_size() else 0

    def load(self, dtype: DTypeLike | None) -> np.ndarray:
        with _opened_hdf5(self.path) as file:
            return np.asarray(file[self.name][()], dtype)
