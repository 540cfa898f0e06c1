"""What a run takes from the user's files, and keeps so that a later edit doesn't change it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ppo_freeze.config.inputs import Inputs, code_inputs, env_inputs
from ppo_freeze.config.train import Config
from ppo_freeze.errors import UsageError, warn
from ppo_freeze.sim.load import made_from
from ppo_freeze.store.policy import SavedPolicy, read_policy
from ppo_freeze.store.run_folder import TEACHER


def inputs_of(env: Any, typed: Mapping[str, Any]) -> Inputs:
    """Returns the files of the env, and of each of the `typed` options that names code."""
    inputs = code_inputs({name: x for name, x in typed.items() if name != "env_args"})
    if task := made_from(env):
        inputs |= vars(env).get("inputs") or env_inputs(task["env"], task["env_args"])
    return inputs


def read_teacher(config: Config, resumed: Path | None) -> SavedPolicy | None:
    """Returns the teacher that a path names, or a `resumed` run's copy if none is named again."""
    path, assume = config.teaching.teacher, config.networks.assume or {}
    if not isinstance(path, str):
        return None
    kept = None
    if resumed and (resumed / TEACHER).exists():
        kept = read_policy(resumed / TEACHER, "teacher")
    if resumed and "teacher" not in config.named:
        if "teacher_assume" in config.named:
            raise UsageError("`teacher_assume` needs `teacher`, since the run has read its own")
        if kept and "assume" in config.named:
            warn("`assume` has no effect on the run's copy of its teacher. Give `teacher` again")
        if kept:
            return kept
        # A run of format 2 has no copy. If it loaded weights, its `assume` was for those alone.
        networks = config.networks
        if networks.init_from or networks.restore_checkpoint_path or config.typed.get("base"):
            assume = {}
    saved = read_policy(path, "teacher", assume=assume | (config.teaching.teacher_assume or {}))
    if saved.description.needs_code:
        raise UsageError(
            f"`teacher`: {path} needs code of your own to run. Give its export, or in Python what "
            "load_policy returns for it"
        )
    if kept and not _same_weights(kept, saved):
        warn(f"`teacher`: {path} is not the teacher that the run has had so far")
    return saved


def _same_weights(a: SavedPolicy, b: SavedPolicy) -> bool:
    ours, theirs = jax.tree.leaves(a.weights), jax.tree.leaves(b.weights)
    return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))
