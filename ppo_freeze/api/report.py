"""`report_runs`: the command `report`."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from ppo_freeze.api.command import FileResult, command
from ppo_freeze.config.commands import Reporting
from ppo_freeze.console import Console
from ppo_freeze.errors import UsageError
from ppo_freeze.report import MARK
from ppo_freeze.report.page import page
from ppo_freeze.report.runs import read_run
from ppo_freeze.store.config_file import seed_folders
from ppo_freeze.store.files import check_destination, write_whole


@dataclasses.dataclass(frozen=True, repr=False)
class Report(FileResult):
    """A page of plots, and how many runs it shows."""

    path: Path
    runs: int

    def show(self, console: Console) -> None:
        console.say(f"{self.path}: {self.runs} {'run' if self.runs == 1 else 'runs'}")


@command
def report_runs(run: Any, out: Any = "report.html") -> Report:
    """Plots and compares one run or a list of them in an HTML file, as `ppo-freeze report` does.

    It takes the folders of `train` and `bc`, and imports no code that they name. The result has the
    file's `path`, which may replace an earlier report and nothing else.

    A dashed line is the base's return. The table, that line and a run's summary are deterministic,
    while training episodes are stochastic, as are evaluations without `deterministic_eval`. Long
    curves are averaged down to 400 points.
    """
    options = Reporting(run, out)
    path = Path(options.out).expanduser()
    if not options.run:
        raise UsageError("`run`: there is no run to report")
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"`out`: expected a name that ends in .html, got {options.out!r}")
    if os.path.lexists(path) and not _is_report(path):
        raise UsageError(f"`out`: {path} exists and is no report; name a new file")
    check_destination(path, "out", may_exist=True)
    folders = {}
    for name in options.run:
        given = Path(name).expanduser()
        for folder in seed_folders(given) or [given]:
            folders[os.path.realpath(folder)] = folder
    write_whole(path, page([read_run(folder) for folder in folders.values()]).encode())
    return Report(path, len(folders))


def _is_report(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.read(1024)
