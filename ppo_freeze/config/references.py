"""The kinds of option whose text refers to a file: a path, or an object as in `file.py:name`.

In Python, each also takes the object that its text would name.
"""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ppo_freeze.config import kinds
from ppo_freeze.config.optimizers import load_optimizer
from ppo_freeze.config.policy_source import PolicySource
from ppo_freeze.errors import UsageTypeError
from ppo_freeze.imports import anchored_spec, load_object, located, names_code
from ppo_freeze.pretrained import bundled


@dataclasses.dataclass(frozen=True)
class Reference:
    """A kind that also knows what its text refers to. An option may hold one text or several."""

    check: kinds.Kind  # of a text or an object
    anchor: Callable[[str, Path], str]  # makes a text that is relative to a folder absolute
    load: Callable[[str, str], Any] | None = None  # from a text and the option's name to the object
    metavar: str = "PATH"

    def __call__(self, value: Any) -> Any:
        return self.check(value)

    def anchored(self, value: Any, folder: Path) -> Any:
        """Returns the value in a form that holds from any working directory."""
        return _each_text(lambda text: self.anchor(text, folder), value)

    def loaded(self, value: Any, name: str) -> Any:
        """Returns the value with each text replaced by the object that it names."""
        load = self.load
        return _each_text(lambda text: load(text, name), value) if load else value


def _each_text(change: Callable[[str], Any], value: Any) -> Any:
    if type(value) is dict:
        return {name: _each_text(change, x) for name, x in value.items()}
    if type(value) is tuple:
        return tuple(_each_text(change, x) for x in value)
    return change(value) if isinstance(value, str) and value != "none" else value


def names_robot(text: object) -> bool:
    """Returns whether it is the path of a legged robot's TOML file or deploy config."""
    return isinstance(text, str) and text.lower().endswith((".toml", ".yaml", ".yml"))


def anchored_arguments(name: object, args: dict[str, Any], folder: Path = Path()) -> dict[str, Any]:
    """Returns an env's arguments, with absolute paths for a robot's `model` and `policy`."""
    args = dict(args)
    for key in ("model", "policy") if names_robot(name) else ():
        if args.get(key) not in (None, "", "none") and isinstance(args[key], str | os.PathLike):
            args[key] = _absolute(os.fspath(args[key]), folder)
    return args


def _absolute(text: str, folder: Path) -> str:
    # Links stay, since a file finds its neighbours beside the name that it was opened by.
    return text if kinds.is_url(text) else os.path.abspath(located(text, folder))


def _anchored_env(text: str, folder: Path) -> str:
    return _absolute(text, folder) if names_robot(text) else anchored_spec(text, folder)


def _anchored_path(text: str, folder: Path) -> str:
    return text if bundled(text, folder) else str((folder / Path(text).expanduser()).absolute())


def _anchored_with_modules(text: str, folder: Path) -> str:
    source = PolicySource.with_modules(text)
    modules = text.removeprefix(source.name) if source.modules else ""
    return _anchored_path(source.name, folder) + modules


def _anchored_base(text: str, folder: Path) -> str:
    return anchored_spec(text, folder) if names_code(text) else _anchored_path(text, folder)


def _text_or_object(value: Any) -> Any:
    """Checks a text. Training checks an object, against the weights or the observations."""
    return kinds.text(value) if isinstance(value, str | os.PathLike) else value


def _text_or_function(value: Any) -> Any:
    if not (isinstance(value, str) or callable(value)):
        raise UsageTypeError(f"expected a function, got {kinds.shown(value)}")
    return _text_or_object(value)


def _policy(value: Any) -> str | PolicySource:
    """Returns a path as text, which a config file can hold, or else the source of an object."""
    source = PolicySource.of(value)
    return source if source is value or source.opened else source.name


def _policies(value: Any) -> tuple[str | PolicySource, ...]:
    several = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    sources = tuple(map(_policy, value if several else [value]))
    for source in sources:
        if isinstance(source, str):
            PolicySource.with_modules(source)  # refuses an empty list of modules
    return sources


def _base(value: Any) -> str | PolicySource:
    if callable(value) and not hasattr(value, "source"):
        return PolicySource("your function", function=value)
    return _policy(value)


def _teacher(value: Any) -> Any:
    """Takes a policy that can be stepped as it is, since it may run code of the user's."""
    return value if hasattr(value, "initial_state") else _policy(value)


def _source(text: str, option: str) -> PolicySource:
    return PolicySource(text)


def _source_with_modules(text: str, option: str) -> PolicySource:
    return PolicySource.with_modules(text)


path = Reference(kinds.text, _anchored_path)
policy = Reference(_policy, _anchored_path, _source)
policies = Reference(_policies, _anchored_with_modules, _source_with_modules)
base = Reference(_base, _anchored_base, _source)
teacher = Reference(_teacher, _anchored_path, _source)
env = Reference(_text_or_object, _anchored_env, metavar="NAME")
function = Reference(_text_or_function, anchored_spec, load_object, "FILE.py:NAME")
optimizer = Reference(_text_or_object, anchored_spec, load_optimizer, "NAME")
named_objects = Reference(
    kinds.table(_text_or_object), anchored_spec, load_object, "NAME=FILE.py:NAME"
)
