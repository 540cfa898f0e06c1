"""Runs that differ only in their seed, as one named group with a mean and a band."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ppo_freeze.report.runs import Run

MAX_POINTS = 400
_OWN = ("seed", "save_checkpoint_path")  # what each run of a sweep has for itself


@dataclasses.dataclass(frozen=True)
class Group:
    name: str
    runs: list[Run]
    colour: int = 0

    @property
    def clock(self) -> str:
        return self.runs[0].clock

    @property
    def settings(self) -> dict[str, Any]:
        return _settings(self.runs[0])

    @property
    def base_return(self) -> float | None:
        """The mean return of the pretrained weights that the runs started from, if they did."""
        returns = [run.initial_return for run in self.runs if run.records.pretrained]
        known = [each for each in returns if each is not None]
        return float(np.mean(known)) if known else None

    def keys_under(self, prefix: str) -> list[str]:
        return sorted({key for run in self.runs for key in run.metrics if key.startswith(prefix)})

    def band(self, key: str) -> pd.DataFrame:
        """Returns the `mean`, `low` and `high` of a key at each step, over the runs that got that
        far.

        It has at most `MAX_POINTS` rows, each the average of neighbouring steps.
        """
        table = pd.concat([run.series(key) for run in self.runs], axis=1, ignore_index=True)
        if len(self.runs) > 1 and len(table):  # episodes end at other steps under another seed
            table = table.sort_index().interpolate("index", limit_area="inside")
        columns = {"mean": table.mean(axis=1), "low": table.min(axis=1), "high": table.max(axis=1)}
        band = pd.DataFrame({"step": table.index, **columns})
        if len(band) > MAX_POINTS:
            band = band.groupby(np.arange(len(band)) * MAX_POINTS // len(band)).mean()
        return band.set_index("step")


def grouped(runs: Sequence[Run]) -> list[Group]:
    """Returns the runs' groups, in the order given."""
    names = short_names([run.records.path for run in runs])
    alike: dict[Any, list[int]] = {}
    for index, run in enumerate(runs):
        settings = json.dumps(_settings(run), sort_keys=True, default=str)
        alike.setdefault(settings if "seed" in run.records.config else index, []).append(index)
    parts: list[list[int]] = []
    for members in alike.values():
        # A seed that comes twice means that something else differs, which no config records.
        seeds = {str(runs[index].records.config.get("seed")) for index in members}
        parts += [members] if len(seeds) == len(members) else [[index] for index in members]
    return [
        Group(_joint_name([names[i] for i in part]), [runs[i] for i in part], colour)
        for colour, part in enumerate(sorted(parts))
    ]


def short_names(paths: Sequence[Path]) -> list[str]:
    """Returns each folder's name, with as many of its parents as tell it from the others."""
    whole = [Path(os.path.abspath(path)).parts for path in paths]

    def shortest(parts: tuple[str, ...]) -> str:
        ends = (parts[-depth:] for depth in range(1, len(parts)))
        alone = (end for end in ends if sum(each[-len(end) :] == end for each in whole) == 1)
        return str(Path(*next(alone, parts)))

    return [shortest(parts) for parts in whole]


def _settings(run: Run) -> dict[str, Any]:
    return {name: x for name, x in run.records.config.items() if name not in _OWN}


def _joint_name(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"{names[0]}{', ' if len(names) == 2 else ' … '}{names[-1]} ({len(names)} seeds)"
