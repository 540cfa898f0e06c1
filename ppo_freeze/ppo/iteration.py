"""One iteration of PPO, as a pure function of one state. This is what runs on each device."""

import operator

import jax
import jax.numpy as jnp

from ppo_freeze.networks.normalizer import Normalizer
from ppo_freeze.networks.policy import as_steps
from ppo_freeze.networks.residual import has_residual, with_residual_scale
from ppo_freeze.optim import pruning
from ppo_freeze.params.tree import PPONetworkParams, Tree
from ppo_freeze.ppo.loss import Metrics
from ppo_freeze.ppo.state import AXIS, Learner, Plan, ScheduledValues, TrainState
from ppo_freeze.ppo.terms import Minibatch
from ppo_freeze.ppo.update import UpdateInputs, learn
from ppo_freeze.rollout.collect import Batch, EpisodeStats
from ppo_freeze.sim.episodes import pack, unpack
from ppo_freeze.sim.tree_ops import where

_SAMPLE = 256  # observations that the residual's size is measured on


def iterate(
    state: TrainState, scheduled: ScheduledValues, plan: Plan
) -> tuple[TrainState, Metrics, EpisodeStats]:
    """Collects one batch with the current policy, then learns from it."""
    key, ours = jax.random.split(state.key)
    collect_key, learn_key = jax.random.split(jax.random.fold_in(ours, jax.lax.axis_index(AXIS)))
    learner, masks = follow_schedules(state.learner, scheduled, plan)
    state = state._replace(learner=learner, key=key)

    state, batch, stats = collect(state, scheduled, collect_key, plan)
    # The loss sees observations exactly as the acting policy did, so these apply only afterwards.
    normalizer, batch = update_normalizer(state, batch, scheduled, plan)
    batch = annotate(state, batch, learn_key, plan)
    inputs = UpdateInputs(state.normalizer.statistics, state.terms, scheduled, masks, plan)
    learner, metrics = learn(learner, batch, learn_key, inputs)
    metrics |= measure(learner.params, state.normalizer, batch, plan)

    terms = update_terms(state.terms, learner.params, scheduled, plan)
    state = state._replace(learner=learner, normalizer=normalizer, terms=terms)
    return state, jax.lax.pmean(metrics, AXIS), jax.lax.psum(stats, AXIS)


def iterate_seeds(
    states: list[TrainState], scheduled: ScheduledValues, plan: Plan
) -> tuple[list[TrainState], list[tuple[Metrics, EpisodeStats]]]:
    """Runs `iterate` for each seed, as one `vmap` over their states."""
    if len(states) == 1:
        results = [iterate(states[0], scheduled, plan)]
    else:
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
        whole = jax.vmap(lambda state: iterate(state, scheduled, plan))(stacked)
        results = [jax.tree.map(operator.itemgetter(i), whole) for i in range(len(states))]
    return [each[0] for each in results], [each[1:] for each in results]


def follow_schedules(
    learner: Learner, scheduled: ScheduledValues, plan: Plan
) -> tuple[Learner, Tree]:
    """Returns the learner at this step's residual scale, rate and sparsity, and pruning's masks."""
    params, coefficients = learner.params, scheduled.coefficients
    if coefficients.residual_scale is not None:
        policy = with_residual_scale(params.policy, coefficients.residual_scale)
        params = params.replace(policy=policy)
    masks = pruning.masks_of(params, plan.pruned, scheduled.sparsity)
    rate = learner.learning_rate if plan.update.adaptive_rate else coefficients.learning_rate
    return learner._replace(params=pruning.masked(params, masks), learning_rate=rate), masks


def collect(
    state: TrainState, scheduled: ScheduledValues, key: jax.Array, plan: Plan
) -> tuple[TrainState, Batch, EpisodeStats]:
    """Runs the policy in the envs. Returns the state with them moved on, and what happened."""
    episodes = plan.collect.episodes
    envs = episodes.follow(unpack(state.env_state, episodes), scheduled.progress)
    envs = episodes.interrupt(envs, scheduled.restart)
    memory = plan.collect.agent.restart(state.memory, ~envs.running)
    (envs, memory), batch, stats = plan.collect(
        state.normalizer.statistics, state.learner.params, envs, memory, key
    )
    if plan.held_envs:
        held = jnp.tile(jnp.array(plan.held_envs), plan.collect.num_unrolls)
        batch = batch._replace(held=jnp.broadcast_to(held[:, None], batch.valid.shape))
    return state._replace(env_state=pack(envs), memory=memory), batch, stats


def update_normalizer(
    state: TrainState, batch: Batch, scheduled: ScheduledValues, plan: Plan
) -> tuple[Normalizer, Batch]:
    """Returns the next normalizer, and the batch without what the old one misjudged.

    An entry that starts to vary can come out a million deviations from its mean, and one gradient
    of that size stalls Adam for thousands of steps.
    """
    old = state.normalizer
    held, most = plan.normalizer.held, plan.normalizer.until_count
    if old.obs_keys <= held:
        return old, batch
    until = jnp.where(scheduled.priming, min(most, 1.0), most)  # priming is for fresh ones alone
    new = old.update(batch.inputs.obs, batch.finite, held, until, AXIS)
    seen = jax.tree.map(lambda x, y: jnp.hstack([x, y[:, None]]), batch.inputs.obs, batch.last.obs)
    blank = jax.tree.map(jnp.zeros_like, batch)._replace(finite=batch.finite)
    batch = where(old.off_scale(new, seen), blank, batch)
    # It stays during the critic's warm-up, since it would change what the policy does.
    return jax.tree.map(lambda a, b: jnp.where(scheduled.warming_up, a, b), old, new), batch


def annotate(state: TrainState, batch: Batch, key: jax.Array, plan: Plan) -> Batch:
    """Returns the batch with the notes that each loss term makes on it."""
    notes = dict(batch.inputs.terms)
    for name, term in plan.terms.items():
        if not term.annotate:
            continue
        whole = Minibatch(
            plan.collect.agent,
            batch,
            params=state.learner.params,
            normalizer=state.normalizer.statistics,
            logits=as_steps(batch.logits),
            values=as_steps(batch.value),
            key=key,
            state=state.terms[name],
            notes=as_steps(notes.get(name)),
        )
        rows = term.annotate(whole)
        notes[name] = jax.tree.map(lambda x: x.reshape(*batch.valid.shape, *x.shape[1:]), rows)
    return batch._replace(notes=notes)


def update_terms(
    states: dict[str, Tree], params: PPONetworkParams, scheduled: ScheduledValues, plan: Plan
) -> dict[str, Tree]:
    """Returns the next state of each loss term."""
    new = {k: term.update(states[k], params) for k, term in plan.terms.items() if term.update}
    return states | {k: where(scheduled.priming, states[k], x) for k, x in new.items()}


def measure(params: PPONetworkParams, normalizer: Normalizer, batch: Batch, plan: Plan) -> Metrics:
    """Returns the metrics that describe the batch and the new weights."""
    metrics = {"lost_fraction": 1 - batch.finite.mean(), **pruning.measure(params, plan.pruned)}
    valid = batch.valid.any(axis=1)
    if plan.normalizer.enabled:
        farthest = normalizer.farthest(batch.last.obs, valid)
        metrics["max_normalized_observation"] = jax.lax.pmax(farthest, AXIS)
    if has_residual(params.policy):
        firsts = jax.tree.map(lambda x: x[:, 0], batch.inputs.obs), batch.memory.policy, valid
        obs, memory, valid = jax.tree.map(lambda x: x[:_SAMPLE], firsts)
        whole, base = (
            plan.collect.agent.policy.step(normalizer.statistics, policy, obs, memory)[0][0]
            for policy in (params.policy, with_residual_scale(params.policy, 0.0))
        )
        for name, x in (("residual_size", whole - base), ("base_action_size", base)):
            metrics[name] = jnp.sqrt(jnp.mean(x**2, where=valid[:, None] | ~valid.any()))
    return metrics
