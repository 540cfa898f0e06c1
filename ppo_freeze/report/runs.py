"""Reading a run folder, finished or not, of PPO or of cloning."""

import dataclasses
import itertools
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ppo_freeze.errors import UsageError, brief, suggestion, warn
from ppo_freeze.report.records import Records
from ppo_freeze.store.config_file import CONFIG
from ppo_freeze.store.run_folder import METRICS

STEPS, EPOCH = "env_steps", "epoch"  # what the rows of PPO and of cloning are keyed by
EVALUATION, TRAINING = "eval/episode_reward", "episode/sum_reward"
_ROWS_AT_ONCE = 5000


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
    rows, tables = _rows(path / METRICS), []
    while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        table = pd.DataFrame(chunk, columns=None if keys is None else [STEPS, EPOCH, *keys])
        tables.append(table.apply(pd.to_numeric, errors="coerce").astype(float))
    table = pd.concat(tables).dropna(axis=1, how="all") if tables else pd.DataFrame()
    clock = EPOCH if "demos" in records.config or (EPOCH in table and STEPS not in table) else STEPS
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
    hint = f" For the runs in it, give {path / '*'}" if inside else ""
    hint = hint or (f" It lies in the run {around}" if around else "")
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
