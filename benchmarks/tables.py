"""Writes the results into docs/performance.md.

A table stands between the lines `<!-- table: NAME -->` and `<!-- end -->`, with the machine that
measured it. One that has no results is left empty.
"""

import argparse
import re
from pathlib import Path

from benchmarks import ROOT
from benchmarks.cells import TABLES
from benchmarks.results import Results, Row, read_runs

PAGE = ROOT / "docs/performance.md"
_MARKED = re.compile(r"^(<!-- table: (\S+) -->\n).*?^(<!-- end -->)", re.M | re.S)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--page", type=Path, default=PAGE)


def run(options: argparse.Namespace, results: Results) -> None:
    options.page.write_text(filled(options.page.read_text(), options.results))


def filled(page: str, folder: Path) -> str:
    """Returns the page with its tables as the results in this folder have them."""
    return _MARKED.sub(lambda found: found[1] + markdown(found[2], folder) + found[3], page)


def markdown(name: str, folder: Path) -> str:
    benchmark, parts, cells = TABLES[name]
    rows = [row for row in read_rows(folder, benchmark) if re.fullmatch(parts, row["part"])]
    if not rows:
        return ""
    header, *body = cells(rows)
    shown = [i for i in range(len(header)) if any(line[i] for line in body)]
    lines = []
    for line in (header, ["---"] * len(header), *body):
        lines.append(f"| {' | '.join(line[i] for i in shown)} |\n")
    return f"\n{''.join(lines)}\n*On {_each(rows, 'device')}, with {_each(rows, 'versions')}.*\n\n"


def _each(rows: list[Row], key: str) -> str:
    return " or ".join(sorted({row["measured_on"][key] for row in rows}))


def read_rows(folder: Path, benchmark: str) -> list[Row]:
    """Returns the rows by seed, each with the words for what it was `measured_on`."""
    rows = []
    for each in read_runs(folder / f"{benchmark}.json"):
        machine, versions = each["machine"], each["versions"]
        cores = "one core" if machine["cores"] == 1 else f"{machine['cores']} cores"
        device = machine.get("gpu") or f"{cores} of {machine['processor']}"
        software = f"jax {versions['jax']} and MuJoCo {versions['mujoco']}"
        words = {"device": device, "versions": software}
        rows += [row | {"measured_on": words} for row in each["rows"]]
    return sorted(rows, key=lambda row: row["seed"] or 0)
