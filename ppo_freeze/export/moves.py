"""ONNX for the primitives that only rearrange elements."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ppo_freeze.export.graph import (
    OnnxBuilder,
    Rows,
    UntranslatableError,
    Value,
    integers,
    spare_axes,
)
from ppo_freeze.jaxprs import Equation

# The primitives that become a Gather, and which of their operands are indices.
_INDICES = {
    **dict.fromkeys(["slice", "split", "stack", "unstack", "rev", "tile", "pad"], slice(0)),
    "gather": slice(1, 2),
    "scatter": slice(1, 2),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
}


def _gather(graph: OnnxBuilder, equation: Equation, *values: Value) -> list[Rows]:
    """Numbers the elements, and has JAX move the numbers: that tells where each comes from."""
    indices = range(len(values))[_INDICES[equation.primitive.name]]
    if any(isinstance(values[i], Rows) for i in indices):
        raise UntranslatableError("with indices that depend on the observation")
    numbered, parts, count = list(values), [], 0
    for i, x in enumerate(values):
        if i not in indices:
            size = math.prod(x.shape)
            numbered[i] = np.arange(count, count + size, dtype=np.int32).reshape(x.shape)
            parts += [graph.rows(x, [size])] if size else []
            count += size
    source = graph.add("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
    marks = {"fill_value": -1} if "fill_value" in equation.params else {}
    results = []
    for origins in map(np.asarray, equation.evaluate(*numbered, **marks)):
        if (origins < 0).any():
            raise UntranslatableError("with indices out of bounds")
        origins = origins.reshape(origins.shape[spare_axes(origins.shape) :])
        results.append(Rows(graph.add("Gather", source, origins, axis=1), origins.shape))
    return results


def _concatenate(graph: OnnxBuilder, equation: Equation, *values: Value) -> Rows:
    axis = equation.params["dimension"]
    spare = spare_axes(equation.result.shape, [axis])
    parts = [graph.rows(x, x.shape[spare:]) for x in values if x.shape[axis]]
    return Rows(graph.add("Concat", *parts, axis=axis + 1 - spare), equation.result.shape[spare:])


def _broadcast_in_dim(graph: OnnxBuilder, equation: Equation, x: Rows) -> Rows:
    shape = equation.result.shape
    if math.prod(shape) == math.prod(x.shape):
        return x
    sizes = dict(zip(equation.params["broadcast_dimensions"], x.shape, strict=True))
    spare = spare_axes(shape)
    source = graph.rows(x, [sizes.get(axis, 1) for axis in range(spare, len(shape))])
    return Rows(graph.add("Expand", source, integers([1, *shape[spare:]])), shape[spare:])


def _reshape(graph: OnnxBuilder, equation: Equation, x: Rows) -> Value:
    order = equation.params["dimensions"]
    return x if order is None else graph.transposed(x, order)


RULES: dict[str, Callable[..., Any]] = {
    "concatenate": _concatenate,
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _reshape,
    "transpose": lambda graph, equation, x: graph.transposed(x, equation.params["permutation"]),
}
RULES |= dict.fromkeys(_INDICES, _gather)
RULES |= dict.fromkeys(["squeeze", "copy", "stop_gradient", "name"], lambda graph, equation, x: x)
