"""Plots and compares runs, in one HTML file that works offline.

Runs that differ only in their seed are drawn as a mean with a band.
"""

import dataclasses
import os
from pathlib import Path
from typing import Any

from ppo_freeze import kinds
from ppo_freeze.console import Console
from ppo_freeze.errors import UsageError
from ppo_freeze.imports import quietly
from ppo_freeze.options import Options, option
from ppo_freeze.report.files import check_destination, write_whole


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
    check_destination(out, "out", replace_report=True)
    with quietly():
        from ppo_freeze.report.page import page
        from ppo_freeze.report.runs import read_run

    paths = [Path(each).expanduser() for each in options.run]
    runs = [read_run(path) for path in {os.path.realpath(each): each for each in paths}.values()]
    write_whole(out, page(runs).encode())
    Console().say(f"{out}: {len(runs)} run{'s' * (len(runs) > 1)}")
