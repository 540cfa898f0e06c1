"""What a roboticist measures of a robot, as metrics of any env that has the physics for it."""

import re
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from brax import math
from brax.envs.base import Env, State, Wrapper
from mujoco import mjx

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.shifts.delay import physics_of
from ppo_freeze.sim.shifts.push import floating_base
from ppo_freeze.sim.shifts.senses import KnowsItsTerms, follows_a_velocity
from ppo_freeze.sim.wrappers import core_of, is_on_mjx, mujoco_model_of

VELOCITY_ERROR, TURN_ERROR = "velocity_error_per_step", "turn_error_per_step"
SQUARED_EFFORT, TRAVEL = "gauge/squared_effort", ("gauge/travel_x", "gauge/travel_y")
_SUCCESS = re.compile("(?i)(.*/)?(is_)?success")
_SECONDS_TO_SETTLE = 1.0
_BONUS_WIDTH = 0.25  # the error, in m/s, that earns 1/e of the bonus


def success_metric(names: Iterable[str]) -> str | None:
    """Returns the name of the env's metric of success, if it has one."""
    return min(filter(_SUCCESS.fullmatch, names), key=len, default=None)


def ends_by_falling(env: Env) -> bool:
    """Returns whether an early end is a fall. In other envs it may be a success."""
    is_braxs = type(core_of(env)).__module__.startswith("brax.envs.")
    return is_braxs or floating_base(mujoco_model_of(env)) is not None


class _Follower:
    """Reads the base of a robot that follows a velocity."""

    def __init__(self, env: Env) -> None:
        model = mujoco_model_of(env)
        base = floating_base(model)
        assert model
        self._place = int(model.jnt_qposadr[model.body_jntadr[base]])
        self._dof = int(model.body_dofadr[base])
        # The errors that the env has among its own metrics.
        self.own = (VELOCITY_ERROR, TURN_ERROR) if isinstance(core_of(env), KnowsItsTerms) else ()

    def errors(self, command: jax.Array, state: State) -> dict[str, jax.Array]:
        """Returns how far the base's velocity, in its own frame, is from the command."""
        if self.own:
            return {name: state.metrics[name] for name in self.own}
        data = _data(state)
        velocity = data.qvel[self._dof : self._dof + 6]
        own = math.inv_rotate(velocity[:3], data.qpos[self._place + 3 : self._place + 7])
        return {
            VELOCITY_ERROR: jnp.linalg.norm(own[:2] - command[:2]),
            TURN_ERROR: jnp.abs(velocity[5] - command[2]),
        }

    def place(self, state: State) -> jax.Array:
        """Returns where it is along the floor."""
        return _data(state).qpos[self._place : self._place + 2]


class Gauged(Wrapper):
    """Adds an MJX robot's effort and, if it follows a velocity, its errors and its travel."""

    def __init__(self, env: Env, *, with_effort: bool) -> None:
        super().__init__(env)
        model = mujoco_model_of(env)
        self._is_actuated = bool(with_effort and model and model.nu and is_on_mjx(env))
        self._follower = _Follower(env) if follows_a_velocity(env) else None

    def reset(self, rng: jax.Array) -> State:
        state = self.env.reset(rng)
        zeros = jax.tree.map(jnp.zeros_like, self._read(state, state))
        return state.replace(metrics={**state.metrics, **zeros})

    def step(self, state: State, action: jax.Array) -> State:
        before = jax.tree.map(lambda x: x, state)  # a copy, since envs write to `info`
        added = self._read(before, before).keys() - (self._follower.own if self._follower else ())
        own = {name: x for name, x in state.metrics.items() if name not in added}
        state = self.env.step(state.replace(metrics=own), action)
        return state.replace(metrics={**state.metrics, **self._read(before, state)})

    def _read(self, before: State, after: State) -> dict[str, jax.Array]:
        readings = {}
        if self._is_actuated and isinstance(physics_of(after), mjx.Data):
            readings[SQUARED_EFFORT] = jnp.mean(_data(after).actuator_force ** 2)
        if self._follower:
            readings |= self._follower.errors(before.info["command"], after)
            travel = self._follower.place(after) - self._follower.place(before)
            has_settled = before.info.get("steps", 0) * self.dt >= _SECONDS_TO_SETTLE
            readings |= zip(TRAVEL, jnp.where(has_settled, travel, 0), strict=True)
        return readings


class TrackingBonus(Wrapper):
    """Adds up to `weight` a second to the reward of a robot that follows a velocity.

    The usual reward is a bell around the command, whose flat top hardly tells an error of 5 cm/s
    from one of 10. This one has a peak there.
    """

    def __init__(self, env: Env, weight: float) -> None:
        if not follows_a_velocity(env):
            raise UsageError(
                "`tracking_bonus` needs a robot that follows a velocity: one from a TOML file, or "
                "one of Playground's joysticks"
            )
        super().__init__(env)
        self._follower, self._weight = _Follower(env), weight

    def step(self, state: State, action: jax.Array) -> State:
        command = state.info["command"]
        state = self.env.step(state, action)
        closeness = jnp.exp(-self._follower.errors(command, state)[VELOCITY_ERROR] / _BONUS_WIDTH)
        return state.replace(reward=state.reward + self._weight * self.dt * closeness)


def _data(state: State) -> mjx.Data:
    data = physics_of(state)
    assert isinstance(data, mjx.Data)
    return data
