"""Primitives that pick elements, by index or by order.

A kernel has no memory to index, so an index that is known only at run time becomes a chain of
selects, with a link for each value that it may have.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from ppo_freeze.sim.fused.arrays import (
    Ids,
    JaxprEqn,
    bind,
    constants,
    each,
    is_constant,
    reduce,
    values,
)
from ppo_freeze.sim.fused.graph import FusionError, Graph

_MOST_CASES = 1000
_COMBINE = {"scatter": None, "scatter-add": "add", "scatter-mul": "mul"}
_MODES = jax.lax.GatherScatterMode


def _switch(graph: Graph, index: Ids, cases: range, case: Callable[[int], Ids]) -> Ids:
    """`case(index)`, where an index outside `cases` counts as the nearest one inside."""
    if index.ndim == 0 and int(index) in graph.values:
        return case(int(np.clip(graph.values[int(index)], cases[0], cases[-1])))
    if len(cases) > _MOST_CASES:
        raise FusionError("the step looks things up in a large table, such as a mesh or a terrain")
    result = case(cases[0])
    for number in cases[1:]:
        reached = each(graph, "le", graph.const(number, "int"), index)
        result = each(graph, "select", reached, case(number), result)
    return result


def _gather(graph: Graph, eqn: JaxprEqn, operand: Ids, indices: Ids) -> Ids:
    numbers, fills = eqn.params["dimension_numbers"], eqn.params["mode"] == _MODES.FILL_OR_DROP
    for column, axis in enumerate(numbers.start_index_map):
        if not is_constant(graph, indices[..., column]):

            def at(number: int, column: int = column) -> Ids:
                fixed = indices.copy()
                fixed[..., column] = graph.const(number, "int")
                return _gather(graph, eqn, operand, fixed)

            index = np.expand_dims(indices[..., column], numbers.offset_dims)
            return _switch(graph, index, range(-fills, operand.shape[axis] + fills), at)
    fill = constants(graph, np.asarray(eqn.params["fill_value"] or 0, eqn.outvars[0].aval.dtype))
    mode = _MODES.FILL_OR_DROP if fills else _MODES.CLIP
    return bind(eqn, operand, values(graph, indices, "indices"), fill_value=int(fill), mode=mode)


def _dynamic_slice(graph: Graph, eqn: JaxprEqn, operand: Ids, *starts: Ids) -> Ids:
    def cut(x: Ids, axis: int, size: int) -> Ids:
        cases = range(x.shape[axis] - size + 1)
        return _switch(graph, starts[axis], cases, lambda i: x.take(range(i, i + size), axis))

    for axis, size in enumerate(eqn.params["slice_sizes"]):
        operand = cut(operand, axis, size)
    return operand


def _scatter(graph: Graph, eqn: JaxprEqn, operand: Ids, indices: Ids, updates: Ids) -> Ids:
    # Gathering the operand's positions with the same indices tells where each update lands.
    numbers = eqn.params["dimension_numbers"]
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    targets = jax.lax.gather(
        np.arange(operand.size, dtype=np.int32).reshape(operand.shape),
        values(graph, indices, "a scatter to run-time indices"),
        jax.lax.GatherDimensionNumbers(*numbers),
        [1 if axis in dropped else next(window) for axis in range(operand.ndim)],
        mode="clip" if eqn.params["mode"] == _MODES.CLIP else "fill",
        fill_value=-1,
    )
    result, op = operand.ravel().tolist(), _COMBINE[eqn.primitive.name]
    for target, update in zip(np.ravel(targets).tolist(), updates.ravel().tolist(), strict=True):
        if target >= 0:
            result[target] = graph.apply(op, result[target], update) if op else update
    return np.array(result)


def _ordered(graph: Graph, keys: Ids, arrays: Iterable[Ids], axis: int, count: int) -> list[Ids]:
    """The first `count` of each array along `axis`, in a stable order of rising `keys`."""
    keys = np.moveaxis(keys, axis, -1)
    size, mine, other = keys.shape[-1], keys[..., None], keys[..., None, :]
    earlier = np.tri(size, k=-1, dtype=bool)
    ahead = np.where(earlier, each(graph, "le", other, mine), each(graph, "lt", other, mine))
    ahead = np.where(np.eye(size, dtype=bool), graph.const(False, "bool"), ahead)
    counted = each(graph, "convert", ahead, kind="int")
    ranks = reduce(graph, "add", counted, [-1], graph.const(0, "int"))
    places = each(graph, "eq", ranks[..., None], constants(graph, np.arange(count, dtype=np.int32)))

    def order(x: Ids) -> Ids:
        x = np.moveaxis(x, axis, -1)
        result = np.repeat(x[..., :1], count, -1)
        for i in range(1, size):
            result = each(graph, "select", places[..., i, :], x[..., i, None], result)
        return np.moveaxis(result, -1, axis)

    return [order(x) for x in arrays]


def _positions(graph: Graph, x: Ids, axis: int) -> Ids:
    return constants(graph, np.indices(x.shape, np.int32)[axis])


def _sort(graph: Graph, eqn: JaxprEqn, *arrays: Ids) -> list[Ids]:
    axis = eqn.params["dimension"]
    for key in reversed(range(eqn.params["num_keys"])):
        arrays = (*_ordered(graph, arrays[key], arrays, axis, arrays[0].shape[axis]),)
    return list(arrays)


def _top_k(graph: Graph, eqn: JaxprEqn, x: Ids) -> list[Ids]:
    axis, count = eqn.params["axis"], eqn.params["k"]
    return _ordered(graph, each(graph, "neg", x), [x, _positions(graph, x, axis)], axis, count)


def _arg_extreme(graph: Graph, eqn: JaxprEqn, x: Ids) -> Ids:
    (axis,) = eqn.params["axes"]
    if eqn.invars[0].aval.dtype == bool:
        x = each(graph, "convert", x, kind="int")
    keys = each(graph, "neg", x) if eqn.primitive.name == "argmax" else x
    least, *others = np.moveaxis(keys, axis, 0)
    place = np.full(np.shape(least), graph.const(0, "int"))
    for number, key in enumerate(others, start=1):
        lower = each(graph, "lt", key, least)
        place = each(graph, "select", lower, graph.const(number, "int"), place)
        least = each(graph, "select", lower, key, least)
    return place


RULES: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "sort": _sort,
    "top_k": _top_k,
    "argmin": _arg_extreme,
    "argmax": _arg_extreme,
    **dict.fromkeys(_COMBINE, _scatter),
}
