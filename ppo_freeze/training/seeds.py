"""Several seeds in one run: the options of each, and their results as a mean and a spread."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppo_freeze.config.train import Config
from ppo_freeze.errors import UsageError
from ppo_freeze.store.config_file import CONFIG, has_checkpoint, read_config, seed_folder
from ppo_freeze.training.setup import Trainer

_PATHS = ("out", "resume", "save_checkpoint_path")


def own_options(config: Config) -> list[dict[str, Any]]:
    """For each seed, the options that differ from the whole run's."""
    first, count, values = config.sizes.seed, config.sizes.num_seeds, config.values()
    if count == 1:
        return [{}]
    return [
        {"seed": seed} | {k: str(seed_folder(Path(values[k]), seed)) for k in _PATHS if values[k]}
        for seed in range(first, first + count)
    ]


def check_resumed(config: Config) -> None:
    """Refuses other seeds, since they decide a folder's layout and all that it holds."""
    folder, now = config.output.folder, vars(config.sizes)
    if not (folder and config.output.resume and (folder / CONFIG).is_file()):
        return
    then = {"num_seeds": 1, "seed": 0} | read_config(folder / CONFIG, "resume")
    settled = now["num_seeds"] > 1 or has_checkpoint(folder)
    for name in ("num_seeds", "seed") if settled else ("num_seeds",):
        if then[name] != now[name]:
            raise UsageError(f"`resume`: `{name}` was {then[name]}, and can't become {now[name]}")


def params_of(trainers: Sequence[Trainer]) -> Any:
    """Brax's `(normalizer, policy, value)`, or in a run of several seeds a list of them."""
    params = [tuple(trainer.weights()) for trainer in trainers]
    return params if trainers[0].config.sizes.num_seeds > 1 else params[0]


def merged(rows: Sequence[Mapping[str, float]], num_seeds: int) -> dict[str, float]:
    """Each metric's mean over the seeds that have it, and as `NAME_seed_std` its deviation."""
    if num_seeds == 1:
        return dict(rows[0])
    result = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row[name] for row in rows if name in row]
        result[name] = float(np.mean(values))
        if len(values) > 1:
            result[f"{name}_seed_std"] = float(np.std(values, ddof=1))
    return result


def summary_of(summaries: Mapping[int, Mapping[str, Any]]) -> dict[str, Any]:
    """Of the whole run, from that of each seed."""
    names = ("initial_return", "final_return")
    returns = [{k: each[k] for k in names if each[k] is not None} for each in summaries.values()]
    unknown = {name + end: None for name in names for end in ("", "_seed_std")}
    return {"seeds": list(summaries), **unknown, **merged(returns, len(returns))}
