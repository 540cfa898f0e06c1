"""Where a report or a video goes. The checks import nothing slow, so that they come first."""

import os
from pathlib import Path

from ppo_freeze.errors import RunError, UsageError

MARK = '<meta name="generator" content="ppo-freeze report">'


def check_destination(path: Path, option: str, *, replace_report: bool = False) -> None:
    """Refuses a path that can't be written, or where something would be lost."""
    try:
        if os.path.lexists(path) and not (replace_report and _is_report(path)):
            what = "exists and is no report" if replace_report else "exists"
            raise UsageError(f"`{option}`: {path} {what}; name a new file")
        folder = next(each for each in path.absolute().parents if each.exists())
    except OSError as error:
        raise UsageError(f"`{option}`: cannot write {path}: {error.strerror}") from None
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        cause = "is read-only" if folder.is_dir() else "is no folder"
        raise UsageError(f"`{option}`: cannot write {path}: {folder} {cause}")


def write_whole(path: Path, content: bytes) -> None:
    """Writes all of the file or none of it, and the folders that lead to it."""
    from ppo_freeze.store.arrays import arriving

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with arriving(path) as partial:
            partial.write_bytes(content)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.read(1024)
