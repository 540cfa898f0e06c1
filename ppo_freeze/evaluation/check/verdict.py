"""From pairs of episodes to the check's rows, and from those to one verdict."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from ppo_freeze.evaluation.check.measures import FALLS, NOT_FINITE, Measure

_CHANCE = 0.05  # that any row of a table is marked though the two policies are equally good
_SUSPECT = 0.07  # a chance that 5 more falls, and none fewer, are below
# A repair has fallen short if, beside the base without the shift, it has:
_FAR_COUNT = 0.15  # so many more falls or failures, as a share of the episodes
_FAR_ERROR = 2.5  # so many times the error
_FAR_RETURN = 0.25  # or a return that is lower by this share


@dataclasses.dataclass(frozen=True)
class Row:
    """One measure under one condition. The arrays have an entry for each pair of episodes."""

    condition: str
    measure: Measure
    base: np.ndarray
    tuned: np.ndarray
    result: str | None = None  # better, worse or same; None if it isn't judged

    @property
    def gains(self) -> np.ndarray:
        """By how much the tuned policy is better, in each pair."""
        return self.tuned - self.base if self.measure.higher_is_better else self.base - self.tuned

    @property
    def matters(self) -> bool:
        least = max(self.measure.least, self.measure.share * abs(self.base.mean()))
        return bool(abs(self.gains.mean()) > least)

    @property
    def chance(self) -> float:
        """How likely such a difference is between equals: by a sign test, or a paired t-test."""
        gains = self.gains
        if len(gains) < 2 or not gains.any():
            return 1.0
        if self.measure.is_count:
            wins, losses = int(np.sum(gains > 0)), int(np.sum(gains < 0))
            return float(2 * special.bdtr(min(wins, losses), wins + losses, 0.5))
        error = standard_error(gains)
        if not error:
            return 0.0
        return float(2 * special.stdtr(len(gains) - 1, -abs(gains.mean()) / error))

    @property
    def is_suspect(self) -> bool:
        """Whether it looks worse, on too few episodes to be marked so."""
        looks_worse = self.matters and self.gains.mean() < 0 and self.chance < _SUSPECT
        return self.result == "same" and bool(looks_worse)

    def record(self) -> dict[str, Any]:
        """Returns the row as summary.json holds it."""
        record: dict[str, Any] = {"condition": self.condition, "measure": self.measure.name}
        for name, values in (("base", self.base), ("tuned", self.tuned)):
            record |= {name: float(values.mean()), f"{name}_error": standard_error(values)}
        kind = {"episodes": len(self.base), "is_share": self.measure.is_count}
        return record | kind | {"result": self.result}


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / len(values) ** 0.5) if len(values) > 1 else 0.0


def judged(rows: Sequence[Row]) -> list[Row]:
    """Returns the rows with their results.

    Where one policy falls more often, its episodes are shorter, and so may look calmer. If that is
    the tuned one, no row of the condition is then better. If it is the base, no row on how the
    robot goes about its task is worse.
    """
    level = _CHANCE / max(sum(row.measure.is_judged for row in rows), 1)
    results = []
    by_falls: dict[str, str] = {}
    for row in rows:
        result = "same" if row.measure.is_judged else None
        if result and row.matters and row.chance < level:
            result = "better" if row.gains.mean() > 0 else "worse"
            if row.measure in (NOT_FINITE, FALLS):
                by_falls.setdefault(row.condition, result)
            is_against_falls = result != by_falls.get(row.condition, result)
            if is_against_falls and (result == "better" or not row.measure.of_the_task):
                result = None
        results.append(dataclasses.replace(row, result=result))
    return results


def verdict_of(rows: Sequence[Row], job: str) -> str:
    """Returns the verdict. Of the `job`'s rows on the task, the first that differs decides it."""
    at_the_job = [row.result for row in rows if row.condition == job and row.measure.of_the_task]
    differences = [result for result in at_the_job if result in ("better", "worse")]
    is_worse_anywhere = any(row.result == "worse" for row in rows)
    if differences[:1] == ["better"]:
        return "mixed" if is_worse_anywhere else "better"
    return "worse" if is_worse_anywhere else "same"


def shortfall(rows: Sequence[Row], job: str, healthy: str) -> tuple[Row, Row] | None:
    """Returns the first row of the job that is far from the base's when `healthy`, and that one."""
    goals = {row.measure.name: row for row in rows if row.condition == healthy}
    for row in rows:
        measure, goal = row.measure, goals.get(row.measure.name)
        if not (goal and row.condition == job and measure.is_judged and measure.of_the_task):
            continue
        aim = goal.base.mean()
        gap = aim - row.tuned.mean() if measure.higher_is_better else row.tuned.mean() - aim
        if measure.is_count:
            allowed = _FAR_COUNT
        else:
            allowed = abs(aim) * (_FAR_RETURN if measure.higher_is_better else _FAR_ERROR - 1)
        if gap > allowed:
            return row, goal
    return None
