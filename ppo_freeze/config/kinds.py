"""The kinds of value that an option takes.

A kind is a function from a value, as Python, a TOML file or a flag gives it, to the value that
the code uses. It raises `UsageError` with what it expected.
"""

import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ppo_freeze.errors import UsageError, UsageTypeError, suggestion

Kind = Callable[[Any], Any]
_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9}


def additive(kind: Kind) -> Kind:
    """Marks a kind whose value is a collection of entries, so that a second flag adds to the first.

    A list of numbers is one value, such as a shape, and there the last flag wins.
    """
    kind.adds = True  # type: ignore[attr-defined]
    return kind


def _number(value: Any, expected: str) -> float:
    if isinstance(value, str):
        factor = _SUFFIXES.get(value[-1:].lower(), 1)
        try:
            return round(float(value[:-1]) * factor, 6) if factor > 1 else float(value)
        except ValueError:
            raise UsageError(f"expected {expected}, got {value!r}") from None
    if getattr(value, "shape", None) == ():  # NumPy's and JAX's scalars
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise UsageTypeError(f"expected {expected}, got {shown(value)}")
    try:
        return float(value)
    except OverflowError:
        raise UsageError(f"expected {expected}, got a number that is far too large") from None


def shown(value: Any) -> str:
    """Returns a value for a message: itself if it is short, or else its type."""
    text = repr(value)
    return text if len(text) < 60 else f"a {type(value).__name__}"


def integer(low: int = 1, high: float = 1e15) -> Kind:
    """Returns a reader of a whole number, which may be typed as `2M`, `50k` or `1e6`."""
    expected = f"a whole number from {low} to {high:,.0f}"

    def convert(value: Any) -> int:
        number = _number(value, expected)
        if not (low <= number <= high and number.is_integer()):
            raise UsageError(f"expected {expected}, got {value}")
        return int(number)

    return convert


def real(low: float = 0, high: float = math.inf, *, above: bool = False) -> Kind:
    """Returns a reader of a finite number from `low` (or `above` it) to `high`."""
    bounds = [f"{'above' if above else 'at least'} {low}"] * (low > -math.inf)
    bounds += [f"at most {high}"] * (high < math.inf)
    expected = f"a finite number{', ' * bool(bounds)}{' and '.join(bounds)}"

    def convert(value: Any) -> float:
        number = _number(value, expected)
        if not (math.isfinite(number) and low <= number <= high) or (above and number == low):
            raise UsageError(f"expected {expected}, got {value}")
        return number

    return convert


def switch(value: Any) -> bool:
    """Reads true or false."""
    answer = {"true": True, "1": True, "false": False, "0": False}.get(str(value).lower())
    if answer is None:
        raise UsageTypeError(f"expected true or false, got {shown(value)}")
    return answer


def text(value: Any) -> str:
    """Reads a string or a path.

    An empty one, as an unset shell variable gives, must not mean unset.
    """
    if not isinstance(value, str | os.PathLike):
        raise UsageTypeError(f"expected a string, got {shown(value)}")
    if value == "":
        raise UsageError("it is empty. Give a value, or leave the option out")
    value = str(os.fspath(value))
    if is_url(value):
        raise UsageError(f"{value} is a URL. Only local paths work: copy it here, or mount it")
    if "\0" in value:
        raise UsageError(f"{value!r} holds a null character")
    if value.startswith("~") and os.path.expanduser(value) == value:
        raise UsageError(f"there is no home folder {value.partition('/')[0]}")
    return value


@additive
def text_list(value: Any) -> str:
    """Reads a string that holds a list, which its user parses."""
    return text(value)


def is_url(value: str) -> bool:
    """Returns whether it starts with a scheme. `Path` leaves only one of the two slashes."""
    return bool(re.match(r"(?i)[a-z][a-z\d+.-]+://|(gs|s3|az|hdfs|https?):/", value))


def choice(*choices: str) -> Kind:
    """Returns a reader of one of `choices`, in any letter case, or of an enum member with that
    value.
    """

    def convert(value: Any) -> str:
        name = str(getattr(value, "value", value))
        for known in choices:
            if known.lower() == name.lower():
                return known
        listed = ", ".join(choices)
        raise UsageError(f"expected one of {listed}, got {name!r}.{suggestion(name, choices)}")

    return convert


def listed(item: Kind) -> Kind:
    """Returns a reader of a sequence, or of a string with commas. An empty one is typed as `[]`."""

    def convert(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = [part.strip() for part in value.split(",") if part.strip() not in ("", "[]")]
        if not isinstance(value, Iterable) or isinstance(value, Mapping):
            raise UsageTypeError(f"expected a list, got {shown(value)}")
        return tuple(item(each) for each in value)

    return additive(convert) if item is text else convert


def repeated(value: Any) -> tuple[str, ...]:
    """Reads one string or several. A flag of this kind may be given many times."""
    return listed(text)([value] if isinstance(value, str | os.PathLike) else value)


def split_modules(spec: str) -> tuple[str, dict[str, str] | None]:
    """Returns the two parts of `PATH[:Module,Old=New]`. A path that exists may hold a colon."""
    path, colon, names = spec.rpartition(":")
    if not colon or Path(spec).expanduser().exists():
        return spec, None
    pairs = [name.partition("=") for name in listed(text)(names)]
    return path, {old.strip(): new.strip() or old.strip() for old, _, new in pairs} or None


def table(item: Kind, separator: str = "=") -> Kind:
    """Returns a reader of a mapping from names, or of a string like `a=1,b=2`."""

    def convert(value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            pairs = [entry.partition(separator) for entry in listed(text)(value)]
            if not all(name and found for name, found, _ in pairs):
                raise UsageError(f"expected NAME{separator}VALUE pairs, got {shown(value)}")
            value = {name.strip(): setting.strip() for name, _, setting in pairs}
        return {text(name): item(setting) for name, setting in value.items()}

    return additive(convert)


def scheduled(number: Kind) -> Kind:
    """Returns a reader of a number, a function of env steps, `[(step, value), ...]`, or
    `0.9@0,0.99@10M`.
    """

    def convert(value: Any) -> Any:
        if callable(value):
            return value
        if isinstance(value, str) and "@" in value:
            value = [point.split("@")[::-1] for point in listed(text)(value)]
        if not isinstance(value, list | tuple):
            return number(value)
        if not value or any(not isinstance(p, list | tuple) or len(p) != 2 for p in value):
            raise UsageError(f"expected (step, value) points or VALUE@STEP,..., got {shown(value)}")
        points = tuple((integer(0)(step), number(level)) for step, level in value)
        steps = [step for step, _ in points]
        if steps != sorted(set(steps)):
            raise UsageError(f"a schedule's steps must increase, got {steps}")
        return points

    convert.number = number  # type: ignore[attr-defined]  # to check what a function returns
    return convert


def python_object(value: Any) -> Any:
    """Takes any value. No text can spell it, so the option has no flag."""
    return value
