"""The reward: terms, each a rate for a second, which the file's `[rewards]` weighs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.legged.description import Description
from ppo_freeze.sim.legged.readings import Feet, Readings, Sensors, Terms, size_of
from ppo_freeze.sim.legged.robot import Robot

_LIFT = 0.2  # of the base's height, but no more than:
_HIGHEST_LIFT = 0.08
_SOFT_RANGE = 0.9  # the share of a joint's range that costs nothing
_SHORT_STEP, _LONG_STEP = 0.15, 0.5  # seconds in the air: less is penalized, and more earns no more
_STILL = 0.05  # a command smaller than this asks the robot to stand


class Step(NamedTuple):
    """What one action did."""

    now: Readings
    terms: Terms
    feet: Feet
    feet_before: Feet
    air_time: jax.Array  # of each foot, before the step
    action_before: jax.Array
    torques: jax.Array
    phase: jax.Array
    fallen: jax.Array


class Reward:
    """Called with a step, it returns each term that has a weight, times that and the time step."""

    def __init__(
        self, description: Description, robot: Robot, sensors: Sensors, has_clock: bool
    ) -> None:
        options, gait = description.rewards, description.gait
        if not has_clock:
            keys = "gait.phases gait.stance gait.lift"
            if not description.functions:  # which may read the clock
                keys += " gait.period gait.rest"
            if options.gait:
                keys += " rewards.gait"
            description.refuse_given(keys, "the observation has no clock")
        # A policy can keep to a gait only if it sees the clock.
        defaults = {"gait": 1.0, "air_time": 0.0} if has_clock else {"gait": 0.0, "air_time": 2.0}
        if robot.is_wheel.any():  # which roll along the ground, and need not leave it
            defaults |= {"air_time": 0.0, "slip": 0.0}
        weights = {k: x for k, x in vars(options).items() if k != "own"}
        weights |= {k: x for k, x in defaults.items() if not _is_set(description, k)}
        self.weights = {k: x for k, x in weights.items() if x and not k.endswith("_width")}
        self._own: dict[str, Callable[[Terms], Any]] = {}
        sizes = sensors.sizes | dict.fromkeys(("torques", "action_before"), len(robot.qpos))
        for spec, weight in (options.own or {}).items():
            name, function = spec.rpartition(":")[2], sensors.functions[spec]
            if name in weights or name in self._own:
                raise UsageError(f"rewards.own: another reward is named {name!r} too")
            if (size := size_of(spec, function, sizes)) != 1:
                raise UsageError(f"rewards.own: {spec} must return one number, not {size}")
            self._own[name], self.weights[name] = function, weight
        for name, keys in {
            "gait": "gait.phases gait.stance gait.lift",
            "velocity": "rewards.velocity_width",
            "turn": "rewards.turn_width",
        }.items():
            if name not in self.weights:
                description.refuse_given(keys, f"rewards.{name} is 0")
        if gait.phases and len(gait.phases) != len(robot.feet):
            raise UsageError(f"gait.phases: expected one for each of {', '.join(robot.feet)}")
        self._options, self._robot, self._gait = options, robot, gait
        self._lift = gait.lift or min(_LIFT * robot.height, _HIGHEST_LIFT)
        self._phases = np.array(gait.phases) if gait.phases else _alternating(robot)
        spans = np.nan_to_num(np.ptp(robot.ranges, axis=1), posinf=0)
        margins = (1 - _SOFT_RANGE) / 2 * spans
        self._low, self._high = robot.ranges.T + np.stack([margins, -margins]) - robot.home

    def __call__(self, step: Step) -> dict[str, jax.Array]:
        terms = self._terms(step)
        given = step.terms | {"torques": step.torques, "action_before": step.action_before}
        for name, function in self._own.items():
            terms[name] = jnp.asarray(function(dict(given)), float).reshape(())
        return {
            name: weight * self._robot.dt * terms[name] for name, weight in self.weights.items()
        }

    def _terms(self, step: Step) -> dict[str, jax.Array]:
        now, options, angles = step.now, self._options, step.now.joint_positions
        moving = _squares(now.command) > _STILL**2
        sliding = (step.feet.places - step.feet_before.places) / self._robot.dt
        flights = jnp.minimum(step.air_time, _LONG_STEP) - _SHORT_STEP
        landed = step.feet.down & ~step.feet_before.down
        return {
            "velocity": jnp.exp(-((velocity_error(now) / options.velocity_width) ** 2)),
            "turn": jnp.exp(-((turn_error(now) / options.turn_width) ** 2)),
            "alive": 1.0 - step.fallen,
            "gait": self._on_the_beat(step.feet.heights, step.phase, moving),
            "air_time": moving * jnp.sum(landed * flights),
            "vertical_velocity": _squares(now.linear_velocity[2]),
            "rocking": _squares(now.angular_velocity[:2]),
            "tilt": _squares(now.gravity[:2]),
            "height": _squares(now.height - self._robot.height),
            "pose": _squares(angles),
            "joint_limits": jnp.abs(angles - jnp.clip(angles, self._low, self._high)).sum(),
            "joint_velocity": _squares(now.joint_velocities),
            "torque": _squares(step.torques),
            "action_rate": _squares(now.last_action - step.action_before),
            "slip": _squares(sliding * (step.feet.down & step.feet_before.down)[:, None]),
        }

    def _on_the_beat(self, heights: jax.Array, phase: jax.Array, moving: jax.Array) -> jax.Array:
        """Returns up to 1 for feet that are down in stance, and follow an arc in swing."""
        own = phase + self._phases
        swing = (own - jnp.floor(own) - self._gait.stance) / (1 - self._gait.stance)
        wanted = moving * jnp.sin(jnp.pi * jnp.maximum(swing, 0))
        return jnp.exp(-4 * (jnp.maximum(heights, 0) / self._lift - wanted) ** 2).mean()


def velocity_error(now: Readings) -> jax.Array:
    """Returns how far the base's forward and sideways velocity is from the command, in m/s."""
    return jnp.sqrt(_squares(now.linear_velocity[:2] - now.command[:2]))


def turn_error(now: Readings) -> jax.Array:
    return jnp.abs(now.angular_velocity[2] - now.command[2])


def _is_set(description: Description, reward: str) -> bool:
    is_given = f"rewards.{reward}" in description.given
    return is_given and getattr(description.rewards, reward) is not None


def _squares(x: jax.Array) -> jax.Array:
    return jnp.sum(x * x)


def _alternating(robot: Robot) -> np.ndarray:
    """Returns 0 and 0.5 in turn around the robot, from its front left: a walk, trot or tripod."""
    x, y = (robot.footprint - robot.footprint.mean(axis=0)).T
    return np.argsort(np.argsort(np.arctan2(y, x) % (2 * np.pi))) % 2 / 2
