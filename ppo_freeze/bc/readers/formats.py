"""Choosing the reader for a file or a folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import h5py

from ppo_freeze.bc.columns import Columns, action_names, in_order
from ppo_freeze.bc.readers.csv import open_csv
from ppo_freeze.bc.readers.episodes import joined, naming
from ppo_freeze.bc.readers.hdf5 import read_hdf5
from ppo_freeze.bc.readers.npz import read_npz
from ppo_freeze.errors import UsageError

_HDF5, _NPZ = (".h5", ".hdf5"), (".npz", ".npy")


@contextlib.contextmanager
def open_columns(path: Path) -> Iterator[Columns]:
    """Gives the columns of a file, or of a folder's files, before any values are read."""
    first, *others = files = _files_in(path) if path.is_dir() else [path]
    if others:
        yield joined({file.name: _episode(file) for file in files})
    elif groups := _groups(first):
        yield groups[""] if "" in groups else joined(groups)
    else:
        with open_csv(first) as columns:
            yield columns


def _files_in(folder: Path) -> list[Path]:
    for inner in (folder / "data/main_data.hdf5", folder / "main_data.hdf5"):
        if inner.is_file():
            return [inner]
    names = [each.name for each in folder.iterdir() if each.suffix.lower() in (*_HDF5, ".npz")]
    if files := [folder / name for name in in_order(names) if not name.startswith(".")]:
        return files
    raise UsageError(
        "it is a folder, and has no data/main_data.hdf5 as a Minari dataset does, "
        "nor an HDF5 or npz file for each episode"
    )


def _groups(path: Path) -> dict[str, Columns]:
    """Returns what `read_hdf5` does, for an npz file too. For any other file it is empty."""
    if path.exists() and not path.is_file():
        raise UsageError("it is a pipe or a device; save the data to a file")
    with path.open("rb") as file:
        zipped = file.read(4) == b"PK\x03\x04"
    if not zipped and (h5py.is_hdf5(path) or path.suffix.lower() in _HDF5):
        return read_hdf5(path)
    return {"": read_npz(path)} if zipped or path.suffix.lower() in _NPZ else {}


def _episode(path: Path) -> Columns:
    with naming(path.name):
        columns, *others = _groups(path).values()
        if others or len(columns[action_names(columns)[0]].shape) > 2:
            raise UsageError("it holds several episodes; name one such file, and not its folder")
    return columns
