"""Losses that are added to PPO's own: what one is, what it sees, and a built-in one."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from brax.training.distribution import ParametricDistribution

from ppo_freeze.networks.observations import Observation, Statistics
from ppo_freeze.networks.policy import Apply, Logits, Network, RecurrentNetwork, as_steps
from ppo_freeze.params.tree import PPONetworkParams, Tree
from ppo_freeze.rollout.agent import Agent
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
        notes: what its `annotate`, or else its `rollout_step`, gave for these steps.
    """

    _agent: Agent
    _segments: Batch
    params: PPONetworkParams
    normalizer: Statistics
    logits: Logits
    values: jax.Array
    key: jax.Array
    advantages: jax.Array | None = None
    state: Tree = None
    notes: Tree = None

    @property
    def obs(self) -> Observation:
        """The raw observations: an array, or a dict as the env gives it."""
        return as_steps(self._segments.inputs.obs)

    @property
    def actions(self) -> jax.Array:
        """The actions that the env was given."""
        return self.distribution.postprocess(as_steps(self._segments.raw_action))

    @property
    def distribution(self) -> ParametricDistribution:
        """Brax's `ParametricDistribution`, which interprets logits."""
        return self._agent.policy.distribution

    def policy(self, obs: Observation) -> jax.Array:
        """Returns the policy's deterministic actions for other observations, one for each step."""
        return self.distribution.mode(self.logits_of(self.normalizer, self.params.policy, obs))

    def logits_of(self, normalizer: Statistics, variables: Tree, obs: Observation) -> Logits:
        """Returns the policy's logits under these weights, for an observation for each step.

        A policy with memory starts each segment from the state that it had in the rollout.
        """
        ended, state = self._segments.ended, self._segments.memory.policy
        obs = jax.tree.map(lambda x: x.reshape(*ended.shape, *x.shape[1:]), obs)
        return self._agent.policy.unroll(normalizer, variables, obs, state, ended)[0]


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
        rollout_step: from `(obs, memory)` of a batch of envs to `(notes, memory)`. It runs at each
            step of the rollout, so it suits a fixed network that has a memory of the episode.
        initial_memory: returns one env's memory for `rollout_step` at the start of an episode.
        ppo_starts_at: the env step before which the policy learns from loss terms alone.
    """

    loss: Callable[[Minibatch], jax.Array]
    weight: Any = 1.0
    init: Callable[[Statistics, PPONetworkParams], Tree] | None = None
    annotate: Callable[[Minibatch], Tree] | None = None
    update: Callable[[Tree, PPONetworkParams], Tree] | None = None
    rollout_step: Callable[[Observation, Tree], tuple[Tree, Tree]] | None = None
    initial_memory: Callable[[], Tree] = tuple
    ppo_starts_at: int = 0


def rollout_networks(terms: Mapping[str, LossTerm]) -> dict[str, Network]:
    """Returns each term's `rollout_step` as a network with no weights, for an `Agent` to run."""

    def as_network(step: Apply, initial_memory: Callable[[], Tree]) -> Network:
        def apply(statistics: Statistics, variables: None, obs: Observation, memory: Tree) -> Tree:
            return step(obs, memory)

        return Network(RecurrentNetwork(lambda key: None, apply, initial_memory))

    networks = {}
    for name, term in terms.items():
        if term.rollout_step:
            networks[name] = as_network(term.rollout_step, term.initial_memory)
    return networks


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
