"""Plots and compares runs, in one HTML file that works offline.

Runs that differ only in their seed are drawn as a mean with a band.
"""

import dataclasses
import os
from pathlib import Path
from typing import Any

from ppo_freeze.config import kinds
from ppo_freeze.config.options import Options, option
from ppo_freeze.console import Console
from ppo_freeze.errors import UsageError
from ppo_freeze.imports import quietly
from ppo_freeze.report import MARK
from ppo_freeze.store.config_file import seed_folders
from ppo_freeze.store.files import check_destination, write_whole


@dataclasses.dataclass(frozen=True)
class Reporting(Options):
    """The report"""

    run: tuple[str, ...] = option((), kinds.repeated, "run folders of train or bc, finished or not")
    out: str = option("report.html", kinds.text, "a new HTML file, or a report to replace")


GROUPS = [Reporting]


def run(flags: dict[str, Any]) -> None:
    options = Reporting.pick(flags)
    out = Path(options.out).expanduser()
    if out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"`out`: expected a name that ends in .html, got {options.out!r}")
    if os.path.lexists(out) and not _is_report(out):
        raise UsageError(f"`out`: {out} exists and is no report; name a new file")
    check_destination(out, "out", may_exist=True)
    with quietly():
        from ppo_freeze.report.page import page
        from ppo_freeze.report.runs import read_run

    given = [Path(each).expanduser() for each in options.run]
    paths = [each for path in given for each in seed_folders(path) or [path]]
    runs = [read_run(path) for path in {os.path.realpath(each): each for each in paths}.values()]
    write_whole(out, page(runs).encode())
    Console().say(f"{out}: {len(runs)} run{'s' * (len(runs) > 1)}")


def _is_report(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.read(1024)
