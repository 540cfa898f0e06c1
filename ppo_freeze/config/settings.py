"""Values of options that know where they came from, and laying one set of them over another."""

import enum
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ppo_freeze.config.commands import Cluster, Presets
from ppo_freeze.config.options import Option, options_of
from ppo_freeze.config.train import OPTIONS
from ppo_freeze.errors import UsageError, suggestion


class Origin(enum.Enum):
    """Where a value came from. Each wins over those above it."""

    DEFAULT = "default"
    RECIPE = "recipe"
    TASK = "task"  # a bundled one
    RUN = "run"  # the one that is resumed, or that a policy lies in
    FILE = "file"
    CALLER = "flag"  # or, in Python, a keyword
    DERIVED = "derived"  # from other options


class Setting(NamedTuple):
    value: Any
    origin: Origin
    where: str = ""  # the recipe, the task, the run or the file


class Settings(Mapping[str, Any]):
    """The values of those options that have been set, by name. Text is not yet loaded."""

    def __init__(self, settings: Mapping[str, Setting] | None = None) -> None:
        self.settings = dict(settings or {})

    @classmethod
    def of(cls, values: Mapping[str, Any], origin: Origin, where: object = "") -> "Settings":
        return cls({name: Setting(value, origin, str(where)) for name, value in values.items()})

    def __getitem__(self, name: str) -> Any:
        return self.settings[name].value

    def __iter__(self) -> Iterator[str]:
        return iter(self.settings)

    def __len__(self) -> int:
        return len(self.settings)

    def origin(self, name: str) -> Origin:
        return self.settings[name].origin if name in self.settings else Origin.DEFAULT

    @property
    def named(self) -> "Settings":
        """Those that this command was given, by the caller or by the caller's config file."""
        return self.only(x for x in self if self.origin(x) in (Origin.FILE, Origin.CALLER))

    def only(self, names: Iterable[str]) -> "Settings":
        wanted = set(names)
        return Settings({name: x for name, x in self.settings.items() if name in wanted})

    def without(self, names: Iterable[str]) -> "Settings":
        return self.only(self.keys() - set(names))

    def changed(self, name: str, value: Any) -> "Settings":
        """Returns a copy with another value of one option, which keeps its origin."""
        return Settings(self.settings | {name: self.settings[name]._replace(value=value)})


def checked_values(
    values: Mapping[str, Any], options: Mapping[str, Option], folder: Path | None = None
) -> dict[str, Any]:
    """Returns the values, each checked. Given a `folder`, paths in them are taken from there."""
    results = {}
    for name, value in values.items():
        results[name] = options[name].checked(value)
        if folder is not None:
            results[name] = options[name].anchored(results[name], folder)
    return results


def checked_file(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Returns the options of a config file or a recipe, whose paths are relative to `folder`."""
    aliases = {x.alias.lstrip("-"): name for name, x in OPTIONS.items() if x.alias}
    values = {aliases.get(name, name): value for name, value in values.items()}
    for name, value in values.items():
        if name in OPTIONS:
            continue
        if name in options_of([Presets, Cluster]):
            raise UsageError(f"{name} can't be set here; give it as a flag")
        hint = suggestion(name, OPTIONS)
        if isinstance(value, dict):
            hint += " Options stand at the top, under no [section]."
        raise UsageError(f"there is no option {name!r}.{hint}")
    return checked_values(values, OPTIONS, folder)


def overlay(*layers: Settings) -> Settings:
    """Returns all the layers' settings. The later win; among one env's arguments, name by name."""
    result = Settings()
    for layer in layers:
        below, result = result, Settings(result.settings | layer.settings)
        if below.get("env_args") and layer.get("env_args") and is_same_env(below, layer):
            result = result.changed("env_args", below["env_args"] | layer["env_args"])
    return result


def with_env_if_set(layer: Settings) -> Settings:
    """Returns the layer without an `env` of None, which leaves the env to the layers beneath."""
    return layer.without(["env"]) if layer.get("env") is None else layer


def is_same_env(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> bool:
    """Returns whether the later options name no other env. Its file may have moved."""
    first, second = earlier.get("env"), later.get("env")
    if first is None or second is None:
        return True
    if not (isinstance(first, str) and isinstance(second, str)):
        return first is second
    return os.path.basename(first) == os.path.basename(second)
