"""One iteration of PPO, as a pure function of one state. This is what runs on each device."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp

from ppo_freeze.networks import normalizer
from ppo_freeze.networks.residual import has_residual, with_residual_scale
from ppo_freeze.optim import pruning
from ppo_freeze.params.tree import PPONetworkParams, Tree
from ppo_freeze.ppo.loss import Metrics
from ppo_freeze.ppo.state import AXIS, Learner, Plan, ScheduledValues, TrainState
from ppo_freeze.ppo.update import UpdateInputs, learn
from ppo_freeze.rollout.collect import Batch, EpisodeStats
from ppo_freeze.sim.episodes import where
from ppo_freeze.sim.packing import pack, unpack

_SAMPLE = 256  # observations that the residual's size is measured on


def iterate(
    state: TrainState, orders: ScheduledValues, plan: Plan
) -> tuple[TrainState, Metrics, EpisodeStats]:
    """Collects one batch with the current policy, then learns from it."""
    key, ours = jax.random.split(state.key)
    collect_key, learn_key = jax.random.split(jax.random.fold_in(ours, jax.lax.axis_index(AXIS)))
    learner, masks = follow_schedules(state.learner, orders, plan)
    envs = unpack(state.fleets, plan.collect.episodes)
    envs = envs._replace(running=envs.running & ~orders.restart)

    envs, batch, stats = plan.collect(state.normalizer, learner.params, envs, collect_key)
    # The loss sees observations exactly as the acting policy did, so these apply only afterwards.
    statistics, counts, batch = update_normalizer(state, batch, orders, plan)
    batch = with_anchor_logits(batch, state.anchor, plan)
    lesson = UpdateInputs(state.normalizer, orders, masks, plan)
    learner, metrics = learn(learner, batch, learn_key, lesson)
    metrics |= measure(learner.params, state.normalizer, batch, plan)

    state = TrainState(learner, statistics, key, pack(envs), counts, state.anchor)
    return state, jax.lax.pmean(metrics, AXIS), jax.lax.psum(stats, AXIS)


def iterate_seeds(
    states: list[TrainState], orders: ScheduledValues, plan: Plan
) -> tuple[list[TrainState], list[tuple[Metrics, EpisodeStats]]]:
    """Several seeds are one `vmap` over their states."""
    if len(states) == 1:
        results = [iterate(states[0], orders, plan)]
    else:
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
        whole = jax.vmap(lambda state: iterate(state, orders, plan))(stacked)
        results = [jax.tree.map(operator.itemgetter(i), whole) for i in range(len(states))]
    return [each[0] for each in results], [each[1:] for each in results]


def follow_schedules(learner: Learner, orders: ScheduledValues, plan: Plan) -> tuple[Learner, Tree]:
    """The learner at this step's scale, rate and sparsity, and the masks that keep it sparse."""
    params, coefficients = learner.params, orders.coefficients
    if coefficients.residual_scale is not None:
        policy = with_residual_scale(params.policy, coefficients.residual_scale)
        params = params.replace(policy=policy)
    masks = pruning.masks_of(params, plan.pruned, orders.sparsity)
    adaptive = plan.config.optimization.adaptive
    rate = learner.learning_rate if adaptive else coefficients.learning_rate
    return Learner(pruning.masked(params, masks), learner.optimizer, rate), masks


def with_anchor_logits(batch: Batch, anchor: Any, plan: Plan) -> Batch:
    if anchor is None:
        return batch
    act = jax.vmap(lambda obs: plan.collect.agent.actor.apply(anchor[0], anchor[1], obs))
    return batch._replace(anchor_logits=act(batch.inputs.obs))


def update_normalizer(
    state: TrainState, batch: Batch, orders: ScheduledValues, plan: Plan
) -> tuple[Any, Any, Batch]:
    """Returns the next statistics and counts, and the batch without what the old ones misjudged.

    An entry that starts to vary can come out a million deviations from its mean, and one gradient
    of that size stalls Adam for thousands of steps.
    """
    old = state.normalizer, state.observation_counts
    if normalizer.keys_of(state.normalizer) <= plan.held:
        return *old, batch
    limit = plan.config.normalization.normalize_until_count
    most = math.inf if limit is None else float(limit)
    until = jnp.where(orders.epochs == 0, min(most, 1.0), most)  # priming is for fresh ones alone
    new = normalizer.update(*old, batch.inputs.obs, batch.sound, plan.held, until, AXIS)
    seen = jax.tree.map(lambda x, y: jnp.hstack([x, y[:, None]]), batch.inputs.obs, batch.last.obs)
    blank = jax.tree.map(jnp.zeros_like, batch)._replace(sound=batch.sound)
    batch = where(normalizer.off_scale(old[0], *new, seen), blank, batch)
    # They stay during the critic's warm-up, since they would change what the policy does.
    return *jax.tree.map(lambda a, b: jnp.where(orders.warming_up, a, b), old, new), batch


def measure(params: PPONetworkParams, statistics: Any, batch: Batch, plan: Plan) -> Metrics:
    metrics = {"lost_fraction": 1 - batch.sound.mean(), **pruning.measure(params, plan.pruned)}
    if plan.config.normalization.normalize_observations:
        farthest = normalizer.farthest(statistics, batch.last.obs, batch.valid.any(axis=1))
        metrics["max_normalized_observation"] = jax.lax.pmax(farthest, AXIS)
    if has_residual(params.policy):
        obs, sound = jax.tree.map(lambda x: x[:_SAMPLE], (batch.last.obs, batch.valid.any(axis=1)))
        whole, base = (
            plan.collect.agent.actor.apply(statistics, policy, obs)[0]
            for policy in (params.policy, with_residual_scale(params.policy, 0.0))
        )
        for name, x in (("residual_size", whole - base), ("base_action_size", base)):
            metrics[name] = jnp.sqrt(jnp.mean(x**2, where=sound[:, None] | ~sound.any()))
    return metrics
