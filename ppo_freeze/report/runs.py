"""Reading run folders, finished or not, of PPO or of cloning.

Runs that differ only in their seed make one named group, with a mean and a band.
"""

import dataclasses
import itertools
import json
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ppo_freeze.errors import UsageError, brief, suggestion, warn
from ppo_freeze.report.records import Records
from ppo_freeze.store.config_file import CONFIG
from ppo_freeze.store.run_folder import METRICS

STEPS, EPOCH = "env_steps", "epoch"  # what the rows of PPO and of cloning are keyed by
EVALUATION = "eval/episode_reward"
TRAINING = "episode/sum_reward"
_ROWS_AT_ONCE = 5000
MAX_POINTS = 400
_OWN = ("seed", "save_checkpoint_path")  # what each run of a sweep has for itself


@dataclasses.dataclass(frozen=True)
class Run:
    records: Records
    metrics: pd.DataFrame  # a column for each key, by step or epoch; NaN where a row has none

    @property
    def clock(self) -> str:
        return str(self.metrics.index.name)

    def series(self, key: str) -> pd.Series:
        """Returns the finite values of a key, which may be none."""
        return self.metrics[key].dropna() if key in self.metrics else pd.Series(dtype=float)

    @property
    def initial_return(self) -> float | None:
        """The deterministic return before the first update, if it was measured."""
        known = self.records.summary or self.records.resume.get("history", {})
        value = known.get("initial_return")
        return value if isinstance(value, int | float) and np.isfinite(value) else None


def read_run(path: Path, keys: Collection[str] | None = None) -> Run:
    """Returns the run in a folder, with all of its metrics or only those under `keys`."""
    _check_folder(path)
    records = Records(path)
    rows = _rows(path / METRICS)
    columns = None if keys is None else [STEPS, EPOCH, *keys]
    tables = []
    while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        table = pd.DataFrame(chunk, columns=columns)
        tables.append(table.apply(pd.to_numeric, errors="coerce").astype(float))
    table = pd.concat(tables).dropna(axis=1, how="all") if tables else pd.DataFrame()
    is_cloning = "demos" in records.config or (EPOCH in table and STEPS not in table)
    clock = EPOCH if is_cloning else STEPS
    if clock not in table:
        return Run(records, pd.DataFrame(index=pd.Index([], float, name=clock)))
    return Run(records, table.where(np.isfinite(table)).groupby(clock).last())


def _check_folder(path: Path) -> None:
    def is_run(folder: Path) -> bool:
        return any(folder.glob(METRICS)) or any(folder.glob(CONFIG))

    try:
        if not path.exists():
            near = suggestion(path.name, [each.name for each in path.parent.glob("*")])
            raise UsageError(f"there is no folder {str(path)!r}.{near}")
        if is_run(path):
            return
        if path.is_dir():
            os.listdir(path)  # raises for a folder that can't be entered, as `glob` doesn't
        around = next(filter(is_run, path.absolute().parents[:3]), None)
        inside = any(map(is_run, path.glob("*")))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    hint = ""
    if inside:
        hint = f" For the runs in it, give {path / '*'}"
    elif around:
        hint = f" It lies in the run {around}"
    cause = "it is a file" if path.is_file() else f"it has no {METRICS}"
    raise UsageError(f"{path} is no run folder: {cause}.{hint}")


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    """Reads the rows, and warns of damaged ones. A last line with no end is still being written."""
    damaged = []
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = json.loads(line)
                except ValueError:
                    row = None
                if isinstance(row, dict):
                    yield row
                elif line.endswith(b"\n") and line.strip():
                    damaged.append(number)
    except FileNotFoundError:  # the run has yet to log its first row
        return
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or brief(error)}") from None
    if damaged:
        warn(f"{path}: left out {len(damaged):,} damaged lines; the first is line {damaged[0]}")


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
        """Returns the `mean`, `low` and `high` of a key, over the runs that got to each step.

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
    alike: dict[str | int, list[int]] = {}
    for index, run in enumerate(runs):
        if "seed" in run.records.config:
            settings = json.dumps(_settings(run), sort_keys=True, default=str)
            alike.setdefault(settings, []).append(index)
        else:
            alike[index] = [index]
    parts: list[list[int]] = []
    for members in alike.values():
        seeds = {str(runs[index].records.config.get("seed")) for index in members}
        if len(seeds) == len(members):
            parts.append(members)
        else:  # a seed that comes twice means that something else differs, which no config records
            parts += [[index] for index in members]
    names = _short_names([run.records.path for run in runs])
    groups = []
    for colour, part in enumerate(sorted(parts)):
        name = _joint_name([names[index] for index in part])
        groups.append(Group(name, [runs[index] for index in part], colour))
    return groups


def _short_names(paths: Sequence[Path]) -> list[str]:
    """Returns each folder's name, with as many of its parents as tell it from the others."""
    whole = [Path(os.path.abspath(path)).parts for path in paths]

    def shortest(parts: tuple[str, ...]) -> str:
        for depth in range(1, len(parts)):
            ends = [each[-depth:] for each in whole]
            if ends.count(parts[-depth:]) == 1:
                return str(Path(*parts[-depth:]))
        return str(Path(*parts))

    return [shortest(parts) for parts in whole]


def _settings(run: Run) -> dict[str, Any]:
    return {name: x for name, x in run.records.config.items() if name not in _OWN}


def _joint_name(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    between = ", " if len(names) == 2 else " … "
    return f"{names[0]}{between}{names[-1]} ({len(names)} seeds)"
