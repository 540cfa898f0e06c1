"""What is measured of the robot at each step.

Rewards, terminations and the critic have the `Readings`. The policy has the terms that `Sensors`
makes of them, which is what the robot's own deploy code would have.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx

from ppo_freeze.errors import UsageError, refusing
from ppo_freeze.imports import load_object
from ppo_freeze.sim.legged.description import Description
from ppo_freeze.sim.legged.imu import Imu, euler_angles, into_frame
from ppo_freeze.sim.legged.robot import Robot

Terms = dict[str, jax.Array]
TOUCHING = 0.005  # metres above the floor, below which a foot counts as on it
_LARGEST = 100.0  # so that one robot that blows up can't ruin the normalizer's statistics


class Feet(NamedTuple):
    places: Any  # [foot, 2], along the floor
    heights: Any  # [foot], of the lowest point, above the ground below it

    @property
    def down(self) -> Any:
        return self.heights < TOUCHING


class Readings(NamedTuple):
    """One moment. Each field can be a term of the observation, under its name."""

    linear_velocity: jax.Array  # in the base's frame, as are the next two
    angular_velocity: jax.Array
    gravity: jax.Array  # its direction
    command: jax.Array
    joint_positions: jax.Array  # less the home pose, and zero for a wheel
    joint_velocities: jax.Array
    last_action: jax.Array
    clock: jax.Array  # sine and cosine
    height: jax.Array  # of the base, above the ground below it
    foot_heights: jax.Array
    foot_contacts: jax.Array


def feet_of(robot: Robot, data: Any, xp: Any = jnp) -> Feet:
    """Returns where the feet are in MJX's data, or in MuJoCo's if `xp` is NumPy."""
    places = [foot.places(data)[:, :2].mean(axis=0) for foot in robot.feet.values()]
    heights = [robot.ground.gap(foot, data, xp) for foot in robot.feet.values()]
    return Feet(xp.stack(places), xp.stack(heights))


def read(
    robot: Robot, data: mjx.Data, feet: Feet, command: Any, action: Any, phase: Any
) -> Readings:
    """Reads `qpos` and `qvel`, as a deploy script does. The data's other fields are a step old."""
    pose, velocity = data.qpos[robot.base_qpos :][:7], data.qvel[robot.base_qvel :][:6]
    linear = into_frame(pose[3:], velocity[:3])
    gravity = into_frame(pose[3:], jnp.array([0.0, 0.0, -1.0]))
    height = pose[2:3] - robot.ground.below(pose[None, :3])
    if robot.offset.any():
        linear += jnp.cross(velocity[3:], robot.offset)
        height -= (gravity * robot.offset).sum()
    angles = data.qpos[robot.qpos] - robot.home
    readings = Readings(
        linear_velocity=linear,
        angular_velocity=velocity[3:],
        gravity=gravity,
        command=command,
        joint_positions=jnp.where(robot.is_wheel, 0, angles) if robot.is_wheel.any() else angles,
        joint_velocities=data.qvel[robot.qvel],
        last_action=action,
        clock=_on_a_circle(phase),
        height=height,
        foot_heights=feet.heights,
        foot_contacts=feet.down.astype(pose.dtype),
    )
    return Readings(*(jnp.clip(x, -_LARGEST, _LARGEST) for x in readings))


def _on_a_circle(phase: Any) -> jax.Array:
    return jnp.stack([jnp.sin(2 * jnp.pi * phase), jnp.cos(2 * jnp.pi * phase)])


class Sensors:
    """Makes all the terms that a policy or a function of the user's can have.

    Attributes:
        sizes: each term's length.
        functions: the user's, by their names in the file.
    """

    def __init__(self, robot: Robot, description: Description, specs: Mapping[str, str]) -> None:
        """`specs` says where each of the user's functions is."""
        self._dt, self._gait = robot.dt, description.gait
        base = int(robot.model.body_rootid[robot.trunk])
        self._imu = Imu(robot.model, base, description.observation.imu)
        if not self._gait.rest:
            description.refuse_given("gait.rest_phase", "gait.rest is not set")
        joints, feet = len(robot.qpos), len(robot.feet)
        lengths = 3, 3, 3, 3, joints, joints, joints, 2, 1, feet, feet
        self.sizes = dict(zip(Readings._fields, lengths, strict=True))
        self.sizes |= {"euler_angles": 3, "feet_clock": 4, "filtered_action": joints, "seconds": 1}
        self.sizes |= {"qpos": robot.model.nq, "qvel": robot.model.nv}
        self.functions = {name: load_object(spec, "env") for name, spec in specs.items()}
        self._own = [x.name for x in description.observation.terms if x.name in self.functions]
        self.sizes |= {x: size_of(x, self.functions[x], self.sizes) for x in self._own}

    def terms(self, now: Readings, data: mjx.Data, elapsed: Any, filtered: jax.Array) -> Terms:
        """`elapsed` is the number of actions so far, and `filtered` what the servos last got."""
        orientation, rate = self._imu.read(data)
        sine, cosine = clock = self._clock(now)
        terms = now._asdict() | {
            "angular_velocity": jnp.clip(rate, -_LARGEST, _LARGEST),
            "gravity": into_frame(orientation, jnp.array([0.0, 0.0, -1.0])),
            "euler_angles": euler_angles(orientation),
            "clock": clock,
            "filtered_action": jnp.clip(filtered, -_LARGEST, _LARGEST),
            "seconds": jnp.reshape(elapsed * self._dt, 1),
            "qpos": data.qpos,
            "qvel": data.qvel,
        }
        other = jnp.where(self._rests(now), 1, -1)  # half a period apart, but together at rest
        terms["feet_clock"] = jnp.stack([cosine, other * cosine, sine, other * sine])
        own = {x: jnp.ravel(jnp.asarray(self.functions[x](dict(terms)), float)) for x in self._own}
        return terms | own

    def _rests(self, now: Readings) -> jax.Array:
        return jnp.sum(now.command**2) < self._gait.rest**2

    def _clock(self, now: Readings) -> jax.Array:
        if not self._gait.rest:
            return now.clock
        phase = self._gait.rest_phase
        return jnp.where(self._rests(now), 0 if phase is None else _on_a_circle(phase), now.clock)


def size_of(name: str, function: Callable[[Terms], Any], sizes: Mapping[str, int]) -> int:
    """Returns how many numbers a function of the user's gives for terms of these sizes."""
    terms = {key: jax.ShapeDtypeStruct((size,), np.float32) for key, size in sizes.items()}
    try:
        with refusing(f"{name} fails under jax.jit"):
            return jax.eval_shape(lambda x: jnp.asarray(function(x), float), terms).size
    except UsageError as error:
        raise UsageError(f"{error}\n  It gets one dict of arrays: {', '.join(sizes)}") from None
