"""What is measured of the robot at each step, and the policy's observation of that.

Rewards and terminations are made of the same `Readings`. The observation is terms with noise,
scales and a history, in the file's order.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx

from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.sim.legged.description import Description, sized
from ppo_freeze.sim.legged.robot import Robot

TOUCHING = 0.005  # metres above the floor, below which a foot counts as on it
# The most that a real robot's readings are off, at `noise=1`. legged_gym trains with these.
_SENSOR_NOISE = {
    "linear_velocity": 0.1,
    "angular_velocity": 0.2,
    "gravity": 0.05,
    "joint_positions": 0.01,
    "joint_velocities": 1.5,
}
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


class Observer:
    """Makes a frame of each step's readings, and the observation of the latest frames.

    Attributes:
        length: how many frames are kept.
        size: the observation's width.
        layout: the terms and their sizes, in words.
    """

    def __init__(self, description: Description, sizes: dict[str, int]) -> None:
        options, terms = description.observation, description.observation.terms
        if not terms:
            raise UsageError("observation.terms: the list is empty")
        for term in terms:
            if term.name not in sizes:
                raise UsageError(f"observation.terms: {unknown('term', term.name, sizes)}")
        self.names = [term.name for term in terms]
        widths = [sizes[name] for name in self.names]
        lengths = [term.history or options.history for term in terms]
        self._scale = np.concatenate(
            [sized(f"observation.terms: {x.name}.scale", x.scale, sizes[x.name]) for x in terms]
        )
        self._noise = options.noise * np.repeat([term.noise for term in terms], widths)
        self._sensor_noise = np.repeat([_SENSOR_NOISE.get(name, 0) for name in self.names], widths)
        self._commands = np.flatnonzero(np.repeat(self.names, widths) == "command")
        self.length = max(lengths)

        # Each entry of the observation, as its age in steps and its column in a frame.
        owners = np.repeat(np.arange(len(terms)), widths)
        ages = list(range(self.length))
        if options.order == "oldest_first":
            ages.reverse()
        entries = []
        for age in ages:
            for column, owner in enumerate(owners):
                if age < lengths[owner]:
                    entries.append((age, column))
        if options.layout == "by_term":
            entries.sort(key=lambda entry: owners[entry[1]])
        self._ages, self._columns = np.transpose(entries)
        self._terms = owners[self._columns]
        self.size = len(entries)
        listed = []
        for name, width, length in zip(self.names, widths, lengths, strict=True):
            listed.append(f"{name} {width} x {length}" if length > 1 else f"{name} {width}")
        self.layout = f"{self.size} numbers: {', '.join(listed)}"

        if options.size not in (None, self.size):
            raise UsageError(f"observation.size is {options.size}, but the terms are {self.layout}")
        if self.length == 1:
            description.refuse_given("observation.order observation.layout", "there is no history")
        if options.noise and not self._noise.any():
            description.refuse_given("observation.noise", "no term has noise")

    def columns_of(self, size: int) -> list[int]:
        """Returns the entries that a policy of `size` inputs knows, which is fewer than there are.

        Those are the newest steps of the first terms, with as many of the terms as will fit.
        """
        for terms in range(len(self.names), 0, -1):
            for steps in range(1, self.length + 1):
                known = (self._terms < terms) & (self._ages < steps)
                if known.sum() == size:
                    return np.flatnonzero(known).tolist()
        raise UsageError(
            f"`widen`: the policy takes {size} observations, and no number of the newest steps of "
            "the first terms makes that many. Put new terms last"
        )

    def frame(self, readings: Readings, key: jax.Array) -> jax.Array:
        values = jnp.concatenate([getattr(readings, name) for name in self.names])
        noisy = np.flatnonzero(self._noise)
        if len(noisy):
            draws = jax.random.uniform(key, noisy.shape, minval=-1, maxval=1)
            values = values.at[noisy].add(draws * self._noise[noisy])
        return values * self._scale

    def with_sensor_noise(self, frames: jax.Array, amount: jax.Array, key: jax.Array) -> jax.Array:
        """Returns the frames, with so many times a real sensor's noise on the newest."""
        noisy = np.flatnonzero(self._sensor_noise)
        draws = jax.random.uniform(key, noisy.shape, minval=-1, maxval=1)
        return frames.at[0, noisy].add(amount * draws * (self._sensor_noise * self._scale)[noisy])

    def with_command(self, frames: jax.Array, command: jax.Array, ages: jax.Array) -> jax.Array:
        """Returns the frames, in the newest `ages` of which the command is this."""
        values = jnp.resize(command, self._commands.shape) * self._scale[self._commands]
        is_new = jnp.arange(self.length)[:, None] < ages
        return frames.at[:, self._commands].set(
            jnp.where(is_new, values, frames[:, self._commands])
        )

    def observation(self, frames: jax.Array) -> jax.Array:
        """Returns the observation for `length` frames, the newest first."""
        return frames[self._ages, self._columns]
