"""Primitives that pick elements, by index or by order.

A kernel has no memory to index, so an index that is known only at run time becomes a chain of
selects, with a link for each value that it may have.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from ppo_freeze.sim.fused.arrays import (
    Ids,
    JaxprEqn,
    constants,
    each,
    is_constant,
    reduce,
    values,
)
from ppo_freeze.sim.fused.graph import FusionError, ScalarGraph

MOST_CASES = 1000
_COMBINE = {"scatter": None, "scatter-add": "add", "scatter-mul": "mul"}
_MODES = jax.lax.GatherScatterMode


def _switch(graph: ScalarGraph, index: Ids, cases: range, case: Callable[[int], Ids]) -> Ids:
    """Returns `case(index)`, where an index outside `cases` counts as the nearest one inside."""
    index = each(graph, "convert", index, kind="int")
    if index.ndim == 0 and int(index) in graph.values:
        return case(int(np.clip(graph.values[int(index)], cases[0], cases[-1])))
    if len(cases) > MOST_CASES:
        raise FusionError("the step looks things up in a large table, such as a mesh or a terrain")
    result = case(cases[0])
    for number in cases[1:]:
        reached = each(graph, "le", graph.const(number, "int"), index)
        result = each(graph, "select", reached, case(number), result)
    return result


def _gather(graph: ScalarGraph, eqn: JaxprEqn, operand: Ids, indices: Ids) -> Ids:
    fill = None
    if eqn.params["mode"] == _MODES.FILL_OR_DROP:
        value = np.asarray(eqn.params["fill_value"] or 0, eqn.outvars[0].aval.dtype)
        fill = int(constants(graph, value))
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    return _looked_up(graph, operand, indices, numbers, sizes, fill)


def _looked_up(
    graph: ScalarGraph, x: Ids, indices: Ids, numbers: Any, sizes: Sequence[int], fill: int | None
) -> Ids:
    """Gathers as `_gathered` does, at indices that are nodes."""
    for column, axis in enumerate(numbers.start_index_map):
        if not is_constant(graph, indices[..., column]):

            def at(number: int, column: int = column) -> Ids:
                fixed = indices.copy()
                fixed[..., column] = graph.const(number, "int")
                return _looked_up(graph, x, fixed, numbers, sizes, fill)

            index, margin = (
                np.expand_dims(indices[..., column], numbers.offset_dims),
                fill is not None,
            )
            return _switch(graph, index, range(-margin, x.shape[axis] + margin), at)
    return _gathered(x, values(graph, indices, "indices"), numbers, sizes, fill)


def _gathered(x: Ids, indices: Ids, numbers: Any, sizes: Sequence[int], fill: int | None) -> Ids:
    """Does `lax.gather` in NumPy, since XLA would compile each use. With no `fill`, it clips."""
    batch = indices.shape[:-1]
    starts = np.zeros((*batch, x.ndim), int)
    starts[..., list(numbers.start_index_map)] = indices
    for axis, along in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        starts[..., axis] = np.indices(batch)[along]
    inside = np.clip(starts, 0, np.subtract(x.shape, sizes))
    corners = np.moveaxis(inside, -1, 0).reshape(x.ndim, *batch, *[1] * x.ndim)
    windows = np.array(x[tuple(a + b for a, b in zip(corners, np.indices(sizes), strict=True))])
    if fill is not None:
        windows[(inside != starts).any(axis=-1)] = fill
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = windows.squeeze(tuple(len(batch) + axis for axis in dropped))
    return np.moveaxis(windows, range(len(batch), windows.ndim), numbers.offset_dims)


def _dynamic_slice(graph: ScalarGraph, eqn: JaxprEqn, operand: Ids, *starts: Ids) -> Ids:
    def cut(x: Ids, axis: int, size: int) -> Ids:
        cases = range(x.shape[axis] - size + 1)
        return _switch(graph, starts[axis], cases, lambda i: x.take(range(i, i + size), axis))

    for axis, size in enumerate(eqn.params["slice_sizes"]):
        operand = cut(operand, axis, size)
    return operand


def _scatter(graph: ScalarGraph, eqn: JaxprEqn, operand: Ids, indices: Ids, updates: Ids) -> Ids:
    # Gathering the operand's positions with the same indices tells where each update lands.
    numbers = eqn.params["dimension_numbers"]
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    positions = constants(graph, np.arange(operand.size, dtype=np.int32))
    targets = _looked_up(
        graph,
        positions.reshape(operand.shape),
        indices,
        jax.lax.GatherDimensionNumbers(*numbers),
        [1 if axis in dropped else next(window) for axis in range(operand.ndim)],
        None if eqn.params["mode"] == _MODES.CLIP else graph.const(-1, "int"),
    )
    result, op = operand.ravel().copy(), _COMBINE[eqn.primitive.name]
    for target, update in zip(targets.ravel().tolist(), updates.ravel().tolist(), strict=True):
        if target not in graph.values:
            changed = each(graph, op, result, update) if op else update
            result = each(graph, "select", each(graph, "eq", target, positions), changed, result)
        elif (place := graph.values[target]) >= 0:
            result[place] = graph.apply(op, int(result[place]), update) if op else update
    return result


def _ordered(
    graph: ScalarGraph, keys: Ids, arrays: Iterable[Ids], axis: int, count: int
) -> list[Ids]:
    """Returns the first `count` of each array along `axis`, in a stable order of rising `keys`."""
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


def _positions(graph: ScalarGraph, x: Ids, axis: int) -> Ids:
    return constants(graph, np.indices(x.shape, np.int32)[axis])


def _sort(graph: ScalarGraph, eqn: JaxprEqn, *arrays: Ids) -> list[Ids]:
    axis = eqn.params["dimension"]
    for key in reversed(range(eqn.params["num_keys"])):
        arrays = (*_ordered(graph, arrays[key], arrays, axis, arrays[0].shape[axis]),)
    return list(arrays)


def _top_k(graph: ScalarGraph, eqn: JaxprEqn, x: Ids) -> list[Ids]:
    axis, count = eqn.params["axis"], eqn.params["k"]
    return _ordered(graph, each(graph, "neg", x), [x, _positions(graph, x, axis)], axis, count)


def _arg_extreme(graph: ScalarGraph, eqn: JaxprEqn, x: Ids) -> Ids:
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
