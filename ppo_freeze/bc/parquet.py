"""The Parquet files of a LeRobot dataset, as columns in the order of episodes and frames."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import DTypeLike

from ppo_freeze.bc.columns import Column
from ppo_freeze.errors import UsageError, brief

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_BATCH_VALUES = 2**20  # read at a time, so that a large file isn't held in memory twice


class Frames:
    """The rows of all the files. Making one reads only their footers."""

    def __init__(self, folder: Path, names: Sequence[str], total_episodes: int) -> None:
        self.folder = folder
        self.lengths: dict[str, int] = {}  # the rows of each file
        for name in names:
            with _opened(folder, name) as file:
                self.lengths[name] = file.metadata.num_rows
        self.count = sum(self.lengths.values())
        self._total_episodes = total_episodes

    @functools.cached_property
    def steps(self) -> np.ndarray:
        """The step of each row, once they are sorted by episode and frame."""
        episodes = self._integers("episode_index")
        frames = self._integers("frame_index")
        order = np.lexsort((frames, episodes))
        same_episode = np.diff(episodes[order]) == 0
        repeated = same_episode & (np.diff(frames[order]) == 0)
        if repeated.any():
            first, second = order[repeated.argmax() :][:2]
            raise UsageError(
                f"frame {frames[first]} of episode {episodes[first]} is there twice: "
                f"in {self.place(first)}, and in {self.place(second)}"
            )
        found = 1 + np.count_nonzero(~same_episode)
        if found < self._total_episodes:
            raise UsageError(
                f"it holds {found:,} episodes, but meta/info.json states {self._total_episodes:,}"
            )
        return np.argsort(order)

    def place(self, row: int) -> str:
        """Returns the file that has this row of the whole, and the row's number in it."""
        for name, length in self.lengths.items():
            if row < length:
                return f"{name}, row {row}"
            row -= length
        raise IndexError(row)

    def _integers(self, column: str) -> np.ndarray:
        return np.concatenate([read_integers(self.folder, name, column) for name in self.lengths])


class Feature(Column):
    """One column of every file. No other column is read with it, so images stay on the disk."""

    def __init__(
        self, frames: Frames, name: str, frame_shape: tuple[int, ...], flat: bool = False
    ) -> None:
        super().__init__(name)
        self._frames = frames
        self._frame_shape = frame_shape
        self._flat = flat  # whether to give each frame as one axis

    @property
    def shape(self) -> tuple[int, ...]:
        if self._flat:
            return self._frames.count, math.prod(self._frame_shape)
        return self._frames.count, *self._frame_shape

    def load(self, dtype: DTypeLike | None) -> np.ndarray:
        steps = self._frames.steps
        values = None
        start = 0
        for name in self._frames.lengths:
            for batch in _batches(self._frames.folder, name, self.name, self._frame_shape):
                if values is None:
                    values = np.empty((len(steps), batch.shape[1]), dtype or batch.dtype)
                values[steps[start : start + len(batch)]] = batch
                start += len(batch)
        assert values is not None
        return values.reshape(self.shape)

    def place(self, index: list[int]) -> str:
        row = int(np.argmax(self._frames.steps == index[0]))
        return f"{self._frames.place(row)}: {self.name}{index[1:] or ''}"


def read_integers(folder: Path, name: str, column: str) -> np.ndarray:
    """Returns a column of one file that has a whole number in each row."""
    parts = [np.zeros(0, np.int64)]
    for batch in _batches(folder, name, column, (1,)):
        if not (np.isfinite(batch).all() and (batch == batch.round()).all()):
            raise UsageError(f"{name}: {column} holds other values than whole numbers")
        parts.append(batch.ravel().astype(np.int64))
    return np.concatenate(parts)


@contextlib.contextmanager
def _opened(folder: Path, name: str) -> Iterator[pq.ParquetFile]:
    path = folder / name
    if not path.is_file():
        raise UsageError(f"{name} is no file; it may be a link to one that is missing")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise UsageError(f"{name} is a Git LFS pointer; fetch the data with: git lfs pull")
    try:
        with pq.ParquetFile(path) as parquet:
            yield parquet
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, MemoryError):
            raise
        raise UsageError(f"{name} is cut short or is not Parquet: {brief(error)}") from None


def _batches(folder: Path, name: str, column: str, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yields a column of one file, some rows at a time, as [row, value]."""
    rows = max(_BATCH_VALUES // math.prod(shape), 1)
    start = 0
    with _opened(folder, name) as file:
        if column not in file.schema_arrow.names:
            raise UsageError(f"{name} has no column {column}")
        for batch in file.iter_batches(rows, columns=[column], use_threads=False):
            try:
                yield _numbers(batch.column(0), shape)
            except _BadRow as bad:
                raise UsageError(f"{name}, row {start + bad.row}: {column} {bad}") from None
            start += len(batch)
        if start != file.metadata.num_rows:
            raise UsageError(
                f"{name} declares {file.metadata.num_rows:,} rows, but {column} has {start:,}"
            )


class _BadRow(Exception):
    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def _numbers(array: pa.Array, shape: tuple[int, ...]) -> np.ndarray:
    """Returns [row, value] from rows that are numbers, lists, or lists of lists."""
    rows = len(array)
    size = math.prod(shape)
    stated = f"meta/info.json gives it the shape {list(shape)}"
    # Hugging Face's Array2D and the like have a type of their own once `datasets` is imported.
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    per_row = 1  # how many entries of `array` make one row
    axes = list(shape)
    while True:
        if array.null_count:
            first = int(array.is_null().to_numpy(zero_copy_only=False).argmax())
            raise _BadRow(first // per_row, "has a null; expected numbers")
        if not isinstance(array.type, _LISTS):
            break
        # The innermost lists hold all the axes that are left, so a matrix may be stored flat.
        is_innermost = not isinstance(array.type.value_type, _LISTS)
        expected = size // per_row if is_innermost or not axes else axes.pop(0)
        lengths = pc.call_function("list_value_length", [array]).to_numpy()
        if (lengths != expected).any():
            first = int(np.argmax(lengths != expected))
            raise _BadRow(first // per_row, f"has a list of {lengths[first]} values, but {stated}")
        array = array.flatten()
        per_row *= expected
    kind = array.type
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        raise _BadRow(0, f"holds {kind!s:.60}; expected numbers")
    if per_row != size:
        raise _BadRow(0, f"is a single number, but {stated}")
    return array.to_numpy(zero_copy_only=False).reshape(rows, size)
