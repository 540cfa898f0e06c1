"""From a jaxpr to a scalar graph.

Every array becomes a NumPy array of node ids. Arithmetic adds nodes; slicing, gathering and
concatenating only rearrange ids, and leave nothing in the kernel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from ppo_freeze.sim.fused.graph import DTYPES, OPERATIONS, FusionError, Graph, kind_of

Ids = np.ndarray
JaxprEqn = Any  # JAX's own type says too little of an operand to read its shape


def lower(graph: Graph, closed: Any, args: Sequence[Ids]) -> list[Ids]:
    """Adds a closed jaxpr's operations on `args` to `graph`, and returns its outputs."""
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.invars, args, strict=True))
    consts = dict(zip(jaxpr.constvars, closed.consts, strict=True))

    def read(var: Any) -> Ids:
        dtype = var.aval.dtype
        if isinstance(var, Literal):
            return constants(graph, np.asarray(var.val, dtype))
        if var not in known:
            known[var] = constants(graph, np.asarray(consts[var], dtype))
        return known[var]

    for eqn in _live_equations(jaxpr):
        results = _lower_equation(graph, eqn, [read(var) for var in eqn.invars])
        results = results if eqn.primitive.multiple_results else [results]
        for var, ids in zip(eqn.outvars, results, strict=True):
            known[var] = np.asarray(ids, np.int32).reshape(var.aval.shape)
    return [read(var) for var in jaxpr.outvars]


def constants(graph: Graph, array: np.ndarray) -> Ids:
    """The ids of an array's values."""
    kind = kind_of(array.dtype)
    values, places = np.unique(array, return_inverse=True)
    ids = np.array([graph.const(value, kind) for value in values], np.int32)
    return ids[places].reshape(array.shape)


def _live_equations(jaxpr: Any) -> list[JaxprEqn]:
    needed = {id(var) for var in jaxpr.outvars}
    live = []
    for eqn in reversed(jaxpr.eqns):
        if any(id(var) in needed for var in eqn.outvars):
            needed.update(id(var) for var in eqn.invars)
            live.append(eqn)
    return live[::-1]


def _lower_equation(graph: Graph, eqn: JaxprEqn, args: list[Ids]) -> Any:
    name = eqn.primitive.name
    if name in _MOVES:
        return _MOVES[name](*args, **eqn.params)
    if name in ("dot_general", "pow"):  # the two whose operands may be of different types
        kind = kind_of(eqn.outvars[0].aval.dtype)
        args = [_each(graph, "convert", ids, kind=kind) for ids in args]
    if name in OPERATIONS:
        return _each(graph, name, *args)
    if name in _RULES:
        return _RULES[name](graph, eqn, *args)
    if name in _REDUCTIONS and args[0].size:
        return _reduce(graph, _REDUCTIONS[name], args[0], eqn.params["axes"])
    if name in _CALLS:
        return lower(graph, eqn.params[_CALLS[name]], args)
    results = _bind(eqn, *(_values(graph, ids, f"`{name}`") for ids in args))
    return jax.tree.map(functools.partial(constants, graph), results)


def _bind(eqn: JaxprEqn, *args: np.ndarray, **changes: Any) -> Any:
    """Lets JAX itself evaluate the equation's primitive."""
    return jax.tree.map(np.asarray, eqn.primitive.bind(*args, **{**eqn.params, **changes}))


def _values(graph: Graph, ids: Ids, what: str) -> np.ndarray:
    """The values of `ids`, for a use that only constants can have."""
    if not all(node in graph.values for node in ids.flat):
        raise FusionError(f"the step uses {what}, which kernels don't support")
    dtype = DTYPES[graph.nodes[ids.flat[0]].kind] if ids.size else np.int32
    return np.array([graph.values[node] for node in ids.flat], dtype).reshape(ids.shape)


def _each(graph: Graph, op: str, *args: Ids, **options: Any) -> Ids:
    arrays = np.broadcast_arrays(*args)
    rows = zip(*(array.ravel().tolist() for array in arrays), strict=True)
    ids = [graph.apply(op, *row, **options) for row in rows]
    return np.array(ids, np.int32).reshape(arrays[0].shape)


def _reduce(graph: Graph, op: str, ids: Ids, axes: Sequence[int]) -> Ids:
    front = np.moveaxis(ids, tuple(axes), tuple(range(len(axes))))
    terms = [front[index] for index in np.ndindex(front.shape[: len(axes)])]
    return functools.reduce(functools.partial(_each, graph, op), terms)


def _dot_general(graph: Graph, eqn: JaxprEqn, lhs: Ids, rhs: Ids) -> Ids:
    contracted, batch = eqn.params["dimension_numbers"]

    def arrange(ids: Ids, side: int) -> Ids:  # [batch, free, contracted]
        free = [axis for axis in range(ids.ndim) if axis not in (*batch[side], *contracted[side])]
        groups = (batch[side], free, contracted[side])
        sizes = [int(np.prod([ids.shape[axis] for axis in group])) for group in groups]
        return ids.transpose([axis for group in groups for axis in group]).reshape(sizes)

    products = _each(graph, "mul", arrange(lhs, 0)[:, :, None], arrange(rhs, 1)[:, None])
    return _reduce(graph, "add", products, [3])


def _gather(graph: Graph, eqn: JaxprEqn, operand: Ids, indices: Ids) -> Ids:
    fill = constants(graph, np.asarray(eqn.params["fill_value"] or 0, eqn.outvars[0].aval.dtype))
    return _bind(eqn, operand, _values(graph, indices, "run-time indices"), fill_value=int(fill))


def _dynamic_slice(graph: Graph, eqn: JaxprEqn, operand: Ids, *starts: Ids) -> Ids:
    return _bind(eqn, operand, *(_values(graph, start, "run-time indices") for start in starts))


def _scatter(graph: Graph, eqn: JaxprEqn, operand: Ids, indices: Ids, updates: Ids) -> Ids:
    # Gathering the operand's positions with the same indices tells where each update lands.
    numbers = eqn.params["dimension_numbers"]
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    targets = jax.lax.gather(
        np.arange(operand.size, dtype=np.int32).reshape(operand.shape),
        _values(graph, indices, "run-time indices"),
        jax.lax.GatherDimensionNumbers(*numbers),
        [1 if axis in dropped else next(window) for axis in range(operand.ndim)],
        mode="clip" if eqn.params["mode"] == jax.lax.GatherScatterMode.CLIP else "fill",
        fill_value=-1,
    )
    result = operand.ravel().tolist()
    adds = eqn.primitive.name == "scatter-add"
    for target, update in zip(np.ravel(targets).tolist(), updates.ravel().tolist(), strict=True):
        if target >= 0:
            result[target] = graph.apply("add", result[target], update) if adds else update
    return np.array(result)


def _select_n(graph: Graph, eqn: JaxprEqn, which: Ids, *cases: Ids) -> Ids:
    result = cases[0]
    for number, case in enumerate(cases[1:], start=1):
        chosen = which
        if eqn.invars[0].aval.dtype != bool:
            chosen = _each(graph, "eq", which, constants(graph, np.asarray(number, np.int32)))
        result = _each(graph, "select", chosen, case, result)
    return result


def _cond(graph: Graph, eqn: JaxprEqn, which: Ids, *args: Ids) -> list[Ids]:
    branches = eqn.params["branches"]
    if int(which) in graph.values:
        return lower(graph, branches[int(graph.values[int(which)])], args)
    outcomes = zip(*(lower(graph, branch, args) for branch in branches), strict=True)
    return [_select_n(graph, eqn, which, *cases) for cases in outcomes]


def _platform_index(graph: Graph, eqn: JaxprEqn) -> int:
    """The branches mean the same on every platform, so take the default one."""
    platforms = eqn.params["platforms"]
    return graph.const(platforms.index(None) if None in platforms else 0, "int")


def _integer_pow(graph: Graph, eqn: JaxprEqn, x: Ids) -> Ids:
    one = constants(graph, np.ones(x.shape, eqn.outvars[0].aval.dtype))
    exponent = eqn.params["y"]
    power = functools.reduce(functools.partial(_each, graph, "mul"), [x] * abs(exponent), one)
    return power if exponent >= 0 else _each(graph, "div", one, power)


def _broadcast_in_dim(x: Ids, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Ids:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x: Ids, *, start_indices: Any, limit_indices: Any, strides: Any) -> Ids:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


# `lower` gives each result its final shape, so a reshape has nothing left to do.
_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "slice": _slice,
    "squeeze": lambda x, **_: x,
    "reshape": lambda x, dimensions, **_: x if dimensions is None else x.transpose(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "tile": lambda x, reps: np.tile(x, reps),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "copy": lambda x: x,
    "stop_gradient": lambda x: x,
    "device_put": lambda *xs, **_: xs,
}
_RULES: dict[str, Callable[..., Any]] = {
    "dot_general": _dot_general,
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "scatter": _scatter,
    "scatter-add": _scatter,
    "select_n": _select_n,
    "cond": _cond,
    "platform_index": _platform_index,
    "integer_pow": _integer_pow,
    "pad": lambda graph, eqn, x, fill: _bind(eqn, x, fill),
    "gt": lambda graph, eqn, a, b: _each(graph, "lt", b, a),
    "ge": lambda graph, eqn, a, b: _each(graph, "le", b, a),
    "square": lambda graph, eqn, x: _each(graph, "mul", x, x),
    "clamp": lambda graph, eqn, low, x, high: _each(
        graph, "min", _each(graph, "max", x, low), high
    ),
    "convert_element_type": lambda graph, eqn, x: _each(
        graph, "convert", x, kind=kind_of(eqn.params["new_dtype"])
    ),
}
_REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    "reduce_min": "min",
    "reduce_max": "max",
    "reduce_and": "and",
    "reduce_or": "or",
}
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
