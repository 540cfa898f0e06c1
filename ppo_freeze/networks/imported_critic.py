"""A critic that was trained with an imported policy, fitted to an env."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.training import networks

from ppo_freeze.networks.reading import Reader, entries
from ppo_freeze.params.tree import Tree

# Its hidden layers' `sizes` and `activation`, and the `mean` and `std` of each input.
CriticSpec = Mapping[str, Any]


def fitting_keys(critic: CriticSpec, shapes: Any, first: str) -> list[str]:
    """Returns the observations that are as wide as its input, the likeliest first."""
    keys = list(entries(shapes)) if isinstance(shapes, Mapping) else [first]
    keys.sort(key=lambda key: (key != "privileged_state", key != first))
    return [key for key in keys if Reader(shapes, key).size == len(critic["mean"])]


def make_imported_critic(critic: CriticSpec, read: Reader, weights: Tree = None) -> Any:
    """Returns it as Brax's value MLP, behind its own statistics, which never change."""
    mean, std = (np.array(critic[name], np.float32) for name in ("mean", "std"))
    mlp = networks.make_value_network(
        read.size,
        hidden_layer_sizes=critic["sizes"],
        activation=networks.ACTIVATION[critic["activation"]],
    )
    return networks.FeedForwardNetwork(
        lambda key: jax.tree.map(jnp.asarray, weights) if weights else mlp.init(key),
        lambda _, variables, obs: mlp.apply(None, variables, (read(obs) - mean) / std),
    )


def why_unused(critic: CriticSpec, shapes: Any, options: Mapping[str, Any]) -> str:
    """Returns why a network with these `options` has a new critic in this one's place."""
    if "spec" not in options or options.get("memory"):
        return "its critic is left out, since this network has another sort"
    keys = fitting_keys(critic, shapes, options["value_obs_key"])
    remedy = f"`value_obs_key` {keys[0]} has them" if keys else "no observation has them"
    return f"its critic is left out, since it takes {len(critic['mean'])} inputs: {remedy}"
