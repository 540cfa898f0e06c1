"""Keeping normalized observations within a few deviations of their mean.

An entry that hardly varied in training, such as the vertical part of gravity, is thousands of
deviations out on a robot that lies on its back, or whose history of observations starts as zeros.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.acme.running_statistics import RunningStatisticsState
from brax.training.agents.ppo.networks import PPONetworks
from brax.training.types import Observation

from ppo_freeze.networks.policy import Apply, with_applies
from ppo_freeze.networks.reading import entries
from ppo_freeze.params.tree import Tree, path_name

DEVIATIONS = 5.0  # stored policies act by this, so another value needs a new format

# The entries that are spared, of the one array or of each key: those that a widened policy read
# unclipped before. None, or a key that is missing, clips nothing.
ClippedExcept = list[int] | dict[str, list[int]] | None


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
        normalizer: RunningStatisticsState,
        variables: Tree,
        obs: Observation,
        *state: Tree,
    ) -> Tree:
        return inner(
            _for_observations(normalizer, obs, clipped_except, key), variables, obs, *state
        )

    return with_applies(networks, apply)


def _for_observations(
    normalizer: RunningStatisticsState, obs: Observation, clipped_except: ClippedExcept, key: str
) -> RunningStatisticsState:
    """Returns the normalizer with `clipping_std` for each array that fits.

    A saved policy may run in an env that differs in the keys that it doesn't read.
    """

    def of_array(path: jax.tree_util.KeyPath, mean: jax.Array, std: jax.Array) -> jax.Array:
        spared = clipped_except
        if isinstance(spared, dict):
            spared = spared.get(path_name(path[:1]))
        x = entries(obs).get(path_name(path) or key) if isinstance(obs, Mapping) else obs
        if spared is None or x is None or x.shape[x.ndim - mean.ndim :] != mean.shape:
            return std
        return clipping_std(x, mean, std, spared)

    return normalizer.replace(std=jax.tree.map_with_path(of_array, normalizer.mean, normalizer.std))
