"""Brax's running statistics, with some of their keys held still."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from brax.training.acme import running_statistics
from brax.training.acme.running_statistics import NormalizationMode, RunningStatisticsState

from ppo_freeze.ppo.config import Normalization
from ppo_freeze.sim.episodes import where

Key = str | None  # of a dict of observations, or None where they are one array


def fresh(obs_shapes: Any, options: Normalization) -> RunningStatisticsState:
    """As in Brax, pixels are not normalized."""
    if isinstance(obs_shapes, Mapping):
        obs_shapes = {key: x for key, x in obs_shapes.items() if not key.startswith("pixels/")}
    return running_statistics.init_state(
        jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[-1:], jnp.result_type(float)), obs_shapes
        ),
        std_eps=options.normalize_observations_std_eps,
        mode=options.normalize_observations_mode,
    )


def keys_of(normalizer: RunningStatisticsState) -> set[Key]:
    return set(normalizer.mean) if isinstance(normalizer.mean, Mapping) else {None}


def count_of(normalizer: RunningStatisticsState) -> jax.Array:
    count: Any = normalizer.count
    return jnp.float32(count.hi) * 2.0**32 + jnp.float32(count.lo)


def update(
    old: RunningStatisticsState,
    obs: Any,
    sound: jax.Array,
    held: Collection[Key],
    until_count: int | None,
    axis_name: str | None,
) -> RunningStatisticsState:
    """Adds the `sound` segments of `obs`, which is [segment, ...], to the keys that aren't held."""
    if keys_of(old) <= set(held):
        return old
    obs = {key: obs[key] for key in old.mean} if isinstance(obs, Mapping) else obs
    # Brax's EMA mode ignores weights, so stand the mean in for what is left out.
    obs = where(
        sound, obs, jax.tree.map(lambda x, mean: jnp.broadcast_to(mean, x.shape), obs, old.mean)
    )
    shape = jax.tree.leaves(obs)[0].shape[:-1]
    weights = jnp.broadcast_to(jnp.expand_dims(sound, range(1, len(shape))), shape)
    new = running_statistics.update(old, obs, weights=weights, pmap_axis_name=axis_name)
    if held:
        # The count is shared, so a held sum of squares grows with it and keeps its meaning.
        growth = (
            count_of(new) / jnp.maximum(count_of(old), 1)
            if old.mode == NormalizationMode.WELFORD
            else 1
        )
        sums = jax.tree.map(lambda x: x * growth, old.summed_variance)
        kept = {"mean": old.mean, "std": old.std, "summed_variance": sums}
        new = new.replace(
            **{name: getattr(new, name) | {key: x[key] for key in held} for name, x in kept.items()}
        )
    finite = [jnp.isfinite(x).all() for x in jax.tree.leaves((new.mean, new.summed_variance))]
    accept = jnp.all(jnp.array(finite))
    if until_count is not None:
        accept &= count_of(old) < float(until_count)
    return jax.tree.map(lambda a, b: jnp.where(accept, a, b), new, old)
