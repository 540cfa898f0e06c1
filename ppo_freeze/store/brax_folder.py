"""Writing checkpoints as Brax does, for `save_checkpoint_path`."""

import dataclasses
import itertools
import json
from pathlib import Path

from ppo_freeze.errors import UsageError, warn
from ppo_freeze.importers.brax import OUR_KEY, PPO_CONFIG
from ppo_freeze.networks.description import Description
from ppo_freeze.store import arrays, files
from ppo_freeze.store.policy import SavedPolicy, step_name


class BraxFolder:
    """A folder for each step. Unlike Brax, it never writes over an earlier run's."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"`save_checkpoint_path`: cannot make the folder: {error}") from error

    def save(self, step: int, saved: SavedPolicy) -> None:
        folder = self.path / step_name(step)
        with files.writing(folder), files.arriving(folder) as partial:
            arrays.write_arrays(partial, tuple(saved.weights))
            (partial / PPO_CONFIG).write_text(_config_for_brax(saved.description))
            if folder.exists():
                names = (folder.with_name(f"{folder.name}.replaced{n}") for n in itertools.count(1))
                aside = folder.rename(next(name for name in names if not name.exists()))
                warn(f"`save_checkpoint_path`: {folder} was there already, and is now {aside}")


def _config_for_brax(description: Description) -> str:
    """Returns the JSON that Brax reads.

    It has no initializers, on which Brax's own loader fails.
    """
    return json.dumps(
        {
            "action_size": description.action_size,
            "network_factory_kwargs": description.options if "brax" in description.kind else {},
            "normalize_observations": description.normalize_observations,
            "observation_size": description.observation_size,
            OUR_KEY: dataclasses.asdict(description),  # Brax's keys can't describe every network
        }
    )
