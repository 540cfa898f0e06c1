"""Copying saved leaves into a tree, by path."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from ppo_freeze.errors import UsageError
from ppo_freeze.params.select import components, find, no_such_module, outline
from ppo_freeze.params.tree import Leaf, Tree, is_key, leaves_of, typed_like

Fit = Callable[[np.ndarray, Leaf], np.ndarray]  # gives a saved array the shape of its target


class Loaded(NamedTuple):
    tree: Tree
    names: frozenset[str]  # the leaves of `tree` that came from the source
    unused: frozenset[str]  # the leaves of the source that went nowhere
    resized: frozenset[str]  # those of `names` that were given another shape


def load_into(
    tree: Tree, source: Tree, modules: Mapping[str, str] | None = None, fit: Fit | None = None
) -> Loaded:
    """Returns `tree`, with each leaf that `source` has at the same path taken from there.

    With `modules`, a map from names in the source to names in `tree`, only those are copied.
    """
    saved = leaves_of(source)
    targets = {leaf.name: leaf for leaf in leaves_of(tree)}
    values, used, resized = {}, set(), set()
    for old, new in (modules or {"*": "*"}).items():
        found = False
        moves = []  # each saved leaf that has a place in the tree, and the leaf in that place
        for leaf in saved:
            if where := find(old, leaf):
                found = True
                moved = leaf if new == old else _renamed(leaf, where, new)
                if moved.name in targets:
                    moves.append((leaf, targets[moved.name]))
        if not found:
            raise UsageError(f"in the checkpoint, {no_such_module(old, source)}")
        if not moves:
            what = f"{old!r} matches" if modules else "its weights match"
            renamed = "" if new == old else f" as {new!r}"
            raise UsageError(
                f"{what} nothing in the network{renamed}. "
                f"PATH:Old=New renames a module.\nThe checkpoint has\n{outline(source)}\n"
                f"and the network has\n{outline(tree)}"
            )
        for leaf, target in moves:
            if fit and not is_key(target.value) and np.shape(leaf.value) != np.shape(target.value):
                leaf = leaf._replace(value=fit(np.asarray(leaf.value), target))
                resized.add(target.name)
            values[target.name] = _fitted(leaf, target)
            used.add(leaf.name)
    leaves = [values.get(name, leaf.value) for name, leaf in targets.items()]
    unused = frozenset(leaf.name for leaf in saved) - used
    tree = jax.tree.unflatten(jax.tree.structure(tree), leaves)
    return Loaded(tree, frozenset(values), unused, frozenset(resized))


def _renamed(leaf: Leaf, where: slice, name: str) -> Leaf:
    parts = components(name)
    rooted = parts[:1] in (["policy"], ["value"])
    parent = () if rooted else leaf.path[: max(where.start, 1)]
    return leaf._replace(path=(*parent, *parts, *leaf.path[where.stop :]))


def _fitted(saved: Leaf, target: Leaf) -> np.ndarray | jax.Array:
    if is_key(target.value):
        return typed_like(saved.value, target.value)
    if np.shape(saved.value) != np.shape(target.value):
        raise UsageError(
            f"{target.name} has shape {np.shape(target.value)} in the network, "
            f"but {np.shape(saved.value)} in the checkpoint"
        )
    return np.asarray(saved.value, jax.numpy.result_type(target.value))
