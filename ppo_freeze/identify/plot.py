"""The log beside its replays, before and after the fit."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from ppo_freeze.identify.pieces import Piece
from ppo_freeze.identify.replay import Replay
from ppo_freeze.report.plots import printable

_COLUMNS = 3
_REPLAYS = {"before the fit": "tab:orange", "after it": "tab:blue"}


def draw_fit(replay: Replay, pieces: Sequence[Piece], errors: np.ndarray) -> Figure:
    """Returns two panels for each joint: its angle in the pieces, end to end, and the errors.

    `errors` is [before or after, row, joint].
    """
    log = replay.log
    rows = np.concatenate([piece.rows for piece in pieces])
    ends = np.cumsum([len(piece.rows) for piece in pieces])[:-1]
    steps = np.diff(log.times[rows], prepend=log.times[rows[0]])
    steps[ends] = 0
    times = np.cumsum(steps)

    def broken(values: np.ndarray) -> np.ndarray:
        return np.insert(values, ends, np.nan)

    lines = math.ceil(len(replay.fitted) / _COLUMNS)
    figure = Figure((5 * _COLUMNS, 2.8 * lines + 0.6), facecolor="white")
    edge = 0.6 / figure.get_figheight()
    grid = figure.add_gridspec(
        lines, _COLUMNS, left=0.05, right=0.99, top=1 - edge, bottom=edge, hspace=0.3
    )
    for index, (name, column) in enumerate(zip(replay.fitted, replay.columns, strict=True)):
        cell = grid[index].subgridspec(2, 1, height_ratios=[2, 1], hspace=0.08)
        angle, error = figure.add_subplot(cell[0]), figure.add_subplot(cell[1])
        angle.tick_params(labelbottom=False)
        logged = log.positions[rows, column]
        angle.plot(broken(times), broken(log.targets[rows, column]), "0.8", lw=1, label="target")
        angle.plot(broken(times), broken(logged), "black", lw=2, label="log")
        for (label, colour), off in zip(_REPLAYS.items(), errors[..., index], strict=True):
            angle.plot(broken(times), broken(logged + off), colour, lw=1, label=label)
            error.plot(broken(times), broken(1e3 * off), colour, lw=1)
        angle.set_title(printable(name), loc="left", fontsize=11, parse_math=False)
        angle.set_ylabel("rad")
        error.set_ylabel("error, mrad")
        for axes in angle, error:
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(color="0.93")
    figure.supxlabel("seconds of the held-out pieces, end to end", fontsize=10)
    figure.legend(*angle.get_legend_handles_labels(), loc="upper center", ncols=4, frameon=False)
    return figure
