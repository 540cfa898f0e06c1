"""Writing checkpoints as Brax does, for `save_checkpoint_path`."""

import itertools
from pathlib import Path

from ppo_freeze.errors import UsageError, warn
from ppo_freeze.store import arrays, files
from ppo_freeze.store.brax_config import PPO_CONFIG, config_for_brax
from ppo_freeze.store.policy import SavedPolicy


class BraxFolder:
    """A folder for each step. Unlike Brax, it never writes over an earlier run's."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"`save_checkpoint_path`: cannot make the folder: {error}") from error

    def save(self, step: int, saved: SavedPolicy) -> None:
        folder = self.path / f"{step:012d}"
        with files.writing(folder), files.arriving(folder) as partial:
            arrays.write_arrays(partial, tuple(saved.weights))
            (partial / PPO_CONFIG).write_text(config_for_brax(saved.description))
            if folder.exists():
                names = (folder.with_name(f"{folder.name}.replaced{n}") for n in itertools.count(1))
                aside = folder.rename(next(name for name in names if not name.exists()))
                warn(f"`save_checkpoint_path`: {folder} was there already, and is now {aside}")
