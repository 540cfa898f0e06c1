"""The policy's observation: terms with noise, clips, scales and a history, in the file's order."""

import jax
import jax.numpy as jnp
import numpy as np

from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.sim.legged.description import Description, Range, Term, sized
from ppo_freeze.sim.legged.readings import Terms

CLOCKS = ("clock", "feet_clock")
# The most that a real robot's readings are off, at `noise=1`. legged_gym trains with these.
_SENSOR_NOISE = {
    "linear_velocity": 0.1,
    "angular_velocity": 0.2,
    "gravity": 0.05,
    "euler_angles": 0.05,
    "joint_positions": 0.01,
    "joint_velocities": 1.5,
}
_UNCLIPPED = -np.inf, np.inf


class Observer:
    """Makes a frame of each step's readings, and the observation of the latest frames.

    Attributes:
        length: how many frames are kept.
        size: the observation's width.
        layout: the terms and their sizes, in words.
        starts_empty: whether the frames before an episode's first are zeros.
    """

    def __init__(self, description: Description, sizes: dict[str, int]) -> None:
        options, terms = description.observation, description.observation.terms
        if not terms:
            raise UsageError("observation.terms: the list is empty")
        self.names = [term.name for term in terms]
        self._entries = [_entries(term, sizes) for term in terms]
        widths = [len(entries) for entries in self._entries]
        lengths = [term.history or options.history for term in terms]
        scales, offsets = [], []
        for term, width in zip(terms, widths, strict=True):
            scales.append(sized(f"observation.terms: {term.name}.scale", term.scale, width))
            offsets.append(sized(f"observation.terms: {term.name}.offset", term.offset or 0, width))
        self._scale, self._offset = np.concatenate(scales), np.concatenate(offsets)
        self._clip = _ends([term.clip for term in terms], widths)
        self._scaled_clip = _ends([term.scaled_clip for term in terms], widths)
        if options.clip:
            self._scaled_clip = self._scaled_clip.clip(-options.clip, options.clip)
        self._noise = options.noise * np.repeat([term.noise for term in terms], widths)
        self._sensor_noise = np.repeat([_SENSOR_NOISE.get(name, 0) for name in self.names], widths)
        told = ["command", *description.functions, *(CLOCKS if description.gait.rest else ())]
        self._follows_command = np.flatnonzero(np.isin(np.repeat(self.names, widths), told))
        self.length = max(lengths)
        self.starts_empty = options.start == "zeros"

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
            keys = "observation.order observation.layout observation.start"
            description.refuse_given(keys, "there is no history")
        if not {"angular_velocity", "gravity", "euler_angles", *description.functions} & {
            *self.names
        }:
            description.refuse_given("observation.imu", "no term reads it")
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

    def frame(self, terms: Terms, key: jax.Array) -> jax.Array:
        values = self._selected(terms)
        noisy = np.flatnonzero(self._noise)
        if len(noisy):
            draws = jax.random.uniform(key, noisy.shape, minval=-1, maxval=1)
            values = values.at[noisy].add(draws * self._noise[noisy])
        return self._scaled(values)

    def first_frames(self, frame: jax.Array) -> jax.Array:
        frames = jnp.tile(frame, (self.length, 1))
        return frames.at[1:].set(0) if self.starts_empty else frames

    def _selected(self, terms: Terms) -> jax.Array:
        pairs = zip(self.names, self._entries, strict=True)
        values = jnp.concatenate([terms[name][entries] for name, entries in pairs])
        return values + self._offset if self._offset.any() else values

    def _scaled(self, values: jax.Array) -> jax.Array:
        return _clipped(_clipped(values, self._clip) * self._scale, self._scaled_clip)

    def with_sensor_noise(self, frames: jax.Array, amount: jax.Array, key: jax.Array) -> jax.Array:
        """Returns the frames, with so many times a real sensor's noise on the newest."""
        noisy = np.flatnonzero(self._sensor_noise)
        draws = jax.random.uniform(key, noisy.shape, minval=-1, maxval=1)
        return frames.at[0, noisy].add(amount * draws * (self._sensor_noise * self._scale)[noisy])

    def with_command(self, frames: jax.Array, terms: Terms, ages: jax.Array) -> jax.Array:
        """Returns the frames. In the newest `ages`, what depends on the command is of `terms`."""
        columns = self._follows_command
        values = self._scaled(self._selected(terms))[columns]
        is_new = jnp.arange(self.length)[:, None] < ages
        return frames.at[:, columns].set(jnp.where(is_new, values, frames[:, columns]))

    def observation(self, frames: jax.Array) -> jax.Array:
        """Returns the observation for `length` frames, the newest first."""
        return frames[self._ages, self._columns]


def _entries(term: Term, sizes: dict[str, int]) -> np.ndarray:
    """Returns which of a term's numbers are observed."""
    if term.name not in sizes:
        raise UsageError(f"observation.terms: {unknown('term', term.name, sizes)}")
    size = sizes[term.name]
    if max(term.entries, default=0) >= size:
        raise UsageError(f"observation.terms: {term.name}.entries: it has only {size} numbers")
    return np.array(term.entries or range(size))


def _ends(ranges: list[Range | None], widths: list[int]) -> np.ndarray:
    """Returns the lowest and the highest value of each column, from each term's range."""
    return np.repeat([each or _UNCLIPPED for each in ranges], widths, axis=0).T


def _clipped(values: jax.Array, ends: np.ndarray) -> jax.Array:
    return jnp.clip(values, *ends) if np.isfinite(ends).any() else values
