"""Options, declared once as dataclass fields, for Python, flags and config files alike."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from ppo_freeze.config import kinds
from ppo_freeze.config.kinds import Kind
from ppo_freeze.errors import UsageError

_EMPTY_ENTRY = re.compile(r"(^|[,:=+])\s*($|[,=])")  # as in "", "a,,b", "a=" and "mass:=2"
_LISTS_AS_TEXT = ("env_shift", "obs_key")


def option(default: Any, kind: Kind, help: str) -> Any:
    """A field of an `Options` class. One whose default is None or empty may be set to None."""
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help})


def same_as(field: dataclasses.Field[Any], **changes: Any) -> Any:
    """Another group's option, perhaps with another `default` or `help`."""
    return option(**{"default": field.default, **field.metadata, **changes})


def convert(field: dataclasses.Field[Any], value: Any) -> Any:
    """`value` as the field holds it. Flags and TOML have no None, so they spell it `none`."""
    unset = value is None or (isinstance(value, str) and value == "none")
    unset |= field.default == () and isinstance(value, list) and value == ["none"]
    if unset and field.default in (None, ()):
        return field.default
    return checked(field.name, field.metadata["kind"], value)


def checked(name: str, kind: Kind, value: Any) -> Any:
    """`kind(value)`, with the option's name in front of any complaint."""
    try:
        return kind(value)
    except UsageError as error:
        raise type(error)(f"`{name}`: {error}") from None


def empty_entries(
    values: Mapping[str, Any], fields: Mapping[str, dataclasses.Field[Any]]
) -> Iterator[str]:
    """Yields a message for each list, given as text, that is empty or has an empty entry."""
    for name in sorted(values.keys() & fields.keys()):
        field, value = fields[name], values[name]
        kind = field.metadata["kind"]
        if name == "init_from":  # only what follows the path is a list
            specs = [
                x for x in (value if isinstance(value, list) else [value]) if isinstance(x, str)
            ]
            lists = [x.rpartition(":")[2] for x in specs if ":" in x and not os.path.exists(x)]
        elif kind in (kinds.text, kinds.repeated, kinds.function, kinds.optimizer):
            lists = [value] if name in _LISTS_AS_TEXT and value else []
        else:
            lists = [value]
        if any(isinstance(x, str) and _EMPTY_ENTRY.search(x) for x in lists):
            hint = f" To {'freeze' if name == 'freeze' else 'give'} nothing, use `{name}` none."
            if name.endswith("_sizes"):
                hint = f" For no layers, use `{name}` []."
            elif field.default not in (None, ()):
                hint = ""
            cause = "has an empty entry" if str(value).strip() else "is empty"
            yield f"`{name}`: {value!r} {cause}, as from an unset shell variable.{hint}"


@dataclasses.dataclass(frozen=True)
class Options:
    """A group of options, each checked when the group is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, convert(field, getattr(self, field.name)))

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """The group, made from those of `values` that belong to it."""
        return cls(**{name: values[name] for name in fields_of([cls]) if name in values})


def fields_of(groups: Iterable[type[Options]]) -> dict[str, dataclasses.Field[Any]]:
    """The options of several groups, by name."""
    return {field.name: field for group in groups for field in dataclasses.fields(group)}


def is_plain(value: Any, inside: bool = False) -> bool:
    """Whether TOML and JSON can both hold it."""
    if type(value) is dict:
        return all(isinstance(key, str) and is_plain(x, True) for key, x in value.items())
    if type(value) in (list, tuple):
        return all(is_plain(x, True) for x in value)
    return isinstance(value, str | int | float) or (value is None and not inside)
