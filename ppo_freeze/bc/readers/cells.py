"""One column of a CSV file, from text to numbers."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppo_freeze.config.kinds import shown

_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")


class Cells:
    """Takes a column's cells a block at a time.

    What is wrong with them is kept, not raised, since most text is in columns that nobody reads.

    Attributes:
        problem: the first cell that is no number, with its place.
        marks: for `.` and `,`, the first cell that has it, with its place.
        decimal_comma: whether some comma can't be a thousands separator.
    """

    def __init__(self, title: str, dtype: Any, labels: bool = False) -> None:
        self.title, self._dtype, self._are_labels = title, dtype, labels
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
        if self._are_labels:
            values: Any = [self._label(cell.strip()) for cell in cells]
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

    def _numbers(self, cells: Sequence[str], lines: Sequence[int]) -> Any:
        text = "".join(cells)
        for mark in ".,":
            if mark in text and mark not in self.marks:
                row = next(row for row, cell in enumerate(cells) if mark in cell)
                self.marks[mark] = f"{self.place(lines[row])} is {shown(cells[row][:40])}"
        if "," in text:
            self.decimal_comma = self.decimal_comma or any(
                "," in cell and not _THOUSANDS.fullmatch(cell) for cell in cells
            )
        try:
            return np.array([x.replace(",", ".") for x in cells] if "," in text else cells, float)
        except ValueError:
            return [_number(cell) for cell in cells]


def _number(cell: str) -> float | None:
    text = cell.strip().lower().replace(",", ".").replace("\N{MINUS SIGN}", "-")
    try:
        return _WORDS[text] if text in _WORDS else float(text)
    except ValueError:
        return None
