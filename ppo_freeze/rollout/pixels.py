"""Pixel augmentation: each segment's images move a few pixels, all its frames alike."""

import jax
import jax.numpy as jnp

from ppo_freeze.networks.observations import by_key, from_keys, is_pixels
from ppo_freeze.rollout.collect import Batch

_MOST = 4  # pixels, each way; the edge is repeated into the gap


def augment(batch: Batch, key: jax.Array) -> Batch:
    """Returns the batch with its images moved."""
    obs, last = by_key(batch.inputs.obs), by_key(batch.last.obs)
    for number, name in enumerate(name for name in obs if is_pixels(name)):
        shape = (len(batch.finite), 2)
        offsets = jax.random.randint(jax.random.fold_in(key, number), shape, -_MOST, _MOST + 1)
        obs[name], last[name] = (jax.vmap(_move)(x[name], offsets) for x in (obs, last))
    inputs = batch.inputs._replace(obs=from_keys(obs))
    return batch._replace(inputs=inputs, last=batch.last._replace(obs=from_keys(last)))


def _move(images: jax.Array, offset: jax.Array) -> jax.Array:
    """Shifts `images`, which are [..., height, width, channel]."""
    for axis, distance in zip((-3, -2), offset, strict=True):
        sources = jnp.clip(jnp.arange(images.shape[axis]) + distance, 0, images.shape[axis] - 1)
        images = jnp.take(images, sources, axis=axis, mode="clip")
    return images
