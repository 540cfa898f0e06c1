"""One iteration of PPO, as a pure function of one state. This is what runs on each device."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_freeze.networks.residual import with_residual_scale
from ppo_freeze.optim.step import GradientStep, StepState
from ppo_freeze.params.tree import PPONetworkParams
from ppo_freeze.ppo import normalizer, pixels
from ppo_freeze.ppo.config import Config, Optimization
from ppo_freeze.ppo.loss import Coefficients, Loss, Metrics
from ppo_freeze.rollout.collect import Batch, Collector, Tally
from ppo_freeze.sim.packing import Packed, pack, unpack

AXIS = "devices"


class Learner(NamedTuple):
    """What gradient steps change."""

    params: PPONetworkParams
    optimizer: StepState
    learning_rate: Any


class TrainState(NamedTuple):
    """Everything on the devices. Each has its own fleet, and a copy of the rest."""

    learner: Learner
    normalizer: Any
    key: jax.Array
    fleets: Packed


class Orders(NamedTuple):
    """What the host decides for one iteration. They are inputs, so none causes a compilation."""

    coefficients: Coefficients
    epochs: Any  # 0 only collects, which primes a fresh normalizer
    restart: Any  # whether all envs begin new episodes


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that stays the same through a run."""

    config: Config
    collect: Collector
    loss: Loss
    step: GradientStep
    reference_rate: float  # the rate that the optimizer runs at when left alone
    held: frozenset[normalizer.Key]


def iterate(state: TrainState, orders: Orders, plan: Plan) -> tuple[TrainState, Metrics, Tally]:
    """Collects one batch with the current policy, then learns from it."""
    key, ours = jax.random.split(state.key)
    collect_key, learn_key = jax.random.split(jax.random.fold_in(ours, jax.lax.axis_index(AXIS)))
    learner = follow_schedules(state.learner, orders.coefficients, plan)
    fleet = unpack(state.fleets, plan.collect.episodes)
    fleet = fleet._replace(running=fleet.running & ~orders.restart)

    fleet, batch, tally = plan.collect(state.normalizer, learner.params, fleet, collect_key)
    learner, metrics = learn(learner, state.normalizer, batch, orders, learn_key, plan)
    # Last, so that the loss sees observations exactly as the acting policy did.
    until = plan.config.normalization.normalize_until_count
    statistics = normalizer.update(
        state.normalizer, batch.inputs.obs, batch.sound, plan.held, until, AXIS
    )

    metrics["lost_fraction"] = 1 - batch.sound.mean()
    state = TrainState(learner, statistics, key, pack(fleet))
    return state, jax.lax.pmean(metrics, AXIS), jax.lax.psum(tally, AXIS)


def follow_schedules(learner: Learner, coefficients: Coefficients, plan: Plan) -> Learner:
    if coefficients.residual_scale is not None:
        policy = with_residual_scale(learner.params.policy, coefficients.residual_scale)
        learner = learner._replace(params=learner.params.replace(policy=policy))
    if not plan.config.optimization.adaptive:
        learner = learner._replace(learning_rate=coefficients.learning_rate)
    return learner


def learn(
    learner: Learner, statistics: Any, batch: Batch, orders: Orders, key: jax.Array, plan: Plan
) -> tuple[Learner, Metrics]:
    """Passes over the batch in shuffled minibatches. The metrics are means over all of them."""
    num_minibatches = plan.config.sizes.num_minibatches

    @jax.jit  # so that it is traced once, for its metrics' names and for the loop
    def epoch(learner: Learner, key: jax.Array) -> tuple[Learner, Metrics]:
        def on_rows(
            learner: Learner, chosen: tuple[jax.Array, jax.Array]
        ) -> tuple[Learner, Metrics]:
            rows, key = chosen
            minibatch = jax.tree.map(lambda x: x[rows], batch)
            return update(learner, statistics, minibatch, orders.coefficients, key, plan)

        keys = jax.random.split(key, 1 + num_minibatches)
        rows = jax.random.permutation(keys[0], len(batch.sound)).reshape(num_minibatches, -1)
        return jax.lax.scan(on_rows, learner, (rows, keys[1:]))

    def add_epoch(number: jax.Array, carry: tuple[Learner, Metrics, Any]) -> tuple[Any, ...]:
        learner, means, first = carry
        learner, metrics = epoch(learner, jax.random.fold_in(key, number))
        means = {name: x + metrics[name].mean() / orders.epochs for name, x in means.items()}
        return learner, means, jnp.where(number == 0, metrics["ratio_error"][0], first)

    zero = jnp.zeros(())
    means = dict.fromkeys(jax.eval_shape(epoch, learner, key)[1].keys() - {"ratio_error"}, zero)
    learner, means, first = jax.lax.fori_loop(0, orders.epochs, add_epoch, (learner, means, zero))
    return learner, {**means, "first_ratio_error": first}


def update(
    learner: Learner,
    statistics: Any,
    minibatch: Batch,
    coefficients: Coefficients,
    key: jax.Array,
    plan: Plan,
) -> tuple[Learner, Metrics]:
    """One gradient step."""
    params, optimizer, rate = learner
    if plan.config.envs.augment_pixels:
        minibatch = pixels.augment(minibatch, jax.random.fold_in(key, 1))
    loss, gradients, metrics = plan.step.gradients(
        plan.loss, params, statistics, minibatch, coefficients, key
    )
    if plan.config.optimization.adaptive:
        rate = adapted(rate, jax.lax.pmean(metrics["kl_mean"], AXIS), plan.config.optimization)
    params, optimizer, more = plan.step.apply(
        loss, gradients, params, optimizer, rate / plan.reference_rate
    )
    metrics |= {"total_loss": loss, "learning_rate": rate, **more}
    return Learner(params, optimizer, rate), metrics


def adapted(rate: jax.Array, kl: jax.Array, options: Optimization) -> jax.Array:
    """Brax's rule: a third less above twice the desired KL, half as much again below half of it."""
    lower = jnp.maximum(rate / 1.5, options.learning_rate_schedule_min_lr)
    higher = jnp.minimum(rate * 1.5, options.learning_rate_schedule_max_lr)
    small = (kl > 0) & (kl < options.desired_kl / 2)
    return jnp.select([kl > 2 * options.desired_kl, small], [lower, higher], rate)
