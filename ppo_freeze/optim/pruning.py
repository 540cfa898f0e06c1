"""Gradual magnitude pruning. It keeps no state: what is pruned is zero, and so stays smallest."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_freeze.params.tree import Leaf, Tree, by_module, count, keep, leaves_of


def is_kernel(leaf: Leaf) -> bool:
    return leaf.is_weight and leaf.path[-1] == "kernel"


def sparsity_at(step: int, final: float, steps: Sequence[int]) -> float:
    """Returns the sparsity, a cubic between two steps: it rises fastest while there are weights to
    spare.
    """
    return final * (1 - float(np.interp(step, steps, [1, 0])) ** 3)


def masks_of(params: Tree, names: Collection[str], sparsity: jax.Array) -> Tree:
    """Returns a mask for each named kernel, False at that share of its smallest entries; None
    elsewhere.
    """

    def mask(kernel: jax.Array) -> jax.Array:
        smallest_first = jnp.argsort(jnp.abs(kernel).ravel())
        kept = jnp.arange(kernel.size) >= sparsity * kernel.size
        return jnp.empty_like(kept).at[smallest_first].set(kept).reshape(kernel.shape)

    return jax.tree.map(mask, keep(params, names))


def masked(tree: Tree, masks: Tree) -> Tree:
    """Weights or gradients, with zeros where the masks are False. No masks change nothing."""

    def apply(mask: Any, x: Any) -> Any:
        return x if mask is None else jnp.where(mask, x, 0)

    return jax.tree.map(apply, masks, tree, is_leaf=lambda x: x is None)


def measure(params: Tree, names: Collection[str]) -> dict[str, jax.Array]:
    """Returns the share of zeros in the named kernels, by module."""
    modules = by_module(leaf for leaf in leaves_of(params) if leaf.name in names)
    return {f"sparsity/{module}": _zeros(x) / count(x) for module, x in modules.items()}


def _zeros(leaves: Iterable[Leaf]) -> Any:
    return sum(jnp.sum(leaf.value == 0) for leaf in leaves)
