"""From a jaxpr to a scalar graph.

Every array becomes a NumPy array of node ids. Arithmetic adds nodes; slicing, gathering and
concatenating only rearrange ids, and leave nothing in the kernel.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from ppo_freeze.sim.fused import control, indexing, integers, linalg
from ppo_freeze.sim.fused.arrays import (
    Ids,
    JaxprEqn,
    bind,
    constants,
    each,
    placeholders,
    reduce,
    values,
)
from ppo_freeze.sim.fused.graph import OPERATIONS, FusionError, ScalarGraph, kind_of
from ppo_freeze.sim.fused.opaque import engine_p


class Scope:
    """The ids of one jaxpr's variables, which `run` fills in an equation at a time.

    In a `trial`, the engine's functions are left out, and give new inputs.
    """

    def __init__(self, graph: ScalarGraph, consts: Mapping[Any, Any], trial: bool = False) -> None:
        self.graph, self._consts, self._trial = graph, consts, trial
        self.known: dict[Any, Ids] = {}

    def read(self, var: Any) -> Ids:
        """Returns a variable's nodes.

        One that is neither computed nor constant becomes an input.
        """
        if isinstance(var, Literal):
            return constants(self.graph, np.asarray(var.val, var.aval.dtype))  # type: ignore[attr-defined]
        if var in self.known:
            return self.known[var]
        if var in self._consts:
            ids = constants(self.graph, np.asarray(self._consts[var], var.aval.dtype))
        else:
            ids = placeholders(self.graph, var.aval)
        return self.known.setdefault(var, ids)

    def run(self, eqn: JaxprEqn) -> None:
        """Adds the equation's operations to the graph."""
        try:
            results = self._results(eqn, [self.read(var) for var in eqn.invars])
            results = results if eqn.primitive.multiple_results else [results]
            for var, ids in zip(eqn.outvars, results, strict=True):
                self.known[var] = np.asarray(ids, np.int32).reshape(var.aval.shape)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:  # XLA can do it
            raise FusionError(f"this use of `{eqn.primitive.name}` has no rule: {error}") from error

    def _call(self, closed: Any, args: Sequence[Ids]) -> list[Ids]:
        jaxpr = closed.jaxpr
        consts = dict(zip(jaxpr.constvars, closed.consts, strict=True))
        inner = Scope(self.graph, consts, self._trial)
        inner.known.update(zip(jaxpr.invars, map(np.asarray, args), strict=True))
        for eqn in _live_equations(jaxpr):
            inner.run(eqn)
        return [inner.read(var) for var in jaxpr.outvars]

    def _results(self, eqn: JaxprEqn, args: list[Ids]) -> Any:
        graph, name = self.graph, eqn.primitive.name
        if eqn.primitive is engine_p and self._trial:
            return [placeholders(graph, var.aval) for var in eqn.outvars]
        if eqn.primitive is engine_p:
            graph.reorders = True  # never in the env's own code, which may count on its order
            results = self._call(eqn.params["call"].jaxpr(eqn.invars), args)
            graph.reorders = False
            return results
        if name in _MOVES:
            return _MOVES[name](*args, **eqn.params)
        if name in ("dot_general", "pow"):  # the two whose operands may be of different types
            kind = kind_of(eqn.outvars[0].aval.dtype)
            args = [each(graph, "convert", ids, kind=kind) for ids in args]
        if name in _RULES:
            return _RULES[name](graph, eqn, *args)
        if name in OPERATIONS:
            return each(graph, name, *args)
        if name in _TRACING_RULES:
            return _TRACING_RULES[name](self._call, graph, eqn, *args)
        results = bind(eqn, *(values(graph, ids, f"`{name}`") for ids in args))
        return jax.tree.map(functools.partial(constants, graph), results)


def _live_equations(jaxpr: Any) -> list[JaxprEqn]:
    needed = {id(var) for var in jaxpr.outvars}
    live = []
    for eqn in reversed(jaxpr.eqns):
        if any(id(var) in needed for var in eqn.outvars):
            needed.update(id(var) for var in eqn.invars)
            live.append(eqn)
    return live[::-1]


def _reduction(graph: ScalarGraph, eqn: JaxprEqn, x: Ids) -> Ids:
    op, start = _REDUCTIONS[eqn.primitive.name]
    neutral = graph.const(start, kind_of(eqn.outvars[0].aval.dtype))
    return reduce(graph, op, x, eqn.params["axes"], neutral)


def _cumsum(graph: ScalarGraph, eqn: JaxprEqn, x: Ids) -> Ids:
    axis, order = eqn.params["axis"], -1 if eqn.params["reverse"] else 1
    terms = np.moveaxis(x, axis, 0)[::order]
    sums = list(itertools.accumulate(terms, functools.partial(each, graph, "add")))
    return np.stack(sums[::order], axis)


def _platform_index(graph: ScalarGraph, eqn: JaxprEqn) -> int:
    """Takes the default branch, since all mean the same on every platform."""
    platforms = eqn.params["platforms"]
    return graph.const(platforms.index(None) if None in platforms else 0, "int")


def _integer_pow(graph: ScalarGraph, eqn: JaxprEqn, x: Ids) -> Ids:
    one = constants(graph, np.ones(x.shape, eqn.outvars[0].aval.dtype))
    exponent = eqn.params["y"]
    power = functools.reduce(functools.partial(each, graph, "mul"), [x] * abs(exponent), one)
    return power if exponent >= 0 else each(graph, "div", one, power)


def _round(graph: ScalarGraph, eqn: JaxprEqn, x: Ids) -> Ids:
    if eqn.params["rounding_method"] != jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        raise FusionError("the step rounds halves away from zero")
    return each(graph, "rint", x)


def _iota(graph: ScalarGraph, eqn: JaxprEqn) -> Ids:
    counts = np.indices(eqn.params["shape"], eqn.params["dtype"])
    return constants(graph, counts[eqn.params["dimension"]])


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
    **integers.RULES,
    **linalg.RULES,
    **dict.fromkeys(_REDUCTIONS, _reduction),
    "cumsum": _cumsum,
    "iota": _iota,
    "round": _round,
    "select_n": control.select_n,
    "platform_index": _platform_index,
    "integer_pow": _integer_pow,
    "pad": lambda graph, eqn, x, fill: bind(eqn, x, fill),
    "add_any": lambda graph, eqn, a, b: each(graph, "add", a, b),
    "gt": lambda graph, eqn, a, b: each(graph, "lt", b, a),
    "ge": lambda graph, eqn, a, b: each(graph, "le", b, a),
    "square": lambda graph, eqn, x: each(graph, "mul", x, x),
    "clamp": lambda graph, eqn, low, x, high: each(graph, "min", each(graph, "max", x, low), high),
    "convert_element_type": lambda graph, eqn, x: each(
        graph, "convert", x, kind=kind_of(eqn.params["new_dtype"])
    ),
}
_TRACING_RULES: dict[str, Callable[..., Any]] = {**control.RULES, **integers.TRACING_RULES}
