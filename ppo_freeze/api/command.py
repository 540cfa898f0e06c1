"""What the functions of all commands share: their keywords, and how their results are shown."""

import abc
import contextlib
import functools
import gc
import inspect
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from ppo_freeze.api.compile_cache import cached_compilations
from ppo_freeze.config.commands import COMMAND_GROUPS
from ppo_freeze.config.options import Option, options_of
from ppo_freeze.console import Console
from ppo_freeze.errors import UsageTypeError, refusing_bad_paths, suggestion

P = ParamSpec("P")
T = TypeVar("T")


def command(function: Callable[P, T]) -> Callable[P, T]:
    """Gives a function the options of its command, and runs it with the caches on."""
    options = options_of(COMMAND_GROUPS[function.__name__])

    @functools.wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        check_keywords(function.__name__, keywords, options)
        with refusing_bad_paths(), cached_compilations(), _collecting_garbage_rarely():
            return function(*args, **keywords)

    publish(call, options)
    return call


def check_keywords(function: str, names: Iterable[str], options: Mapping[str, Option]) -> None:
    for name in names:
        if name not in options:
            raise UsageTypeError(
                f"{function}() has no keyword {name!r}.{suggestion(name, options)}"
            )


def publish(function: Callable[..., Any], options: Mapping[str, Option]) -> None:
    """Shows each option in `help(function)` and in `inspect.signature(function)`."""
    signature = inspect.signature(function)
    parameters = [x for x in signature.parameters.values() if x.kind is not x.VAR_KEYWORD]
    lines = [inspect.cleandoc(function.__doc__ or ""), "", "Options:"]
    for name, option in options.items():
        lines.append(f"    {name}: {option.help}.")
        if name not in signature.parameters:
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, kind, default=option.default))
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    function.__doc__ = "\n".join(lines)


@contextlib.contextmanager
def _collecting_garbage_rarely() -> Iterator[None]:
    """Tracing makes many objects and few cycles, so looking for those is time lost."""
    before = gc.get_threshold()
    gc.set_threshold(500_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)


class Result(abc.ABC):
    """What a command returns. It prints as on the command line; in a notebook, with pictures."""

    @abc.abstractmethod
    def show(self, console: Console) -> None:
        """Prints it."""

    @property
    def pictures(self) -> list[Path]:
        """The plots and videos that were written."""
        return []

    @property
    def failure(self) -> str | None:
        """Why the command line exits with 1 after showing it, if it does."""
        return None

    def __repr__(self) -> str:
        text = io.StringIO()
        self.show(Console(file=text))
        return text.getvalue().rstrip("\n")

    def _ipython_display_(self) -> None:
        from IPython.display import SVG, Image, Video, display

        print(self)
        embed: dict[str, Callable[..., Any]] = {".png": Image, ".gif": Image, ".svg": SVG}
        embed[".mp4"] = functools.partial(Video, embed=True)
        for path in self.pictures:
            if path.suffix.lower() in embed and path.is_file():
                display(embed[path.suffix.lower()](filename=str(path)))


class FileResult(Result):
    """A result that stands for the file that was written, wherever a path is taken."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)
