"""The policy's observation: terms with noise, scales and a history, in the file's order."""

import jax
import jax.numpy as jnp
import numpy as np

from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.sim.legged.description import Description
from ppo_freeze.sim.legged.readings import Readings
from ppo_freeze.sim.legged.values import sized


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
        self.length = max(lengths)

        # Each entry of the observation, as its age in steps and its column in a frame.
        owners = np.repeat(np.arange(len(terms)), widths)
        ages = list(range(self.length))
        if options.order == "oldest_first":
            ages.reverse()
        entries = [(age, i) for age in ages for i, x in enumerate(owners) if age < lengths[x]]
        if options.layout == "by_term":
            entries.sort(key=lambda entry: owners[entry[1]])
        self._ages, self._columns = np.transpose(entries)
        self._terms = owners[self._columns]
        self.size = len(entries)
        parts = zip(self.names, widths, lengths, strict=True)
        listed = ", ".join(f"{name} {width}{f' x {n}' * (n > 1)}" for name, width, n in parts)
        self.layout = f"{self.size} numbers: {listed}"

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
        if len(noisy := np.flatnonzero(self._noise)):
            draws = jax.random.uniform(key, noisy.shape, minval=-1, maxval=1)
            values = values.at[noisy].add(draws * self._noise[noisy])
        return values * self._scale

    def observation(self, frames: jax.Array) -> jax.Array:
        """Returns the observation for `length` frames, the newest first."""
        return frames[self._ages, self._columns]
