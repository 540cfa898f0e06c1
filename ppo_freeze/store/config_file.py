"""A run's options as a TOML file."""

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from ppo_freeze.config.kinds import is_url
from ppo_freeze.config.options import is_plain
from ppo_freeze.config.toml_file import read_toml
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.store.version import FORMAT_VERSION, check_version

CONFIG, CHECKPOINTS = "config.toml", "checkpoints"  # in a run folder
PYTHON_OBJECTS = "python_objects"  # the options that were given as objects, which no file can hold
# What a run's own file leaves out was off in that run, so no recipe may fill it in.
_UNSET_BY_A_RUN = {
    "critic_warmup_iterations": 0,
    "pretrained_kl_cost": 0.0,
    "unshifted_share": 0.0,
    "max_kl": "none",
    "init_noise_std": "none",
}


def read_config(path: Path, option: str) -> dict[str, Any]:
    """Keys may be spelled as flags are, and in any letter case."""
    values: dict[str, Any] = {}
    for key, value in read_toml(path, option).items():
        name = key.lower().replace("-", "_")
        if name in values:
            raise UsageError(f"`{option}`: {path} sets {name} twice")
        values[name] = value
    if "format_version" in values and "demos" not in values:
        values = _UNSET_BY_A_RUN | values
    check_version(values.pop("format_version", FORMAT_VERSION), path)
    objects = values.get(PYTHON_OBJECTS, [])
    if not isinstance(objects, list) or not all(isinstance(name, str) for name in objects):
        raise UsageError(f"`{option}`: in {path}, {PYTHON_OBJECTS} must be a list of names")
    return values


def is_resumable(run: Path) -> bool:
    """Returns whether the folder holds a run of PPO, and not a clone or something else."""
    with contextlib.suppress(UsageError):
        return os.path.isfile(run / CONFIG) and "demos" not in read_config(run / CONFIG, "resume")
    return False


def resumed_options(resume: str | None, out: str | None, given: Collection[str]) -> dict[str, Any]:
    """Returns the saved options of the run to resume; none if a new run is to start.

    `out` and `resume` together mean: start in this folder, or go on if a run is there.
    """
    if not resume:
        return {}
    run = Path(resume).expanduser()
    if out and Path(out).expanduser().resolve() != run.resolve():
        raise UsageError(
            "`resume` goes on in the run's own folder, so `out` can't be another. "
            "Resume a copy of the folder, or start from its weights with `init_from`."
        )
    if out and not (run / CONFIG).exists():
        return {}
    if not (run / CONFIG).is_file():
        cause = f"it has no {CONFIG}" if run.exists() else "it doesn't exist"
        raise UsageError(f"`resume`: {run} is no run folder: {cause}")
    values = read_config(run / CONFIG, "resume")
    if "demos" in values:
        raise UsageError(f"`resume`: {run} is a cloned policy. Give it as `base` or `init_from`.")
    # A checkpoint has the weights, and describes the network or says that it can't.
    settled = ("network_factory", "restore_params") if has_checkpoint(run) else ()
    for name in values.pop(PYTHON_OBJECTS, ()):
        if name not in (*given, *settled):
            raise UsageError(f"`resume`: the run got `{name}` as a Python object, so give it again")
    for name in [name for name, x in values.items() if isinstance(x, str) and is_url(x)]:
        values[name] = os.path.abspath(values[name])
        warn(f"`{name}`: the run took a URL for the local path {values[name]}, and goes on with it")
    return values


def loads_weights(config: Mapping[str, Any]) -> bool:
    """Returns whether a run with these saved options starts from weights that it was given."""
    options = ("base", "init_from", "restore_checkpoint_path")
    if any(config.get(name, "none") not in ("none", []) for name in options):
        return True
    return "restore_params" in config.get(PYTHON_OBJECTS, ())


def has_checkpoint(run: Path) -> bool:
    """Returns whether the run has a checkpoint; with several seeds, whether each has one."""
    if seeds := seed_folders(run):
        count = read_config(run / CONFIG, "resume").get("num_seeds")
        return len(seeds) == count and all(map(has_checkpoint, seeds))
    return any(path.name.isdecimal() for path in (run / CHECKPOINTS).glob("*"))


def seed_folder(run: Path, seed: int) -> Path:
    """Returns the run folder of one of several seeds."""
    return run / f"seed-{seed}"


def seed_folders(run: Path) -> list[Path]:
    """Returns the seeds' folders in order, or none if this is no run of several seeds."""
    if not os.path.isfile(run / CONFIG) or os.path.exists(run / CHECKPOINTS):
        return []
    seeds = [path.name.removeprefix("seed-") for path in run.glob("seed-*/")]
    return [seed_folder(run, seed) for seed in sorted(map(int, filter(str.isdecimal, seeds)))]


def config_text(values: Mapping[str, Any]) -> str:
    """Returns the options as TOML. That has no None, so it is spelled "none", as in a flag."""
    values = {"format_version": FORMAT_VERSION, **values}
    kept = {name: "none" if x is None else x for name, x in values.items() if is_plain(x)}
    objects = sorted(values.keys() - kept.keys())
    return tomli_w.dumps({**kept, PYTHON_OBJECTS: objects} if objects else kept)
