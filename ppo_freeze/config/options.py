"""Options, declared once as dataclass fields, for Python, flags and config files alike."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from ppo_freeze.config.kinds import EmptyEntryError, Kind
from ppo_freeze.config.references import Reference
from ppo_freeze.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Option:
    """One flag, keyword and key of a config file. If its default is None or empty, it may be None.

    Attributes:
        kind: checks a value, and converts it from text.
        saved: whether a run's config file holds it.
        per_seed: whether it is a folder in which each seed of a run gets its own.
        alias: another flag for it.
    """

    name: str
    default: Any
    kind: Kind
    help: str
    saved: bool = True
    per_seed: bool = False
    alias: str | None = None

    def checked(self, value: Any) -> Any:
        """Returns the value, checked. Text that names an object stays text, so it can be saved."""
        if self.default in (None, ()) and self._means_unset(value):
            return self.default
        try:
            return checked(self.name, self.kind, value)
        except EmptyEntryError as error:
            raise UsageError(f"{error}{self._how_to_give_nothing()}") from None

    def anchored(self, value: Any, folder: Path) -> Any:
        """Returns the value with any path in it, which is relative to `folder`, made absolute."""
        if isinstance(self.kind, Reference):
            return self.kind.anchored(value, folder)
        return value

    def loaded(self, value: Any) -> Any:
        """Returns the value as the code uses it: with the objects that its text names."""
        value = self.checked(value)
        if value is not None and isinstance(self.kind, Reference):
            return checked(self.name, self.kind, self.kind.loaded(value, self.name))
        return value

    def _means_unset(self, value: Any) -> bool:
        """Flags and TOML spell None as `none`, and a repeated flag gives a list of that."""
        if self.default == () and isinstance(value, list):
            return value == ["none"]
        return value is None or (isinstance(value, str) and value == "none")

    def _how_to_give_nothing(self) -> str:
        if self.name.endswith("_sizes"):
            return f" For no layers, use `{self.name}` []."
        if self.default not in (None, ()):
            return ""
        verb = "freeze" if self.name == "freeze" else "give"
        return f" To {verb} nothing, use `{self.name}` none."


def option(default: Any, kind: Kind, help: str, **more: Any) -> Any:
    """Declares a field of an `Options` class. `more` are the other attributes of an `Option`."""
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help, **more})


def same_as(other: Option, **changes: Any) -> Any:
    """Declares another group's option again, perhaps with another `default` or `help`."""
    attributes = vars(other) | changes
    del attributes["name"]
    return option(**attributes)


def checked(name: str, kind: Kind, value: Any) -> Any:
    """Returns `kind(value)`, with the option's name in front of any complaint."""
    try:
        return kind(value)
    except UsageError as error:
        raise type(error)(f"`{name}`: {error}") from None


@dataclasses.dataclass(frozen=True)
class Options:
    """A group of options. Making one checks each value, and loads any object that it names."""

    def __post_init__(self) -> None:
        for name, declared in options_of([type(self)]).items():
            object.__setattr__(self, name, declared.loaded(getattr(self, name)))

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Returns the group, made from those of `values` that belong to it."""
        return cls(**{name: values[name] for name in options_of([cls]) if name in values})


def options_of(groups: Iterable[type[Options]]) -> dict[str, Option]:
    """Returns the options of several groups, by name."""
    options = {}
    for group in groups:
        for field in dataclasses.fields(group):
            options[field.name] = Option(field.name, field.default, **field.metadata)
    return options


def is_plain(value: Any, inside: bool = False) -> bool:
    """Returns whether TOML and JSON can both hold it."""
    if type(value) is dict:
        return all(isinstance(key, str) and is_plain(x, True) for key, x in value.items())
    if type(value) in (list, tuple):
        return all(is_plain(x, True) for x in value)
    return isinstance(value, str | int | float) or (value is None and not inside)
