"""NumPy arrays of a scalar graph's node ids, and arithmetic on them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ppo_freeze.sim.fused.graph import DTYPES, FusionError, ScalarGraph, kind_of

Ids = np.ndarray
JaxprEqn = Any  # JAX's own type says too little of an operand to read its shape
_RUN = 6  # terms of a long sum that are added up apart


def constants(graph: ScalarGraph, array: np.ndarray) -> Ids:
    """Returns the ids of an array's values."""
    kind = kind_of(array.dtype)
    distinct, places = np.unique(array, return_inverse=True)
    ids = np.array([graph.const(value, kind) for value in distinct], np.int32)
    return ids[places].reshape(array.shape)


def placeholders(graph: ScalarGraph, aval: Any) -> Ids:
    """Returns new inputs, in an array of this shape and type."""
    if is_key(aval):
        return as_keys(graph, placeholders(graph, as_words(aval)))
    kind = kind_of(aval.dtype)
    return np.array([graph.input(kind) for _ in range(aval.size)], np.int32).reshape(aval.shape)


def is_key(aval: Any) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)


def as_words(aval: Any) -> jax.ShapeDtypeStruct:
    """Returns the shape and type in which an array enters or leaves a kernel: 32-bit words."""
    if not is_key(aval):
        return jax.ShapeDtypeStruct(aval.shape, np.int32 if aval.dtype == bool else aval.dtype)
    if str(aval.dtype) != "key<fry>":
        raise FusionError(f"the step's random keys are {aval.dtype}, not threefry's")
    return jax.ShapeDtypeStruct((*aval.shape, 2), np.uint32)


def as_keys(graph: ScalarGraph, halves: Ids) -> Ids:
    """Does `jax.random.wrap_key_data` on ids."""
    keys = [graph.key(*pair) for pair in halves.reshape(-1, 2).tolist()]
    return np.array(keys, np.int32).reshape(halves.shape[:-1])


def as_halves(graph: ScalarGraph, keys: Ids) -> Ids:
    """Does `jax.random.key_data` on ids."""
    return np.array([graph.nodes[key].args for key in keys.flat], np.int32).reshape(*keys.shape, 2)


def is_constant(graph: ScalarGraph, ids: Ids) -> bool:
    return all(node in graph.values for node in ids.flat)


def values(graph: ScalarGraph, ids: Ids, what: str) -> np.ndarray:
    """Returns the values of `ids`, for a use that only constants can have."""
    if not is_constant(graph, ids):
        raise FusionError(f"the step uses {what}, which kernels don't support")
    dtype = DTYPES[graph.nodes[ids.flat[0]].kind] if ids.size else np.int32
    return np.array([graph.values[node] for node in ids.flat], dtype).reshape(ids.shape)


def each(graph: ScalarGraph, op: str, *args: Ids | int, **options: Any) -> Ids:
    """Applies `op` element by element, with broadcasting."""
    arrays = np.broadcast_arrays(*args)
    rows = zip(*(array.ravel().tolist() for array in arrays), strict=True)
    ids = [graph.apply(op, *row, **options) for row in rows]
    return np.array(ids, np.int32).reshape(arrays[0].shape)


def reduce(graph: ScalarGraph, op: str, ids: Ids, axes: Sequence[int], start: int) -> Ids:
    """Folds `op` along `axes`. `start` is the result for no elements."""
    front = np.moveaxis(ids, tuple(axes), tuple(range(len(axes))))
    terms = [front[index] for index in np.ndindex(front.shape[: len(axes)])]
    empty = np.full(front.shape[len(axes) :], start)
    combine = functools.partial(each, graph, op)
    if graph.reorders and len(terms) >= 4 * _RUN:
        # Short runs don't wait for each other, as the links of one long chain do.
        runs = (terms[first : first + _RUN] for first in range(0, len(terms), _RUN))
        terms = [functools.reduce(combine, run) for run in runs]
    return functools.reduce(combine, terms or [empty])


def bind(eqn: JaxprEqn, *args: np.ndarray) -> Any:
    """Lets JAX itself evaluate the equation's primitive, on values or on the ids that it moves."""
    with jax.ensure_compile_time_eval():  # the env may be being traced
        return jax.tree.map(np.asarray, eqn.primitive.bind(*args, **eqn.params))
