"""What differs from one episode to the next: the start, the commands, pushes and the model."""

from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.legged.description import Commands, Description, Pushes
from ppo_freeze.sim.legged.readings import Feet, feet_of
from ppo_freeze.sim.legged.robot import Robot

_POSES = 1024
_CLEARANCE = 0.0015  # metres. At exactly zero, rounding would decide whether a foot touches


def starting_poses(robot: Robot, description: Description) -> tuple[np.ndarray, Feet]:
    """Returns poses around home, each with its lowest foot just off the floor, and their feet.

    They are worked out once by C MuJoCo, so that `reset` has no physics to compile.
    """
    data, random = mujoco.MjData(robot.model), np.random.default_rng(0)
    size, poses, feet = description.start.joints, [], []
    for _ in range(_POSES if size else 1):
        angles = robot.home + random.uniform(-size, size, len(robot.home))
        data.qpos = robot.standing
        data.qpos[robot.qpos] = np.clip(angles, *robot.ranges.T)
        mujoco.mj_kinematics(robot.model, data)
        places, heights = feet_of(robot, data, np)
        lift = _CLEARANCE - heights.min()
        data.qpos[robot.base_qpos + 2] += lift
        poses.append(data.qpos.copy())
        feet.append((places, heights + lift))
    return np.array(poses), Feet(*map(np.array, zip(*feet, strict=True)))


def draw_command(commands: Commands, key: jax.Array) -> jax.Array:
    low, high = np.transpose([commands.forward, commands.sideways, commands.turn])
    draws = jax.random.uniform(key, (4,))
    return jnp.where(draws[3] < commands.standing, 0.0, low + draws[:3] * (high - low))


def draw_push(pushes: Pushes, dt: float, key: jax.Array) -> jax.Array:
    """Returns this step's change of the base's velocity along the floor. It is mostly zero."""
    draws = jax.random.uniform(key, (3,))
    return jnp.where(draws[2] < dt / pushes.seconds, (2 * draws[:2] - 1) * pushes.velocity, 0.0)


def check_variety(description: Description, robot: Robot) -> None:
    if "pushes.velocity" not in description.given:
        description.refuse_given("pushes.seconds", "pushes.velocity is not set")
    payload, mass = description.randomization.payload, robot.model.body_mass[robot.base]
    if payload and mass + payload[0] <= 0:
        raise UsageError(
            f"randomization.payload: {payload[0]:g} leaves none of the base's {mass:g} kg"
        )


def draw_changes(description: Description, robot: Robot, key: jax.Array) -> dict[str, jax.Array]:
    """Returns an episode's value for each key of `[randomization]` that is set."""
    ranges, changes = vars(description.randomization), {}
    for (name, ends), own in zip(ranges.items(), jax.random.split(key, len(ranges)), strict=True):
        if ends:
            shape = (robot.model.nu, 1) if name == "strength" else ()
            changes[name] = jax.random.uniform(own, shape, minval=ends[0], maxval=ends[1])
    return changes


def changed_model(model: mjx.Model, robot: Robot, changes: dict[str, jax.Array]) -> mjx.Model:
    """Returns the model with an episode's changes, on top of any that a shift has made."""
    fields: dict[str, Any] = {}
    for name, scaled in {
        "friction": ("geom_friction", "pair_friction"),
        "strength": ("actuator_gainprm", "actuator_biasprm", "actuator_forcerange"),
    }.items():
        if name in changes:
            fields |= {field: getattr(model, field) * changes[name] for field in scaled}
    if "payload" in changes:
        carriers = np.array([0, robot.base])  # the world's subtree holds the robot
        fields["body_mass"] = model.body_mass.at[robot.base].add(changes["payload"])
        fields["body_subtreemass"] = model.body_subtreemass.at[carriers].add(changes["payload"])
    return model.replace(**fields)
