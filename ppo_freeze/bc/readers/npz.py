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

from ppo_freeze.bc.columns import Column, Columns, check_numeric, check_size
from ppo_freeze.errors import UsageError, brief


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Columns]:
    """Nothing is ever unpickled."""
    try:
        with zipfile.ZipFile(path) as archive:
            if {"xl/workbook.xml", "content.xml"} & set(archive.namelist()):
                raise UsageError("it is a spreadsheet; save it as CSV")
            check_size(sum(member.file_size for member in archive.infolist()))
            columns = [_Member(archive, member) for member in archive.namelist()]
            yield {column.name: column for column in columns}
    except UsageError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise UsageError(f"expected an npz file, as numpy.savez writes: {brief(error)}") from None


class _Member(Column):
    def __init__(self, archive: zipfile.ZipFile, member: str) -> None:
        super().__init__(member.removesuffix(".npy"))
        self._open = functools.partial(archive.open, member)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        with self._open() as file:
            first = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        check_numeric(self.name, dtype)
        return shape

    def load(self, dtype: Any) -> np.ndarray:
        with self._open() as file:
            return npy.read_array(file, allow_pickle=False).astype(dtype, copy=False)
