"""A batch of envs that run episode after episode, each from a fresh start."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_freeze.params.tree import is_key, path_name
from ppo_freeze.sim.batched import Models, Vectorized, at_bounds
from ppo_freeze.sim.curriculum import (
    TRAINING_STEPS,
    as_words,
    persistent_keys,
    with_info,
    with_training_steps,
)
from ppo_freeze.sim.dynamics import Dynamics
from ppo_freeze.sim.gauges import success_metric
from ppo_freeze.sim.tree_ops import only_if, where

# The keys in `totals` of an env's metrics that have the same names as our own two.
RENAMED = {name: f"metrics/{name}" for name in ("sum_reward", "length")}
# An `EnvState` as named arrays, which `shard_map` can split and a checkpoint can hold.
Packed = dict[str, Any]
STATES = ("state/", "spare/")  # how the names of the envs' own fields begin


class EnvState(NamedTuple):
    """One device's envs. Apart from `models`, all zeros means that they have yet to start."""

    models: Models
    state: Any  # the env's own, [env, ...], with None for each field that nothing reads
    running: jax.Array  # if not, the env restarts before its next step
    spare: Any  # a start that no episode has used
    has_spare: jax.Array
    totals: dict[str, jax.Array]  # of the episode so far: `sum_reward`, `length`, the env's metrics
    head_start: jax.Array  # the steps by which this episode's time limit comes early
    carries: Any  # whether its persistent info is to outlast a restart; None if it has none


class Progress(NamedTuple):
    """How far the run has come, as far as the envs depend on it."""

    training_steps: Any  # as two words
    bounds: Any  # of the shift, for all envs or for each; None leaves them as they are


class Outcome(NamedTuple):
    """What a step did to each env. Rewards and totals are finite."""

    reward: jax.Array
    ended: jax.Array  # for any of the reasons below, or because the env said so
    out_of_time: jax.Array  # at `episode_length`; the state still shows the last observation
    cut: jax.Array  # truncated by the env's own wrappers, which have replaced that observation
    time_out: jax.Array  # the env's `info["time_out"]`
    broken: jax.Array  # an observation or the reward was not finite
    staggered: jax.Array  # the episode had a head start, so its totals are not a fair sample
    totals: dict[str, jax.Array]
    success: jax.Array  # 1 where the env's metric of success is above 0, if it has one


class Episodes:
    """Steps `size` envs, ends their episodes and restarts them.

    A reset costs more than a fused step, so each env holds a spare start, and new spares are
    drawn only when an env that has used its own ends again.
    """

    def __init__(
        self,
        dynamics: Dynamics,
        episode_length: int | None,
        action_repeat: int,
        persistent_info: Collection[str] = (),
        training_steps: int = 0,
    ) -> None:
        self.dynamics = dynamics
        self.env = dynamics.env
        self.size = dynamics.size
        self.obs_shapes = dynamics.obs_shapes
        self.action_size = dynamics.action_size
        self.episode_length = episode_length
        self.action_repeat = action_repeat
        # Whether repeats and time limits are ours to do.
        self._ours = isinstance(self.env, Vectorized)
        state = dynamics.state
        shape = (self.size,)
        names = [name for name, x in state.metrics.items() if getattr(x, "shape", 0) == shape]
        self._metrics = {RENAMED.get(name, name): name for name in names if name != "reward"}
        self.success = success_metric(self._metrics)  # its name, if there is one
        per_env: Any = dynamics.per_env
        totals = dict.fromkeys(["sum_reward", "length", *self._metrics], per_env)
        flag: Any = jax.ShapeDtypeStruct(shape, bool)
        self._persistent = persistent_keys(state, persistent_info) if self._ours else []
        carries = flag if self._persistent else None
        self.shapes = EnvState(dynamics.models, state, flag, state, flag, totals, per_env, carries)
        self.first_steps = as_words(training_steps)  # for `start`, unless it is given others
        self.reports_time_out = "time_out" in state.info

    def start(self, models: Models, key: jax.Array, training_steps: Any = None) -> EnvState:
        """Starts one episode in each env. There are no spares, so none can be restarted."""
        totals = jax.tree.map(jnp.zeros_like, self.shapes.totals)
        running = jnp.ones(self.size, bool)
        head_start = totals["length"]  # zeros
        state = with_training_steps(self._draw(models, key), training_steps or self.first_steps)
        return EnvState(models, state, running, None, ~running, totals, head_start, None)

    def follow(self, envs: EnvState, now: Progress) -> EnvState:
        """Returns the envs at this point of the run. At step 0, they keep nothing of priming."""
        if now.bounds is not None:
            envs = envs._replace(models=at_bounds(envs.models, now.bounds))
        if self._persistent:
            envs = envs._replace(carries=envs.carries & jnp.any(jnp.array(now.training_steps) > 0))
        return envs._replace(state=with_training_steps(envs.state, now.training_steps))

    def interrupt(self, envs: EnvState, now: jax.Array) -> EnvState:
        """Ends every episode if `now`, and spreads the next ones' time limits evenly.

        Envs that began together would otherwise always run out of time together.
        """
        limit = (self.episode_length or 0) if self._ours else 0
        spread = (np.arange(self.size) * limit // self.size).astype(envs.head_start.dtype)
        head_start = jnp.where(now, spread, envs.head_start)
        return envs._replace(running=envs.running & ~now, head_start=head_start)

    def restart(self, envs: EnvState, key: jax.Array) -> EnvState:
        """Gives each env that isn't running a new episode, with all but the persistent `info`."""
        draw = jnp.any(~envs.running & ~envs.has_spare)
        spare = only_if(draw, lambda: self._draw(envs.models, key), envs.spare)
        start = with_info(spare, envs.state, [TRAINING_STEPS])
        if self._persistent:
            start = where(envs.carries, with_info(start, envs.state, self._persistent), start)
        return envs._replace(
            state=where(envs.running, envs.state, start),
            running=jnp.ones_like(envs.running),
            spare=spare,
            has_spare=(envs.has_spare | draw) & envs.running,
            totals=jax.tree.map(lambda total: jnp.where(envs.running, total, 0), envs.totals),
        )

    def step(self, envs: EnvState, action: jax.Array) -> tuple[EnvState, Outcome]:
        """Takes one action in each env. An env that ends stays as it ended, until `restart`."""
        state, gains, cut = self._repeat(envs, action)
        reward = gains["sum_reward"]
        broken = ~all_finite((envs.state.obs, state.obs, reward))
        totals = {
            name: total + jnp.where(broken, 0, gains[name]) for name, total in envs.totals.items()
        }
        done = (state.done > 0) & ~broken
        out_of_time = jnp.zeros_like(done)
        if self._ours and self.episode_length:
            going = ~done & ~broken
            out_of_time = (totals["length"] + envs.head_start >= self.episode_length) & going
        ended = done | out_of_time | broken
        time_out = done & (state.info["time_out"] > 0 if self.reports_time_out else False)
        reward = jnp.where(broken, 0.0, reward)
        cut = done & cut
        staggered = envs.head_start > 0
        succeeds = (gains[self.success] > 0) & ~broken if self.success else jnp.zeros_like(done)
        flags = ended, out_of_time, cut, time_out, broken, staggered
        outcome = Outcome(reward, *flags, totals, succeeds.astype(reward.dtype))
        envs = envs._replace(
            state=state,
            running=~(ended if self._ours else broken),
            totals=jax.tree.map(lambda total: jnp.where(ended, 0, total), totals),
            head_start=jnp.where(ended, 0, envs.head_start),
        )
        if envs.carries is not None:  # a NaN that was carried on would break every later episode
            kept = [state.info[key] for key in self._persistent]
            floats = [x for x in jax.tree.leaves(kept) if jnp.issubdtype(x.dtype, jnp.floating)]
            envs = envs._replace(carries=all_finite([envs.head_start, *floats]))
        return envs, outcome

    def _draw(self, models: Models, key: jax.Array) -> Any:
        return self.dynamics.reset(models, jax.random.split(key, self.size))

    def _repeat(self, envs: EnvState, action: jax.Array) -> tuple[Any, dict[str, Any], jax.Array]:
        """Returns the last state, what the repeats add to each total, and whether it was cut."""

        def once(state: Any, _: None) -> tuple[Any, Any]:
            state, cut = self.dynamics.step(state, envs.models, action, envs.totals["length"])
            metrics = {key: state.metrics[name] for key, name in self._metrics.items()}
            state = with_info(state, envs.state, [TRAINING_STEPS])
            return state, ({**metrics, "sum_reward": state.reward}, cut)

        repeats = self.action_repeat if self._ours else 1
        state, (gains, cuts) = jax.lax.scan(once, envs.state, length=repeats)
        sums = {name: x.sum(axis=0) for name, x in gains.items()}
        return state, {**sums, "length": self.action_repeat}, cuts[-1]


def all_finite(tree: Any) -> jax.Array:
    """Returns for each env whether all its numbers in the tree are finite."""
    flags = [jnp.isfinite(x).all(axis=range(1, x.ndim)) for x in jax.tree.leaves(tree)]
    return functools.reduce(jnp.logical_and, flags)


def pack(envs: EnvState) -> Packed:
    """Returns one device's envs as named arrays.

    Each gets a leading axis of devices, since not every leaf of a user's state has one of envs.
    Random keys become their integers. Empty arrays, which Orbax refuses, are left out.
    """
    packed = {}
    for path, leaf in jax.tree.leaves_with_path(envs):
        if leaf.size:
            array = jax.random.key_data(leaf) if is_key(leaf) else leaf
            packed[path_name(path)] = array[None]
    return packed


def unpack(packed: Packed, episodes: Episodes) -> EnvState:
    """Returns the envs that `pack` was given."""

    def leaf(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        if not like.size:
            return jnp.zeros(like.shape, like.dtype)
        x = packed[path_name(path)][0]
        return jax.random.wrap_key_data(x, impl=like.dtype._impl) if is_key(like) else x

    return jax.tree.map_with_path(leaf, episodes.shapes)


def unstarted(episodes: Episodes, num_devices: int) -> Packed:
    """Returns the envs of all devices before their first episodes."""
    shapes = jax.eval_shape(pack, episodes.shapes)
    packed = {name: np.zeros((num_devices, *x.shape[1:]), x.dtype) for name, x in shapes.items()}
    for index, field in enumerate(episodes.env.models):
        if field.size:
            packed[f"models/{index}"] = field.reshape(num_devices, -1, *field.shape[1:])
    return packed


def dropped_names(episodes: Episodes) -> set[str]:
    """Returns the names that `pack` would give to the envs' fields that are not kept."""
    return {part + path for part in STATES for path in episodes.dynamics.dropped}
