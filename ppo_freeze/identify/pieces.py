"""Cutting a log into pieces, each of which is replayed from the log's own state."""

import dataclasses
import itertools
import math

import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.identify.log import Log

_SECONDS = 1.5  # of a piece, at most
_LEAD_IN = 0.3  # seconds before a piece, in which the replay forgets an error in its start
_SMOOTHING = 0.025  # seconds on each side of a start, from which its state is estimated
_SHORTEST = 0.2
_LEAST_SECONDS = 4.0  # of all pieces together
_MOST_PIECES = 24
_MOST_ROWS = 300  # of a piece, that are compared
_HELD_OUT = 4  # one piece in so many
_GAP_ROWS, _GAP_SECONDS = 3.5, 0.025  # a gap is longer than both


@dataclasses.dataclass(frozen=True)
class Piece:
    """Some rows to compare with a replay, and the state that it starts from."""

    rows: np.ndarray
    start: float
    positions: np.ndarray
    velocities: np.ndarray


def gaps_of(log: Log) -> np.ndarray:
    """Returns the rows that follow a gap, in which the targets are unknown."""
    steps = np.diff(log.times)
    return 1 + np.flatnonzero(steps > max(_GAP_ROWS * np.median(steps), _GAP_SECONDS))


def cut(log: Log) -> tuple[list[Piece], list[Piece]]:
    """Returns the pieces to fit, and those to hold out. Both are spread over the whole log."""
    spans: list[tuple[float, float]] = []
    for stretch in np.split(log.times, gaps_of(log)):
        first, last = stretch[0] + _SMOOTHING + _LEAD_IN, stretch[-1]
        if last - first >= _SHORTEST:
            ends = np.linspace(first, last, math.ceil((last - first) / _SECONDS) + 1)
            spans += itertools.pairwise(ends)
    seconds = sum(end - begin for begin, end in spans)
    if seconds < _LEAST_SECONDS or len(spans) < _HELD_OUT:
        gaps = len(gaps_of(log))
        between = f", and {seconds:.2g} s of it lie clear of its {gaps:,} gaps" if gaps else ""
        raise UsageError(
            f"it is too short: it lasts {log.times[-1]:.3g} s{between}. Record 20 s or more"
        )
    spans = _liveliest(log, spans)
    pieces = [_piece(log, *span) for span in spans]
    held_out = pieces[_HELD_OUT // 2 :: _HELD_OUT]
    del pieces[_HELD_OUT // 2 :: _HELD_OUT]
    return pieces, held_out


def _liveliest(log: Log, spans: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Returns, from each equal share of a long log, the span in which the targets move most."""
    if len(spans) <= _MOST_PIECES:
        return spans
    motion = np.array([log.targets[_rows(log, *span)].std(axis=0).sum() for span in spans])
    lively = np.flatnonzero(motion > 0)
    if len(lively) < _MOST_PIECES:
        return [spans[index] for index in np.sort(np.argsort(-motion)[:_MOST_PIECES])]
    return [spans[share[motion[share].argmax()]] for share in np.array_split(lively, _MOST_PIECES)]


def _rows(log: Log, begin: float, end: float) -> np.ndarray:
    first, last = np.searchsorted(log.times, [begin, end])
    return np.arange(first, max(last, first + 1))


def _piece(log: Log, begin: float, end: float) -> Piece:
    rows = _rows(log, begin, end)
    middle = int(np.searchsorted(log.times, begin - _LEAD_IN))
    start = log.times[middle]
    near = np.union1d(_rows(log, start - _SMOOTHING, start + _SMOOTHING), middle + np.arange(-1, 2))
    parabola = np.polyfit(log.times[near] - start, log.positions[near], 2)
    return Piece(rows[:: math.ceil(len(rows) / _MOST_ROWS)], start, parabola[2], parabola[1])
