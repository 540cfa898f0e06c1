"""Shifts of what a policy is told: noisy readings, a command to stand, and an empty history."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from brax.envs.base import Env, State
from jax.flatten_util import ravel_pytree

from ppo_freeze.errors import UsageError
from ppo_freeze.params.tree import path_name
from ppo_freeze.sim.fused.opaque import opaque_engines
from ppo_freeze.sim.wrappers import core_of

SHARE_OF_SPREAD = 0.05  # the noise at `noise=1`, where the env doesn't say what its entries are
_WITHOUT_NOISE = ("privileged", "pixels")  # how the names of such observations begin
_PLAYGROUNDS_ROBOTS = "mujoco_playground._src.locomotion."


@runtime_checkable
class KnowsItsTerms(Protocol):
    """An env that can change single terms of its observation, in its history too."""

    has_history: bool

    def with_noise(self, state: State, amount: jax.Array, key: jax.Array) -> State: ...

    def with_command(self, state: State, command: jax.Array) -> State: ...

    def with_empty_history(self, state: State, empty: jax.Array) -> State: ...


def follows_a_velocity(env: Env) -> bool:
    """Returns whether `info["command"]` is a forward, a sideways and a turning velocity."""
    core = core_of(env)
    return isinstance(core, KnowsItsTerms) or is_a_joystick(type(core))


def is_a_joystick(kind: type) -> bool:
    """Returns whether the class is one of Playground's robots that follow a velocity."""
    is_playgrounds = any(each.__module__.startswith(_PLAYGROUNDS_ROBOTS) for each in kind.__mro__)
    return is_playgrounds and hasattr(kind, "sample_command")


class Spread(NamedTuple):
    """The entries without their noise, and its statistics over the episode so far."""

    clean: jax.Array
    steps: jax.Array
    mean: jax.Array
    variance: jax.Array


class Sensed(NamedTuple):
    """What an episode keeps."""

    key: jax.Array  # of the next noise
    luck: jax.Array  # it stands if this is below the amount of `standing`
    spread: Spread | None


class Senses:
    """Changes a state on its way to the policy. `env` has no wrappers but the user's own."""

    def __init__(self, env: Env, signals: Sequence[str]) -> None:
        self._signals = signals
        is_bare = core_of(env) is env  # a wrapper may have made another observation of the robot's
        self._robot = env if is_bare and isinstance(env, KnowsItsTerms) else None
        if "standing" in signals and not follows_a_velocity(env):
            raise UsageError(
                "standing needs a robot that follows a velocity: one from a TOML file, or one of "
                "Playground's joysticks"
            )
        if "empty_history" in signals and not (self._robot and self._robot.has_history):
            raise UsageError(
                "empty_history needs a robot from a TOML file, with no wrapper, whose observation "
                "has a history that doesn't start as zeros already"
            )
        if "noise" in signals and not self._robot:
            with opaque_engines():
                start = jax.eval_shape(env.reset, jax.random.PRNGKey(0))
            if not _sensed(start):
                raise UsageError("noise needs an observation of floats, beside privileged ones")

    def reset(
        self, state: State, key: jax.Array, amounts: dict[str, jax.Array]
    ) -> tuple[State, Sensed]:
        key, own = jax.random.split(key)
        standing, empty = jax.random.uniform(own, (2,))
        spread = None
        if "noise" in self._signals and not self._robot:
            zeros = jnp.zeros_like(_measured(state))
            spread = Spread(zeros, jnp.zeros((), zeros.dtype), zeros, zeros)
        state, sensed = self.after_step(state, Sensed(key, standing, spread), amounts)
        if self._robot and "empty_history" in self._signals:
            state = self._robot.with_empty_history(state, empty < amounts["empty_history"])
        return state, sensed

    def before_step(self, state: State, sensed: Sensed) -> State:
        """Returns the state without its noise, since an env may read its last observation."""
        return _with_measured(state, sensed.spread.clean) if sensed.spread else state

    def after_step(
        self, state: State, sensed: Sensed, amounts: dict[str, jax.Array]
    ) -> tuple[State, Sensed]:
        if "standing" in self._signals:
            command = jnp.where(sensed.luck < amounts["standing"], 0, state.info["command"])
            if self._robot:
                state = self._robot.with_command(state, command)
            else:
                state = state.replace(info={**state.info, "command": command})
        if "noise" not in self._signals:
            return state, sensed
        key, own = jax.random.split(sensed.key)
        if self._robot:
            return self._robot.with_noise(state, amounts["noise"], own), sensed._replace(key=key)
        assert sensed.spread
        spread = _spread_with(sensed.spread, _measured(state))
        deviation = amounts["noise"] * SHARE_OF_SPREAD * jnp.sqrt(spread.variance)
        draws = jax.random.uniform(own, deviation.shape, minval=-(3**0.5), maxval=3**0.5)
        noisy = spread.clean + (deviation * draws).astype(spread.clean.dtype)
        return _with_measured(state, noisy), sensed._replace(key=key, spread=spread)


def _spread_with(spread: Spread, clean: jax.Array) -> Spread:
    """Returns the statistics after one more observation, by Welford's method."""
    steps = spread.steps + 1
    mean = spread.mean + (clean - spread.mean) / steps
    squares = jnp.abs((clean - spread.mean) * (clean - mean))
    return Spread(clean, steps, mean, spread.variance + (squares - spread.variance) / steps)


def _sensed(state: State) -> dict[str, jax.Array]:
    """Returns the arrays of the observation that stand for sensors, by name."""
    arrays = {}
    for path, x in jax.tree.leaves_with_path(state.obs):
        if jnp.issubdtype(x.dtype, jnp.floating) and not path_name(path).startswith(_WITHOUT_NOISE):
            arrays[path_name(path)] = x
    return arrays


def _measured(state: State) -> jax.Array:
    """Returns all the entries of those arrays, in a row."""
    return ravel_pytree(_sensed(state))[0]


def _with_measured(state: State, measured: jax.Array) -> State:
    arrays = ravel_pytree(_sensed(state))[1](measured)
    obs = jax.tree.map_with_path(lambda path, x: arrays.get(path_name(path), x), state.obs)
    return state.replace(obs=obs)
