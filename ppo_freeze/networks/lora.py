"""Low-rank adapters. A kernel's place in the variables is taken by a dict of three arrays."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ppo_freeze.networks.policy import Apply, with_applies
from ppo_freeze.params.tree import Leaf, Tree, leaves_of

PRETRAINED, FACTORS = "pretrained", ("lora_a", "lora_b")


def is_dense(leaf: Leaf) -> bool:
    """Returns whether it is the matrix of a dense layer, by whatever name."""
    return leaf.is_weight and jnp.ndim(leaf.value) == 2 and "bias" not in leaf.path[-1]


def with_adapters(params: Tree, kernels: Collection[str], rank: int, key: jax.Array) -> Tree:
    """Returns the weights with an adapter on each named kernel, whose product starts at zero."""

    def adapted(number: int, kernel: jax.Array) -> dict[str, jax.Array]:
        rows, columns = kernel.shape
        first = jax.random.normal(jax.random.fold_in(key, number), (rows, rank), kernel.dtype)
        factors = first * rows**-0.5, jnp.zeros((rank, columns), kernel.dtype)
        return {PRETRAINED: kernel, **dict(zip(FACTORS, factors, strict=True))}

    leaves = enumerate(leaves_of(params))
    values = [adapted(i, x.value) if x.name in kernels else x.value for i, x in leaves]
    return jax.tree.unflatten(jax.tree.structure(params), values)


def merged(params: Tree) -> Tree:
    """Returns the weights in their own shapes, with each adapter added to its kernel."""

    def is_adapted(node: Any) -> bool:
        return isinstance(node, Mapping) and set(node) == {PRETRAINED, *FACTORS}

    def merge(node: Any) -> Any:
        if not is_adapted(node):
            return node
        return node[PRETRAINED] + jnp.matmul(*(node[x] for x in FACTORS), precision="highest")

    return jax.tree.map(merge, params, is_leaf=is_adapted)


def merging(networks: Any) -> Any:
    """Returns the networks, made to take variables that have adapters."""

    def apply(inner: Apply, normalizer: Any, variables: Tree, *inputs: Any) -> Any:
        return inner(normalizer, merged(variables), *inputs)

    return with_applies(networks, apply)
