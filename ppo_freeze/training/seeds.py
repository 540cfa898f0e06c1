"""Several seeds in one run: the options of each, and their results as a mean and a spread."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppo_freeze.config.run import Config
from ppo_freeze.config.train import OPTIONS
from ppo_freeze.errors import UsageError
from ppo_freeze.store.config_file import CONFIG, has_checkpoint, read_config, seed_folder
from ppo_freeze.store.weights import Weights

_FOLDERS = [name for name, option in OPTIONS.items() if option.per_seed]
_WORST_FIRST = ["worse", "mixed", "same", "better"]


def configs_of(config: Config) -> list[Config]:
    """Returns each seed's config, with its own seed and folders."""
    first, count = config.sizes.seed, config.sizes.num_seeds
    values = config.values()
    if count == 1:
        return [config]

    def of(seed: int) -> Config:
        folders = {k: str(seed_folder(Path(values[k]), seed)) for k in _FOLDERS if values[k]}
        return config.replace(seed=seed, **folders)

    return [of(seed) for seed in range(first, first + count)]


def whole_values(config: Config, of_a_seed: Config) -> dict[str, Any]:
    """Returns the saved config of a whole run: one seed's, without what is its alone."""
    saved, whole = of_a_seed.saved_values(), config.values()
    return saved | {k: whole[k] for k in ("seed", "num_seeds", *_FOLDERS) if k in saved}


def check_resumed(config: Config) -> None:
    """Refuses other seeds, since they decide a folder's layout and all that it holds."""
    folder, now = config.output.folder, vars(config.sizes)
    if not (folder and config.output.resume and (folder / CONFIG).is_file()):
        return
    then = {"num_seeds": 1, "seed": 0} | read_config(folder / CONFIG, "resume")
    settled = now["num_seeds"] > 1 or has_checkpoint(folder)
    fixed = ["num_seeds", "seed"] if settled else ["num_seeds"]
    for name in fixed:
        if then[name] != now[name]:
            raise UsageError(f"`resume`: `{name}` was {then[name]}, and can't become {now[name]}")


def params_of(weights: Sequence[Weights], num_seeds: int) -> Any:
    """Returns Brax's `(normalizer, policy, value)`, or in a run of several seeds a list of them."""
    params = [tuple(each) for each in weights]
    return params if num_seeds > 1 else params[0]


def merged(rows: Sequence[Mapping[str, float]], num_seeds: int) -> dict[str, float]:
    """Returns each metric's mean over the seeds that have it, and `NAME_seed_std`."""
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
    """Returns the summary of a whole run, from that of each seed."""
    names = ["initial_return", "final_return"]
    if any(each.get("final_unshifted_return") is not None for each in summaries.values()):
        names += ["initial_unshifted_return", "final_unshifted_return"]
    if all("final_success" in each for each in summaries.values()):
        names += ["initial_success", "final_success"]
    returns = []
    for summary in summaries.values():
        returns.append({name: summary[name] for name in names if summary[name] is not None})
    unknown = {name + end: None for name in names for end in ("", "_seed_std")}
    whole: dict[str, Any] = {"seeds": list(summaries), **unknown, **merged(returns, len(returns))}
    verdicts = [each["check"]["verdict"] for each in summaries.values() if "check" in each]
    if len(verdicts) == len(summaries):
        whole["check"] = {"verdict": min(verdicts, key=_WORST_FIRST.index), "verdicts": verdicts}
    return whole
