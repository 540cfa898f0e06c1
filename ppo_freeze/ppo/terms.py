"""Losses that are added to PPO's own: what one is, what it sees, and the built-in ones."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ppo_freeze.networks.policy import Policy, as_steps
from ppo_freeze.networks.residual import ClippedNormal
from ppo_freeze.params.tree import PPONetworkParams
from ppo_freeze.rollout.collect import Batch


@dataclasses.dataclass(frozen=True)
class Minibatch:
    """What a loss term sees. Arrays have a row for each step, one segment after the other.

    Attributes:
        params: the weights, `.policy` and `.value`, by which the loss is differentiated.
        normalizer: the statistics of the observations.
        logits: the parameters of the action distribution at `obs`, under `params`.
        values: the critic's, under `params`.
        advantages: as PPO's own loss uses them.
        key: a random key, new for each gradient step.
        state: the term's own, from its `init`.
        notes: what its `annotate` gave for these steps.
    """

    _policy: Policy
    _segments: Batch
    params: PPONetworkParams
    normalizer: Any
    logits: Any
    values: jax.Array
    key: jax.Array
    advantages: Any = None
    state: Any = None
    notes: Any = None

    @property
    def obs(self) -> Any:
        """The raw observations: an array, or a dict as the env gives it."""
        return as_steps(self._segments.inputs.obs)

    @property
    def actions(self) -> jax.Array:
        """The actions that the env was given."""
        return self.distribution.postprocess(as_steps(self._segments.raw_action))

    @property
    def distribution(self) -> Any:
        """Brax's `ParametricDistribution`, which interprets logits."""
        return self._policy.distribution

    def policy(self, obs: Any) -> jax.Array:
        """Returns the policy's deterministic actions for other observations, one for each step."""
        return self.distribution.mode(self.logits_of(self.normalizer, self.params.policy, obs))

    def logits_of(self, normalizer: Any, variables: Any, obs: Any) -> Any:
        """Returns the policy's logits under these weights, for an observation for each step.

        A policy with memory starts each segment from the state that it had in the rollout.
        """
        ended, state = self._segments.ended, self._segments.memory.policy
        obs = jax.tree.map(lambda x: x.reshape(*ended.shape, *x.shape[1:]), obs)
        return self._policy.unroll(normalizer, variables, obs, state, ended)[0]


@dataclasses.dataclass(frozen=True)
class LossTerm:
    """A loss for `train(loss_terms={name: term})`. A bare function is a term of weight 1.

    Attributes:
        loss: from a `Minibatch` to a row for each step, whose mean over the valid steps is
            minimized, or to one number.
        weight: its factor: a number, or a schedule as `entropy_cost` takes one.
        init: from the first `(normalizer, params)` to a state, which checkpoints keep.
        annotate: from the whole batch, as a `Minibatch` with no advantages, to notes with a row
            for each step. It runs once an iteration, so it suits what training doesn't change.
        update: from `(state, params)` to the next state, after each iteration.
    """

    loss: Callable[[Minibatch], jax.Array]
    weight: Any = 1.0
    init: Callable[[Any, PPONetworkParams], Any] | None = None
    annotate: Callable[[Minibatch], Any] | None = None
    update: Callable[[Any, PPONetworkParams], Any] | None = None


def pretrained_kl(weight: Any) -> LossTerm:
    """Returns the term that keeps the policy near the one that the run started with."""

    def divergence(batch: Minibatch) -> jax.Array:
        now, first = map(batch.distribution.create_dist, (batch.logits, batch.notes))
        return now.kl_divergence(first)

    return LossTerm(
        divergence,
        weight,
        init=lambda normalizer, params: (normalizer, params.policy),
        annotate=lambda batch: batch.logits_of(batch.state[0], batch.state[1], batch.obs),
    )


def imitation(weight: Any, std: float) -> LossTerm:
    """Returns the term that pulls the policy's deterministic action to the teacher's.

    It is the KL between normals of deviation `std`, so its weight compares with `pretrained_kl`'s.
    """

    def divergence(batch: Minibatch) -> jax.Array:
        distribution = batch.distribution
        action = distribution.mode(batch.logits)
        if isinstance(distribution, ClippedNormal):  # a clipped action would have no gradient
            loc = distribution.create_dist(batch.logits).loc
            action = jax.lax.stop_gradient(action - loc) + loc
        errors = action - as_steps(batch._segments.inputs.teacher)
        return jnp.sum(errors**2, axis=-1) / (2 * std**2)

    return LossTerm(divergence, weight)


def noise_level(weight: Any, std: float) -> LossTerm:
    """Returns the term that pulls the policy's noise to `std`, if its distribution has a scale."""

    def divergence(batch: Minibatch) -> jax.Array:
        scale = getattr(batch.distribution.create_dist(batch.logits), "scale", jnp.full(1, std))
        return jnp.sum(jnp.log(scale / std) ** 2, axis=-1) * jnp.ones_like(batch.values)

    return LossTerm(divergence, weight)
