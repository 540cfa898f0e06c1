"""Running policies from the same starts, under any amounts of a shift and of the disturbances."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs.base import Env
from brax.training.agents.ppo.networks import PPONetworks
from jax.typing import ArrayLike

from ppo_freeze._compat import quick_compiler_options
from ppo_freeze.errors import UsageError
from ppo_freeze.evaluation.playback import PolicyWeights
from ppo_freeze.networks.policy import Policy
from ppo_freeze.params.tree import Tree
from ppo_freeze.rollout.collect import per_episode
from ppo_freeze.sim.batched import Models, at_bounds
from ppo_freeze.sim.episodes import EnvState
from ppo_freeze.sim.gauges import Gauged
from ppo_freeze.sim.shifts.applied import shift_of
from ppo_freeze.sim.shifts.disturbances import disturbed
from ppo_freeze.sim.shifts.value import Shift
from ppo_freeze.sim.simulation import Running, Simulation
from ppo_freeze.sim.tree_ops import where
from ppo_freeze.sim.wrappers import is_on_mjx

_APART = 3  # training takes the first two keys of a seed, and evaluation the third
_DISTURBANCES = [
    Shift(x, "", (1,)) for x in ("push", "noise", "delay", "standing", "empty_history")
]


class Candidate(NamedTuple):
    networks: PPONetworks
    weights: PolicyWeights


class Results(NamedTuple):
    """Each array has an entry for each episode."""

    totals: dict[str, Any]  # as an evaluation has them
    ended_early: Any  # by the env's own word
    broken: Any
    squared_changes: Any  # of the action from one step to the next, summed over the steps


class _Progress(NamedTuple):
    steps: jax.Array
    envs: EnvState
    active: jax.Array
    memory: Tree
    action: jax.Array
    results: Results


class Trials:
    """One batch of envs, which has an input for each shift and each disturbance.

    Attributes:
        disturbances: the kinds that the env can have.
        has_shift: whether it has a shift of its own that can be undone.
        engine: the name of the one that steps it.
    """

    def __init__(self, simulation: Simulation, env: Env, size: int, seed: int) -> None:
        self.size = size
        models_key, self._key = jax.random.split(
            jax.random.fold_in(jax.random.PRNGKey(seed), _APART)
        )
        self._own = len(shift_of(env).entries)
        # Under the user's own wrappers no amount is an input, so there is only the env as it is.
        wanted = [] if simulation.wrap_env_fn else _DISTURBANCES
        # With a delay inside it, or the actuators' force among its results, a kernel is another.
        on_kernel = simulation.physics == "fused"
        if on_kernel:
            wanted = [shift for shift in wanted if shift.kind != "delay"]

        def run(env: Env) -> Running:
            gauged = Gauged(env, with_effort=not on_kernel)
            return _on_reference(simulation, gauged, size, models_key)

        whole = disturbed(env, wanted)
        running = run(whole)
        if whole is not env and not running.episodes.env.shift.entries:
            running = run(env)
        self._episodes, self.engine = running.episodes, running.engine
        self._shift = self._episodes.env.shift
        self.has_shift = bool(self._own and self._shift.entries)
        added = self._shift.entries[self._own :]
        self.disturbances = [entry.shift.kind for entry in added]
        self._programs: dict[int, Callable[..., Results]] = {}

    def run(
        self,
        candidate: Candidate,
        batch: int,
        steps: int,
        *,
        shifted: bool = False,
        amounts: Mapping[str, ArrayLike] | None = None,
    ) -> Results:
        """Runs the episodes that the number `batch` stands for, for at most so many steps.

        `amounts` has those of the disturbances, for all envs or for each.
        """
        models = self._episodes.env.models
        if self._shift.entries:
            bounds = np.tile(self._shift.neutral(), (self.size, 1, 1))
            if shifted:
                bounds[:, : self._own] = self._shift.bounds()[: self._own]
            for kind, amount in (amounts or {}).items():
                bounds[:, self._own + self.disturbances.index(kind)] = np.reshape(amount, (-1, 1))
            models = at_bounds(models, bounds)
        networks = candidate.networks
        if id(networks) not in self._programs:
            function = functools.partial(self._results, Policy.of(networks))
            self._programs[id(networks)] = jax.jit(
                function, compiler_options=quick_compiler_options()
            )
        key = jax.random.fold_in(self._key, batch)
        return jax.device_get(self._programs[id(networks)](*candidate.weights, models, key, steps))

    def _results(
        self,
        policy: Policy,
        statistics: Any,
        variables: Tree,
        models: Models,
        key: jax.Array,
        steps: jax.Array,
    ) -> Results:
        episodes = self._episodes

        def unfinished(now: _Progress) -> jax.Array:
            return now.active.any() & (now.steps < steps)

        def step(now: _Progress) -> _Progress:
            action, memory = policy.act(statistics, variables, now.envs.state.obs, now.memory)
            action = action.astype(now.action.dtype)
            envs, outcome = episodes.step(now.envs, action)
            change = jnp.where(now.steps > 0, jnp.mean((action - now.action) ** 2, axis=1), 0)
            at_a_limit = outcome.out_of_time | outcome.cut | outcome.time_out
            results = Results(
                totals=outcome.totals,
                ended_early=outcome.ended & ~at_a_limit,
                broken=outcome.broken,
                squared_changes=now.results.squared_changes + change,
            )
            results = where(now.active, results, now.results)
            taken, active = now.steps + episodes.action_repeat, now.active & ~outcome.ended
            return _Progress(taken, envs, active, memory, action, results)

        envs = episodes.start(models, key)
        action = jnp.zeros((self.size, episodes.action_size))
        blank = Results(envs.totals, ~envs.running, ~envs.running, action[:, 0])
        memory = policy.initial_state((self.size,))
        first = _Progress(jnp.array(0), envs, envs.running, memory, action, blank)
        results = jax.lax.while_loop(unfinished, step, first).results
        return results._replace(totals=per_episode(results.totals))


def _on_reference(simulation: Simulation, env: Env, size: int, key: jax.Array) -> Running:
    """Returns the running envs: on C MuJoCo if it can step them, and no other was asked for."""
    if simulation.physics == "auto" and is_on_mjx(env):
        try:
            return dataclasses.replace(simulation, physics="mujoco").run(env, size, key)
        except UsageError:
            pass
    return simulation.run(env, size, key)
