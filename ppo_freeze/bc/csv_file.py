"""CSV, as programs and spreadsheets save it. The columns `obs_0, obs_1, ...` become `obs`."""

import collections
import contextlib
import csv
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
from numpy.typing import DTypeLike

from ppo_freeze.bc.columns import ACTIONS, EPISODES, OBSERVATIONS, Column, Columns, check_size
from ppo_freeze.config.kinds import shown
from ppo_freeze.errors import UsageError

Score = Callable[[list[str]], tuple[int, ...]]  # of a line's cells. All zeros if it is no header

_DELIMITERS = ",;\t|"
# The header is looked for within both of these.
_HEAD_LINES = 100
_HEAD_CHARACTERS = 2**22
_BLOCK_CELLS = 2**15  # held as text at one time
_PLURALS = {"terminal": "terminals", "timeout": "timeouts"}
_SUMMARY = re.compile(r"\s*((grand )?totals?|sum|average|mean):?\s*", re.IGNORECASE)
_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")


@contextlib.contextmanager
def open_csv(path: Path) -> Iterator[Columns]:
    """Opens the file, but reads only its header until a column is asked for."""
    with _opened(path, _known_titles, "obs_0,obs_1,action_0", blank=None) as table:
        yield {name: _Numbered(name, table) for name in table.groups}


@contextlib.contextmanager
def open_titled(path: Path, score: Score, example: str) -> Iterator[list[Column]]:
    """Opens any table. Each column has its own title as its name, and an empty cell is NaN.

    The header is the line whose titles have the highest `score`, as those of `example` would.
    """
    with _opened(path, score, example, blank=np.nan) as table:
        yield [_Titled(cells, table) for group in table.groups.values() for _, cells in group]


@contextlib.contextmanager
def _opened(path: Path, score: Score, example: str, blank: float | None) -> Iterator["_Table"]:
    check_size(path.stat().st_size)
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield _Table(file, _find_header(file.read(_HEAD_CHARACTERS), score, example), blank)
    except UnicodeDecodeError:
        raise UsageError(
            "it is neither npz, HDF5 nor text in UTF-8. From a spreadsheet, save it as CSV UTF-8"
        ) from None


class _Header(NamedTuple):
    titles: list[str]
    delimiter: str
    line: int


def _parse_title(title: str) -> tuple[str, int | None]:
    """Returns a name and its number: `Obs 10`, `obs_10` and `obs[10]` are all ("obs", 10)."""
    name = re.sub(r"[\s_.\-\[\]]+", "_", title.lower().lstrip("# ")).strip("_")
    if found := re.fullmatch(r"(.*?[^\d_])_?(\d{1,9})", name):
        return found[1], int(found[2])
    return _PLURALS.get(name, name), None


def _known_titles(titles: list[str]) -> tuple[int, int]:
    """Returns how many are of observations and actions: those with a number, and all."""
    names = map(_parse_title, titles)
    known = [number for name, number in names if name in OBSERVATIONS + ACTIONS]
    return len(known) - known.count(None), len(known)


def _find_header(head: str, score: Score, example: str) -> _Header:
    """Returns the line and the delimiter that give the titles with the highest score."""
    if not head.strip():
        raise UsageError("it is empty")
    candidates = []
    for delimiter in _DELIMITERS:
        rows = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
        with contextlib.suppress(csv.Error):  # the wrong delimiter can make a field too long
            for row in itertools.islice(rows, _HEAD_LINES):
                candidates.append(_Header([x.strip() for x in row], delimiter, rows.line_num))
    best = max(candidates, key=lambda header: score(header.titles), default=None)
    if not (best and any(score(best.titles))):
        raise UsageError(
            f"none of its first {_HEAD_LINES} lines is a header like {example}, with "
            f"commas, semicolons or tabs between the names. It begins {head[:60]!r}"
        )
    return best


class _Cells:
    """Takes a column's cells a block at a time.

    What is wrong with them is kept, not raised, since most text is in columns that nobody reads.

    Attributes:
        problem: the first cell that is no number, with its place.
        marks: for `.` and `,`, the first cell that has it, with its place.
        decimal_comma: whether some comma can't be a thousands separator.
    """

    def __init__(self, title: str, dtype: type, labels: bool, blank: float | None) -> None:
        self.title = title
        self._dtype = dtype
        self._are_labels = labels
        self._blank = blank  # what an empty cell stands for, if it is allowed
        self.blocks: list[np.ndarray] = []
        self.problem = ""
        self.marks: dict[str, str] = {}
        self.decimal_comma = False
        self._labels: dict[str, int] = {}

    def place(self, line: int) -> str:
        """Returns a cell's place, for a message."""
        return f"line {line}, column {self.title}"

    def add(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        """Appends a block. `lines` has each cell's line in the file."""
        if self.problem:
            return
        values: np.ndarray | list[float | None]
        if self._are_labels:
            values = [self._label(cell.strip()) for cell in cells]
        else:
            values = self._numbers(cells, lines)
        if isinstance(values, list) and None in values:
            row = values.index(None)
            found = shown(cells[row][:40]) if cells[row].strip() else "empty"
            self.problem = f"{self.place(lines[row])} is {found}; expected a plain number"
        else:
            with np.errstate(over="ignore"):
                self.blocks.append(np.asarray(values, self._dtype))

    def _label(self, cell: str) -> int | None:
        return self._labels.setdefault(cell, len(self._labels)) if cell else None

    def _numbers(
        self, cells: Sequence[str], lines: Sequence[int]
    ) -> np.ndarray | list[float | None]:
        """Returns the cells as numbers, with None for any that is no number."""
        text = "".join(cells)
        for mark in ".,":
            if mark in text and mark not in self.marks:
                row = next(row for row, cell in enumerate(cells) if mark in cell)
                self.marks[mark] = f"{self.place(lines[row])} is {shown(cells[row][:40])}"
        if "," in text:
            if not self.decimal_comma:
                self.decimal_comma = any("," in x and not _THOUSANDS.fullmatch(x) for x in cells)
            cells = [cell.replace(",", ".") for cell in cells]
        try:
            return np.array(cells, float)
        except ValueError:
            return [_number(cell) if cell.strip() else self._blank for cell in cells]


def _number(cell: str) -> float | None:
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    try:
        return _WORDS[text] if text in _WORDS else float(text)
    except ValueError:
        return None


class _Table:
    """All columns are parsed in one pass, when the first is needed."""

    def __init__(self, file: TextIO, header: _Header, blank: float | None) -> None:
        self._file = file
        self.header = header
        self._blank = blank
        self._marks: dict[str, str] = {}
        self._cells: dict[int, _Cells] = {}  # by position in a row
        self.groups: dict[str, list[tuple[int | None, _Cells]]] = {}
        for position, title in enumerate(header.titles):
            name, number = _parse_title(title)
            if name:  # an index column often has none
                dtype = float if number is None else np.float32
                self._cells[position] = _Cells(title, dtype, name in EPISODES, blank)
                self.groups.setdefault(name, []).append((number, self._cells[position]))

    @functools.cached_property
    def lines(self) -> np.ndarray:
        """Returns each step's line in the file."""
        numbers = [np.zeros(0, int)]
        rows = self._rows()
        block_size = 64 + _BLOCK_CELLS // len(self.header.titles)
        while block := list(itertools.islice(rows, block_size)):
            lines, texts = zip(*block, strict=True)
            columns = list(zip(*texts, strict=False))
            for position, cells in self._cells.items():
                cells.add(columns[position], lines)
            numbers.append(np.array(lines))
        return np.concatenate(numbers)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        titles, delimiter, above = self.header
        self._file.seek(0)
        text = itertools.islice(self._file, above, None)
        rows = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
        named = max(self._cells) + 1
        width = 0  # of the first row
        line = above + 1
        last: collections.deque[tuple[int, list[str]]] = collections.deque(maxlen=2)
        try:
            for row in rows:
                if any(map(str.strip, row)):
                    # The header alone, or all the rows alike, may end in spare delimiters.
                    if not width:
                        width = len(titles) if len(row) < named else len(row)
                    if self._blank is not None and len(row) < named and not next(text, ""):
                        break  # a log's last line, cut off when its program was stopped
                    if len(row) not in (width, len(titles)) or any(row[len(titles) :]):
                        raise UsageError(self._ragged(line, row))
                    last.append((line, row))
                    yield line, row
                line = above + rows.line_num + 1
        except csv.Error as error:
            raise UsageError(f"line {line}: {error}; is a quote left open?") from None
        words = [list(filter(_SUMMARY.fullmatch, row)) for _, row in last]
        if words and words[-1] and not words[0]:
            raise UsageError(
                f"line {last[-1][0]} is a row of {words[-1][0]!r}, not a step; drop it"
            )

    def _ragged(self, line: int, row: list[str]) -> str:
        titles = self.header.titles
        message = f"line {line} has {len(row)} cells, and the header has {len(titles)}"
        if len(row) < len(titles):
            return f"{message}: it ends before column {titles[len(row)] or len(row) + 1}"
        message += f": it goes past column {titles[-1]}"
        if self.header.delimiter == ",":
            message += ". Decimal commas need quotes, or semicolons between the cells"
        return message

    def check(self, cells: _Cells) -> None:
        """Refuses what is no number, and commas that could mean either decimals or thousands."""
        if cells.problem:
            raise UsageError(cells.problem)
        self._marks = cells.marks | self._marks
        fix = "Save it with decimal points and no thousands separators"
        if len(self._marks) > 1:
            raise UsageError(
                f"{self._marks[',']} but {self._marks['.']}, so the decimal mark is unclear. {fix}"
            )
        if "," in cells.marks and not any(
            other.decimal_comma and not other.problem for other in self._cells.values()
        ):
            raise UsageError(f"{cells.marks[',']}, which may be decimals or thousands. {fix}")


class _Titled(Column):
    """One column, by the title that it has in the file."""

    def __init__(self, cells: _Cells, table: _Table) -> None:
        super().__init__(cells.title)
        self._cells, self._table = cells, table

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self._table.lines),)

    def load(self, dtype: DTypeLike | None) -> np.ndarray:
        values = np.empty(self.shape, dtype)
        self._table.check(self._cells)
        if len(values):
            values[:] = np.concatenate(self._cells.blocks)
        return values

    def place(self, index: list[int]) -> str:
        return self._cells.place(self._table.lines[index[0]])


class _Numbered(Column):
    """The columns `NAME_0, NAME_1, ...`, or the one column `NAME`."""

    def __init__(self, name: str, table: _Table) -> None:
        super().__init__(name)
        self._table = table

    @functools.cached_property
    def _parts(self) -> list[_Cells]:
        where = f"line {self._table.header.line}"
        parts: dict[int, _Cells] = {}
        for number, cells in self._table.groups[self.name]:
            first = parts.setdefault(number or 0, cells)
            if first is not cells:
                raise UsageError(f"{where} has both {first.title} and {cells.title}; keep one")
        if gaps := set(range(len(parts))) - parts.keys():
            raise UsageError(
                f"{where} has {parts[max(parts)].title} but no {self.name}_{min(gaps)}; "
                "columns are numbered from 0, without gaps"
            )
        # A last column with a slip in its name leaves no gap.
        following = re.compile(rf"{re.escape(self.name)}[\W_]*{len(parts)}\D", re.IGNORECASE)
        for title in self._table.header.titles:
            if following.match(title):
                raise UsageError(
                    f"{where} has {title!r}; name it {self.name}_{len(parts)}, or drop it"
                )
        return [parts[number] for number in range(len(parts))]

    @property
    def shape(self) -> tuple[int, ...]:
        width = len(self._parts)  # first, so that a bad header is refused at once
        return len(self._table.lines), width

    def load(self, dtype: DTypeLike | None) -> np.ndarray:
        values = np.empty(self.shape, dtype)
        for number, cells in enumerate(self._parts):
            self._table.check(cells)
            values[:, number] = np.concatenate(cells.blocks)
        return values

    def place(self, index: list[int]) -> str:
        return self._parts[index[1]].place(self._table.lines[index[0]])
