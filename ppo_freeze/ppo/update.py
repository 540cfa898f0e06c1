"""Learning from one batch: passes over it, in shuffled minibatches, a gradient step for each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_freeze.networks.observations import Statistics
from ppo_freeze.optim.pruning import masked
from ppo_freeze.params.tree import Tree
from ppo_freeze.ppo.loss import Loss, Metrics
from ppo_freeze.ppo.state import AXIS, AdaptiveRate, Learner, Plan, ScheduledValues
from ppo_freeze.rollout import pixels
from ppo_freeze.rollout.collect import Batch


class UpdateInputs(NamedTuple):
    """What all the gradient steps of an iteration share."""

    statistics: Statistics
    term_states: dict[str, Any]
    scheduled: ScheduledValues
    masks: Tree  # of pruning
    plan: Plan


class _Progress(NamedTuple):
    learner: Learner
    taken: jax.Array  # gradient steps
    stopped: jax.Array  # by `max_kl`
    sums: Metrics


def learn(
    learner: Learner, batch: Batch, key: jax.Array, inputs: UpdateInputs
) -> tuple[Learner, Metrics]:
    """Returns the learner after all the epochs, and each metric's mean over the steps taken."""
    options = inputs.plan.update
    size, max_kl = options.num_minibatches, options.max_kl

    def shuffle(epoch: Any) -> tuple[jax.Array, jax.Array]:
        keys = jax.random.split(jax.random.fold_in(key, epoch), 1 + size)
        return jax.random.permutation(keys[0], len(batch.finite)).reshape(size, -1), keys[1:]

    @jax.jit  # so that it is traced once, for its metrics' names and for the loop
    def on_rows(learner: Learner, rows: jax.Array, key: jax.Array) -> tuple[Learner, Metrics]:
        return update(learner, jax.tree.map(lambda x: x[rows], batch), key, inputs)

    def step(old: _Progress, rows: jax.Array, key: jax.Array) -> _Progress:
        learner, metrics = on_rows(old.learner, rows, key)
        metrics["ratio_error"] = jnp.where(old.taken == 0, metrics["ratio_error"], 0)
        sums = jax.tree.map(jnp.add, old.sums, metrics)
        new = old._replace(learner=learner, taken=old.taken + 1, sums=sums)
        if max_kl is None:
            return new
        # The KL was measured before this step, so undo the step. Keep the adapted learning rate.
        too_far = (jax.lax.pmean(metrics["kl_mean"], AXIS) > max_kl) & (old.taken > 0)
        too_far &= inputs.scheduled.coefficients.ppo_weight > 0
        kept = old.learner._replace(learning_rate=learner.learning_rate)
        old = old._replace(learner=kept, stopped=too_far)
        return jax.tree.map(lambda a, b: jnp.where(too_far, a, b), old, new)

    def repeat(count: int, body: Callable[[Any, _Progress], _Progress], start: _Progress) -> Any:
        if max_kl is None:  # with a known count, a GPU's host needn't wait for each pass
            return jax.lax.fori_loop(0, count, body, start)
        return jax.lax.while_loop(
            lambda now: (now[0] < count) & ~now[1].stopped,
            lambda now: (now[0] + 1, body(*now)),
            (0, start),
        )[1]

    def epoch(number: jax.Array, progress: _Progress) -> _Progress:
        rows, keys = shuffle(number)
        return repeat(size, lambda i, now: step(now, rows[i], keys[i]), progress)

    names = jax.eval_shape(on_rows, learner, *(x[0] for x in shuffle(0)))[1]
    start = _Progress(learner, jnp.array(0), jnp.array(False), dict.fromkeys(names, jnp.zeros(())))
    learner, taken, _, sums = jax.lax.cond(
        inputs.scheduled.priming, lambda x: x, lambda x: repeat(options.num_epochs, epoch, x), start
    )
    counts = {"first_ratio_error": sums.pop("ratio_error"), "updates_taken": taken}
    return learner, {name: x / jnp.maximum(taken, 1) for name, x in sums.items()} | counts


def update(
    learner: Learner, minibatch: Batch, key: jax.Array, inputs: UpdateInputs
) -> tuple[Learner, Metrics]:
    """Takes one gradient step."""
    params, optimizer, rate = learner
    statistics, term_states, scheduled, masks, plan = inputs
    options, loss_fn = plan.update, Loss(plan.collect.agent, plan.loss, plan.terms, AXIS)
    if options.augment_pixels:
        minibatch = pixels.augment(minibatch, jax.random.fold_in(key, 1))

    def gradients_at(params: Tree) -> tuple[jax.Array, Tree, Metrics]:
        loss, gradients, metrics = plan.gradient_step.gradients(
            loss_fn, params, statistics, minibatch, scheduled.coefficients, term_states, key
        )
        return loss, masked(gradients, masks), metrics

    loss, gradients, metrics = gradients_at(params)
    if options.adaptive_rate:
        kl = jax.lax.pmean(metrics["kl_mean"], AXIS)
        stays = scheduled.warming_up | (scheduled.coefficients.ppo_weight == 0)
        rate = jnp.where(stays, rate, adapted(rate, kl, options.adaptive_rate))
    policy_scale = jnp.where(scheduled.warming_up, 0.0, 1.0)
    params, optimizer, more = plan.gradient_step.apply(
        loss,
        gradients,
        params,
        optimizer,
        scale=rate / options.reference_rate,
        module_scales={"policy": policy_scale} if options.has_warm_up else None,
        easings=scheduled.easings,
        gradients_at=lambda params: gradients_at(params)[1],
    )
    metrics |= {"total_loss": loss, "learning_rate": rate, **more}
    return Learner(params=masked(params, masks), optimizer=optimizer, learning_rate=rate), metrics


def adapted(rate: jax.Array, kl: jax.Array, options: AdaptiveRate) -> jax.Array:
    """Returns the next rate, by Brax's rule: it falls if the KL is high, and rises if it is low."""
    lower = jnp.maximum(rate / 1.5, options.lowest)
    higher = jnp.minimum(rate * 1.5, options.highest)
    small = (kl > 0) & (kl < options.desired_kl / 2)
    return jnp.select([kl > 2 * options.desired_kl, small], [lower, higher], rate)
