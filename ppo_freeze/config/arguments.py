"""An env's arguments as a flag spells them: `gain=0.3,model=scene.xml,feet=[FL,FR]`."""

import ast
from typing import Any

from ppo_freeze.config import kinds
from ppo_freeze.config.toml_file import MAX_DEPTH
from ppo_freeze.errors import UsageError

_OPENING, _CLOSING, _QUOTES = "[({", "])}", "'\""


@kinds.additive
def arguments(value: Any) -> dict[str, Any]:
    """Reads a mapping, or `NAME=VALUE,...`, where brackets and quotes hold a value together."""
    if not isinstance(value, str):
        return kinds.table(kinds.python_object)(value)
    return kinds.table(_literal)([entry for entry in _entries(value) if entry != "[]"])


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
        return kinds.table(_literal)(entries)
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
    raise UsageError(f"the {text[start]} of {kinds.shown(text[start:])} is never closed")
