"""ONNX for the primitives that combine elements: sums, products, convolutions and pooling."""

import math
from collections.abc import Callable, Sequence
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


def _reduce(graph: OnnxBuilder, equation: Equation, x: Rows) -> Rows:
    op, axes = _REDUCTIONS[equation.primitive.name], equation.params["axes"]
    if not axes:
        return x
    spare = spare_axes(x.shape, axes)
    name, axes = graph.rows(x, x.shape[spare:]), [axis + 1 - spare for axis in axes]
    logical = equation.inputs[0].aval.dtype == bool
    if logical:
        name = graph.cast(name, np.int32)
    if op == "ReduceSum":  # the only one whose axes are an input
        name = graph.add(op, name, integers(axes), keepdims=0)
    elif op.startswith("Arg"):
        name = graph.add(op, name, axis=axes[0], keepdims=0)
    else:
        name = graph.add(op, name, axes=axes, keepdims=0)
    if logical or op.startswith("Arg"):
        name = graph.cast(name, equation.result.dtype)
    return Rows(name, equation.result.shape[spare:])


def _cumsum(graph: OnnxBuilder, equation: Equation, x: Rows) -> Rows:
    axis, reverse = np.array(equation.params["axis"] + 1, np.int64), int(equation.params["reverse"])
    return Rows(graph.add("CumSum", graph.rows(x, x.shape), axis, reverse=reverse), x.shape)


def _dot_general(graph: OnnxBuilder, equation: Equation, lhs: Value, rhs: Value) -> Rows:
    """Translates it as a product of [group, m, k] and [group, k, n]."""
    summed, shared = equation.params["dimension_numbers"]

    def arranged(x: Value, side: int) -> tuple[Value, list[int]]:
        free = [axis for axis in range(len(x.shape)) if axis not in (*shared[side], *summed[side])]
        groups = [shared[1], summed[1], free] if side else [shared[0], free, summed[0]]
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return graph.transposed(x, [axis for group in groups for axis in group]), sizes

    (lhs, left), (rhs, right) = arranged(lhs, 0), arranged(rhs, 1)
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
    result = (
        Rows(graph.reshape(name, shape), shape, shape) if several else Rows(name, shape[1:], shape)
    )
    return graph.transposed(result, np.argsort(result_order).tolist())


def _pool(graph: OnnxBuilder, equation: Equation, x: Rows) -> Value:
    """Translates a pooling. The axes that the window doesn't span become channels."""
    window, strides, padding = (
        equation.params[name] for name in ("window_dimensions", "window_strides", "padding")
    )
    if set(equation.params["base_dilation"]) != {1}:
        raise UntranslatableError("with a dilated input")
    axes = range(len(x.shape))
    space = [a for a in axes if (window[a], strides[a], *padding[a]) != (1, 1, 0, 0)]
    if not space:
        return x
    rest = [axis for axis in axes if axis not in space]
    channels, order = math.prod(x.shape[axis] for axis in rest), rest + space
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
            pads = integers(_pads([(0, 0), (0, 0), *(padding[axis] for axis in space)]))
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


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "cumsum": _cumsum,
    "dot_general": _dot_general,
    "conv_general_dilated": _convolution,
    "reduce_window_max": _pool,
    "reduce_window_sum": _pool,
}
