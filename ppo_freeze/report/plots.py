"""Drawing one plot. Nothing here touches pyplot or Matplotlib's settings."""

import contextlib
import dataclasses
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ppo_freeze.report.runs import EPOCH, STEPS

_COLOURS = [colormaps["tab20"](i) for i in (*range(0, 20, 2), *range(1, 20, 2))]
_STYLES = ("-", "--", ":", "-.")
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_LETTERS_AN_INCH = 11
_FEW_POINTS = 30


@dataclasses.dataclass(frozen=True)
class Line:
    label: str
    data: pd.DataFrame | float  # a group's band, or a level across the whole plot
    colour: int
    style: str | None = None  # by default solid, until the colours run out
    faint: bool = False


@dataclasses.dataclass(frozen=True)
class Plot:
    title: str
    clock: str
    lines: list[Line]
    log: bool = False  # whether values that span orders of magnitude get a log scale
    size: tuple[float, float] = (4.8, 3.0)  # in inches, without the legend


def draw(plot: Plot) -> Figure:
    """Returns the plot, with its legend beneath it. Every name is taken as plain text."""
    width, height = plot.size
    letters = int(width * _LETTERS_AN_INCH)
    labels = [textwrap.fill(printable(line.label), letters) for line in plot.lines]
    longest = max(map(len, labels), default=0)
    columns = max(letters // (longest + 3), 1)
    rows = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    figure = Figure((width, height + 0.2 * rows), layout="constrained", facecolor="white")
    axes = figure.add_subplot()
    handles = [_draw_line(axes, line) for line in plot.lines]
    title = textwrap.fill(printable(plot.title), letters * 4 // 5)
    axes.set_title(title, loc="left", fontsize=11, **_PLAIN)
    _style_axes(axes, plot)
    if handles:
        # Labels are set afterwards, since Matplotlib may drop one that starts with `_`.
        blank = ["-"] * len(handles)
        legend = figure.legend(
            handles, blank, loc="outside lower left", ncols=columns, frameon=False, fontsize=9
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=label, **_PLAIN)
    else:
        axes.text(0.5, 0.5, "nothing was recorded", ha="center", transform=axes.transAxes)
    return figure


@contextlib.contextmanager
def missing_glyphs_ignored() -> Iterator[None]:
    """Hides Matplotlib's warnings of letters that its font lacks, which a run's name may have."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


def printable(text: str) -> str:
    """Returns a name in one line, without the control characters and stray bytes it may hold."""
    line = text.replace("\n", " ")
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in line)


def _draw_line(axes: Axes, line: Line) -> Line2D:
    turn, index = divmod(line.colour, len(_COLOURS))
    colour = _COLOURS[index]
    style = line.style or _STYLES[turn % len(_STYLES)]
    if not isinstance(line.data, pd.DataFrame):
        return axes.axhline(line.data, color=colour, linestyle=style, linewidth=1.2)
    band = line.data
    if (band["low"] < band["high"]).any():
        axes.fill_between(band.index, band["low"], band["high"], color=colour, alpha=0.2, lw=0)
    most_marked = 1 if line.faint else _FEW_POINTS
    return axes.plot(
        band.index,
        band["mean"],
        color=colour,
        linestyle=style,
        linewidth=1 if line.faint else 1.5,
        alpha=0.5 if line.faint else 1,
        marker="o" if len(band) <= most_marked else "",
        markersize=3,
    )[0]


def draw_sweep(name: str, measures: Mapping[str, Mapping[str, pd.DataFrame]]) -> Figure:
    """Returns a panel for each measure, with each policy's `mean` and `error` by value."""
    figure = Figure((4.8 * len(measures), 3.4), layout="constrained", facecolor="white")
    panels = figure.subplots(1, len(measures), squeeze=False)[0]
    for axes, (title, tables) in zip(panels, measures.items(), strict=True):
        for label, table in tables.items():
            table = table.sort_index()
            axes.errorbar(table.index, table["mean"], table["error"], marker="o", label=label)
        axes.set_title(printable(title), loc="left", fontsize=11, **_PLAIN)
        axes.set_xlabel(printable(name), **_PLAIN)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.9")
    figure.axes[0].legend(frameon=False)
    return figure


def _style_axes(axes: Axes, plot: Plot) -> None:
    axes.set_xlabel({STEPS: "env steps", EPOCH: "epoch"}[plot.clock], fontsize=9)
    axes.update_datalim([(0, 0), (1, 0)], updatey=False)
    axes.autoscale_view()
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda x, _: _count(x))
    low, high = axes.dataLim.intervaly
    if plot.log and 0 < 30 * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    axes.yaxis.set_major_formatter(lambda y, _: f"{y:,.6g}")
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.9")
    axes.set_axisbelow(True)


def _count(value: float) -> str:
    """Spells a number as the command line takes it: 50k, 2M, 1B."""
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"
