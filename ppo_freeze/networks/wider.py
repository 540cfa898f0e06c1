"""A base in an env whose observation has more entries than the base takes."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from brax.training.agents.ppo.networks import PPONetworks

from ppo_freeze.networks.policy import Apply, with_applies
from ppo_freeze.params.tree import Tree

HINT = "If the observation has only gained entries at its end, or a history, set `widen`"

# From an observation's key and a policy's smaller size to the entries that this policy knows, in
# rising order. The key is None for one array. A result of None means the first entries.
Columns = Callable[[str | None, int], Sequence[int] | None]

_asked: contextvars.ContextVar[Columns | None] = contextvars.ContextVar("widen", default=None)


@contextlib.contextmanager
def widening(columns: Columns | None) -> Iterator[None]:
    """Tells any base that is made meanwhile of `widen`, however deep in a user's factory."""
    token = _asked.set(columns)
    try:
        yield
    finally:
        _asked.reset(token)


def asked_columns() -> Columns | None:
    """Returns what `widening` was given, or None outside it."""
    return _asked.get()


def narrowed(shapes: Any, key: str, size: int) -> Any:
    """Returns the shapes with the flat array at `key` cut to `size`, or None if it isn't longer."""
    shape: Any = shapes.get(key) if isinstance(shapes, Mapping) else shapes
    if not (isinstance(shape, tuple) and len(shape) == 1 and shape[0] > size):
        return None
    return {**shapes, key: (size,)} if isinstance(shapes, Mapping) else (size,)


def taking_first(networks: PPONetworks, key: str, columns: Sequence[int]) -> PPONetworks:
    """Returns the networks, made to take the `columns` of `key` first and its others after them."""

    def apply(inner: Apply, normalizer: Tree, variables: Tree, obs: Tree, *state: Tree) -> Tree:
        others = np.delete(np.arange(obs[key].shape[-1]), columns)
        in_order = obs[key][..., np.argsort([*columns, *others])]
        return inner(normalizer, variables, {**obs, key: in_order}, *state)

    return with_applies(networks, apply)
