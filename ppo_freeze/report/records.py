"""What a run folder's small files say of the run. Each may be missing, and is then empty."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ppo_freeze.errors import brief, warn
from ppo_freeze.store import policy, resume
from ppo_freeze.store.config_file import CHECKPOINTS, CONFIG, loads_weights, read_config
from ppo_freeze.store.migrations import FORMAT_VERSION, check_version
from ppo_freeze.store.run_folder import SUMMARY


class Records:
    """A run's config and summary, and the `resume`, `policy` and `check` records of one checkpoint.

    The checkpoint is by default the latest.
    """

    def __init__(self, path: Path, checkpoint: Path | None = None) -> None:
        self.path = path
        config = read_config(path / CONFIG, "run") if (path / CONFIG).is_file() else {}
        self.config = {name: x for name, x in config.items() if x != "none"}
        self.summary = _read(path / SUMMARY)
        checkpoint = checkpoint or next(iter(policy.step_folders(path / CHECKPOINTS)), None)
        self.resume = _read(checkpoint / "resume" / resume.RECORD) if checkpoint else {}
        self.policy = _read(checkpoint / "policy" / policy.RECORD) if checkpoint else {}
        self.check = policy.read_check(checkpoint) if checkpoint else None

    @property
    def pretrained(self) -> bool:
        """Whether the run started from weights that it was given."""
        # In Python, a base is inside the `network_factory`, so only a checkpoint shows it.
        on_a_base = self.policy.get("network", {}).get("kind") == "base" and bool(self.resume)
        return on_a_base or loads_weights(self.config)

    @property
    def frozen(self) -> list[str] | None:
        """The frozen paths, or None if no file says yet."""
        return self.summary.get("frozen", self.resume.get("frozen"))


def covers(paths: Iterable[str], name: str) -> bool:
    """Returns whether `name` is one of `paths`, or lies beneath one."""
    return any(f"{name}/".startswith(f"{path}/") for path in paths)


def _read(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        version = record.get("format_version", FORMAT_VERSION)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, AttributeError) as error:
        warn(f"{path} is damaged, so it is left out: {brief(error)}")
        return {}
    check_version(version, path)
    return record
