"""The operators of a network's layers: dense ones, norms, convolutions, pooling and recurrence.

Images are [batch, channel, *space]. A recurrence is unrolled over a sequence of fixed length.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_freeze.onnx.operators.basic import Array, Integers, Operator, axes_from, integers

MAX_STEPS = 1000  # each is traced and compiled

Memory = tuple[Array, ...]  # the hidden state, and for an LSTM the cell state
# From the input's projection, the memory, the recurrent kernel and its bias, to the next memory.
Cell = Callable[[Array, Memory, Array, Array], Memory]


def _gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    product = jnp.matmul(a.T if transA else a, b.T if transB else b)
    if alpha != 1:
        product = alpha * product
    if c is None:
        return product
    return product + (c if beta == 1 else beta * c)


def _by_channel(values: Array, x: Array) -> Array:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _standardized(x: Array, axis: int, epsilon: float) -> Array:
    centred = x - x.mean(axes_from(axis, x), keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(axes_from(axis, x), keepdims=True) + epsilon)


def _layer_norm(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    scaled = _standardized(x, axis, epsilon) * scale
    return scaled if bias is None else scaled + bias


def _rms_norm(
    x: Array, scale: Array, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    return x * jax.lax.rsqrt((x**2).mean(axes_from(axis, x), keepdims=True) + epsilon) * scale


def _group_norm(
    x: Array, scale: Array, bias: Array, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    """Normalizes groups.

    Before opset 21, `scale` and `bias` had an entry for each group, not each channel.
    """
    normal = _standardized(x.reshape(len(x), num_groups, -1), 2, epsilon)
    normal = normal.reshape(len(x), len(scale), -1)
    return (normal * scale[:, None] + bias[:, None]).reshape(x.shape)


def _instance_norm(x: Array, scale: Array, bias: Array, epsilon: float = 1e-5) -> Array:
    return _group_norm(x, scale, bias, x.shape[1], epsilon)


def _batch_norm(
    x: Array,
    *parameters: Array,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Array:
    if training_mode:
        raise ValueError("it was exported in training mode")
    scale, bias, mean, variance = (_by_channel(each, x) for each in parameters)
    return (x - mean) * jax.lax.rsqrt(variance + epsilon) * scale + bias


DENSE_AND_NORMS: dict[str, Operator] = {
    "Gemm": _gemm,
    "MatMul": jnp.matmul,
    "Einsum": lambda *xs, equation: jnp.einsum(equation, *xs),
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "BatchNormalization": _batch_norm,
}


class _Window(NamedTuple):
    """Each field has an entry for each axis of space."""

    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    padding: list[tuple[int, int]]
    overhang: list[int]  # what `ceil_mode` adds after the padding, to fit a last window


def _window(
    x: Array,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> _Window:
    rank = len(kernel_shape)
    window = _Window(kernel_shape, strides or [1] * rank, dilations or [1] * rank, [], [])
    for axis, (size, stride) in enumerate(zip(x.shape[2:], window.strides, strict=True)):
        reach = (kernel_shape[axis] - 1) * window.dilations[axis] + 1
        before, after = pads[axis::rank] or (0, 0)
        if auto_pad.startswith("SAME"):
            total = max((math.ceil(size / stride) - 1) * stride + reach - size, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        overhang = -(before + size + after - reach) % stride if ceil_mode else 0
        starts_in_padding = after + overhang >= reach
        window.padding.append((before, after))
        window.overhang.append(0 if starts_in_padding else overhang)
    return window


def _convolution(
    x: Array, kernel: Array, bias: Array | None = None, group: int = 1, **settings: Any
) -> Array:
    settings["kernel_shape"] = kernel.shape[2:]
    window = _window(x, **settings)
    result = jax.lax.conv_general_dilated(
        jnp.asarray(x),
        jnp.asarray(kernel.astype(x.dtype)),
        window.strides,
        window.padding,
        rhs_dilation=window.dilations,
        feature_group_count=group,
    )
    return result if bias is None else result + _by_channel(bias, x)


def _pool(x: Array, start: float, combine: Callable[..., Array], window: _Window) -> Array:
    padding = [(0, 0), (0, 0)]  # the first two axes are the batch and the channels
    for (before, after), overhang in zip(window.padding, window.overhang, strict=True):
        padding.append((before, after + overhang))
    sizes = (1, 1, *window.sizes)
    strides = (1, 1, *window.strides)
    dilations = (1, 1, *window.dilations)
    return jax.lax.reduce_window(x, start, combine, sizes, strides, padding, None, dilations)


def _max_pool(x: Array, storage_order: int = 0, **settings: Any) -> Array:
    return _pool(x, -np.inf, jax.lax.max, _window(x, **settings))


def _average_pool(x: Array, count_include_pad: int = 0, **settings: Any) -> Array:
    window = _window(x, **settings)
    sums = _pool(x, 0.0, jax.lax.add, window)
    counts = np.ones((), np.float32)
    for axis, (before, after) in enumerate(window.padding):
        starts = np.arange(sums.shape[2 + axis])[:, None] * window.strides[axis] - before
        places = starts + np.arange(window.sizes[axis]) * window.dilations[axis]
        first, end = (-before, after) if count_include_pad else (0, 0)
        counted = (places >= first) & (places < x.shape[2 + axis] + end)
        counts = np.multiply.outer(counts, counted.sum(axis=1, dtype=np.float32))
    return sums / counts


def _lp_pool(x: Array, p: int = 2, **settings: Any) -> Array:
    return _root(_pool(jnp.abs(x) ** p, 0.0, jax.lax.add, _window(x, **settings)), p)


def _global_lp_pool(x: Array, p: int = 2) -> Array:
    return _root(jnp.sum(jnp.abs(x) ** p, range(2, x.ndim), keepdims=True), p)


def _root(x: Array, degree: int) -> Array:
    """Takes a root, with a slope of 0 at zero, where the gradient would be NaN."""
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** (1 / degree))


CONVOLUTION_AND_POOLING: dict[str, Operator] = {
    "Conv": _convolution,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "LpPool": _lp_pool,
    "GlobalLpPool": _global_lp_pool,
    "GlobalMaxPool": lambda x: jnp.max(x, range(2, x.ndim), keepdims=True),
    "GlobalAveragePool": lambda x: jnp.mean(x, range(2, x.ndim), keepdims=True),
}


def as_kernel(weights: Array) -> Array:
    """Returns ONNX's [directions, gates, inputs] as [inputs, all gates], as flax has it."""
    return weights.reshape(-1, weights.shape[-1]).T if weights.ndim == 3 else weights


def _lstm_cell(projected: Array, memory: Memory, kernel: Array, bias: Array) -> Memory:
    hidden, cell = memory
    gates = projected + hidden @ kernel + bias
    input_gate, output_gate, forget_gate, candidate = jnp.split(gates, 4, axis=-1)
    cell = jax.nn.sigmoid(forget_gate) * cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
    return jax.nn.sigmoid(output_gate) * jnp.tanh(cell), cell


def _gru_cell(linear_before_reset: int) -> Cell:
    def cell(projected: Array, memory: Memory, kernel: Array, bias: Array) -> Memory:
        (hidden,) = memory
        cut = 2 * len(kernel)  # the two gates come first, and then the candidate
        gates = jax.nn.sigmoid(projected[:, :cut] + hidden @ kernel[:, :cut] + bias[:cut])
        update, reset = jnp.split(gates, 2, axis=-1)
        if linear_before_reset:
            recalled = reset * (hidden @ kernel[:, cut:] + bias[cut:])
        else:
            recalled = (reset * hidden) @ kernel[:, cut:] + bias[cut:]
        return ((1 - update) * jnp.tanh(projected[:, cut:] + recalled) + update * hidden,)

    return cell


def _unrolled(
    cell: Cell,
    usual_activations: list[str],
    x: Array,
    weights: tuple[Array, Array, Array | None],
    lengths: Integers | None,
    start: tuple[Array | None, ...],
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    **others: Any,
) -> tuple[Array, ...]:
    """Returns the hidden state of every step, and then each part of the last step's memory."""
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    if activations and list(activations) != usual_activations * len(backwards):
        raise ValueError(f"its activations are {', '.join(activations)}, not the usual ones")
    for name, value in others.items():
        if value:
            raise ValueError(f"it has {name}, which is not supported")
    if layout:  # the batch comes first
        x = x.swapaxes(0, 1)
        start = tuple(None if part is None else part.swapaxes(0, 1) for part in start)
    if len(x) > MAX_STEPS or set(integers(lengths)) - {len(x)}:
        raise ValueError(f"its sequences must be whole, and of at most {MAX_STEPS} steps")

    kernel, recurrent_kernel, bias = weights
    kernels = jnp.split(as_kernel(kernel), len(backwards), axis=1)
    recurrent = jnp.split(as_kernel(recurrent_kernel), len(backwards), axis=1)
    shape = len(backwards), 2, kernels[0].shape[1]
    biases = jnp.zeros(shape, x.dtype) if bias is None else bias.reshape(shape)
    zeros = jnp.zeros((x.shape[1], len(recurrent[0])), x.dtype)
    sequences, ends = [], []
    for i, backward in enumerate(backwards):
        projected = x @ kernels[i] + biases[i, 0]
        hidden = {}
        memory = tuple(zeros if part is None else part[i] for part in start)
        for step in sorted(range(len(x)), reverse=backward):
            memory = cell(projected[step], memory, recurrent[i], biases[i, 1])
            hidden[step] = memory[0]
        sequences.append(jnp.stack([hidden[step] for step in range(len(x))]))
        ends.append(memory)
    sequence = jnp.stack(sequences, axis=1)
    last = [jnp.stack(parts, axis=layout) for parts in zip(*ends, strict=True)]
    if layout:
        sequence = sequence.transpose(2, 0, 1, 3)
    return sequence, *last


def _lstm(
    x: Array,
    kernel: Array,
    recurrent_kernel: Array,
    bias: Array | None = None,
    lengths: Integers | None = None,
    hidden: Array | None = None,
    cell: Array | None = None,
    peepholes: Array | None = None,
    **settings: Any,
) -> tuple[Array, ...]:
    weights = kernel, recurrent_kernel, bias
    activations = ["Sigmoid", "Tanh", "Tanh"]
    settings["peepholes"] = peepholes is not None
    return _unrolled(_lstm_cell, activations, x, weights, lengths, (hidden, cell), **settings)


def _gru(
    x: Array,
    kernel: Array,
    recurrent_kernel: Array,
    bias: Array | None = None,
    lengths: Integers | None = None,
    hidden: Array | None = None,
    linear_before_reset: int = 0,
    **settings: Any,
) -> tuple[Array, ...]:
    cell = _gru_cell(linear_before_reset)
    weights = kernel, recurrent_kernel, bias
    return _unrolled(cell, ["Sigmoid", "Tanh"], x, weights, lengths, (hidden,), **settings)


RECURRENT: dict[str, Operator] = {"LSTM": _lstm, "GRU": _gru}
