"""Writing files whole or not at all. Nothing slow is imported, so that checks can come first."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from ppo_freeze.errors import RunError, UsageError, brief

ON_WINDOWS = os.name == "nt"  # which opens no folder, and syncs only what is open for writing
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


def check_destination(path: Path, option: str, *, may_exist: bool = False) -> None:
    """Refuses a path that can't be written, or where something would be lost."""
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.lstat()
            if not may_exist:
                raise UsageError(f"`{option}`: {path} exists; name a new file")
        folder = next(each for each in path.absolute().parents if each.exists())
    except OSError as error:
        raise UsageError(f"`{option}`: cannot write {path}: {error.strerror}") from None
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        cause = "is read-only" if folder.is_dir() else "is no folder"
        raise UsageError(f"`{option}`: cannot write {path}: {folder} {cause}")


def write_whole(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Writes all of the file or none of it, and the folders that lead to it."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with arriving(path) as partial:
            partial.touch(mode | 0o600)
            partial.write_bytes(content)


@contextlib.contextmanager
def arriving(destination: Path) -> Iterator[Path]:
    """Yields a path to write a file or folder at. It becomes `destination` whole, or not at all."""
    path = destination.with_name(f".{destination.name[:32]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield path
        for each in [*path.rglob("*"), path]:
            _sync(each)
        path.replace(destination)
    finally:
        remove(path)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full disk or a read-only folder into a message."""
    try:
        yield
    except (OSError, ValueError) as error:  # TensorStore reports the system's errors as ValueError
        named = (x for x in map(os.strerror, _WRITE_ERRORS) if x in str(error))
        cause = getattr(error, "strerror", None) or next(named, brief(error))
        raise RunError(f"cannot write {path}: {cause}. Earlier files are unharmed.") from error


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


def _sync(path: Path) -> None:
    if ON_WINDOWS and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if ON_WINDOWS else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
