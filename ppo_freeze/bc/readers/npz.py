"""NumPy's npz: a zip file of arrays."""

import contextlib
import functools
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from ppo_freeze.bc.columns import Columns, Header, Stored, check_size
from ppo_freeze.errors import UsageError, brief


def read_npz(path: Path) -> Columns:
    """Returns the file's arrays by name. Nothing is ever unpickled."""
    with _opened(path) as archive:
        members = archive.infolist()
    if any(member.filename in ("xl/workbook.xml", "content.xml") for member in members):
        raise UsageError("it is a spreadsheet; save it as CSV")
    check_size(sum(member.file_size for member in members))
    return {column.name: column for column in (_Member(path, member) for member in members)}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise UsageError(f"expected an npz file, as numpy.savez writes: {brief(error)}") from None


class _Member(Stored):
    def __init__(self, path: Path, member: zipfile.ZipInfo) -> None:
        super().__init__(path, member.filename.removesuffix(".npy"))
        self._member = member

    @functools.cached_property
    def header(self) -> Header:
        with _opened(self.path) as archive, archive.open(self._member) as file:
            first = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        return Header(shape, dtype, self._member.file_size // (dtype.itemsize or 1))

    def load(self, dtype: Any) -> np.ndarray:
        with _opened(self.path) as archive, archive.open(self._member) as file:
            return np.asarray(npy.read_array(file, allow_pickle=False), dtype)
