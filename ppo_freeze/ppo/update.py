"""Learning from one batch: passes over it, in shuffled minibatches, a gradient step for each."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_freeze.config.train import Optimization
from ppo_freeze.optim.pruning import masked
from ppo_freeze.params.tree import Tree
from ppo_freeze.ppo.loss import Metrics
from ppo_freeze.ppo.state import AXIS, Learner, Plan, ScheduledValues
from ppo_freeze.rollout import pixels
from ppo_freeze.rollout.collect import Batch


class UpdateInputs(NamedTuple):
    """What all the gradient steps of an iteration share."""

    normalizer: Any
    orders: ScheduledValues
    masks: Tree  # of pruning
    plan: Plan


class _Progress(NamedTuple):
    learner: Learner
    taken: jax.Array  # gradient steps
    stopped: jax.Array  # by `max_kl`
    sums: Metrics


def learn(
    learner: Learner, batch: Batch, key: jax.Array, lesson: UpdateInputs
) -> tuple[Learner, Metrics]:
    """The metrics are means over the steps taken."""
    size, max_kl = lesson.plan.config.sizes.num_minibatches, lesson.plan.config.optimization.max_kl

    def shuffle(epoch: Any) -> tuple[jax.Array, jax.Array]:
        keys = jax.random.split(jax.random.fold_in(key, epoch), 1 + size)
        return jax.random.permutation(keys[0], len(batch.sound)).reshape(size, -1), keys[1:]

    @jax.jit  # so that it is traced once, for its metrics' names and for the loop
    def on_rows(learner: Learner, rows: jax.Array, key: jax.Array) -> tuple[Learner, Metrics]:
        return update(learner, jax.tree.map(lambda x: x[rows], batch), key, lesson)

    def step(old: _Progress, rows: jax.Array, key: jax.Array) -> _Progress:
        learner, metrics = on_rows(old.learner, rows, key)
        metrics["ratio_error"] = jnp.where(old.taken == 0, metrics["ratio_error"], 0)
        new = _Progress(
            learner, old.taken + 1, old.stopped, jax.tree.map(jnp.add, old.sums, metrics)
        )
        if max_kl is None:
            return new
        # The KL is from before this step, which is then one too many. Its rate is still news.
        too_far = (jax.lax.pmean(metrics["kl_mean"], AXIS) > max_kl) & (old.taken > 0)
        kept = old.learner._replace(learning_rate=learner.learning_rate)
        old = old._replace(learner=kept, stopped=too_far)
        return jax.tree.map(lambda a, b: jnp.where(too_far, a, b), old, new)

    def until(steps: Any) -> Any:
        return lambda progress: (progress.taken < steps) & ~progress.stopped

    def epoch(progress: _Progress) -> _Progress:
        rows, keys = shuffle(progress.taken // size)
        return jax.lax.while_loop(
            until(progress.taken + size),
            lambda now: step(now, rows[now.taken % size], keys[now.taken % size]),
            progress,
        )

    names = jax.eval_shape(on_rows, learner, *(x[0] for x in shuffle(0)))[1]
    start = _Progress(learner, jnp.array(0), jnp.array(False), dict.fromkeys(names, jnp.zeros(())))
    learner, taken, _, sums = jax.lax.while_loop(until(lesson.orders.epochs * size), epoch, start)
    counts = {"first_ratio_error": sums.pop("ratio_error"), "updates_taken": taken}
    return learner, {name: x / jnp.maximum(taken, 1) for name, x in sums.items()} | counts


def update(
    learner: Learner, minibatch: Batch, key: jax.Array, lesson: UpdateInputs
) -> tuple[Learner, Metrics]:
    """One gradient step."""
    (params, optimizer, rate), (normalizer, orders, masks, plan) = learner, lesson
    if plan.config.envs.augment_pixels:
        minibatch = pixels.augment(minibatch, jax.random.fold_in(key, 1))

    def gradients_at(params: Tree) -> tuple[jax.Array, Tree, Metrics]:
        loss, gradients, metrics = plan.step.gradients(
            plan.loss, params, normalizer, minibatch, orders.coefficients, key
        )
        return loss, masked(gradients, masks), metrics

    loss, gradients, metrics = gradients_at(params)
    if plan.config.optimization.adaptive:
        kl = jax.lax.pmean(metrics["kl_mean"], AXIS)
        rate = jnp.where(orders.warming_up, rate, adapted(rate, kl, plan.config.optimization))
    warms_up = plan.config.optimization.critic_warmup_iterations
    params, optimizer, more = plan.step.apply(
        loss,
        gradients,
        params,
        optimizer,
        scale=rate / plan.reference_rate,
        module_scales={"policy": jnp.where(orders.warming_up, 0.0, 1.0)} if warms_up else None,
        easings=orders.paces,
        gradients_at=lambda params: gradients_at(params)[1],
    )
    metrics |= {"total_loss": loss, "learning_rate": rate, **more}
    return Learner(masked(params, masks), optimizer, rate), metrics


def adapted(rate: jax.Array, kl: jax.Array, options: Optimization) -> jax.Array:
    """Brax's rule: a third less above twice the desired KL, half as much again below half of it."""
    lower = jnp.maximum(rate / 1.5, options.learning_rate_schedule_min_lr)
    higher = jnp.minimum(rate * 1.5, options.learning_rate_schedule_max_lr)
    small = (kl > 0) & (kl < options.desired_kl / 2)
    return jnp.select([kl > 2 * options.desired_kl, small], [lower, higher], rate)
