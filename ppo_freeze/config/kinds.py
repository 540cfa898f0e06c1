"""The kinds of value that an option takes.

A kind is a function from a value, as Python, a TOML file or a flag gives it, to the value that
the code uses. It raises `UsageError` with what it expected.
"""

import ast
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ppo_freeze.config.toml_file import MAX_DEPTH
from ppo_freeze.errors import UsageError, UsageTypeError, suggestion

Kind = Callable[[Any], Any]
_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9}
_EMPTY_ENTRY = re.compile(r"(^|[,:=+])\s*($|[,=])")  # as in "", "a,,b", "a=" and "mass:=2"
_OPENING, _CLOSING, _QUOTES = "[({", "])}", "'\""
_IS_FROZEN = {"true": True, "frozen": True, "false": False, "trainable": False}


class EmptyEntryError(UsageError):
    """A list in text lacks an entry. An unset shell variable must not mean an empty list."""


def check_entries(value: str) -> None:
    """Refuses a list in text that is empty or has an empty entry."""
    if _EMPTY_ENTRY.search(value):
        cause = "has an empty entry" if value.strip() else "is empty"
        raise EmptyEntryError(f"{value!r} {cause}, as from an unset shell variable.")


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
    bounds = []
    if low > -math.inf:
        bounds.append(f"above {low}" if above else f"at least {low}")
    if high < math.inf:
        bounds.append(f"at most {high}")
    expected = "a finite number"
    if bounds:
        expected += f", {' and '.join(bounds)}"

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
    if isinstance(value, str):
        check_entries(value)
    return text(value)


def is_url(value: str) -> bool:
    """Returns whether it starts with a scheme. `Path` leaves only one of the two slashes."""
    return bool(re.match(r"(?i)[a-z][a-z\d+.-]+://|(gs|s3|az|hdfs|https?):/", value))


def choice(*choices: str) -> Kind:
    """Returns a reader of one of `choices`, in any letter case or as an enum's member."""

    def convert(value: Any) -> str:
        name = str(getattr(value, "value", value))
        for known in choices:
            if known.lower() == name.lower():
                return known
        listed = ", ".join(choices)
        raise UsageError(f"expected one of {listed}, got {name!r}.{suggestion(name, choices)}")

    convert.choices = choices  # type: ignore[attr-defined]
    return convert


def listed(item: Kind) -> Kind:
    """Returns a reader of a sequence, or of a string with commas. An empty one is typed as `[]`."""

    def convert(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            check_entries(value)
            value = [part.strip() for part in value.split(",") if part.strip() != "[]"]
        if not isinstance(value, Iterable) or isinstance(value, Mapping):
            raise UsageTypeError(f"expected a list, got {shown(value)}")
        return tuple(item(each) for each in value)

    return additive(convert) if item is text else convert


def repeated(value: Any) -> tuple[str, ...]:
    """Reads one string or several. A flag of this kind may be given many times."""
    return listed(text)([value] if isinstance(value, str | os.PathLike) else value)


def module_names(root: str = "") -> Kind:
    """Returns a reader of modules' names, or of a tree whose labels say which are frozen.

    A tree that has neither `policy` nor `value` at its top describes what lies beneath `root`.
    """

    def convert(value: Any) -> tuple[str, ...]:
        if hasattr(value, "policy") and hasattr(value, "value"):
            value = {"policy": value.policy, "value": value.value}
        if not isinstance(value, Mapping):
            return listed(text)(value)
        if root and not value.keys() & {"policy", "value"}:
            value = {root: value}
        return tuple(_frozen_paths(value, ()))

    return additive(convert)


def _frozen_paths(tree: Any, path: tuple[str, ...]) -> list[str]:
    if isinstance(tree, Mapping):
        if "params" in tree:  # flax's other collections never train
            return _frozen_paths(tree["params"], path)
        paths = []
        for name, subtree in tree.items():
            paths += _frozen_paths(subtree, (*path, str(name)))
        return paths
    name, label = "/".join(path), str(tree).lower()
    if label not in _IS_FROZEN:
        raise UsageError(
            f"{name} has the label {shown(tree)}. Expected True or 'frozen', False or 'trainable'"
        )
    return [name] if _IS_FROZEN[label] else []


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


@additive
def arguments(value: Any) -> dict[str, Any]:
    """Reads a mapping, or `NAME=VALUE,...`, where brackets and quotes hold a value together."""
    if not isinstance(value, str):
        return table(python_object)(value)
    check_entries(value)
    return table(_literal)([entry for entry in _entries(value) if entry != "[]"])


def _literal(text: str) -> Any:
    """Returns the number, boolean, list or table that the text spells, and otherwise the text.

    Inside brackets too, a word needs no quotes.
    """
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    if not text.startswith(tuple(_OPENING)) or _end_of_group(text, 0) < len(text):
        return text
    entries = _entries(text[1:-1])
    if text.startswith("{"):
        return table(_literal)(entries)
    return [_literal(entry) for entry in entries]


def _entries(text: str) -> list[str]:
    """Splits at each comma but those in a value that begins with a bracket or a quote."""
    entries, start, at = [], 0, 0
    while at < len(text):
        if text[at] in _OPENING + _QUOTES and text[start:at].rstrip()[-1:] in ("", "="):
            at = _end_of_group(text, at)
            continue
        if text[at] == ",":
            entries.append(text[start:at].strip())
            start = at + 1
        at += 1
    entries.append(text[start:].strip())
    return [entry for entry in entries if entry]


def _end_of_group(text: str, start: int) -> int:
    """Returns the index after what closes the bracket or the quote at `start`."""
    depth, quote = 0, None
    for at in range(start, len(text)):
        if quote:
            quote = None if text[at] == quote else quote
        elif text[at] in _QUOTES:
            quote = text[at]
        elif text[at] in _OPENING:
            depth += 1
        elif text[at] in _CLOSING:
            depth -= 1
        if depth > MAX_DEPTH:
            raise UsageError(f"it is nested more than {MAX_DEPTH} deep")
        if not (depth or quote):
            return at + 1
    raise UsageError(f"the {text[start]} of {shown(text[start:])} is never closed")
