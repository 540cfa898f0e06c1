"""How the package says that the caller, not the code, has something to change.

Messages put an option's name in backticks; the command line shows it as the flag.
"""

import contextlib
import difflib
import errno
import re
import warnings
from collections.abc import Iterable, Iterator

_BAD_PATH = (errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR)
# What a terminal obeys, what turns text around, and the bytes of a name that isn't UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""Returns the text with control characters spelt out, as in `\x1b`. Lines and tabs stay."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class UsageError(ValueError):
    """A mistake in the arguments or files given. The message says what to change."""

    def __str__(self) -> str:
        return printable(super().__str__())


class UsageTypeError(UsageError, TypeError):
    """An argument that doesn't exist, or is the wrong kind of thing."""


class UsageWarning(UserWarning):
    """The run goes on, but probably not as the caller meant."""


class RunError(RuntimeError):
    """A run that began well cannot go on. Its checkpoints are whole."""

    def __str__(self) -> str:
        return printable(super().__str__())


def warn(message: str) -> None:
    warnings.warn(printable(message), UsageWarning, stacklevel=2)


@contextlib.contextmanager
def refusing_bad_paths() -> Iterator[None]:
    """Turns the error of a path that can't be entered, or is too long, into a `UsageError`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # `Path.resolve` raises a RuntimeError in place of the OSError for a loop of links.
        cause = error.__context__ if type(error) is RuntimeError else error
        if not (isinstance(cause, OSError) and cause.errno in _BAD_PATH and cause.filename):
            raise
        raise UsageError(f"cannot use {cause.filename!s:.300}: {cause.strerror}") from error


@contextlib.contextmanager
def refusing(problem: str) -> Iterator[None]:
    """Turns what a library raises about a file's content into a short `UsageError`."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # the errors of onnx and torch have no other base
        raise UsageError(f"{problem}: {brief(error)}") from error


def suggestion(name: str, choices: Iterable[str]) -> str:
    """Returns ` Did you mean 'x'?` for the nearest choice, or nothing if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def unknown(what: str, name: str, choices: Iterable[str]) -> str:
    """Returns the message for a name that isn't among `choices`."""
    choices = list(choices)
    listed = ", ".join(choices)
    return f"no {what} is named {name!r}.{suggestion(name, choices)}\n  choices: {listed}"


def brief(error: BaseException, limit: int = 200) -> str:
    """Returns another library's exception in one line, without the arrays that it may print."""
    line = printable(str(error).strip().partition("\n")[0])
    return f"{type(error).__name__}: {line[:limit]}{'...' if len(line) > limit else ''}"
