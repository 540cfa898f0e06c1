"""What differs from one episode to the next: the start, the commands, pushes and the model."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.legged.description import Commands, Description, Pushes, Randomization
from ppo_freeze.sim.legged.home import Constraints
from ppo_freeze.sim.legged.readings import Feet, feet_of
from ppo_freeze.sim.legged.robot import Robot
from ppo_freeze.sim.shifts.value import Shift

_POSES = 1024
_CLEARANCE = 0.0015  # metres. At exactly zero, rounding would decide whether a foot touches


def starting_poses(robot: Robot, description: Description) -> tuple[np.ndarray, Feet]:
    """Returns poses around home, each with its lowest foot just off the floor, and their feet.

    They are worked out once by C MuJoCo, so that `reset` has no physics to compile.
    """
    data = mujoco.MjData(robot.model)
    random = np.random.default_rng(0)
    size = description.start.joints
    poses, feet = [], []
    constraints = Constraints(robot.model, robot.model.jnt_dofadr[robot.model.actuator_trnid[:, 0]])
    for _ in range(_POSES if size else 1):
        angles = robot.home + random.uniform(-size, size, len(robot.home))
        goal = robot.standing.copy()
        goal[robot.qpos] = np.clip(angles, *robot.ranges.T)
        pose = constraints.moved(robot.standing, goal)
        data.qpos = robot.standing if pose is None else pose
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


def mean_speed(commands: Commands) -> float:
    """Returns the mean size of a command's forward and sideways velocity."""
    forward, sideways = np.linspace(*commands.forward), np.linspace(*commands.sideways)
    return float(np.hypot(forward[:, None], sideways).mean() * (1 - commands.standing))


def draw_push(pushes: Pushes, dt: float, key: jax.Array) -> jax.Array:
    """Returns this step's change of the base's velocity along the floor. It is mostly zero."""
    draws = jax.random.uniform(key, (3,))
    return jnp.where(draws[2] < dt / pushes.seconds, (2 * draws[:2] - 1) * pushes.velocity, 0.0)


def check_pushes(description: Description) -> None:
    if "pushes.velocity" not in description.given:
        description.refuse_given("pushes.seconds", "pushes.velocity is not set")


def ranges_of(options: Randomization, robot: Robot) -> list[Shift]:
    """Returns the file's `[randomization]` as shifts."""
    shifts = []
    if options.friction:
        shifts.append(Shift("friction", "", options.friction))
    if options.payload:
        lightest, mass = options.payload[0], robot.model.body_mass[robot.trunk]
        if mass + lightest <= 0:
            raise UsageError(
                f"randomization.payload: {lightest:g} leaves none of the base's {mass:g} kg"
            )
        shifts.append(Shift("payload", str(robot.trunk - 1), options.payload))
    if options.strength:
        shifts.append(Shift("strength", "", options.strength, each=True))
    return shifts
