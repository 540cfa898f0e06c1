"""Low-rank adapters. A kernel's place in the variables is taken by a dict of three arrays."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from brax.training.agents.ppo.networks import PPONetworks

from ppo_freeze.networks.observations import Statistics
from ppo_freeze.networks.policy import Apply, with_applies
from ppo_freeze.params.tree import Leaf, Tree, leaves_of

PRETRAINED = "pretrained"
_FIRST, _SECOND = FACTORS = "lora_a", "lora_b"


def is_dense(leaf: Leaf) -> bool:
    """Returns whether it is the matrix of a dense layer, by whatever name."""
    return leaf.is_weight and jnp.ndim(leaf.value) == 2 and "bias" not in leaf.path[-1]


def with_adapters(params: Tree, kernels: Collection[str], rank: int, key: jax.Array) -> Tree:
    """Returns the weights with an adapter on each named kernel, whose product starts at zero."""

    def adapted(number: int, kernel: jax.Array) -> dict[str, jax.Array]:
        rows, columns = kernel.shape
        first = jax.random.normal(jax.random.fold_in(key, number), (rows, rank), kernel.dtype)
        second = jnp.zeros((rank, columns), kernel.dtype)
        return {PRETRAINED: kernel, _FIRST: first * rows**-0.5, _SECOND: second}

    values = []
    for number, leaf in enumerate(leaves_of(params)):
        values.append(adapted(number, leaf.value) if leaf.name in kernels else leaf.value)
    return jax.tree.unflatten(jax.tree.structure(params), values)


def merged(params: Tree) -> Tree:
    """Returns the weights in their own shapes, with each adapter added to its kernel."""

    def is_adapted(node: Tree) -> bool:
        return isinstance(node, Mapping) and set(node) == {PRETRAINED, *FACTORS}

    def merge(node: Tree) -> Tree:
        if not is_adapted(node):
            return node
        return node[PRETRAINED] + jnp.matmul(node[_FIRST], node[_SECOND], precision="highest")

    return jax.tree.map(merge, params, is_leaf=is_adapted)


def merging(networks: PPONetworks) -> PPONetworks:
    """Returns the networks, made to take variables that have adapters."""

    def apply(inner: Apply, statistics: Statistics, variables: Tree, *inputs: Tree) -> Any:
        return inner(statistics, merged(variables), *inputs)

    return with_applies(networks, apply)
