"""Options, declared once as dataclass fields, for Python, flags and config files alike."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from ppo_freeze.config import kinds, references
from ppo_freeze.config.kinds import Kind
from ppo_freeze.errors import UsageError

_EMPTY_ENTRY = re.compile(r"(^|[,:=+])\s*($|[,=])")  # as in "", "a,,b", "a=" and "mass:=2"


def option(
    default: Any,
    kind: Kind,
    help: str,
    *,
    saved: bool = True,
    per_seed: bool = False,
    alias: str | None = None,
) -> Any:
    """Declares a field of an `Options` class. If its default is None or empty, it may be None.

    Args:
        saved: whether a run's config file holds it.
        per_seed: whether it is a folder in which each seed of a run gets its own.
        alias: another flag for it.
    """
    traits = {"saved": saved, "per_seed": per_seed, "alias": alias}
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help, **traits})


def same_as(field: dataclasses.Field[Any], **changes: Any) -> Any:
    """Declares another group's option again, perhaps with another `default` or `help`."""
    return option(**{"default": field.default, **field.metadata, **changes})


def convert(field: dataclasses.Field[Any], value: Any) -> Any:
    """Returns `value` as the field holds it. Flags and TOML spell None as `none`."""
    unset = value is None or (isinstance(value, str) and value == "none")
    unset |= field.default == () and isinstance(value, list) and value == ["none"]
    if unset and field.default in (None, ()):
        return field.default
    return checked(field.name, field.metadata["kind"], value)


def checked(name: str, kind: Kind, value: Any) -> Any:
    """Returns `kind(value)`, with the option's name in front of any complaint."""
    try:
        return kind(value)
    except UsageError as error:
        raise type(error)(f"`{name}`: {error}") from None


def reference_of(field: dataclasses.Field[Any]) -> references.Reference | None:
    """Returns the option's kind, if its text refers to a file."""
    kind = field.metadata["kind"]
    return kind if isinstance(kind, references.Reference) else None


def loaded(field: dataclasses.Field[Any], value: Any) -> Any:
    """Returns the object that `value` names, if the option takes one, and otherwise `value`."""
    reference = reference_of(field)
    return reference.loaded(value, field.name) if reference else value


def empty_entries(
    values: Mapping[str, Any], fields: Mapping[str, dataclasses.Field[Any]]
) -> Iterator[str]:
    """Yields a message for each list, given as text, that is empty or has an empty entry."""
    for name in sorted(values.keys() & fields.keys()):
        field, value = fields[name], values[name]
        kind = field.metadata["kind"]
        if kind is references.sources:  # only what follows the path is a list
            specs = [
                x for x in (value if isinstance(value, list) else [value]) if isinstance(x, str)
            ]
            lists = [x.rpartition(":")[2] for x in specs if ":" in x and not os.path.exists(x)]
        elif kind in (kinds.text, kinds.repeated) or reference_of(field):
            lists = []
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
        """Returns the group, made from those of `values` that belong to it."""
        return cls(**{name: values[name] for name in fields_of([cls]) if name in values})


def fields_of(groups: Iterable[type[Options]]) -> dict[str, dataclasses.Field[Any]]:
    """Returns the options of several groups, by name."""
    return {field.name: field for group in groups for field in dataclasses.fields(group)}


def is_plain(value: Any, inside: bool = False) -> bool:
    """Returns whether TOML and JSON can both hold it."""
    if type(value) is dict:
        return all(isinstance(key, str) and is_plain(x, True) for key, x in value.items())
    if type(value) in (list, tuple):
        return all(is_plain(x, True) for x in value)
    return isinstance(value, str | int | float) or (value is None and not inside)
