"""Brax's running statistics, with a count for each array and with some keys held still.

Networks read only `mean` and `std`, so those are what an update continues from. `summed_variance`
follows them, in the form that Brax expects in the run's mode, whatever mode it was saved in.

An array that was widened has a count for each entry, which is infinite where the entry is held.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.acme import running_statistics
from brax.training.acme.running_statistics import NormalizationMode, RunningStatisticsState

from ppo_freeze.config.train import Normalization

Key = str | None  # of a dict of observations, or None where they are one array

_FLOOR = 1e-6  # Brax's, on the deviation
_OUTLIER, _RESCALED = 100.0, 10.0  # deviations from the mean; a factor on that distance


def fresh(obs_shapes: Any, options: Normalization) -> RunningStatisticsState:
    """Returns statistics that have seen nothing. As in Brax, pixels are not normalized."""
    if isinstance(obs_shapes, Mapping):
        obs_shapes = {key: x for key, x in obs_shapes.items() if not key.startswith("pixels/")}
    return running_statistics.init_state(
        jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[-1:], jnp.result_type(float)), obs_shapes
        ),
        std_eps=options.normalize_observations_std_eps,
        mode=options.normalize_observations_mode,
    )


def by_key(statistic: Any) -> dict[Key, Any]:
    return dict(statistic) if isinstance(statistic, Mapping) else {None: statistic}


def keys_of(normalizer: RunningStatisticsState) -> set[Key]:
    return set(by_key(normalizer.mean))


def count_of(normalizer: RunningStatisticsState) -> jax.Array:
    count: Any = normalizer.count
    return jnp.float32(count.hi) * 2.0**32 + jnp.float32(count.lo)


def counts_of(normalizer: RunningStatisticsState) -> Any:
    """Returns the normalizer's one count for each of its arrays."""
    return jax.tree.map(lambda _: np.float32(count_of(normalizer)), normalizer.mean)


def partly_held(counts: Any) -> set[Key]:
    """Returns the keys that have a count for each entry."""
    return {key for key, x in by_key(counts).items() if any(map(np.ndim, jax.tree.leaves(x)))}


def needs_priming(counts: Any, held: Collection[Key]) -> bool:
    """Returns whether some statistics that may learn have seen nothing."""
    free = [x for key, x in by_key(counts).items() if key not in held]
    return any(np.any(np.asarray(x) == 0) for x in jax.tree.leaves(free))


def update(
    old: RunningStatisticsState,
    counts: Any,
    obs: Any,
    valid: jax.Array,
    held: Collection[Key],
    until_count: Any,
    axis_name: str | None,
) -> tuple[RunningStatisticsState, Any]:
    """Returns the statistics and their counts after the `valid` segments of `obs`.

    `obs` is [segment, ...]. Statistics that are `held`, or have reached `until_count`, stay.
    """
    if keys_of(old) <= set(held):
        return old, counts
    like_mean = functools.partial(jax.tree.unflatten, jax.tree.structure(old.mean))
    rows, increment = [], jnp.int32(0)
    arrays = old.mean, old.std, old.summed_variance, counts, _normalized_keys(obs, old)
    for free, mean, std, sums, count, x in zip(
        _are_free(old, held), *map(jax.tree.leaves, arrays), strict=True
    ):
        unvaried = (sums <= 0) & (std == 1)
        variance = jnp.where(unvaried, 0, jnp.maximum(std**2 - old.std_eps, 0))
        kept = mean, std, variance, count
        if free:
            added, size = _added(old, *kept, x, valid, axis_name)
            learns = count < until_count
            accept = learns & jnp.all(jnp.isfinite(added[0]) & jnp.isfinite(added[2]) | ~learns)
            kept = jax.tree.map(functools.partial(jnp.where, accept), added, kept)
            increment = jnp.maximum(increment, accept.any() * size)
        rows.append(kept)
    means, stds, variances, new_counts = zip(*rows, strict=True)
    new = old.replace(count=old.count + increment)
    scale = count_of(new) if old.mode == NormalizationMode.WELFORD else 1
    return new.replace(
        mean=like_mean(means),
        std=like_mean(stds),
        summed_variance=like_mean([x * scale for x in variances]),
    ), like_mean(new_counts)


def _added(
    like: RunningStatisticsState,
    mean: jax.Array,
    std: jax.Array,
    variance: jax.Array,
    count: jax.Array,
    x: jax.Array,
    valid: jax.Array,
    axis_name: str | None,
) -> tuple[Any, jax.Array]:
    """Returns one array's (mean, deviation, variance, count) with `x` added, and how many that was.

    Brax's two modes compute the same moments, and only Welford's takes weights.
    """
    axes = range(x.ndim - mean.ndim)
    weights = jnp.broadcast_to(jnp.expand_dims(valid, axes[1:]), x.shape[: len(axes)])
    # Start from a sample, so that rounding gives a constant entry no variance.
    sample = jnp.where(valid.any(), x[jnp.argmax(valid)][(0,) * len(axes[1:])], -jnp.inf)
    size = weights.sum(dtype=jnp.int32)
    if axis_name:
        sample, size = jax.lax.pmax(sample, axis_name), jax.lax.psum(size, axis_name)
    state = RunningStatisticsState(
        jnp.where(count > 0, mean, sample), std, count, variance * count, like.std_eps
    )
    new = running_statistics.update(state, x, weights=weights, pmap_axis_name=axis_name)
    # An entry that has never varied keeps its deviation: the floor would blow up its first change.
    std = jnp.where((new.summed_variance <= 0) & (new.std <= _FLOOR), std, new.std)
    return (new.mean, std, new.summed_variance / new.count, new.count), size


def off_scale(
    old: RunningStatisticsState, new: RunningStatisticsState, counts: Any, obs: Any
) -> jax.Array:
    """Returns, for each segment, whether `old` puts it far off the scale that it will have."""

    def of_array(x: jax.Array, count: jax.Array, *moments: jax.Array) -> jax.Array:
        learned = (moments[0] != moments[2]).any() | (moments[1] != moments[3]).any()
        before, after = (jnp.abs(x - mean) / std for mean, std in (moments[:2], moments[2:]))
        after = jnp.minimum(after, jnp.sqrt(count))  # the most, once this one is counted too
        off = learned & (before > _OUTLIER) & (before > _RESCALED * after)
        return off.reshape(len(x), -1).any(axis=1)

    moments = old.mean, old.std, new.mean, new.std
    each = jax.tree.leaves(jax.tree.map(of_array, _normalized_keys(obs, old), counts, *moments))
    return jnp.any(jnp.array(each), axis=0)


def farthest(normalizer: RunningStatisticsState, obs: Any, valid: jax.Array) -> jax.Array:
    """Returns the largest normalized entry in the `valid` rows of `obs`."""
    scaled = running_statistics.normalize(_normalized_keys(obs, normalizer), normalizer)
    floats = [x for x in jax.tree.leaves(scaled) if jnp.issubdtype(x.dtype, jnp.floating)]
    rows = [jnp.abs(x).reshape(len(x), -1).max(axis=1, initial=0) for x in floats]
    return jnp.max(jnp.array([valid * 0.0, *rows]), where=valid, initial=0)


def _are_free(normalizer: RunningStatisticsState, held: Collection[Key]) -> list[bool]:
    means = by_key(normalizer.mean)
    return [key not in held for key in sorted(means, key=str) for _ in jax.tree.leaves(means[key])]


def _normalized_keys(obs: Any, normalizer: RunningStatisticsState) -> Any:
    return {key: obs[key] for key in normalizer.mean} if isinstance(obs, Mapping) else obs
