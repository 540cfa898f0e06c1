"""The quantities that observations, rewards and terminations are made of."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from mujoco import mjx

from ppo_freeze.sim.legged.robot import Robot

TOUCHING = 0.005  # metres above the floor, below which a foot counts as on it
_LARGEST = 100.0  # so that one robot that blows up can't ruin the normalizer's statistics


class Feet(NamedTuple):
    places: Any  # [foot, 2], along the floor
    heights: Any  # [foot], of the lowest point

    @property
    def down(self) -> Any:
        return self.heights < TOUCHING


class Readings(NamedTuple):
    """One moment. Each field can be a term of the observation, under its name."""

    linear_velocity: jax.Array  # in the base's frame, as are the next two
    angular_velocity: jax.Array
    gravity: jax.Array  # its direction
    command: jax.Array
    joint_positions: jax.Array  # less the home pose
    joint_velocities: jax.Array
    last_action: jax.Array
    clock: jax.Array  # sine and cosine
    height: jax.Array  # of the base
    foot_heights: jax.Array
    foot_contacts: jax.Array


def sizes_of(robot: Robot) -> dict[str, int]:
    """Returns the length of each field of `Readings`."""
    joints, feet = len(robot.qpos), len(robot.feet)
    lengths = 3, 3, 3, 3, joints, joints, joints, 2, 1, feet, feet
    return dict(zip(Readings._fields, lengths, strict=True))


def feet_of(robot: Robot, data: Any, xp: Any = jnp) -> Feet:
    """Returns where the feet are in MJX's data, or in MuJoCo's if `xp` is NumPy."""
    places = [foot.places(data)[:, :2].mean(axis=0) for foot in robot.feet.values()]
    heights = [foot.bottom(data) - robot.floor for foot in robot.feet.values()]
    return Feet(xp.stack(places), xp.stack(heights))


def read(
    robot: Robot, data: mjx.Data, feet: Feet, command: Any, action: Any, phase: Any
) -> Readings:
    """Reads `qpos` and `qvel`, as a deploy script does. The data's other fields are a step old."""
    pose, velocity = data.qpos[robot.base_qpos :][:7], data.qvel[robot.base_qvel :][:6]
    linear = _into_frame(pose[3:], velocity[:3])
    gravity = _into_frame(pose[3:], jnp.array([0.0, 0.0, -1.0]))
    height = pose[2:3] - robot.floor
    if robot.offset.any():
        linear += jnp.cross(velocity[3:], robot.offset)
        height -= (gravity * robot.offset).sum()
    readings = Readings(
        linear_velocity=linear,
        angular_velocity=velocity[3:],
        gravity=gravity,
        command=command,
        joint_positions=data.qpos[robot.qpos] - robot.home,
        joint_velocities=data.qvel[robot.qvel],
        last_action=action,
        clock=jnp.stack([jnp.sin(2 * jnp.pi * phase), jnp.cos(2 * jnp.pi * phase)]),
        height=height,
        foot_heights=feet.heights,
        foot_contacts=feet.down.astype(pose.dtype),
    )
    return Readings(*(jnp.clip(x, -_LARGEST, _LARGEST) for x in readings))


def _into_frame(quaternion: jax.Array, vector: jax.Array) -> jax.Array:
    """Returns a vector of the world in the frame that the quaternion gives."""
    twice = 2 * jnp.cross(vector, quaternion[1:])
    return vector + quaternion[0] * twice + jnp.cross(twice, quaternion[1:])
