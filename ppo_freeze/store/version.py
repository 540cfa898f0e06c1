"""The version of the stored format, which docs/run-folder.md describes."""

from pathlib import Path
from typing import Any

from ppo_freeze.errors import UsageError

FORMAT_VERSION = 3


def check_version(version: Any, path: Path) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this release of ppo_freeze reads up to "
            f"{FORMAT_VERSION}. Install a newer one."
        )
