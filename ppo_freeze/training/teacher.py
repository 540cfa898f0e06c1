"""Learning from a teacher: any policy that can be loaded, as a loss term that imitates it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.distribution import ParametricDistribution

from ppo_freeze.config.policy_source import PolicySource
from ppo_freeze.config.run import Config
from ppo_freeze.errors import UsageError, brief, warn
from ppo_freeze.networks.observations import Observation, ObservationSpec, batch_spec, has_keys
from ppo_freeze.networks.policy import BoundPolicy
from ppo_freeze.networks.residual import ClippedNormal, units_of
from ppo_freeze.optim.schedules import value_at
from ppo_freeze.params.tree import Tree
from ppo_freeze.policies import bound_policy
from ppo_freeze.ppo.terms import LossTerm, Minibatch
from ppo_freeze.store import migrations
from ppo_freeze.store.policy import SavedPolicy, read_policy
from ppo_freeze.store.run_folder import TEACHER
from ppo_freeze.training.networks import Initialization

IMITATION = "teacher"  # the names of its terms
NOISE = "teacher_noise"
_FAR = 1e6  # an action before it is squashed or clipped


def read_teacher(config: Config, resumed: Path | None) -> SavedPolicy | None:
    """Returns the teacher that a path names, or a `resumed` run's copy if none is named again."""
    source = config.teaching.teacher
    if not isinstance(source, PolicySource):
        return None
    assume = config.networks.assume or {}
    named = config.settings.named
    kept = None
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


def teacher_terms(
    config: Config, saved: SavedPolicy | None, initial: Initialization, obs_spec: ObservationSpec
) -> dict[str, LossTerm]:
    """Returns the loss terms that make the policy act as its teacher, or none if it has none.

    For the first `distill_steps` they have the weight 1, and PPO waits. `saved` is what
    `read_teacher` gave.
    """
    options = config.teaching
    if options.teacher is None:
        return {}
    if saved and saved.description.graph:
        saved = _unchunked(saved, initial.description.action_size)
    teacher = bound_policy(saved) if saved else options.teacher
    read = _checked_reading(teacher, initial, obs_spec)

    def weight(afterwards: Any, step: int) -> float:
        return 1.0 if step < options.distill_steps else value_at(afterwards or 0.0, step)

    terms = {
        IMITATION: LossTerm(
            functools.partial(_imitation_loss, std=options.distill_noise_std),
            weight=functools.partial(weight, options.teacher_cost),
            rollout_step=lambda obs, memory: teacher.step(read(obs), memory),
            initial_memory=teacher.initial_state,
            ppo_starts_at=options.distill_steps,
        )
    }
    if options.distill_steps:
        terms[NOISE] = LossTerm(
            functools.partial(_noise_loss, std=options.distill_noise_std),
            weight=functools.partial(weight, 0.0),
        )
    return terms


def _unchunked(saved: SavedPolicy, action_size: int) -> SavedPolicy:
    """Returns an imported teacher with the env's action size, if that is all of its output."""
    description = saved.description
    if description.action_size * description.base_spec.get("chunk", 1) != action_size:
        return saved
    description = dataclasses.replace(description, action_size=action_size)
    return dataclasses.replace(saved, description=description)


def _imitation_loss(batch: Minibatch, std: float) -> jax.Array:
    """Pulls the policy's deterministic action to the teacher's, which is in the notes.

    It is the KL between normals of deviation `std`, so its weight compares with `pretrained_kl`'s.
    """
    distribution = batch.distribution
    action = distribution.mode(batch.logits)
    if isinstance(distribution, ClippedNormal):  # a clipped action would have no gradient
        loc = distribution.create_dist(batch.logits).loc
        action = jax.lax.stop_gradient(action - loc) + loc
    error = (action - batch.notes) / units_of(distribution).size.astype(np.float32)
    return jnp.sum(error**2, axis=-1) / (2 * std**2)


def _noise_loss(batch: Minibatch, std: float) -> jax.Array:
    """Pulls the policy's noise to `std`, if its distribution has a scale."""
    scale = getattr(batch.distribution.create_dist(batch.logits), "scale", jnp.full(1, std))
    wanted = std * units_of(batch.distribution).size.astype(np.float32)
    return jnp.sum(jnp.log(scale / wanted) ** 2, axis=-1) * jnp.ones_like(batch.values)


def _checked_reading(
    teacher: BoundPolicy, initial: Initialization, obs_spec: ObservationSpec
) -> Callable[[Tree], Observation]:
    """Returns what `_reading` does, having checked that the teacher's actions suit the student."""
    size = initial.description.action_size
    obs = batch_spec(obs_spec, 1)
    try:
        read = _reading(teacher, obs)
        width = _action(teacher, read(obs)).shape[-1]
        if width != size:
            raise UsageError(f"it gives {width} actions, but the env has {size}")
    except UsageError as error:
        raise UsageError(f"`teacher`: {error}") from None

    def largest_action(distribution: ParametricDistribution) -> float:
        return float(np.max(distribution.postprocess(jnp.full(size, _FAR))))

    students = largest_action(initial.networks.parametric_action_distribution)
    if largest_action(teacher.distribution) > 1.001 * students:
        warn(
            f"`teacher`: its actions can pass {students:g}, where the student's end. If they do, "
            "give the student `distribution_type` normal"
        )
    return read


def _reading(teacher: BoundPolicy, obs: Tree) -> Callable[[Tree], Observation]:
    """Returns a function from the env's observations to the part that the teacher takes."""
    if not has_keys(obs):
        return lambda obs: obs
    known = teacher.obs_shapes
    if isinstance(known, Mapping):  # the keys that it ignores may differ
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
    chosen = "state" if "state" in fitting else fitting[0]
    return lambda obs: obs[chosen]


def _action(teacher: BoundPolicy, obs: Tree) -> jax.ShapeDtypeStruct:
    """Returns the shape of the teacher's actions for observations of these shapes."""
    try:
        return jax.eval_shape(lambda obs: teacher.step(obs, teacher.initial_state(1))[0], obs)
    except TypeError as error:
        raise UsageError(f"it fails on this env's observations: {brief(error)}") from error
