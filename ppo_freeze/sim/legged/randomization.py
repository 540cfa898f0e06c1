"""What differs from one episode to the next: the commands, pushes and the model."""

import jax
import jax.numpy as jnp
import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.legged.description import Commands, Description, Pushes, Randomization
from ppo_freeze.sim.legged.robot import Robot
from ppo_freeze.sim.shifts.value import Shift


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
