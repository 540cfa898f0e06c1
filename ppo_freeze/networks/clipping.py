"""Keeping normalized observations within a few deviations of their mean.

An entry that hardly varied in training, such as the vertical part of gravity, is thousands of
deviations out on a robot that lies on its back, or whose history of observations starts as zeros.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from brax.training.acme.running_statistics import RunningStatisticsState
from brax.training.agents.ppo.networks import PPONetworks
from brax.training.types import Observation

from ppo_freeze.networks.policy import Apply, with_applies
from ppo_freeze.params.tree import Tree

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
    unclipped = np.isin(np.arange(mean.shape[-1]), spared) | ((mean == 0) & (std == 1))
    return jnp.where(unclipped, std, jnp.maximum(std, jnp.abs(obs - mean) / DEVIATIONS))


def clipping(networks: PPONetworks, clipped_except: ClippedExcept) -> PPONetworks:
    """Returns the networks, made to clip what they normalize.

    They are handed larger deviations, not other observations, so a base still reads the raw ones.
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
        return inner(_for_observations(normalizer, obs, clipped_except), variables, obs, *state)

    return with_applies(networks, apply)


def _for_observations(
    normalizer: RunningStatisticsState,
    obs: Observation,
    clipped_except: list[int] | dict[str, list[int]],
) -> RunningStatisticsState:
    mean, std = normalizer.mean, normalizer.std
    if isinstance(clipped_except, list):
        return normalizer.replace(std=clipping_std(obs, mean, std, clipped_except))
    assert isinstance(obs, Mapping)
    stds = dict(std)
    for key in clipped_except.keys() & obs.keys():
        of_array = functools.partial(clipping_std, spared=clipped_except[key])
        stds[key] = jax.tree.map(of_array, obs[key], mean[key], std[key])
    return normalizer.replace(std=stds)
