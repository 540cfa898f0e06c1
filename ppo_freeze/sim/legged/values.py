"""The kinds of value in a robot's file, and matching its names with the model's."""

import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from ppo_freeze.config import kinds
from ppo_freeze.config.kinds import Kind
from ppo_freeze.errors import UsageError, unknown

Range = tuple[float, float]
Each = float | tuple[float, ...] | dict[str, float]  # for all, in order, or by name

any_number, positive = kinds.real(-math.inf), kinds.real(above=True)
names = kinds.listed(kinds.text)


def interval(number: Kind = any_number) -> Kind:
    """Returns a reader of `[LOW, HIGH]`, of `LOW..HIGH`, or of one number for both."""

    def convert(value: Any) -> Range:
        given = value.split("..") if isinstance(value, str) else value
        ends = [number(x) for x in (given if isinstance(given, list | tuple) else [given])]
        if len(ends) not in (1, 2) or ends[0] > ends[-1]:
            raise UsageError(f"expected [LOW, HIGH] or one number, got {kinds.shown(value)}")
        return ends[0], ends[-1]

    return convert


def each(number: Kind) -> Kind:
    """Returns a reader of one number, a list of them, or a table of them by name."""

    def convert(value: Any) -> Each:
        if isinstance(value, Mapping):
            return kinds.table(number)(value)
        return kinds.listed(number)(value) if isinstance(value, list | tuple) else number(value)

    return convert


def matching(key: str, what: str, patterns: Sequence[str], known: Sequence[str]) -> list[str]:
    """Returns the names that each name or glob matches, in the patterns' order."""
    found: list[str] = []
    for pattern in patterns:
        hits = [pattern] if pattern in known else [x for x in known if fnmatchcase(x, pattern)]
        if not hits:
            raise UsageError(f"{key}: {unknown(what, pattern, dict.fromkeys(known))}")
        found += hits
    return found


def spread(
    key: str, value: Each | None, listed: Sequence[str], defaults: Mapping[str, float]
) -> dict[str, float]:
    """Returns `defaults`, which has all the joints, with what `value` says of them.

    A number or a list is for the `listed` joints. In a table, later entries win.
    """
    result = dict(defaults)
    if isinstance(value, dict):
        for pattern, number in value.items():
            result |= dict.fromkeys(matching(key, "joint", [pattern], list(defaults)), number)
    elif value is not None:
        result |= zip(listed, sized(key, value, len(listed)).tolist(), strict=True)
    return result


def sized(key: str, value: float | Sequence[float], size: int) -> np.ndarray:
    """Returns a list of that size as an array, or one number as many times."""
    if isinstance(value, Sequence) and len(value) != size:
        raise UsageError(f"{key}: expected one number or a list of {size}, got {len(value)}")
    return np.full(size, value, float)
