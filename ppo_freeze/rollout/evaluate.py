"""Scoring a policy: one episode in each of a batch of envs, always from the same starts."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs.base import Env
from brax.training.agents.ppo.networks import PPONetworks

from ppo_freeze._compat import learners_compiler_options
from ppo_freeze.networks.observations import Statistics
from ppo_freeze.networks.policy import Policy
from ppo_freeze.params.tree import Tree
from ppo_freeze.rollout.collect import per_episode
from ppo_freeze.rollout.measures import SUCCESS_RATE, with_broken_as_worst
from ppo_freeze.sim.batched import at_bounds
from ppo_freeze.sim.curriculum import as_words
from ppo_freeze.sim.episodes import RENAMED, EnvState
from ppo_freeze.sim.gauges import success_metric
from ppo_freeze.sim.simulation import Simulation
from ppo_freeze.sim.tree_ops import where

_APART = 2  # training takes the first two keys of a seed


class Evaluator:
    """Called with a policy's statistics and variables, it gives Brax's `eval/...` metrics."""

    def __init__(
        self, simulation: Simulation, env: Env, networks: PPONetworks, size: int, seed: int
    ) -> None:
        models_key, key = jax.random.split(jax.random.fold_in(jax.random.PRNGKey(seed), _APART))
        self._episodes, self.engine, self.physics = simulation.run(env, size, models_key)
        self._policy, self._key = Policy.of(networks), np.asarray(key)
        self.program: Callable[..., Any] = jax.jit(  # as training compiles it, so it rounds alike
            self._episode_totals, compiler_options=learners_compiler_options()
        )
        self._walltime = 0.0
        self.shift = self._episodes.env.shift  # empty unless `bounds` can be given

    def lower(self, statistics: Statistics, policy: Tree) -> jax.stages.Lowered:
        """Traces the evaluation. Compiled, it is the `program` of any seed's evaluator."""
        return jax.jit(self._episode_totals).lower(
            *self._arguments(statistics, policy, True, 0, None)
        )

    def episodes(
        self,
        statistics: Statistics,
        policy: Tree,
        deterministic: bool = True,
        step: int | None = None,
        bounds: np.ndarray | None = None,
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Returns each episode's totals, and whether it broke, in which case they are the worst.

        `step` is the run's, and `bounds` replace those of the env's shift.
        """
        arguments = self._arguments(statistics, policy, deterministic, step, bounds)
        totals, broken = jax.device_get(self.program(*arguments))
        return with_broken_as_worst(totals, broken), broken

    def __call__(self, *args: Any, **keywords: Any) -> dict[str, float]:
        """Returns the statistics of `episodes`, which takes the same arguments."""
        began = time.perf_counter()
        totals, broken = self.episodes(*args, **keywords)
        seconds = time.perf_counter() - began
        self._walltime += seconds
        lengths, totals["reward"] = totals.pop("length"), totals.pop("sum_reward")
        totals |= {name: totals.pop(key) for name, key in RENAMED.items() if key in totals}
        metrics = {
            "walltime": self._walltime,
            **{f"episode_{name}": x.mean() for name, x in totals.items()},
            **{f"episode_{name}_std": x.std() for name, x in totals.items()},
            "avg_episode_length": lengths.mean(),
            "std_episode_length": lengths.std(),
            "broken_episodes": broken.sum(),
            "epoch_eval_time": seconds,
            "sps": lengths.max() * len(lengths) / seconds,
        }
        if success := success_metric(totals):
            metrics[SUCCESS_RATE] = np.mean(totals[success] > 0)
        return {f"eval/{name}": float(value) for name, value in metrics.items()}

    def _arguments(
        self,
        statistics: Statistics,
        policy: Tree,
        deterministic: bool,
        step: int | None,
        bounds: np.ndarray | None,
    ) -> tuple[Any, ...]:
        models = self._episodes.env.models
        models = models if bounds is None else at_bounds(models, bounds)
        words = self._episodes.first_steps if step is None else as_words(step)
        return statistics, policy, np.bool_(deterministic), models, self._key, words

    def _episode_totals(
        self,
        statistics: Statistics,
        policy: Tree,
        deterministic: jax.Array,
        models: Any,
        key: jax.Array,
        training_steps: Any,
    ) -> tuple[dict[str, jax.Array], jax.Array]:
        episodes, distribution = self._episodes, self._policy.distribution
        start_key, action_key = jax.random.split(key)
        assert episodes.episode_length

        def unfinished(carry: tuple[Any, ...]) -> jax.Array:
            steps, _, active, *_ = carry
            return active.any() & (steps < episodes.episode_length)

        def step(carry: tuple[jax.Array, EnvState, jax.Array, Any, Any]) -> tuple[Any, ...]:
            steps, envs, active, state, results = carry
            logits, state = self._policy.step(statistics, policy, envs.state.obs, state)
            sample = distribution.sample(logits, jax.random.fold_in(action_key, steps))
            action = jnp.where(deterministic, distribution.mode(logits), sample)
            envs, outcome = episodes.step(envs, action)
            results = where(active, (outcome.totals, outcome.broken), results)
            return steps + episodes.action_repeat, envs, active & ~outcome.ended, state, results

        envs = episodes.start(models, start_key, training_steps)
        state = self._policy.initial_state((episodes.size,))
        first = jnp.array(0), envs, envs.running, state, (envs.totals, ~envs.running)
        totals, broken = jax.lax.while_loop(unfinished, step, first)[-1]
        return per_episode(totals), broken
