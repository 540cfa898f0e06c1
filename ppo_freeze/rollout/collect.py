"""Collecting a batch: short segments of each env's experience, under the current policy."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_freeze.params.tree import PPONetworkParams
from ppo_freeze.rollout.agent import Agent, Inputs
from ppo_freeze.sim.episodes import EnvState, Episodes, Outcome, all_finite, where


class Batch(NamedTuple):
    """Each leaf is [segment, time, ...], except that `last` and `sound` have no time."""

    inputs: Inputs
    logits: Any
    raw_action: jax.Array  # as drawn, before any squashing or clipping
    log_prob: jax.Array
    value: jax.Array
    reward: jax.Array
    ended: jax.Array
    final_value: jax.Array  # of the state that an episode ran out of time in; otherwise 0
    time_out: jax.Array
    valid: jax.Array  # whether the step may be learned from
    last: Inputs  # after the segment
    sound: jax.Array  # False if the env broke: the numbers before a NaN are suspect too
    anchor_logits: Any = None  # of the policy that the run started with, if the loss needs them


class EpisodeStats(NamedTuple):
    """Sums over the episodes that ended during a batch."""

    finished: jax.Array  # how many, not counting the broken or the staggered
    totals: dict[str, jax.Array]
    broken: jax.Array
    bad_actions: jax.Array  # how many actions were not finite, though their observations were
    staggered: jax.Array  # how many had a head start, and did not break


@dataclasses.dataclass(frozen=True)
class Collector:
    episodes: Episodes
    agent: Agent
    unroll_length: int
    num_unrolls: int

    def __call__(
        self, normalizer: Any, params: PPONetworkParams, envs: EnvState, key: jax.Array
    ) -> tuple[EnvState, Batch, EpisodeStats]:
        def unroll(envs: EnvState, key: Any) -> tuple[EnvState, Any]:
            return self._unroll(normalizer, params, envs, key)

        envs, (batch, stats) = jax.lax.scan(unroll, envs, jax.random.split(key, self.num_unrolls))
        batch = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), batch)
        return envs, batch, jax.tree.map(jnp.sum, stats)

    def _unroll(
        self, normalizer: Any, params: PPONetworkParams, envs: EnvState, key: jax.Array
    ) -> tuple[EnvState, tuple[Batch, EpisodeStats]]:
        """One segment for each env."""
        agent, distribution = self.agent, self.agent.distribution

        def look(obs: Any) -> Inputs:
            return agent.inputs(normalizer, params, _finite(obs))

        def step(carry: tuple[EnvState, _Finals], key: jax.Array) -> tuple[Any, Any]:
            envs, finals = carry
            restart_key, action_key = jax.random.split(key)
            envs = self.episodes.restart(envs, restart_key)
            inputs = look(envs.state.obs)
            logits = agent.logits(normalizer, params, inputs)
            raw_action = distribution.sample_no_postprocessing(logits, action_key)
            envs, outcome = self.episodes.step(envs, distribution.postprocess(raw_action))
            log_prob = distribution.log_prob(logits, raw_action)
            acted = inputs, logits, raw_action, log_prob, agent.value(normalizer, params, inputs)
            return (envs, finals.add(envs.state.obs, outcome.out_of_time)), (acted, outcome)

        carry = envs, _Finals.empty(envs.state.obs, self._most_time_limits(), self.episodes.size)
        (envs, finals), steps = jax.lax.scan(step, carry, jax.random.split(key, self.unroll_length))
        acted, outcome = jax.tree.map(lambda x: x.swapaxes(0, 1), steps)  # [env, time, ...]

        values = jax.vmap(lambda obs: agent.value(normalizer, params, look(obs)))(finals.obs).T
        slot = jnp.cumsum(outcome.out_of_time, axis=1) - 1
        final_value = jnp.where(outcome.out_of_time, jnp.take_along_axis(values, slot, 1), 0)
        acted_soundly = all_finite(acted[1:4])
        sound = acted_soundly & ~outcome.broken.any(axis=1)
        # Zeros, not just a mask, since a masked infinity still makes a NaN of the gradient.
        results = outcome.reward, outcome.ended, final_value, outcome.time_out, ~outcome.cut
        batch = Batch._make([*acted, *results, look(envs.state.obs), sound, None])
        batch = where(sound, batch, jax.tree.map(jnp.zeros_like, batch))
        return envs, (batch, _episode_stats(outcome, ~acted_soundly))

    def _most_time_limits(self) -> int:
        """How often one env can run out of time in one segment."""
        steps = self.unroll_length * self.episodes.action_repeat
        return min(math.ceil(steps / (self.episodes.episode_length or steps)), self.unroll_length)


class _Finals(NamedTuple):
    """The last observations of the episodes that ran out of time, which restarting overwrites."""

    obs: Any  # [slot, env, ...]
    used: jax.Array  # [env]

    @staticmethod
    def empty(obs: Any, slots: int, size: int) -> "_Finals":
        blank = jax.tree.map(lambda x: jnp.zeros((slots, *x.shape), x.dtype), obs)
        return _Finals(blank, jnp.zeros(size, int))

    def add(self, obs: Any, out_of_time: jax.Array) -> "_Finals":
        slots = jnp.arange(len(jax.tree.leaves(self.obs)[0]))
        stored = jax.vmap(lambda slot, old: where(out_of_time & (self.used == slot), obs, old))
        return _Finals(stored(slots, self.obs), self.used + out_of_time)


def _finite(obs: Any) -> Any:
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), obs)


def _episode_stats(outcome: Outcome, bad_actions: jax.Array) -> EpisodeStats:
    ended = outcome.ended & ~outcome.broken
    # Even one that ends before its early limit is left out, since only short episodes can.
    finished, staggered = ended & ~outcome.staggered, ended & outcome.staggered
    totals = {
        name: jnp.sum(jnp.where(finished, x, 0)) for name, x in per_episode(outcome.totals).items()
    }
    return EpisodeStats(
        finished.sum(), totals, outcome.broken.sum(), bad_actions.sum(), staggered.sum()
    )


def per_episode(totals: dict[str, Any]) -> dict[str, Any]:
    """As in Brax, a metric whose name ends in `per_step` is an episode's mean, not its sum."""
    length = jnp.maximum(totals["length"], 1)
    return {name: x / length if name.endswith("per_step") else x for name, x in totals.items()}
