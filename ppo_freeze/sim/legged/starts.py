"""The poses in which episodes start. C MuJoCo works them out once, so `reset` has no physics."""

import jax
import mujoco
import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.legged.description import Description
from ppo_freeze.sim.legged.home import Constraints
from ppo_freeze.sim.legged.readings import Feet, feet_of
from ppo_freeze.sim.legged.robot import Robot

_POSES = 1024
_CLEARANCE = 0.0015  # metres. At exactly zero, rounding would decide whether a foot touches
_AROUND = 2.0  # times the robot's height: how far beside a step or a box it may start
_UNEVEN = 1 / 3  # of its height: how far above the ground its highest foot may start
_TRIES = 20  # for each pose


def starting_poses(robot: Robot, description: Description) -> tuple[np.ndarray, Feet]:
    """Returns poses around home, each with its lowest foot just off the ground, and their feet."""
    model, data = robot.model, mujoco.MjData(robot.model)
    random = np.random.default_rng(0)
    size = description.start.joints
    if not robot.ground.patches:
        description.refuse_given("start.anywhere", "the ground has no steps, boxes or height field")
    anywhere = description.start.anywhere and bool(robot.ground.patches)
    poses, feet = [], []
    constraints = Constraints(model, model.jnt_dofadr[model.actuator_trnid[:, 0]])
    for _ in range(_POSES if size or anywhere else 1):
        angles = robot.home + random.uniform(-size, size, len(robot.home))
        goal = robot.standing.copy()
        goal[robot.qpos] = np.clip(angles, *robot.ranges.T)
        pose = constraints.moved(robot.standing, goal)
        data.qpos = robot.standing if pose is None else pose
        if not anywhere:
            _set_down(robot, data)
        elif not any(_stands_elsewhere(robot, data, random) for _ in range(_TRIES)):
            continue
        poses.append(data.qpos.copy())
        feet.append(feet_of(robot, data, np))
    if not poses:
        raise UsageError(
            "start.anywhere: the robot has no room to stand on or beside the scene's obstacles. "
            "Set it to false, to start where the model has the robot"
        )
    return np.array(poses), Feet(*map(np.array, zip(*feet, strict=True)))


def must_start_again(robot: Robot, qpos: jax.Array) -> jax.Array:
    """Returns whether the robot is about to walk off the ground, which it can't see."""
    return robot.ground.is_at_edge(qpos[robot.base_qpos :][:2], _AROUND * robot.height)


def _set_down(robot: Robot, data: mujoco.MjData) -> None:
    mujoco.mj_kinematics(robot.model, data)
    data.qpos[robot.base_qpos + 2] += _CLEARANCE - feet_of(robot, data, np).heights.min()
    mujoco.mj_kinematics(robot.model, data)


def _stands_elsewhere(robot: Robot, data: mujoco.MjData, random: np.random.Generator) -> bool:
    """Puts the robot on or beside some obstacle, facing it. Returns whether it can stand."""
    ground, margin = robot.ground, _AROUND * robot.height
    low, high = ground.patches[random.integers(len(ground.patches))]
    place = random.uniform(low - margin, high + margin)
    if ground.is_at_edge(place, 2 * margin):
        return False
    ahead = (low + high) / 2 - place
    heading = np.arctan2(ahead[1], ahead[0])
    # From where the scene has its head, and not from the sky, or it would start on any roof.
    z = robot.standing[robot.base_qpos + 2] + robot.height
    data.qpos[robot.base_qpos :][:7] = *place, z, np.cos(heading / 2), 0, 0, np.sin(heading / 2)
    _set_down(robot, data)
    heights = feet_of(robot, data, np).heights
    if not (heights.min() > 0 and heights.max() < _UNEVEN * robot.height):
        return False
    if not all(ground.is_below(foot.places(data)) for foot in robot.feet.values()):
        return False
    mujoco.mj_collision(robot.model, data)
    with_ground = np.isin(data.contact.geom, ground.geoms).any(axis=1)
    return not (data.contact.dist[with_ground] < 0).any()
