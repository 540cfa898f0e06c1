"""Reading a TOML file that may be anything: huge, nested without end, or not text."""

import contextlib
import re
import tomllib
from pathlib import Path
from typing import Any

from ppo_freeze.errors import UsageError

MAX_BYTES, MAX_DEPTH = 2**20, 32
# A key of many parts takes the parser quadratic time and memory, so it is looked for first.
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*[\w"'-]+[ \t]*){{{MAX_DEPTH}}}""")


def read_toml(path: Path, option: str) -> dict[str, Any]:
    """Returns the file's table. `option` is for messages."""
    try:
        return _table(path)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"`{option}`: cannot read {path} as TOML in UTF-8: {cause}") from None


def small_file(path: Path) -> bytes:
    """Returns its content, or raises `ValueError` if that is past the limit."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)  # a pipe or a device has no size to ask for
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    return content


def _table(path: Path) -> dict[str, Any]:
    text = re.sub(r"\r\n?", "\n", small_file(path).decode("utf-8-sig"))
    with contextlib.suppress(RecursionError):
        if not _DEEP_KEY.search(text) and _depth(table := tomllib.loads(text)) <= MAX_DEPTH:
            repr(table)  # raises for a number with too many digits to show in a message
            return table
    raise ValueError(f"it is nested more than {MAX_DEPTH} deep")


def _depth(value: Any) -> int:
    """Returns how deep its tables and lists are nested."""
    items = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(_depth, items), default=0) if isinstance(items, list) else 0
