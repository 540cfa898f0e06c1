"""Collecting a batch: short segments of each env's experience, under the current policy."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_freeze.networks.observations import Observation, Statistics
from ppo_freeze.networks.policy import Logits
from ppo_freeze.params.tree import PPONetworkParams, Tree
from ppo_freeze.rollout.agent import Agent, Inputs, Memory
from ppo_freeze.rollout.measures import SUCCESS_RATE
from ppo_freeze.sim.episodes import EnvState, Episodes, Outcome, all_finite
from ppo_freeze.sim.gauges import success_metric
from ppo_freeze.sim.tree_ops import where


class Batch(NamedTuple):
    """Each leaf is [segment, time, ...], except that `memory`, `last` and `finite` have no time."""

    inputs: Inputs
    logits: Logits
    raw_action: jax.Array  # as drawn, before any squashing or clipping
    log_prob: jax.Array
    value: jax.Array
    reward: jax.Array
    ended: jax.Array
    final_value: jax.Array  # of the state that an episode ran out of time in; otherwise 0
    time_out: jax.Array
    valid: jax.Array  # whether the step may be learned from
    memory: Memory  # before the segment
    last: Inputs  # after the segment
    finite: jax.Array  # False if the env broke: the numbers before a NaN are suspect too
    notes: dict[str, Tree]  # that the loss terms make, by name
    held: jax.Array | None = None  # whether it is to act as the base does, and not seek reward


class EpisodeStats(NamedTuple):
    """Sums over the episodes that ended during a batch."""

    finished: jax.Array  # how many, not counting the broken or the staggered
    totals: dict[str, jax.Array]
    broken: jax.Array
    bad_actions: jax.Array  # how many actions were not finite, though their observations were
    staggered: jax.Array  # how many had a head start, and did not break


@dataclasses.dataclass(frozen=True, eq=False)
class Collector:
    """Called with the weights, the envs and their memory, it collects one batch."""

    episodes: Episodes
    agent: Agent
    unroll_length: int
    num_unrolls: int
    reward_share: float | None = None  # as the option is

    def __call__(
        self,
        statistics: Statistics,
        params: PPONetworkParams,
        envs: EnvState,
        memory: Memory,
        key: jax.Array,
    ) -> tuple[tuple[EnvState, Memory], Batch, EpisodeStats]:
        def unroll(carry: tuple[EnvState, Memory], key: jax.Array) -> tuple[Any, Any]:
            return self._unroll(statistics, params, *carry, key)

        keys = jax.random.split(key, self.num_unrolls)
        carry, (batch, stats) = jax.lax.scan(unroll, (envs, memory), keys)
        batch = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), batch)
        return carry, batch, jax.tree.map(jnp.sum, stats)

    def _unroll(
        self,
        statistics: Statistics,
        params: PPONetworkParams,
        envs: EnvState,
        first_memory: Memory,
        key: jax.Array,
    ) -> tuple[tuple[EnvState, Memory], tuple[Batch, EpisodeStats]]:
        """Collects one segment for each env."""
        agent, distribution = self.agent, self.agent.policy.distribution

        def look(obs: Observation, memory: Memory) -> tuple[Inputs, Memory]:
            return agent.inputs(statistics, params, _finite(obs), memory)

        def value_of(obs: Observation, memory: Memory) -> jax.Array:
            return agent.value(statistics, params, look(obs, memory)[0], memory.value)[0]

        def step(carry: tuple[EnvState, Memory, _Finals], key: jax.Array) -> tuple[Any, Any]:
            envs, memory, finals = carry
            restart_key, action_key = jax.random.split(key)
            envs = self.episodes.restart(envs, restart_key)
            inputs, memory = look(envs.state.obs, memory)
            logits, policy_state = agent.logits(statistics, params, inputs, memory.policy)
            value, value_state = agent.value(statistics, params, inputs, memory.value)
            raw_action = distribution.sample_no_postprocessing(logits, action_key)
            envs, outcome = self.episodes.step(envs, distribution.postprocess(raw_action))
            acted = inputs, logits, raw_action, distribution.log_prob(logits, raw_action), value
            memory = memory._replace(policy=policy_state, value=value_state)
            finals = finals.add((envs.state.obs, memory), outcome.out_of_time)
            return (envs, agent.restart(memory, outcome.ended), finals), (acted, outcome)

        seen, keys = (envs.state.obs, first_memory), jax.random.split(key, self.unroll_length)
        finals = _Finals.empty(seen, self._most_time_limits(), self.episodes.size)
        (envs, memory, finals), steps = jax.lax.scan(step, (envs, first_memory, finals), keys)
        acted, outcome = jax.tree.map(lambda x: x.swapaxes(0, 1), steps)  # [env, time, ...]
        inputs, logits, raw_action, log_prob, value = acted

        slot = jnp.cumsum(outcome.out_of_time, axis=1) - 1
        values = jnp.take_along_axis(jax.vmap(value_of)(*finals.seen).T, slot, 1)
        finite_actions = all_finite((logits, raw_action, log_prob))
        batch = Batch(
            inputs=inputs,
            logits=logits,
            raw_action=raw_action,
            log_prob=log_prob,
            value=value,
            reward=self._reward(outcome),
            ended=outcome.ended,
            final_value=jnp.where(outcome.out_of_time, values, 0),
            time_out=outcome.time_out,
            valid=~outcome.cut,
            memory=first_memory,
            last=look(envs.state.obs, memory)[0],
            finite=finite_actions & ~outcome.broken.any(axis=1),
            notes={},
        )
        # Zeros, not just a mask, since a masked infinity still makes a NaN of the gradient.
        batch = where(batch.finite, batch, jax.tree.map(jnp.zeros_like, batch))
        return (envs, memory), (batch, _episode_stats(outcome, ~finite_actions))

    def _reward(self, outcome: Outcome) -> jax.Array:
        """Returns what is trained for: the env's reward, or else its success.

        Beside success, the env's largest reward is worth `reward_share` of the success of an
        average step. So it guides a policy that never succeeds, and can't outbid a success.
        """
        if self.reward_share is None:
            return outcome.reward
        once_an_episode = self.episodes.action_repeat / (self.episodes.episode_length or 1000)
        worth = self.reward_share * jnp.maximum(outcome.success.mean(), once_an_episode)
        return outcome.success + worth * outcome.reward / (jnp.abs(outcome.reward).max() + 1e-30)

    def _most_time_limits(self) -> int:
        """Returns how often one env can run out of time in one segment."""
        steps = self.unroll_length * self.episodes.action_repeat
        return min(math.ceil(steps / (self.episodes.episode_length or steps)), self.unroll_length)


class _Finals(NamedTuple):
    """The last observation and memory of episodes that ran out of time, which a restart loses."""

    seen: Tree  # [slot, env, ...]
    used: jax.Array  # [env]

    @staticmethod
    def empty(seen: Tree, slots: int, size: int) -> "_Finals":
        blank = jax.tree.map(lambda x: jnp.zeros((slots, *x.shape), x.dtype), seen)
        return _Finals(blank, jnp.zeros(size, int))

    def add(self, seen: Tree, out_of_time: jax.Array) -> "_Finals":
        slots = jnp.arange(len(jax.tree.leaves(self.seen)[0]))
        stored = jax.vmap(lambda slot, old: where(out_of_time & (self.used == slot), seen, old))
        return _Finals(stored(slots, self.seen), self.used + out_of_time)


def _finite(obs: Observation) -> Observation:
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), obs)


def _episode_stats(outcome: Outcome, bad_actions: jax.Array) -> EpisodeStats:
    ended = outcome.ended & ~outcome.broken
    # Even one that ends before its early limit is left out, since only short episodes can.
    finished, staggered = ended & ~outcome.staggered, ended & outcome.staggered
    own = per_episode(outcome.totals)
    if success := success_metric(own):
        own[SUCCESS_RATE] = own[success] > 0
    totals = {name: jnp.sum(jnp.where(finished, x, 0)) for name, x in own.items()}
    return EpisodeStats(
        finished.sum(), totals, outcome.broken.sum(), bad_actions.sum(), staggered.sum()
    )


def per_episode(totals: dict[str, Any]) -> dict[str, Any]:
    """Returns the totals, with a mean for each whose name ends in `per_step`, as in Brax."""
    length = jnp.maximum(totals["length"], 1)
    return {name: x / length if name.endswith("per_step") else x for name, x in totals.items()}
