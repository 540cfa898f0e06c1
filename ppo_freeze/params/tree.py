"""The names of a tree's leaves, and splitting the tree by them."""

import dataclasses
import sys
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Tree = Any

CONSTANTS = "constants"  # a collection that is saved with the weights and seen by no optimizer
BASE_MODULES = ("Encoder_0", "BCModel_0")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PPONetworkParams:
    """The variables of the policy and of the critic, as one pytree."""

    policy: Any
    value: Any

    def replace(self, **changes: Any) -> "PPONetworkParams":
        """Returns a copy with `policy` or `value` replaced."""
        return dataclasses.replace(self, **changes)


class Leaf(NamedTuple):
    """One array of a tree, and where it is."""

    path: tuple[str, ...]  # without flax's collection: ("policy", "Encoder_0", "Dense_0", "bias")
    collection: str
    module_depth: int  # how much of the path names the top-level module
    value: Any
    is_state: bool = False  # whether it is in an nnx variable other than a `Param`

    @property
    def name(self) -> str:
        path = "/".join(self.path)
        return path if self.collection == "params" else f"{path} ({self.collection})"

    @property
    def module(self) -> str:
        return "/".join(self.path[: self.module_depth])

    @property
    def is_weight(self) -> bool:
        """Whether an optimizer may see it. Statistics, random keys and integers never train."""
        if self.collection != "params" or self.is_state or is_key(self.value):
            return False
        return jnp.issubdtype(jnp.result_type(self.value), jnp.inexact)


def leaves_of(tree: Tree) -> list[Leaf]:
    """Returns the tree's leaves, in JAX's order.

    A dict with a `params` key is taken for flax variables.
    """
    flat = []
    for path, value in jax.tree.leaves_with_path(tree):
        keys = tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
        flat.append((keys, value))
    owners = {keys[: keys.index("params")] for keys, _ in flat if "params" in keys[:-1]}
    leaves = []
    for (keys, value), is_state in zip(flat, _nnx_state(tree), strict=True):
        depth = next((d for d in range(len(keys) - 1) if keys[:d] in owners), None)
        if depth is None:
            module_depth = 2 if isinstance(tree, PPONetworkParams) else 1
            leaves.append(Leaf(keys, "params", module_depth, value, is_state))
        else:
            without_collection = keys[:depth] + keys[depth + 1 :]
            leaves.append(Leaf(without_collection, keys[depth], depth + 1, value, is_state))
    return leaves


def _nnx_state(tree: Tree) -> list[bool]:
    """Returns for each leaf whether it is in an nnx variable other than a `Param`."""
    nnx = sys.modules.get("flax.nnx")  # slow to import, and loaded if the tree holds any

    def is_state(node: Any) -> bool:
        return (
            nnx is not None and isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)
        )

    nodes = jax.tree.leaves(tree, is_leaf=is_state)
    return [is_state(node) for node in nodes for _ in jax.tree.leaves(node)]


def weights_of(tree: Tree) -> list[Leaf]:
    return [leaf for leaf in leaves_of(tree) if leaf.is_weight]


def leaves_of_network(params: PPONetworkParams, root: str) -> list[Leaf]:
    """Returns the leaves of "policy" or of "value", with the names that they have in `params`."""
    return [leaf for leaf in leaves_of(params) if leaf.path[0] == root]


def by_module(leaves: Iterable[Leaf]) -> dict[str, list[Leaf]]:
    modules: dict[str, list[Leaf]] = {}
    for leaf in leaves:
        modules.setdefault(leaf.module, []).append(leaf)
    return modules


def count(leaves: Iterable[Leaf]) -> int:
    """Returns how many numbers the leaves hold."""
    return sum(int(np.size(leaf.value)) for leaf in leaves)


def keep(tree: Tree, names: Collection[str]) -> Tree:
    """Returns the tree with None in place of each leaf that isn't named. Every key stays."""
    kept = [leaf.value if leaf.name in names else None for leaf in leaves_of(tree)]
    return jax.tree.unflatten(jax.tree.structure(tree), kept)


def merge(part: Tree, whole: Tree) -> Tree:
    """Returns `whole`, with the leaves that `part` has taken from there. It undoes `keep`."""
    return jax.tree.map(
        lambda new, old: old if new is None else new, part, whole, is_leaf=lambda x: x is None
    )


def movement(before: Tree, after: Tree) -> dict[str, float]:
    """Returns the Euclidean distance between each module's weights in two trees."""
    distances: dict[str, float] = {}
    for old, new in zip(weights_of(before), weights_of(after), strict=True):
        step = np.linalg.norm(np.asarray(new.value, float) - np.asarray(old.value, float))
        distances[old.module] = float(np.hypot(distances.get(old.module, 0), step))
    return distances


def path_name(path: jax.tree_util.KeyPath) -> str:
    """Returns a leaf's whole path, in any tree."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_key(x: Any) -> bool:
    """Returns whether it is, or is the shape of, an array of typed random keys."""
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def to_numpy(x: Any) -> np.ndarray:
    """Returns a copy of an array on the host. Of a typed random key, it returns the bits."""
    return np.array(jax.random.key_data(x) if is_key(x) else x)


def typed_like(x: Any, like: Any) -> Any:
    """Returns `x`, made a typed random key again if `like` is one. It undoes `to_numpy`."""
    if is_key(x) or not is_key(like):
        return x
    return jax.random.wrap_key_data(x, dtype=like.dtype)
