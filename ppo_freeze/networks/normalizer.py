"""Normalizing observations: their running statistics, and clipping what those give.

Clipping keeps an entry within a few deviations of its mean. One that hardly varied in training,
such as the vertical part of gravity, is thousands of deviations out on a robot that lies on its
back, or whose history of observations starts as zeros.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.acme import running_statistics
from brax.training.acme.running_statistics import NormalizationMode
from brax.training.agents.ppo.networks import PPONetworks
from brax.training.types import UInt64

from ppo_freeze.config.train import Normalization
from ppo_freeze.networks.observations import (
    Key,
    Observation,
    ObservationSpec,
    Statistics,
    by_key,
    entry_at,
    from_keys,
    is_pixels,
)
from ppo_freeze.networks.policy import Apply, with_applies
from ppo_freeze.params.tree import Tree, path_name

_FLOOR = 1e-6  # Brax's, on the deviation
_OUTLIER = 100.0  # deviations from the mean
_RESCALED = 10.0  # a factor on that distance
DEVIATIONS = 5.0  # stored policies act by this, so another value needs a new format

# The entries that are spared, of the one array or of each key: those that a widened policy read
# unclipped before. None, or a key that is missing, clips nothing.
ClippedExcept = list[int] | dict[str, list[int]] | None


class _Moments(NamedTuple):
    """The statistics of one array."""

    mean: jax.Array
    std: jax.Array
    variance: jax.Array
    seen: jax.Array  # how many observations


class KeyStatistics(NamedTuple):
    """What a normalizer holds for one key of the observations."""

    mean: Tree
    std: Tree
    summed_variance: Tree
    counts: Tree


class Normalizer(NamedTuple):
    """The running statistics of the observations, as training keeps them.

    Attributes:
        statistics: Brax's, which are all that networks and saved policies see. Networks read only
            `mean` and `std`, so an update continues from those. `summed_variance` follows them, in
            the form that Brax expects in the run's mode, whatever mode it was saved in.
        counts: how many observations each array has seen. One that was widened has a count for
            each entry, which is infinite where the entry is held.
    """

    statistics: Statistics
    counts: Tree

    @classmethod
    def of(cls, statistics: Statistics) -> Self:
        """Returns a normalizer in which each array has the one count that Brax keeps."""
        count = np.float32(count_of(statistics))
        return cls(statistics, jax.tree.map(lambda _: count, statistics.mean))

    @classmethod
    def fresh(cls, obs_spec: ObservationSpec, options: Normalization) -> Self:
        """Returns a normalizer that has seen nothing. As in Brax, pixels are not normalized."""

        def last_axis(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape[-1:], jnp.result_type(float))

        normalized = {key: x for key, x in by_key(obs_spec).items() if not is_pixels(key)}
        statistics = running_statistics.init_state(
            jax.tree.map(last_axis, from_keys(normalized)),
            std_eps=options.normalize_observations_std_eps,
            mode=options.normalize_observations_mode,
        )
        return cls.of(statistics)

    @property
    def obs_keys(self) -> set[Key]:
        """The keys of the observations that it normalizes."""
        return set(by_key(self.statistics.mean))

    @property
    def widened_keys(self) -> set[Key]:
        """The keys that have a count for each entry."""
        keys = set()
        for key, counts in by_key(self.counts).items():
            if any(np.ndim(count) for count in jax.tree.leaves(counts)):
                keys.add(key)
        return keys

    def split(self) -> dict[Key, KeyStatistics]:
        """Returns what it holds, key by key."""
        whole = self.statistics
        means, stds = by_key(whole.mean), by_key(whole.std)
        sums, counts = by_key(whole.summed_variance), by_key(self.counts)
        return {key: KeyStatistics(means[key], stds[key], sums[key], counts[key]) for key in means}

    def replaced(self, parts: Mapping[Key, KeyStatistics], count: UInt64) -> "Normalizer":
        """Returns one in the same mode that holds `parts`, with `count` as Brax's one count."""
        statistics = self.statistics.replace(
            mean=from_keys({key: x.mean for key, x in parts.items()}),
            std=from_keys({key: x.std for key, x in parts.items()}),
            summed_variance=from_keys({key: x.summed_variance for key, x in parts.items()}),
            count=count,
        )
        return Normalizer(statistics, from_keys({key: x.counts for key, x in parts.items()}))

    def needs_priming(self, held: Collection[Key]) -> bool:
        """Returns whether some statistics that may learn have seen nothing."""
        free = [x for key, x in by_key(self.counts).items() if key not in held]
        return any(np.any(np.asarray(x) == 0) for x in jax.tree.leaves(free))

    def update(
        self,
        obs: Observation,
        valid: jax.Array,
        held: Collection[Key],
        until_count: float | jax.Array,
        axis_name: str | None,
    ) -> "Normalizer":
        """Returns the normalizer after the `valid` segments of `obs`, which is [segment, ...].

        Statistics that are `held`, or have reached `until_count`, stay.
        """
        if self.obs_keys <= set(held):
            return self
        old = self.statistics
        trees = old.mean, old.std, old.summed_variance, self.counts, self._normalized_part(obs)
        leaves = [jax.tree.leaves(tree) for tree in trees]
        arrays = []
        increment = jnp.int32(0)
        for key, mean, std, sums, count, x in zip(self._key_of_each_array(), *leaves, strict=True):
            unvaried = (sums <= 0) & (std == 1)
            variance = jnp.where(unvaried, 0, jnp.maximum(std**2 - old.std_eps, 0))
            moments = _Moments(mean, std, variance, count)
            if key not in held:
                added, size = _added(moments, x, valid, old.std_eps, axis_name)
                learns = count < until_count
                finite = jnp.isfinite(added.mean) & jnp.isfinite(added.variance)
                accept = learns & jnp.all(finite | ~learns)
                moments = jax.tree.map(functools.partial(jnp.where, accept), added, moments)
                increment = jnp.maximum(increment, accept.any() * size)
            arrays.append(moments)

        as_tree = functools.partial(jax.tree.unflatten, jax.tree.structure(old.mean))
        new = old.replace(count=old.count + increment)
        scale = count_of(new) if old.mode == NormalizationMode.WELFORD else 1
        new = new.replace(
            mean=as_tree([x.mean for x in arrays]),
            std=as_tree([x.std for x in arrays]),
            summed_variance=as_tree([x.variance * scale for x in arrays]),
        )
        return Normalizer(new, as_tree([x.seen for x in arrays]))

    def off_scale(self, updated: "Normalizer", obs: Observation) -> jax.Array:
        """Returns, for each segment, whether this puts it far off the scale that `updated` does."""

        def of_array(
            x: jax.Array,
            count: jax.Array,
            mean: jax.Array,
            std: jax.Array,
            new_mean: jax.Array,
            new_std: jax.Array,
        ) -> jax.Array:
            learned = (mean != new_mean).any() | (std != new_std).any()
            before = jnp.abs(x - mean) / std
            after = jnp.abs(x - new_mean) / new_std
            after = jnp.minimum(after, jnp.sqrt(count))  # the most, once this one is counted too
            off = learned & (before > _OUTLIER) & (before > _RESCALED * after)
            return off.reshape(len(x), -1).any(axis=1)

        old, new = self.statistics, updated.statistics
        obs = self._normalized_part(obs)
        each = jax.tree.map(of_array, obs, updated.counts, old.mean, old.std, new.mean, new.std)
        return jnp.any(jnp.array(jax.tree.leaves(each)), axis=0)

    def farthest(self, obs: Observation, valid: jax.Array) -> jax.Array:
        """Returns the largest normalized entry in the `valid` rows of `obs`."""
        scaled = running_statistics.normalize(self._normalized_part(obs), self.statistics)
        floats = [x for x in jax.tree.leaves(scaled) if jnp.issubdtype(x.dtype, jnp.floating)]
        rows = [jnp.abs(x).reshape(len(x), -1).max(axis=1, initial=0) for x in floats]
        return jnp.max(jnp.array([valid * 0.0, *rows]), where=valid, initial=0)

    def _key_of_each_array(self) -> list[Key]:
        """Returns the key that each array is under, in the order of JAX's leaves."""
        means = by_key(self.statistics.mean)
        keys = []
        for key in sorted(means, key=str):
            keys += [key] * len(jax.tree.leaves(means[key]))
        return keys

    def _normalized_part(self, obs: Observation) -> Observation:
        given = by_key(obs)
        return from_keys({key: given[key] for key in by_key(self.statistics.mean)})


def count_of(statistics: Statistics) -> jax.Array:
    """Returns how many observations Brax's statistics have seen."""
    return jnp.float32(statistics.count.hi) * 2.0**32 + jnp.float32(statistics.count.lo)


def _added(
    old: _Moments, x: jax.Array, valid: jax.Array, std_eps: float, axis_name: str | None
) -> tuple[_Moments, jax.Array]:
    """Returns one array's moments with `x` added, and how many observations that was.

    Brax's two modes compute the same moments, and only Welford's takes weights.
    """
    axes = range(x.ndim - old.mean.ndim)
    weights = jnp.broadcast_to(jnp.expand_dims(valid, axes[1:]), x.shape[: len(axes)])
    # Start from a sample, so that rounding gives a constant entry no variance.
    first_step = (0,) * len(axes[1:])
    sample = jnp.where(valid.any(), x[jnp.argmax(valid)][first_step], -jnp.inf)
    size = weights.sum(dtype=jnp.int32)
    if axis_name:
        sample = jax.lax.pmax(sample, axis_name)
        size = jax.lax.psum(size, axis_name)
    mean = jnp.where(old.seen > 0, old.mean, sample)
    state = Statistics(mean, old.std, old.seen, old.variance * old.seen, std_eps)
    new = running_statistics.update(state, x, weights=weights, pmap_axis_name=axis_name)
    # An entry that has never varied keeps its deviation: the floor would blow up its first change.
    std = jnp.where((new.summed_variance <= 0) & (new.std <= _FLOOR), old.std, new.std)
    return _Moments(new.mean, std, new.summed_variance / new.count, new.count), size


def clipping_std(
    obs: jax.Array, mean: jax.Array, std: jax.Array, spared: Sequence[int]
) -> jax.Array:
    """Returns the deviations by which `(obs - mean) / std` is clipped, but for `spared` entries.

    An entry that has no statistics stays raw, since nothing tells how large it should be.
    """
    unclipped = np.isin(np.arange(mean.size), spared).reshape(mean.shape)
    unclipped = unclipped | ((mean == 0) & (std == 1))
    return jnp.where(unclipped, std, jnp.maximum(std, jnp.abs(obs - mean) / DEVIATIONS))


def clipping(networks: PPONetworks, clipped_except: ClippedExcept, key: str) -> PPONetworks:
    """Returns the networks, made to clip what they normalize.

    They are handed larger deviations, not other observations, so a base still reads the raw ones.
    `key` is the observation that statistics of one array stand for, if they meet a dict.
    """
    if clipped_except is None:
        return networks

    def apply(
        inner: Apply,
        statistics: Statistics,
        variables: Tree,
        obs: Observation,
        *state: Tree,
    ) -> Tree:
        clipping = _for_observations(statistics, obs, clipped_except, key)
        return inner(clipping, variables, obs, *state)

    return with_applies(networks, apply)


def _for_observations(
    statistics: Statistics, obs: Observation, clipped_except: ClippedExcept, key: str
) -> Statistics:
    """Returns the statistics with `clipping_std` for each array that fits.

    A saved policy may run in an env that differs in the keys that it doesn't read.
    """

    def of_array(path: jax.tree_util.KeyPath, mean: jax.Array, std: jax.Array) -> jax.Array:
        spared = clipped_except
        if isinstance(spared, dict):
            spared = spared.get(path_name(path[:1]))
        x = entry_at(obs, path_name(path) or key)
        if spared is None or x is None or x.shape[x.ndim - mean.ndim :] != mean.shape:
            return std
        return clipping_std(x, mean, std, spared)

    return statistics.replace(std=jax.tree.map_with_path(of_array, statistics.mean, statistics.std))
