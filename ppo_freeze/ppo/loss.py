"""PPO's clipped loss on one minibatch."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from brax.training.distribution import ParametricDistribution

from ppo_freeze.networks.observations import Statistics
from ppo_freeze.networks.policy import Logits, as_steps
from ppo_freeze.params.tree import PPONetworkParams, Tree
from ppo_freeze.ppo.advantages import gae
from ppo_freeze.ppo.terms import LossTerm, Minibatch
from ppo_freeze.rollout.agent import Agent, Estimate
from ppo_freeze.rollout.collect import Batch

Metrics = dict[str, jax.Array]


class Coefficients(NamedTuple):
    """The values of the scheduled options for one iteration."""

    discounting: Any
    gae_lambda: Any
    entropy_cost: Any
    clipping_epsilon: Any
    learning_rate: Any
    residual_scale: Any  # None leaves it as it is
    term_weights: dict[str, Any]
    ppo_weight: Any = 1.0  # on the policy's own losses. It is 0 before a term's `ppo_starts_at`


class LossOptions(NamedTuple):
    """The options of `train` that have these names."""

    reward_scaling: float
    normalize_advantage: bool
    vf_loss_coefficient: float
    clipping_epsilon_value: float | None
    bootstrap_on_timeout: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Loss:
    """PPO's loss plus the `terms`. Its mean over the devices is the loss of all their steps."""

    agent: Agent
    options: LossOptions
    terms: dict[str, LossTerm]
    axis_name: str | None = None

    def __call__(
        self,
        params: PPONetworkParams,
        statistics: Statistics,
        batch: Batch,
        coefficients: Coefficients,
        term_states: dict[str, Tree],
        key: jax.Array,
    ) -> tuple[jax.Array, Metrics]:
        agent, distribution, inputs = self.agent, self.agent.policy.distribution, batch.inputs
        old_logits, actions, old_log_probs, old_values, valid = as_steps(
            (batch.logits, batch.raw_action, batch.log_prob, batch.value, batch.valid)
        )
        mean = mean_of_terms = self._mean_over(valid)
        if batch.held is not None:
            mean = self._mean_over(valid & ~as_steps(batch.held))

        output, last_state = agent.critic.unroll(
            statistics, params.value, inputs.obs, inputs.value, batch.memory.value, batch.ended
        )
        values, quantiles = Estimate.of(output)
        advantages = self._advantages(params, statistics, batch, values, last_state, coefficients)
        targets = jax.lax.stop_gradient(values) + advantages
        if self.options.normalize_advantage:
            advantages -= self._across_devices(mean(advantages))
            advantages /= jnp.sqrt(self._across_devices(mean(advantages**2))) + 1e-8

        logits, _ = agent.actor.unroll(
            statistics, params.policy, inputs.obs, inputs.policy, batch.memory.policy, batch.ended
        )
        log_ratio = distribution.log_prob(logits, actions) - old_log_probs
        ratio, epsilon = jnp.exp(jnp.where(valid, log_ratio, 0)), coefficients.clipping_epsilon
        clipped = jnp.clip(ratio, 1 - epsilon, 1 + epsilon)
        value_errors = self._value_errors(values, quantiles, old_values, targets)
        losses = {
            "policy_loss": -mean(jnp.minimum(ratio * advantages, clipped * advantages)),
            "v_loss": self.options.vf_loss_coefficient * mean(value_errors),
            "entropy_loss": -coefficients.entropy_cost * mean(distribution.entropy(logits, key)),
        }
        for name in ("policy_loss", "entropy_loss"):
            losses[name] *= coefficients.ppo_weight
        metrics = _policy_metrics(distribution, logits, old_logits, ratio, mean)
        seen = Minibatch(agent, batch, params, statistics, logits, values, key, advantages)
        for name, term in self.terms.items():
            own = {"state": term_states[name], "notes": as_steps(batch.notes.get(name))}
            value = jnp.asarray(term.loss(dataclasses.replace(seen, **own)), values.dtype)
            if value.ndim:
                value = mean_of_terms(value.reshape(len(valid), -1).mean(axis=1))
            metrics[name] = value
            losses[f"{name}_loss"] = coefficients.term_weights[name] * metrics[name]
        return sum(losses.values(), jnp.zeros(())), {
            **losses,
            "ratio_error": jnp.max(jnp.abs(ratio - 1)),
            "clip_fraction": mean(ratio != clipped),
            **metrics,
        }

    def _mean_over(self, steps: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """Returns a function that averages over the steps that are marked."""
        count = jnp.maximum(self._across_devices(steps.sum()), 1e-6)
        return lambda x: jnp.sum(jnp.where(steps, x, 0)) / count

    def _advantages(
        self,
        params: PPONetworkParams,
        statistics: Statistics,
        batch: Batch,
        values: jax.Array,
        last_state: Tree,
        coefficients: Coefficients,
    ) -> jax.Array:
        """Returns the advantages under the newest critic. Brax's tuned recipes count on that."""
        params, values, last_state = jax.lax.stop_gradient((params, values, last_state))
        final_values = batch.final_value
        if self.options.bootstrap_on_timeout:
            final_values = jnp.where(batch.time_out, batch.value, final_values)
        return gae(
            batch.reward * self.options.reward_scaling,
            values.reshape(batch.reward.shape),
            self.agent.value(statistics, params, batch.last, last_state)[0],
            batch.ended,
            final_values,
            batch.valid,
            coefficients.discounting,
            coefficients.gae_lambda,
        ).ravel()

    def _value_errors(
        self,
        values: jax.Array,
        quantiles: jax.Array | None,
        old_values: jax.Array,
        targets: jax.Array,
    ) -> jax.Array:
        limit = self.options.clipping_epsilon_value
        if quantiles is not None:
            assert limit
            levels = (jnp.arange(quantiles.shape[-1]) + 0.5) / quantiles.shape[-1]
            errors = targets[:, None] - quantiles
            weights = jnp.where(errors < 0, 1 - levels, levels)
            return jnp.mean(weights * optax.huber_loss(errors, delta=limit), axis=-1)
        errors = optax.l2_loss(values, targets)
        if limit is None:
            return errors
        near = jnp.clip(values, old_values - limit, old_values + limit)
        return jnp.maximum(errors, optax.l2_loss(near, targets))

    def _across_devices(self, x: jax.Array) -> jax.Array:
        return jax.lax.pmean(x, self.axis_name) if self.axis_name else x


def _policy_metrics(
    distribution: ParametricDistribution,
    logits: Logits,
    old_logits: Logits,
    ratio: jax.Array,
    mean: Callable[..., jax.Array],
) -> Metrics:
    new, old = distribution.create_dist(logits), distribution.create_dist(old_logits)
    exact = hasattr(new, "kl_divergence")
    metrics = {"kl_mean": mean(new.kl_divergence(old) if exact else ratio - 1 - jnp.log(ratio))}
    for name, attribute in (("std", "scale"), ("loc", "loc")):
        for statistic in ("mean", "max", "min") if hasattr(new, attribute) else ():
            metrics[f"policy_dist_{statistic}_{name}"] = getattr(jnp, statistic)(
                getattr(new, attribute)
            )
    return metrics
