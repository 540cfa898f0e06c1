"""The report as one HTML page that needs no other file, no script and no network."""

import html
import io
import warnings
from collections.abc import Iterator, Sequence

import matplotlib.style

from ppo_freeze.report import MARK, tables
from ppo_freeze.report.groups import MAX_POINTS, Group, grouped
from ppo_freeze.report.plots import Plot, draw, printable
from ppo_freeze.report.runs import Run
from ppo_freeze.report.sections import sections
from ppo_freeze.store.config_file import PYTHON_OBJECTS

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 1440px; margin: 2em auto; padding: 0 1.5em }
h2 { margin: 1.6em 0 .5em; border-bottom: 1px solid #ddd }
h3 { font-size: 1em; margin: .6em 0 .2em }
p { color: #555; margin: .5em 0 }
summary { cursor: pointer; margin: .8em 0 .3em }
.row { display: flex; flex-wrap: wrap; gap: 1em 1.2em; align-items: flex-start }
.row > div { margin-right: 2em }
figure { margin: 0; max-width: 100% }
svg { max-width: 100%; height: auto }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { text-align: left; padding: .2em 1.4em .2em 0; border-bottom: 1px solid #eee }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
"""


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
    yield _table(tables.overview(groups))
    if (differences := tables.differences(groups)).rows:
        yield f"<details><summary>Options that differ</summary>{_table(differences)}</details>"
    yield from (f"<p>{_text(note)}</p>" for note in _notes(groups))
    for section in sections(groups):
        yield f"<h2>{_text(section.title)}</h2>"
        yield f'<div class="row">{"".join(map(_figure, section.plots))}</div>'
        yield f"<p>{_text(section.note)}</p>" if section.note else ""
    yield '<h2>Freezing</h2><div class="row">'
    for group in groups:
        table = tables.freezing(group)
        content = _table(table) if table.rows else "<p>It has no checkpoint or summary.</p>"
        yield f"<div><h3>{_text(group.name)}</h3>{content}</div>"
    yield "</div><p>Distances are Euclidean, from the run's last start to its end.</p>"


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
    """Returns a plot whose text stays text, so that the browser draws letters that Matplotlib
    lacks.
    """
    file = io.StringIO()
    with matplotlib.style.context(["default", {"svg.fonttype": "none"}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        unsigned = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        draw(plot).savefig(file, format="svg", metadata=unsigned)
    svg = file.getvalue()
    return f'<figure aria-label="{_text(plot.title)}">{svg[svg.index("<svg") :]}</figure>'


def _table(table: tables.Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        kinds = [' class="number"' * (i in table.numeric) for i in range(len(cells))]
        marked = (f"<{tag}{kind}>{_text(x)}</{tag}>" for kind, x in zip(kinds, cells, strict=True))
        return f"<tr>{''.join(marked)}</tr>\n"

    return f"<table>{row('th', table.header)}{''.join(row('td', x) for x in table.rows)}</table>"


def _text(text: str) -> str:
    return html.escape(printable(text))
