"""The arrangements of one tree of weights that people write optimizer labels against."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import flax.core
import jax
import numpy as np

from ppo_freeze.params.tree import PPONetworkParams, Tree


class View(NamedTuple):
    """Some of a tree's leaves in another arrangement."""

    name: str
    positions: Tree  # that arrangement, with each leaf's position in the original tree
    blanks: tuple[Any, ...] = ()  # by position, what is shown in place of None

    def show(self, leaves: list[Any]) -> Tree:
        if self.blanks:
            leaves = [self.blanks[i] if x is None else x for i, x in enumerate(leaves)]
        return jax.tree.map(leaves.__getitem__, self.positions)

    def with_blanks(self, tree: Tree) -> "View":
        """Returns a view that shows an empty array of the leaf's rank in place of None."""
        shapes = [(0, *np.shape(x)[1:]) for x in jax.tree.leaves(tree)]
        return self._replace(blanks=tuple(np.zeros(shape, np.float32) for shape in shapes))

    def put_back(self, shown: Tree, leaves: list[Any]) -> list[Any]:
        """Returns `leaves`, with those that the view covers taken from `shown`."""
        changed: dict[int, Any] = {}
        jax.tree.map(changed.__setitem__, self.positions, shown)
        return [changed.get(position, leaf) for position, leaf in enumerate(leaves)]


def views_of(tree: Tree) -> Iterator[View]:
    """Returns every view, beginning with the tree as it is.

    Those of one name differ only in containers.
    """
    leaves, structure = jax.tree.flatten(tree)
    positions = jax.tree.unflatten(structure, range(len(leaves)))
    if not isinstance(tree, PPONetworkParams):
        yield from itertools.starmap(View, _forms(positions))
        return
    yield View("networks", positions)

    from brax.training.agents.ppo.losses import PPONetworkParams as BraxParams

    pairs = list(itertools.product(_forms(positions.policy), _forms(positions.value)))
    for name, container in [
        ("networks", PPONetworkParams),
        ("networks", BraxParams),
        ("dict", dict),
        ("dict", flax.core.FrozenDict),
    ]:
        for (_, policy), (_, value) in pairs:
            yield View(name, container(policy=policy, value=value))
    yield from itertools.starmap(View, _forms(positions.policy))


def _forms(variables: Tree) -> list[tuple[str, Tree]]:
    """Returns one network's variables: whole, only `params`, and bare; as given, as dicts, and
    frozen.
    """
    forms = [("variables", variables)]
    if not isinstance(variables, Mapping):
        return forms
    plain: Any = flax.core.unfreeze(dict(variables))
    forms += [("variables", plain)]
    if isinstance(plain.get("params"), Mapping):
        forms += [("variables", {"params": plain["params"]}), ("modules", plain["params"])]
        forms += [("variables", {"params": flax.core.freeze(plain["params"])})]
    else:
        forms += [("variables", {"params": plain})]
    forms += [(name, flax.core.freeze(form)) for name, form in forms]
    distinct = {jax.tree.structure(form): (name, form) for name, form in forms}
    return list(distinct.values())
