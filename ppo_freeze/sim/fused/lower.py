"""From a jaxpr to a scalar graph.

Every array becomes a NumPy array of node ids. Arithmetic adds nodes; slicing, gathering and
concatenating only rearrange ids, and leave nothing in the kernel.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from ppo_freeze.sim.fused import control, indexing, linalg
from ppo_freeze.sim.fused.arrays import Ids, JaxprEqn, bind, constants, each, reduce, values
from ppo_freeze.sim.fused.graph import OPERATIONS, FusionError, Graph, kind_of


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
        try:
            results = _lower_equation(graph, eqn, [read(var) for var in eqn.invars])
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:  # XLA can do it
            raise FusionError(f"this use of `{eqn.primitive.name}` has no rule: {error}") from error
        results = results if eqn.primitive.multiple_results else [results]
        for var, ids in zip(eqn.outvars, results, strict=True):
            known[var] = np.asarray(ids, np.int32).reshape(var.aval.shape)
    return [read(var) for var in jaxpr.outvars]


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
        args = [each(graph, "convert", ids, kind=kind) for ids in args]
    if name in OPERATIONS:
        return each(graph, name, *args)
    if name in _RULES:
        return _RULES[name](graph, eqn, *args)
    if name in control.RULES:
        return control.RULES[name](functools.partial(lower, graph), graph, eqn, *args)
    results = bind(eqn, *(values(graph, ids, f"`{name}`") for ids in args))
    return jax.tree.map(functools.partial(constants, graph), results)


def _reduction(graph: Graph, eqn: JaxprEqn, x: Ids) -> Ids:
    op, start = _REDUCTIONS[eqn.primitive.name]
    neutral = graph.const(start, kind_of(eqn.outvars[0].aval.dtype))
    return reduce(graph, op, x, eqn.params["axes"], neutral)


def _cumsum(graph: Graph, eqn: JaxprEqn, x: Ids) -> Ids:
    axis, order = eqn.params["axis"], -1 if eqn.params["reverse"] else 1
    terms = np.moveaxis(x, axis, 0)[::order]
    sums = list(itertools.accumulate(terms, functools.partial(each, graph, "add")))
    return np.stack(sums[::order], axis)


def _platform_index(graph: Graph, eqn: JaxprEqn) -> int:
    """The branches mean the same on every platform, so take the default one."""
    platforms = eqn.params["platforms"]
    return graph.const(platforms.index(None) if None in platforms else 0, "int")


def _integer_pow(graph: Graph, eqn: JaxprEqn, x: Ids) -> Ids:
    one = constants(graph, np.ones(x.shape, eqn.outvars[0].aval.dtype))
    exponent = eqn.params["y"]
    power = functools.reduce(functools.partial(each, graph, "mul"), [x] * abs(exponent), one)
    return power if exponent >= 0 else each(graph, "div", one, power)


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
_REDUCTIONS = {  # JAX refuses the least or the greatest of nothing, so those need no start
    "reduce_sum": ("add", 0),
    "reduce_prod": ("mul", 1),
    "reduce_min": ("min", 0),
    "reduce_max": ("max", 0),
    "reduce_and": ("and", -1),
    "reduce_or": ("or", 0),
}
_RULES: dict[str, Callable[..., Any]] = {
    **indexing.RULES,
    **linalg.RULES,
    **dict.fromkeys(_REDUCTIONS, _reduction),
    "cumsum": _cumsum,
    "select_n": control.select_n,
    "platform_index": _platform_index,
    "integer_pow": _integer_pow,
    "pad": lambda graph, eqn, x, fill: bind(eqn, x, fill),
    "gt": lambda graph, eqn, a, b: each(graph, "lt", b, a),
    "ge": lambda graph, eqn, a, b: each(graph, "le", b, a),
    "square": lambda graph, eqn, x: each(graph, "mul", x, x),
    "clamp": lambda graph, eqn, low, x, high: each(graph, "min", each(graph, "max", x, low), high),
    "convert_element_type": lambda graph, eqn, x: each(
        graph, "convert", x, kind=kind_of(eqn.params["new_dtype"])
    ),
}
