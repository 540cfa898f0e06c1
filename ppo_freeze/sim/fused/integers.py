"""Rules for integer arithmetic, and for the random numbers that are made of it.

A kernel draws the same numbers from a key as XLA does, bit for bit.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ppo_freeze.sim.fused.arrays import (
    Ids,
    JaxprEqn,
    as_halves,
    as_keys,
    as_words,
    each,
    is_key,
    values,
)
from ppo_freeze.sim.fused.control import Lower
from ppo_freeze.sim.fused.graph import FusionError, ScalarGraph, kind_of


def _divide(graph: ScalarGraph, eqn: JaxprEqn, a: Ids, b: Ids) -> Ids:
    """Divides as XLA does, which defines the two cases that would crash a processor: by 0, and by
    -1.
    """
    op, kind = eqn.primitive.name, kind_of(eqn.outvars[0].aval.dtype)
    if kind == "float":
        return each(graph, op, a, b)
    zero, one, all_ones = (graph.const(x, kind) for x in (0, 1, -1))
    cases = {zero: all_ones if op == "div" else a}
    if kind == "int":
        cases[all_ones] = each(graph, "neg", a) if op == "div" else zero
    safe = b
    for divisor in cases:
        safe = each(graph, "select", each(graph, "eq", b, divisor), one, safe)
    result = each(graph, op, a, safe)
    for divisor, value in cases.items():
        result = each(graph, "select", each(graph, "eq", b, divisor), value, result)
    return result


def _shift(graph: ScalarGraph, eqn: JaxprEqn, x: Ids, by: Ids) -> Ids:
    op = "shl" if eqn.primitive.name == "shift_left" else "shr"
    within = values(graph, by, "a shift by a run-time count").astype(np.uint32) < 32
    shifted = each(graph, op, *(each(graph, "convert", ids, kind="uint") for ids in (x, by)))
    shifted = np.where(within, shifted, graph.const(0, "uint"))
    return each(graph, "convert", shifted, kind=kind_of(eqn.outvars[0].aval.dtype))


def _bitcast(graph: ScalarGraph, eqn: JaxprEqn, x: Ids) -> Ids:
    old, new = kind_of(eqn.invars[0].aval.dtype), kind_of(eqn.params["new_dtype"])
    if old == "float":
        raise FusionError("the step reads the bits of a float")
    return each(graph, "bits_as_float" if new == "float" else "convert", x, kind=new)


def _threefry(graph: ScalarGraph, eqn: JaxprEqn, *args: Ids) -> list[Ids]:
    rows = np.stack(np.broadcast_arrays(*args), -1).reshape(-1, len(args)).tolist()
    pairs = [graph.call("routine", row, "threefry", ["uint"] * 2) for row in rows]
    return list(np.reshape(pairs, (-1, 2)).T)


def _wrap(graph: ScalarGraph, eqn: JaxprEqn, halves: Ids) -> Ids:
    as_words(eqn.outvars[0].aval)  # which refuses other generators
    return as_keys(graph, halves)


def _per_key(name: str) -> Callable[..., Ids]:
    """Returns a rule that traces the function of this `name` in the keys' own generator."""

    def rule(lower: Lower, graph: ScalarGraph, eqn: JaxprEqn, keys: Ids, *data: Ids) -> Ids:
        function = getattr(eqn.invars[0].aval.dtype._impl, name)
        settings = [eqn.params[each] for each in ("bit_width", "shape") if each in eqn.params]
        scalars = [np.zeros((), var.aval.dtype) for var in eqn.invars[1:]]
        one = jax.make_jaxpr(lambda *args: function(*args, *settings))(np.zeros(2, "u4"), *scalars)
        rows = np.stack(np.broadcast_arrays(keys, *data), -1).reshape(-1, 1 + len(data))
        words = np.array([lower(one, [as_halves(graph, x[0]), *x[1:]])[0] for x in rows])
        return as_keys(graph, words) if is_key(eqn.outvars[0].aval) else words

    return rule


RULES: dict[str, Callable[..., Any]] = {
    "div": _divide,
    "rem": _divide,
    "shift_left": _shift,
    "shift_right_logical": _shift,
    "bitcast_convert_type": _bitcast,
    "threefry2x32": _threefry,
    "random_wrap": _wrap,
    "random_unwrap": lambda graph, eqn, keys: as_halves(graph, keys),
}
TRACING_RULES = {  # like those of `control`, they are given `lower`
    "random_split": _per_key("split"),
    "random_bits": _per_key("random_bits"),
    "random_fold_in": _per_key("fold_in"),
}
