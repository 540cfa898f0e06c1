"""The report as one HTML page that needs no other file, no script and no network.

Its tables show the runs, the options that they differ in, and what was frozen.
"""

import contextlib
import html
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib.style

from ppo_freeze.console import amount, with_interval
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.params.tree import Leaf, PPONetworkParams, by_module, count, weights_of
from ppo_freeze.report import MARK, check
from ppo_freeze.report.curves import sections
from ppo_freeze.report.plots import Plot, draw, missing_glyphs_ignored, printable
from ppo_freeze.report.records import covers
from ppo_freeze.report.runs import EPOCH, MAX_POINTS, STEPS, Group, Run, grouped
from ppo_freeze.sim.shifts.value import in_words, read_shifts
from ppo_freeze.store.config_file import PYTHON_OBJECTS
from ppo_freeze.store.policy import read_policy

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 1440px; margin: 2em auto; padding: 0 1.5em }
h2 { margin: 1.6em 0 .5em; border-bottom: 1px solid #ddd }
h3 { font-size: 1em; margin: .6em 0 .2em }
p { color: #555; margin: .5em 0 }
summary { cursor: pointer; margin: .8em 0 .3em }
.row { display: flex; flex-wrap: wrap; gap: 1em 1.2em; align-items: flex-start }
.row > div { margin-right: 2em; min-width: 0 }
figure { margin: 0; max-width: 100% }
svg { max-width: 100%; height: auto }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { text-align: left; padding: .2em 1.4em .2em 0; border-bottom: 1px solid #eee }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
th.number { white-space: normal }
td:not(.number) { overflow-wrap: anywhere; min-width: 8em }
@media (min-width: 1000px) { figure { max-width: calc(50% - .6em) } }
@media (max-width: 600px) { body { padding: 0 .6em } .row > div { margin: 0 } }
"""
_UNKNOWN = "\N{EN DASH}"


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[int] = ()  # the columns that hold numbers


def page(runs: Sequence[Run]) -> str:
    """Returns the report on these runs."""
    groups = grouped(runs)
    title = _text(groups[0].name if len(groups) == 1 else f"{len(runs)} runs")
    head = f'<meta charset="utf-8">{MARK}<meta name="viewport" content="width=device-width">'
    body = "\n".join(_body(groups))
    return (
        f'<!DOCTYPE html>\n<html lang="en"><head>{head}<title>{title}</title>\n'
        f"<style>{_STYLE}</style></head>\n<body><h1>{title}</h1>\n{body}\n</body></html>\n"
    )


def _body(groups: Sequence[Group]) -> Iterator[str]:
    yield _table(overview(groups))
    options = differences(groups)
    if options.rows:
        yield f"<details><summary>Options that differ</summary>{_table(options)}</details>"
    for note in _notes(groups):
        yield f"<p>{_text(note)}</p>"
    yield from _checks([run for group in groups for run in group.runs if run.records.check])
    for section in sections(groups):
        yield f"<h2>{_text(section.title)}</h2>"
        yield f'<div class="row">{"".join(map(_figure, section.plots))}</div>'
        yield f"<p>{_text(section.note)}</p>" if section.note else ""
    yield '<h2>Freezing</h2><div class="row">'
    for group in groups:
        table = freezing(group)
        content = _table(table) if table.rows else "<p>It has no checkpoint or summary.</p>"
        yield f"<div><h3>{_text(group.name)}</h3>{content}</div>"
    yield "</div><p>Distances are Euclidean, from the run's last start to its end.</p>"


def _checks(runs: Sequence[Run]) -> Iterator[str]:
    """Yields each run's verdict and table. Of several, the tables start folded."""
    if runs:
        yield "<h2>The check</h2>"
    for run in runs:
        record = run.records.check
        assert record
        name = f"{_text(str(run.records.path))}: " if len(runs) > 1 else ""
        reason = re.sub("`(.*?)`", r"<code>\1</code>", _text(record["reason"]))
        verdict = f"<b>{_text(record['verdict'])}.</b> {reason}"
        yield f"<details{' open' if len(runs) == 1 else ''}><summary>{name}{verdict}</summary>"
        yield _table(Table(check.HEADER, check.table_rows(record), (2, 3)))
        yield f"<p>Checked {_text(check.setting_line(record))}.</p></details>"


def _notes(groups: Sequence[Group]) -> Iterator[str]:
    sweeps = [group for group in groups if len(group.runs) > 1]
    if sweeps:
        yield (
            "Seeds are drawn as their mean, in a band from the lowest to the highest. "
            "At each step, those seeds count that got that far."
        )
    for group in sweeps:
        if objects := group.settings.get(PYTHON_OBJECTS):
            yield f"{group.name} got {', '.join(objects)} as Python objects, assumed to be alike."
    if any(len(run.metrics) > MAX_POINTS for group in groups for run in group.runs):
        yield f"A long curve is averaged down to {MAX_POINTS} points, which flattens brief spikes."


def _figure(plot: Plot) -> str:
    """Returns a plot as SVG. Its text stays text, since a browser has more letters to draw."""
    file = io.StringIO()
    with matplotlib.style.context(["default", {"svg.fonttype": "none"}]), missing_glyphs_ignored():
        unsigned = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        draw(plot).savefig(file, format="svg", metadata=unsigned)
    svg = file.getvalue()
    return f'<figure aria-label="{_text(plot.title)}">{svg[svg.index("<svg") :]}</figure>'


def _table(table: Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        marked = ""
        for column, cell in enumerate(cells):
            kind = ' class="number"' if column in table.numeric else ""
            marked += f"<{tag}{kind}>{_text(cell)}</{tag}>"
        return f"<tr>{marked}</tr>\n"

    body = "".join(row("td", cells) for cells in table.rows)
    return f"<table>{row('th', table.header)}{body}</table>"


def _text(text: str) -> str:
    return html.escape(printable(text))


def overview(groups: Sequence[Group]) -> Table:
    """Returns a row for each run."""
    runs = [run for group in groups for run in group.runs]
    shares = {}
    if any("final_success" in run.records.summary for run in runs):
        shares = {"initial_success": "success before", "final_success": "success after"}

    def success(summary: Mapping[str, Any], key: str) -> str:
        interval = summary.get(f"{key}_interval")
        return with_interval(summary[key], interval) if interval else _UNKNOWN

    def row(run: Run) -> list[str]:
        config, summary = run.records.config, run.records.summary
        task = run.records.policy.get("task", {}) | config
        with contextlib.suppress(UsageError):  # an edited file's is shown as it is
            task["env_shift"] = in_words(read_shifts(task.get("env_shift")))
        env = [str(task[name]) for name in ("env", "backend", "env_shift") if task.get(name)]
        done = run.metrics.index.max() if len(run.metrics) else 0
        length = f"{done:,.0f} {'steps' if run.clock == STEPS else 'epochs'}"
        numbers = run.initial_return, summary.get("final_return"), summary.get("steps_per_second")
        return [
            str(run.records.path),
            ", ".join(env) or _UNKNOWN,
            str(config.get("seed", _UNKNOWN)),
            length if summary else f"{length}, unfinished",
            *(success(summary, key) for key in shares),
            *(amount(x) if isinstance(x, int | float) else _UNKNOWN for x in numbers),
        ]

    header = ["run", "env", "seed", "length", *shares.values()]
    header += ["return before", "return after", "steps a second"]
    return Table(header, [row(run) for run in runs], range(2, len(header)))


def differences(groups: Sequence[Group]) -> Table:
    """Returns a row for each option that isn't the same in all the groups."""

    def shown(value: object) -> str:
        return value if isinstance(value, str) else json.dumps(value, default=str)

    names = sorted({name for group in groups for name in group.settings})
    rows = []
    for name in names:
        values = [shown(group.settings.get(name, "none")) for group in groups]
        if len(set(values)) > 1:
            rows.append([name, *values])
    return Table(["option", *(group.name for group in groups)], rows)


def freezing(group: Group) -> Table:
    """Returns a row for each module.

    Seeds share all but the distance, which is given as a range.
    """
    modules: dict[str, list[Leaf]] = {}
    frozen = None
    for run in group.runs:  # the first that says
        modules = modules or _modules(run)
        if frozen is None:
            frozen = run.records.frozen
    moved = [run.records.summary.get("moved") or {} for run in group.runs]
    names = sorted({name for each in moved for name in each}) or list(modules)
    rows = []
    for name in names:
        size = f"{count(modules[name]):,}" if name in modules else _UNKNOWN
        state = _state(name, modules.get(name, []), frozen) + _since(group, name)
        distances = [each[name] for each in moved if each.get(name) is not None]
        rows.append((name, size, state, _range(distances)))
    return Table(("module", "parameters", "state", "distance moved"), rows, (1, 3))


def _modules(run: Run) -> dict[str, list[Leaf]]:
    if not run.records.policy:
        return {}
    try:
        weights = read_policy(run.records.path.absolute(), "run").weights
    except UsageError as error:
        warn(f"parameters are not counted: {str(error).removeprefix('`run`: ')}")
        return {}
    tree = weights.policy if run.clock == EPOCH else PPONetworkParams(weights.policy, weights.value)
    return by_module(weights_of(tree))


def _state(module: str, leaves: list[Leaf], frozen: list[str] | None) -> str:
    if frozen is None:
        return _UNKNOWN
    if covers(frozen, module):
        return "frozen"
    if not any(covers([module], path) for path in frozen):
        return "trained"
    training = count(leaf for leaf in leaves if not covers(frozen, leaf.name))
    return f"partly frozen, {training:,} trained" if training else "partly frozen"


def _since(group: Group, module: str) -> str:
    """Returns when the module began to train, if that was later than others did."""
    prefix = "training/grad_norm/"
    starts = {}
    for key in group.keys_under(prefix):
        steps = group.runs[0].series(key).index
        if len(steps):
            starts[key] = steps[0]
    start = starts.get(prefix + module)
    return f" from step {start:,.0f}" if start and start > min(starts.values()) else ""


def _range(distances: list[float]) -> str:
    if not distances:
        return _UNKNOWN
    low, high = f"{min(distances):.3g}", f"{max(distances):.3g}"
    return low if low == high else f"{low} to {high}"
