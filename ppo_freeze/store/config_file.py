"""A run's options as a TOML file."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from ppo_freeze.errors import UsageError

MAX_BYTES = 2**20
PYTHON_OBJECTS = "python_objects"  # the options that were given as objects, which no file can hold


def read_config(path: Path, option: str) -> dict[str, Any]:
    """Keys may be spelled as flags are, and in any letter case."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"`{option}`: cannot read {path} as TOML in UTF-8: {cause}") from None
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name in values:
            raise UsageError(f"`{option}`: {path} sets {name} twice")
        values[name] = value
    return values


def config_text(values: Mapping[str, Any]) -> str:
    """TOML has no None, so it is spelled "none", as on the command line."""
    kept = {name: "none" if x is None else x for name, x in values.items() if is_plain(x)}
    objects = sorted(values.keys() - kept.keys())
    return tomli_w.dumps({**kept, PYTHON_OBJECTS: objects} if objects else kept)


def is_plain(value: Any, inside: bool = False) -> bool:
    if type(value) is dict:
        return all(isinstance(key, str) and is_plain(x, True) for key, x in value.items())
    if type(value) in (list, tuple):
        return all(is_plain(x, True) for x in value)
    return isinstance(value, str | int | float) or (value is None and not inside)
