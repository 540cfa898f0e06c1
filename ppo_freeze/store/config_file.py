"""A run's options as a TOML file."""

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from ppo_freeze.config.options import is_plain
from ppo_freeze.config.toml_file import read_toml
from ppo_freeze.errors import UsageError
from ppo_freeze.store import migrations

CONFIG, CHECKPOINTS = "config.toml", "checkpoints"  # in a run folder
PYTHON_OBJECTS = "python_objects"  # the options that were given as objects, which no file can hold
# Options that only say what a run starts from. Once it has a checkpoint, it needs them no more.
_WEIGHTS = ("base", "init_from", "restore_checkpoint_path", "restore_params")
SETTLED = (*_WEIGHTS, "network_factory")


def read_config(path: Path, option: str) -> dict[str, Any]:
    """Keys may be spelled as flags are, and in any letter case."""
    values: dict[str, Any] = {}
    for key, value in read_toml(path, option).items():
        name = key.lower().replace("-", "_")
        if name in values:
            raise UsageError(f"`{option}`: {path} sets {name} twice")
        values[name] = value
    if "format_version" in values:  # so a run wrote it
        version = values.pop("format_version")
        migrations.check_version(version, path)
        values = migrations.config(values, version)
        if "demos" not in values:
            values.setdefault("init_noise_std", "none")  # the factory's own, and not a recipe's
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
    settled = SETTLED if has_checkpoint(run) else ()
    for name in values.pop(PYTHON_OBJECTS, ()):
        if name not in (*given, *settled):
            raise UsageError(f"`resume`: the run got `{name}` as a Python object, so give it again")
    return values


def loads_weights(config: Mapping[str, Any]) -> bool:
    """Returns whether a run with these saved options starts from weights that it was given."""
    for name in _WEIGHTS:
        if config.get(name, "none") not in ("none", []) or name in config.get(PYTHON_OBJECTS, ()):
            return True
    return False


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


def config_text(values: Mapping[str, Any], objects: Collection[str] = ()) -> str:
    """Returns the options as TOML. That has no None, so it is spelled "none", as in a flag.

    Those that are no plain values, and any other `objects`, are only listed by name.
    """
    table: dict[str, Any] = {"format_version": migrations.FORMAT_VERSION}
    for name, value in values.items():
        if is_plain(value) and name not in objects:
            table[name] = "none" if value is None else value
    if left_out := {*values, *objects} - table.keys():
        table[PYTHON_OBJECTS] = sorted(left_out)
    return tomli_w.dumps(table)
