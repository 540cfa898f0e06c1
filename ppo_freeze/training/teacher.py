"""A run's teacher: any policy that can be loaded, fitted to the observations of the env."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_freeze.config.policy_source import PolicySource
from ppo_freeze.config.run import Config
from ppo_freeze.errors import UsageError, brief, warn
from ppo_freeze.networks.bound import BoundPolicy
from ppo_freeze.networks.policy import Network, RecurrentNetwork
from ppo_freeze.store import migrations
from ppo_freeze.store.policy import SavedPolicy, read_policy
from ppo_freeze.store.run_folder import TEACHER
from ppo_freeze.training.start import Start

_FAR = 1e6  # an action before it is squashed or clipped


def read_teacher(config: Config, resumed: Path | None) -> SavedPolicy | None:
    """Returns the teacher that a path names, or a `resumed` run's copy if none is named again."""
    source, assume = config.teaching.teacher, config.networks.assume or {}
    if not isinstance(source, PolicySource):
        return None
    kept, named = None, config.settings.named
    if resumed and (resumed / TEACHER).exists():
        kept = read_policy(resumed / TEACHER, "teacher")
    if resumed and "teacher" not in named:
        if "teacher_assume" in named:
            raise UsageError("`teacher_assume` needs `teacher`, since the run has read its own")
        if kept and "assume" in named:
            warn("`assume` has no effect on the run's copy of its teacher. Give `teacher` again")
        if kept:
            return kept
        assume = migrations.teachers_assumptions(config.settings)
    saved = read_policy(source, "teacher", assume=assume | (config.teaching.teacher_assume or {}))
    if saved.description.needs_code:
        raise UsageError(
            f"`teacher`: {source} needs code of your own to run. Give its export, or in Python "
            "what load_policy returns for it"
        )
    if kept and not _same_weights(kept, saved):
        warn(f"`teacher`: {source} is not the teacher that the run has had so far")
    return saved


def _same_weights(a: SavedPolicy, b: SavedPolicy) -> bool:
    ours, theirs = jax.tree.leaves(a.weights), jax.tree.leaves(b.weights)
    return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))


def teacher_of(teacher: BoundPolicy | None, start: Start, obs_shapes: Any) -> Network | None:
    """Returns a network from the env's observations to the teacher's deterministic actions."""
    size = start.description.action_size
    if teacher is None:
        return None
    obs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), obs_shapes)
    try:
        read = _reading(teacher, obs)
        if (width := _action(teacher, read(obs)).shape[-1]) != size:
            raise UsageError(f"it gives {width} actions, but the env has {size}")
    except UsageError as error:
        raise UsageError(f"`teacher`: {error}") from None
    ours, theirs = (
        float(np.max(x.postprocess(jnp.full(size, _FAR))))
        for x in (start.networks.parametric_action_distribution, teacher.distribution)
    )
    if theirs > 1.001 * ours:
        warn(
            f"`teacher`: its actions can pass {ours:g}, where the student's end. If they do, give "
            "the student `distribution_type` normal"
        )

    def step(normalizer: None, variables: None, obs: Any, state: Any) -> Any:
        return teacher.step(read(obs), state)

    return Network(RecurrentNetwork(lambda key: None, step, teacher.initial_state))


def _reading(teacher: BoundPolicy, obs: Any) -> Callable[[Any], Any]:
    """Returns a function from the env's observations to the part that the teacher takes."""
    if not isinstance(obs, Mapping):
        return lambda obs: obs
    if isinstance(known := teacher.obs_shapes, Mapping):  # the keys that it ignores may differ
        shapes = jax.tree.map(lambda x: x.shape[1:], dict(obs))
        keys = [key for key in obs if shapes[key] == known.get(key)]
        return lambda obs: {key: obs[key] for key in keys}
    with contextlib.suppress(UsageError):  # an imported file finds its own keys
        _action(teacher, obs)
        return lambda obs: obs
    fitting = [key for key, x in obs.items() if getattr(x, "shape", ())[1:] == known]
    if len(fitting) != 1 and "state" not in fitting:
        raise UsageError(
            f"it takes one array of shape {known}, and the env has "
            f"{' and '.join(fitting) or 'none'} of that shape"
        )
    return lambda obs: obs["state" if "state" in fitting else fitting[0]]


def _action(teacher: BoundPolicy, obs: Any) -> Any:
    try:
        return jax.eval_shape(lambda obs: teacher.step(obs, teacher.initial_state(1))[0], obs)
    except TypeError as error:
        raise UsageError(f"it fails on this env's observations: {brief(error)}") from error
