"""NumPy arrays of a scalar graph's node ids, and arithmetic on them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ppo_freeze.sim.fused.graph import DTYPES, FusionError, Graph, kind_of

Ids = np.ndarray
JaxprEqn = Any  # JAX's own type says too little of an operand to read its shape


def constants(graph: Graph, array: np.ndarray) -> Ids:
    """The ids of an array's values."""
    kind = kind_of(array.dtype)
    distinct, places = np.unique(array, return_inverse=True)
    ids = np.array([graph.const(value, kind) for value in distinct], np.int32)
    return ids[places].reshape(array.shape)


def is_constant(graph: Graph, ids: Ids) -> bool:
    return all(node in graph.values for node in ids.flat)


def values(graph: Graph, ids: Ids, what: str) -> np.ndarray:
    """The values of `ids`, for a use that only constants can have."""
    if not is_constant(graph, ids):
        raise FusionError(f"the step uses {what}, which kernels don't support")
    dtype = DTYPES[graph.nodes[ids.flat[0]].kind] if ids.size else np.int32
    return np.array([graph.values[node] for node in ids.flat], dtype).reshape(ids.shape)


def each(graph: Graph, op: str, *args: Ids | int, **options: Any) -> Ids:
    """`op`, element by element, with broadcasting."""
    arrays = np.broadcast_arrays(*args)
    rows = zip(*(array.ravel().tolist() for array in arrays), strict=True)
    ids = [graph.apply(op, *row, **options) for row in rows]
    return np.array(ids, np.int32).reshape(arrays[0].shape)


def reduce(graph: Graph, op: str, ids: Ids, axes: Sequence[int], start: int) -> Ids:
    """`start` is the node that `op` leaves its other argument alone with."""
    front = np.moveaxis(ids, tuple(axes), tuple(range(len(axes))))
    terms = [front[index] for index in np.ndindex(front.shape[: len(axes)])]
    empty = np.full(front.shape[len(axes) :], start)
    return functools.reduce(functools.partial(each, graph, op), terms or [empty])


def bind(eqn: JaxprEqn, *args: np.ndarray, **changes: Any) -> Any:
    """Lets JAX itself evaluate the equation's primitive, on values or on the ids that it moves."""
    return jax.tree.map(np.asarray, eqn.primitive.bind(*args, **{**eqn.params, **changes}))
