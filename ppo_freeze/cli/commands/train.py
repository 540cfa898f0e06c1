"""Trains a policy with PPO.

With no --env, it repairs the bundled ant: a residual on a pretrained base, one leg at 20% strength.
With --env, it trains on that env's tuned recipe, which replaces some of the defaults below.
With --env-shift and --base or --lora, it repairs the policy. Otherwise, from --base or --init-from,
it starts with caution: a warm-up, a low rate and limits on the KL.
With --teacher, the first half of the steps is distillation.
Numbers may be typed as 2M or 50k, and `none` unsets an option.
"""

import dataclasses
import functools
import re
import secrets
import time
import warnings
from pathlib import Path
from typing import Any

from ppo_freeze.cli import cluster, precedence, recipes
from ppo_freeze.cli.architecture import (
    ARCHITECTURE,
    Architecture,
    fine_tuning_factory,
    network_factory,
)
from ppo_freeze.cli.task import Task
from ppo_freeze.config import kinds
from ppo_freeze.config.options import Options, option
from ppo_freeze.config.references import names_code
from ppo_freeze.config.train import GROUPS as TRAINING
from ppo_freeze.config.train import Config, python_values
from ppo_freeze.console import Console
from ppo_freeze.imports import quietly
from ppo_freeze.store.config_file import has_checkpoint, seed_folders
from ppo_freeze.store.inputs import RobotFiles


@dataclasses.dataclass(frozen=True)
class Presets(Options):
    """Many options at once"""

    task: str | None = option(
        None, kinds.choice(*recipes.BUNDLED_TASKS), "a damaged robot and its base: ant or humanoid"
    )
    config: str | None = option(None, kinds.text, "a TOML file, such as a run's; flags win over it")


GROUPS = [Task, Architecture, *TRAINING, Presets, cluster.Cluster]
DEFAULTS = {**recipes.GENERAL, "out": "runs/ENV-DATE-TIME-ID"}
_OTHER_POLICIES = ("init_from", "restore_checkpoint_path", "teacher")  # which `assume` serves too


def run(flags: dict[str, Any]) -> None:
    with cluster.joined(cluster.Cluster.pick(flags)):
        typed, notes = precedence.resolve(flags, flags.get("config"))
        with quietly():
            from ppo_freeze.training.run import run as train

        values = python_values(typed)
        if not typed.keys() & {"out", "resume"}:
            values["out"] = _new_folder(typed["env"])
        factory_for = None
        if not _network_is_saved(typed, flags):
            if typed.get("network_factory") or not (typed.get("base") or typed.get("init_from")):
                values["network_factory"] = network_factory(typed)
            else:
                factory_for = functools.partial(fine_tuning_factory, typed)
        if typed.get("base") and not any(map(typed.get, _OTHER_POLICIES)):
            values.pop("assume", None)  # it was for the base
        if "learning_rate" not in flags:  # it is the recipe's, which an optimizer may overrule
            warnings.filterwarnings("ignore", "`learning_rate` has no effect")
        # Before the env, which takes seconds to make.
        named = precedence.named_options(flags, flags.get("config"))
        config = Config.of(values, {"network_factory": None, **typed}, named)
        for note in notes:
            Console(config.output.verbose).note(note)
        train(_env(typed, named), config, factory_for)


def _env(typed: dict[str, Any], named: dict[str, Any]) -> Any:
    """Makes the env. A resumed robot is the one that was saved, unless it is `named` again."""
    from ppo_freeze.store.policy import latest_inputs

    if not _resumes(typed):
        return Task.pick(typed).make()
    run = Path(typed["resume"]).expanduser()
    run = next(iter(seed_folders(run)), run)
    return Task.pick(typed).make(True, RobotFiles.to_restore(latest_inputs(run), run, named))


def _network_is_saved(typed: dict[str, Any], flags: dict[str, Any]) -> bool:
    """Returns whether a checkpoint describes the network, so that the run needs no base file."""
    own_code = typed.get("network_factory") or names_code(typed.get("base"))
    return _resumes(typed) and not (own_code or flags.keys() & ARCHITECTURE.keys())


def _resumes(typed: dict[str, Any]) -> bool:
    return bool(typed.get("resume")) and has_checkpoint(Path(typed["resume"]).expanduser())


def _new_folder(env: str) -> str:
    """Returns a folder's name. Its random end keeps apart runs that start in the same second."""
    name = re.sub(r"\W+", "_", env.rpartition(":")[2])
    return f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
