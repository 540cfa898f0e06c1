"""What a roboticist measures of a robot, as metrics of any env that has the physics for it."""

from typing import Any

import jax
import jax.numpy as jnp
from brax import math
from brax.envs.base import Env, State, Wrapper
from mujoco import mjx

from ppo_freeze.sim.shifts.delay import physics_of
from ppo_freeze.sim.shifts.push import floating_base
from ppo_freeze.sim.shifts.senses import follows_a_velocity
from ppo_freeze.sim.wrappers import core_of, is_on_mjx, mujoco_model_of

VELOCITY_ERROR, TURN_ERROR = "velocity_error_per_step", "turn_error_per_step"
SQUARED_EFFORT, TRAVEL = "gauge/squared_effort", ("gauge/travel_x", "gauge/travel_y")
_SECONDS_TO_SETTLE = 1.0
_BONUS_WIDTH = 0.25  # the error, in m/s, that earns 1/e


def ends_by_falling(env: Env) -> bool:
    """Returns whether an early end is a fall. In other envs it may be a success."""
    is_braxs = type(core_of(env)).__module__.startswith("brax.envs.")
    return is_braxs or floating_base(mujoco_model_of(env)) is not None


class Gauged(Wrapper):
    """Adds an MJX robot's effort and, if it follows a velocity, its errors and its travel.

    An env that has a metric of the same name keeps its own.
    """

    def __init__(self, env: Env, only_errors: bool = False) -> None:
        super().__init__(env)
        self._only_errors = only_errors
        model = mujoco_model_of(env)
        self._actuated = bool(model and model.nu and is_on_mjx(env))
        self._base = None
        if model and follows_a_velocity(env) and (body := floating_base(model)) is not None:
            self._base = int(model.jnt_qposadr[model.body_jntadr[body]]), model.body_dofadr[body]

    def reset(self, rng: jax.Array) -> State:
        state = self.env.reset(rng)
        zeros = jax.tree.map(jnp.zeros_like, self._read(state, state))
        return state.replace(metrics=zeros | dict(state.metrics))

    def step(self, state: State, action: jax.Array) -> State:
        before = jax.tree.map(lambda x: x, state)  # a copy, since envs write to `info`
        after = self.env.step(state, action)
        readings = self._read(before, after)
        if hasattr(core_of(self.env), "observer"):  # it knows which point of its base to follow
            del readings[VELOCITY_ERROR], readings[TURN_ERROR]
        return after.replace(metrics=dict(after.metrics) | readings)

    def _read(self, before: State, after: State) -> dict[str, Any]:
        data = physics_of(after) if self._actuated else None
        if not isinstance(data, mjx.Data):
            return {}
        readings = {} if self._only_errors else {SQUARED_EFFORT: jnp.mean(data.actuator_force**2)}
        if self._base is None:
            return readings
        place, dof = self._base
        command, velocity = before.info["command"], data.qvel[dof : dof + 6]
        own = math.inv_rotate(velocity[:3], data.qpos[place + 3 : place + 7])
        readings[VELOCITY_ERROR] = jnp.linalg.norm(own[:2] - command[:2])
        readings[TURN_ERROR] = jnp.abs(velocity[5] - command[2])
        if self._only_errors:
            return readings
        has_settled = before.info.get("steps", 0) * self.dt >= _SECONDS_TO_SETTLE
        travel = (data.qpos - getattr(physics_of(before), "qpos", 0))[place : place + 2]
        return readings | dict(zip(TRAVEL, jnp.where(has_settled, travel, 0), strict=True))


class TrackingBonus(Wrapper):
    """Adds to the reward of a robot that follows a velocity: up to `weight` a second."""

    def __init__(self, env: Env, weight: float) -> None:
        super().__init__(Gauged(env, only_errors=True))
        self._weight = weight

    def step(self, state: State, action: jax.Array) -> State:
        state = self.env.step(state, action)
        closeness = jnp.exp(-state.metrics[VELOCITY_ERROR] / _BONUS_WIDTH)
        return state.replace(reward=state.reward + self._weight * self.dt * closeness)
