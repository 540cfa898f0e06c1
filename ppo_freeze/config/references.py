"""The kinds of option whose text refers to a file: a path, or an object as in `file.py:name`."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ppo_freeze.config import kinds
from ppo_freeze.config.optimizers import load_optimizer
from ppo_freeze.errors import UsageTypeError
from ppo_freeze.imports import anchored_spec, load_object
from ppo_freeze.pretrained import bundled


@dataclasses.dataclass(frozen=True)
class Reference:
    """A kind that also knows what its text refers to. An option may hold one text or several."""

    check: kinds.Kind  # of the value that Python gives
    anchor: Callable[[str, Path], str]  # makes a text that is relative to a folder absolute
    # If the option takes an object: what makes it from a text and the option's name. Flags and
    # files keep the text, which `check_text` checks, since loading imports JAX.
    load: Callable[[str, str], Any] | None = None
    check_text: kinds.Kind = kinds.text
    metavar: str = "PATH"

    def __call__(self, value: Any) -> Any:
        return self.check(value)

    def anchored(self, value: Any, folder: Path) -> Any:
        """Returns the value in a form that holds from any working directory."""
        return _each_text(lambda text: self.anchor(text, folder), value)

    def loaded(self, value: Any, name: str) -> Any:
        """Returns the value as Python would give it."""
        load = self.load
        return _each_text(lambda text: load(text, name), value) if load else value


def _each_text(change: Callable[[str], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _each_text(change, x) for name, x in value.items()}
    if isinstance(value, tuple):
        return tuple(_each_text(change, x) for x in value)
    return change(value) if isinstance(value, str) and value != "none" else value


def names_code(text: Any) -> bool:
    """Returns whether it is `file.py:name`, and not the path of a file."""
    return isinstance(text, str) and ".py:" in text and not os.path.exists(text)


def names_robot(text: Any) -> bool:
    """Returns whether it is the path of a TOML file, which as an env describes a legged robot."""
    return isinstance(text, str) and text.lower().endswith(".toml")


def anchored_arguments(name: str, args: dict[str, Any], folder: Path = Path()) -> dict[str, Any]:
    """Returns an env's arguments, with an absolute path for a robot's `model`."""
    model = args.get("model")
    if not (names_robot(name) and model and isinstance(model, str | os.PathLike)):
        return args
    return args | {"model": _resolved(os.fspath(model), folder)}


def _resolved(text: str, folder: Path) -> str:
    # Links stay, since a file finds its neighbours beside the name that it was opened by.
    return text if kinds.is_url(text) else os.path.abspath(folder / os.path.expanduser(text))


def _anchored_env(text: str, folder: Path) -> str:
    return (_resolved if names_robot(text) else anchored_spec)(text, folder)


def _anchored_path(text: str, folder: Path) -> str:
    return text if bundled(text, folder) else str((folder / Path(text).expanduser()).absolute())


def _anchored_source(text: str, folder: Path) -> str:
    name, modules = kinds.split_modules(text)
    return _anchored_path(name, folder) + (text[len(name) :] if modules else "")


def _anchored_base(text: str, folder: Path) -> str:
    return (anchored_spec if names_code(text) else _anchored_path)(text, folder)


def _callable(value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise UsageTypeError(f"expected a function, got {kinds.shown(value)}")
    return value


def _unchecked(value: Any) -> Any:
    return value


path = Reference(kinds.text, _anchored_path)
sources = Reference(kinds.repeated, _anchored_source)  # each `PATH[:Module,Old=New]`
base = Reference(kinds.text, _anchored_base)  # a policy's path, or a function's `file.py:name`
env = Reference(kinds.text, _anchored_env, metavar="NAME")
function = Reference(_callable, anchored_spec, load_object, metavar="FILE.py:NAME")
# Training checks these two against the weights.
optimizer = Reference(_unchecked, anchored_spec, load_optimizer, metavar="NAME")
named_objects = Reference(
    kinds.table(_unchecked),
    anchored_spec,
    load_object,
    kinds.table(kinds.text),
    "NAME=FILE.py:NAME",
)
