"""Importing: a user's `file.py:name`, extras, and libraries that talk while they load."""

import contextlib
import hashlib
import importlib
import importlib.util
import io
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ppo_freeze.errors import UsageError, brief, unknown

_PACKAGE = Path(__file__).parent
# A wheel has the examples' folder inside the package, and a checkout has it beside the package.
_ABOVE_EXAMPLES = _PACKAGE if (_PACKAGE / "envs").is_dir() else _PACKAGE.parent


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides the notices that Brax and MJX print as they load."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def without(*modules: str) -> Iterator[None]:
    """Makes these modules look uninstalled while it lasts, unless they are loaded already."""
    hidden = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


def require(extra: str, *modules: str) -> None:
    """Says how to install an extra, if any of the `modules` that it brings is missing."""
    for name in modules:
        if importlib.util.find_spec(name) is None:
            raise UsageError(
                f"{name} is not installed. In ppo_freeze's folder, run: pip install '.[{extra}]'"
            )


def located(name: str, folder: Path = Path()) -> Path:
    """Returns the path of a file that was named in `folder`.

    Where there is no `envs` of the user's, a name such as `envs/panda.py` is our example.
    """
    example = _ABOVE_EXAMPLES / name
    if Path(name).parent == Path("envs") and not (folder / "envs").exists() and example.is_file():
        return example
    return folder / os.path.expanduser(name)


def load_object(spec: str, option: str) -> Any:
    """Returns what `file.py:name` or `package.module:name` refers to. `option` is for messages."""
    source, _, name = spec.rpartition(":")
    is_module = all(part.isidentifier() for part in source.replace("-", "_").split("."))
    if not (source.endswith(".py") or is_module):
        raise UsageError(f"`{option}`: expected file.py:name or module:name, got {spec!r}")
    path = located(source).resolve()
    if source.endswith(".py") and not path.is_file():
        raise UsageError(f"`{option}`: there is no file {source}")
    try:
        module = _load_file(path) if source.endswith(".py") else importlib.import_module(source)
    except (ImportError, SyntaxError) as error:
        raise UsageError(f"`{option}`: cannot import {source}: {brief(error)}") from error
    if not hasattr(module, name):
        own = [
            n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        raise UsageError(f"`{option}`: in {source}, {unknown('class or function', name, own)}")
    return getattr(module, name)


def names_code(text: object) -> bool:
    """Returns whether it is `file.py:name`, and not the path of a file."""
    return isinstance(text, str) and ".py:" in text and not os.path.exists(text)


def anchored_spec(spec: str, folder: Path = Path()) -> str:
    """Returns `file.py:name`, relative to `folder`, with an absolute path. Other strings stay."""
    source, found, rest = spec.partition(".py:")
    return f"{located(f'{source}.py', folder).resolve()}:{rest}" if found else spec


def _load_file(path: Path) -> ModuleType:
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
