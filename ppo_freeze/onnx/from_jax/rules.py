"""The ONNX nodes for each of JAX's primitives.

A rule takes the builder, the equation and its operands. `RULES`, at the end, lists them all.
"""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from ppo_freeze.jaxprs import Equation
from ppo_freeze.onnx.from_jax.builder import (
    OnnxBuilder,
    Operand,
    Rows,
    UntranslatableError,
    Value,
    int64s,
    spare_axes,
)

# ONNX has these under the same name, capitalized.
_NAMESAKES = (
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "min", "max", "floor", "ceil"),
    *("sqrt", "exp", "log", "erf", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "and", "or", "xor", "not"),
)
_NODES = {name: name.capitalize() for name in _NAMESAKES} | {
    "logistic": "Sigmoid",
    "pow": "Pow",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}

# The primitives that become a Gather, and which of their operands are indices.
_INDICES = {
    **dict.fromkeys(["slice", "split", "stack", "unstack", "rev", "tile", "pad"], slice(0)),
    "gather": slice(1, 2),
    "scatter": slice(1, 2),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
}

_REDUCTIONS = {
    "reduce_sum": "ReduceSum",
    "reduce_prod": "ReduceProd",
    "reduce_min": "ReduceMin",
    "reduce_max": "ReduceMax",
    "reduce_and": "ReduceMin",
    "reduce_or": "ReduceMax",
    "argmin": "ArgMin",
    "argmax": "ArgMax",
}


def _elementwise(graph: OnnxBuilder, equation: Equation, *values: Value) -> Rows:
    """Translates a primitive that treats each element alone.

    JAX's operands are scalars or have the result's rank, so ONNX broadcasts them alike.
    """
    shape = equation.result.shape
    name = equation.primitive.name
    spare = spare_axes(shape)
    operands: list[Operand] = []
    for x in values:
        if isinstance(x, Rows) or x.shape:
            dims = x.shape or (1,) * len(shape)
            operands.append(graph.operand(x, dims[spare:]))
        else:
            operands.append(x)
    if name in ("and", "or", "xor", "not") and equation.result.dtype != bool:
        raise UntranslatableError("on integers")
    if name in _NODES:
        return Rows(graph.add(_NODES[name], *operands), shape[spare:])
    return Rows(_FORMULAS[name](graph, equation, *operands), shape[spare:])


def _number(equation: Equation, value: float) -> np.ndarray:
    return np.array(value, equation.inputs[0].aval.dtype)


def _select_n(graph: OnnxBuilder, equation: Equation, which: Operand, *cases: Operand) -> str:
    if equation.inputs[0].aval.dtype != bool:
        raise UntranslatableError("by an integer")
    no, yes = cases
    if equation.result.dtype == bool:  # onnxruntime's Where takes no booleans
        otherwise = graph.add("And", graph.add("Not", which), no)
        return graph.add("Or", graph.add("And", which, yes), otherwise)
    return graph.add("Where", which, yes, no)


def _round(graph: OnnxBuilder, equation: Equation, x: Operand) -> str:
    if equation.params["rounding_method"] != jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        raise UntranslatableError("away from zero")
    return graph.add("Round", x)


def _atan2(graph: OnnxBuilder, equation: Equation, y: Operand, x: Operand) -> str:
    """Builds atan2 from the angle within a quadrant, which is 0 where both arguments are."""
    zero, pi = _number(equation, 0), _number(equation, np.pi)
    angle = graph.add("Atan", graph.add("Abs", graph.add("Div", y, x)))
    angle = graph.add("Where", graph.add("Equal", y, zero), zero, angle)
    angle = graph.add("Where", graph.add("Less", x, zero), graph.add("Sub", pi, angle), angle)
    return graph.add("Where", graph.add("Less", y, zero), graph.add("Neg", angle), angle)


_FORMULAS: dict[str, Callable[..., str]] = {
    "select_n": _select_n,
    "round": _round,
    "atan2": _atan2,
    "convert_element_type": lambda g, equation, x: g.cast(x, equation.result.dtype),
    "ne": lambda g, equation, a, b: g.add("Not", g.add("Equal", a, b)),
    "rem": lambda g, equation, a, b: g.add("Mod", a, b, fmod=1),
    "clamp": lambda g, equation, low, x, high: g.add("Min", g.add("Max", x, low), high),
    "square": lambda g, equation, x: g.add("Mul", x, x),
    "integer_pow": lambda g, equation, x: g.add("Pow", x, _number(equation, equation.params["y"])),
    "rsqrt": lambda g, equation, x: g.add("Reciprocal", g.add("Sqrt", x)),
    "log1p": lambda g, equation, x: g.add("Log", g.add("Add", x, _number(equation, 1))),
    "expm1": lambda g, equation, x: g.add("Sub", g.add("Exp", x), _number(equation, 1)),
    "erfc": lambda g, equation, x: g.add("Sub", _number(equation, 1), g.add("Erf", x)),
    "is_finite": lambda g, equation, x: g.add("Less", g.add("Abs", x), _number(equation, np.inf)),
}


def _gather(graph: OnnxBuilder, equation: Equation, *values: Value) -> list[Rows]:
    """Numbers the elements, and has JAX move the numbers: that tells where each comes from."""
    indices = range(len(values))[_INDICES[equation.primitive.name]]
    if any(isinstance(values[i], Rows) for i in indices):
        raise UntranslatableError("with indices that depend on the observation")
    numbered = list(values)
    parts = []
    count = 0
    for i, x in enumerate(values):
        if i not in indices:
            size = math.prod(x.shape)
            numbered[i] = np.arange(count, count + size, dtype=np.int32).reshape(x.shape)
            if size:
                parts.append(graph.rows(x, [size]))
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
    return Rows(graph.add("Expand", source, int64s([1, *shape[spare:]])), shape[spare:])


def _reshape(graph: OnnxBuilder, equation: Equation, x: Rows) -> Value:
    order = equation.params["dimensions"]
    return x if order is None else graph.transposed(x, order)


def _reduce(graph: OnnxBuilder, equation: Equation, x: Rows) -> Rows:
    op = _REDUCTIONS[equation.primitive.name]
    axes = equation.params["axes"]
    if not axes:
        return x
    spare = spare_axes(x.shape, axes)
    name = graph.rows(x, x.shape[spare:])
    axes = [axis + 1 - spare for axis in axes]
    logical = equation.inputs[0].aval.dtype == bool
    if logical:
        name = graph.cast(name, np.int32)
    if op == "ReduceSum":  # the only one whose axes are an input
        name = graph.add(op, name, int64s(axes), keepdims=0)
    elif op.startswith("Arg"):
        name = graph.add(op, name, axis=axes[0], keepdims=0)
    else:
        name = graph.add(op, name, axes=axes, keepdims=0)
    if logical or op.startswith("Arg"):
        name = graph.cast(name, equation.result.dtype)
    return Rows(name, equation.result.shape[spare:])


def _cumsum(graph: OnnxBuilder, equation: Equation, x: Rows) -> Rows:
    axis = np.array(equation.params["axis"] + 1, np.int64)
    reverse = int(equation.params["reverse"])
    return Rows(graph.add("CumSum", graph.rows(x, x.shape), axis, reverse=reverse), x.shape)


def _dot_general(graph: OnnxBuilder, equation: Equation, lhs: Value, rhs: Value) -> Rows:
    """Translates it as a product of [group, m, k] and [group, k, n]."""
    summed, shared = equation.params["dimension_numbers"]

    def arranged(x: Value, side: int) -> tuple[Value, list[int]]:
        free = [axis for axis in range(len(x.shape)) if axis not in (*shared[side], *summed[side])]
        groups = [shared[1], summed[1], free] if side else [shared[0], free, summed[0]]
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return graph.transposed(x, [axis for group in groups for axis in group]), sizes

    lhs, left = arranged(lhs, 0)
    rhs, right = arranged(rhs, 1)
    if left[:2] == [1, 1] and not isinstance(rhs, Rows):  # a dense layer: [batch, k] by [k, n]
        left, right = left[2:], right[1:]
    operands = [graph.operand(lhs, left), graph.operand(rhs, right)]
    for side, slot in enumerate(equation.inputs):
        if slot.aval.dtype != equation.result.dtype:
            operands[side] = graph.cast(operands[side], equation.result.dtype)
    return Rows(graph.add("MatMul", *operands), (*left[:-1], right[-1]))


def _convolution(graph: OnnxBuilder, equation: Equation, images: Value, kernel: Value) -> Value:
    params = equation.params
    if isinstance(kernel, Rows):
        raise UntranslatableError("with a kernel that depends on the observation")
    if set(params["lhs_dilation"]) != {1} or params["batch_group_count"] != 1:
        raise UntranslatableError("as a transposed or batch-grouped convolution")
    images_order, kernel_order, result_order = params["dimension_numbers"]
    images = graph.transposed(images, images_order)  # [image, channel, *space]
    source = graph.rows(images, images.shape[spare_axes(images.shape) :])
    several = images.shape[0] > 1  # for each observation, so they join the batch
    name = graph.add(
        "Conv",
        graph.reshape(source, images.shape[1:]) if several else source,
        kernel.transpose(kernel_order),
        strides=params["window_strides"],
        pads=_pads(params["padding"]),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    shape = tuple(equation.result.shape[axis] for axis in result_order)
    if several:
        result = Rows(graph.reshape(name, shape), shape, shape)
    else:
        result = Rows(name, shape[1:], shape)
    return graph.transposed(result, np.argsort(result_order).tolist())


def _pool(graph: OnnxBuilder, equation: Equation, x: Rows) -> Value:
    """Translates a pooling. The axes that the window doesn't span become channels."""
    window = equation.params["window_dimensions"]
    strides = equation.params["window_strides"]
    padding = equation.params["padding"]
    if set(equation.params["base_dilation"]) != {1}:
        raise UntranslatableError("with a dilated input")
    axes = range(len(x.shape))
    space = [a for a in axes if (window[a], strides[a], *padding[a]) != (1, 1, 0, 0)]
    if not space:
        return x
    rest = [axis for axis in axes if axis not in space]
    channels = math.prod(x.shape[axis] for axis in rest)
    order = rest + space
    source = graph.rows(graph.transposed(x, order), [channels, *(x.shape[a] for a in space)])
    settings = {
        "kernel_shape": [window[axis] for axis in space],
        "strides": [strides[axis] for axis in space],
        "pads": _pads([padding[axis] for axis in space]),
    }
    dilations = [equation.params["window_dilation"][axis] for axis in space]
    dtype = equation.result.dtype
    if equation.primitive.name == "reduce_window_max":
        if set(dilations) != {1}:  # onnxruntime takes no padding as wide as the kernel
            pads = int64s(_pads([(0, 0), (0, 0), *(padding[axis] for axis in space)]))
            source = graph.add("Pad", source, pads, np.array(-np.inf, dtype))
            del settings["pads"]
        name = graph.add("MaxPool", source, dilations=dilations, **settings)
    elif set(dilations) != {1}:  # AveragePool has no dilations in our opset
        ones = np.ones((channels, 1, *settings["kernel_shape"]), dtype)
        name = graph.add("Conv", source, ones, dilations=dilations, group=channels, **settings)
    else:
        mean = graph.add("AveragePool", source, count_include_pad=1, **settings)
        name = graph.add("Mul", mean, np.array(math.prod(window), dtype))
    shape = tuple(equation.result.shape[axis] for axis in order)
    result = Rows(name, (channels, *shape[len(rest) :]), shape)
    return graph.transposed(result, np.argsort(order).tolist())


def _pads(padding: Sequence[tuple[int, int]]) -> list[int]:
    """Returns the padding in ONNX's order: what comes before each axis, then what comes after."""
    pads = [int(pair[end]) for end in (0, 1) for pair in padding]
    if min(pads) < 0:
        raise UntranslatableError("with negative padding")
    return pads


RULES: dict[str, Callable[..., Value | list[Rows]]] = {
    **dict.fromkeys([*_NODES, *_FORMULAS], _elementwise),
    **dict.fromkeys(_INDICES, _gather),
    **dict.fromkeys(["squeeze", "copy", "stop_gradient", "name"], lambda graph, equation, x: x),
    "concatenate": _concatenate,
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _reshape,
    "transpose": lambda graph, equation, x: graph.transposed(x, equation.params["permutation"]),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "cumsum": _cumsum,
    "dot_general": _dot_general,
    "conv_general_dilated": _convolution,
    "reduce_window_max": _pool,
    "reduce_window_sum": _pool,
}
