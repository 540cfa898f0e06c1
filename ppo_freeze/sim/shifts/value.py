"""A shift as a value, and reading one from text such as `strength:hip_1+ankle_1=0.2`."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from ppo_freeze.config import kinds
from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.sim.shifts.kinds import KINDS, Kind

_MOST_SHOWN = 8


@dataclasses.dataclass(frozen=True)
class Shift:
    """A kind, its targets, and an amount.

    The amount is fixed if there is one value, a schedule if there are `steps`, and else a range
    that each episode draws from.
    """

    kind: str
    targets: str  # names, globs or indices, joined by +. Empty for all
    values: tuple[float, ...]
    steps: tuple[int, ...] = ()
    each: bool = False  # whether every target draws an amount of its own from the range
    unshifted: tuple[float, float] | None = None  # its range in unshifted envs, if they have it too

    @property
    def row(self) -> Kind:
        """Its kind's row in the table of kinds."""
        return KINDS[self.kind]

    @property
    def name(self) -> str:
        return f"{self.kind}:{self.targets}" if self.targets else self.kind

    @property
    def is_range(self) -> bool:
        return len(self.values) == 2 and not self.steps

    @property
    def most(self) -> float:
        """Its largest amount, at any step and in any env."""
        return max(*self.values, *(self.unshifted or self.values))

    def unshifted_bounds(self) -> tuple[float, float]:
        return self.unshifted or (self.row.neutral, self.row.neutral)

    def bounds(self, step: float) -> tuple[float, float]:
        """Returns the lowest and the highest amount for an episode at this step of the run."""
        if not self.steps:
            return min(self.values), max(self.values)
        value = float(np.interp(step, self.steps, self.values))
        if self.row.whole:
            value = round(value)
        return value, value

    def __str__(self) -> str:
        points = [f"{value:g}" for value in self.values]
        if self.steps:
            points = [f"{point}@{step}" for point, step in zip(points, self.steps, strict=True)]
        return f"{self.name}={'..'.join(points)}"


def in_words(shifts: Sequence[Shift]) -> str:
    """Returns a list of shifts for a label. Over eight of one kind are only counted."""
    counts = collections.Counter(shift.kind for shift in shifts)
    words: list[str] = []
    for shift in shifts:
        counted = f"{shift.kind} ({counts[shift.kind]} entries)"
        if counts[shift.kind] <= _MOST_SHOWN:
            words.append(str(shift))
        elif counted not in words:
            words.append(counted)
    return ",".join(words)


def read_shifts(text: str | None) -> list[Shift]:
    """Returns each shift of a list."""
    if not text:
        return []
    try:
        return [read_shift(entry) for entry in kinds.listed(kinds.text)(text)]
    except UsageError as error:
        raise UsageError(f"`env_shift`: {error}") from None


def read_shift(entry: str) -> Shift:
    """Returns `KIND[:TARGETS]=AMOUNT`, with an amount like `0.2`, `0.2..1` or `1@0..0.2@1M`."""
    head, equals, amount = entry.partition("=")
    kind, _, targets = (part.strip() for part in head.partition(":"))
    if kind not in KINDS:
        raise UsageError(unknown("shift", kind, KINDS))
    row = KINDS[kind]
    if not equals:
        raise UsageError(f"expected KIND=VALUE or KIND:TARGET=VALUE, got {entry!r}")
    if head.strip().endswith(":"):
        raise UsageError(f"{entry!r} names no target. For all of them, leave out the colon")
    if row.is_factor and amount.strip().startswith(("+", "-")):
        hint = f". {row.sign_hint}" if row.sign_hint else ""
        raise UsageError(
            f"{entry!r} has a sign, but a shift multiplies: 1.5 is half as much again{hint}"
        )
    if targets and not row.part:
        raise UsageError(f"{kind} applies to the whole env and takes no target, got {entry!r}")
    if row.part and row.needs_targets and not targets:
        raise UsageError(f"{entry!r} names no {row.part.noun}, as in {kind}:NAME={amount.strip()}")
    parts = [part.strip() for part in amount.split("..")]
    if "@" in amount:
        points = kinds.scheduled(row.amount)(",".join(part or "?" for part in parts))
        steps, values = zip(*points, strict=True)
        return Shift(kind, targets, values, steps)
    if len(parts) > 2 or not all(parts) or "..." in amount:
        raise UsageError(f"expected a number, LOW..HIGH or VALUE@STEP..VALUE@STEP, got {entry!r}")
    return Shift(kind, targets, tuple(map(row.amount, parts)))
