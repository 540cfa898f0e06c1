"""The operators on plain arrays: elementwise ones, those that index, and reductions."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array | np.ndarray  # a constant may be either
Integers = Array | Sequence[int]  # an attribute in older opsets, and a constant input in newer ones
Operator = Callable[..., Array | tuple[Array, ...]]

# By ONNX's number for an element type. All floats are computed in float32.
DTYPES = {2: "uint8", 9: "bool"}
DTYPES |= dict.fromkeys([1, 10, 11, 16], "float32")
DTYPES |= dict.fromkeys([3, 4, 5, 6, 7, 12, 13], "int32")

_NAMESAKES = (
    *("Abs", "Sign", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Sin"),
    *("Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Reciprocal", "Add", "Equal", "Less", "Greater", "Where", "IsNaN"),
)


def _divide(a: Array, b: Array) -> Array:
    """Divides. Integers round towards zero."""
    if jnp.issubdtype(a.dtype, jnp.floating):
        return jnp.divide(a, b)
    return jax.lax.div(*jnp.broadcast_arrays(a, b))


def _power(x: Array, exponent: Array) -> Array:
    """Raises to a power.

    A whole exponent multiplies, which is quicker and has a gradient at zero.
    """
    if isinstance(exponent, np.ndarray) and not exponent.ndim and float(exponent).is_integer():
        return x ** int(exponent)
    return jnp.power(x, exponent).astype(x.dtype)


def _square_root(x: Array) -> Array:
    """Takes the root, with a slope of 0 at zero, where a norm's gradient would be NaN."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _hard_sigmoid(x: Array, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return jnp.clip(alpha * x + beta, 0, 1)


def _selu(x: Array, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return gamma * jax.nn.elu(x, alpha)


def _shrink(x: Array, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return jnp.where(jnp.abs(x) > lambd, x - jnp.sign(x) * bias, 0)


def _is_infinite(x: Array, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return ((x == jnp.inf) & bool(detect_positive)) | ((x == -jnp.inf) & bool(detect_negative))


def _dropout(
    x: Array, ratio: Array | None = None, training_mode: Array | bool = False, seed: int = 0
) -> Array:
    if training_mode:
        raise ValueError("it was exported in training mode")
    return x


ELEMENTWISE: dict[str, Operator] = {
    **{name: getattr(jnp, name.lower()) for name in _NAMESAKES},
    "Identity": lambda x: x,
    "Dropout": _dropout,
    "Cast": lambda x, to, saturate=1, round_mode="up": x.astype(DTYPES[to]),
    "CastLike": lambda x, like, saturate=1: x.astype(jnp.result_type(like)),
    "Neg": jnp.negative,
    "Sub": jnp.subtract,
    "Mul": jnp.multiply,
    "Div": _divide,
    "Pow": _power,
    "Sqrt": _square_root,
    "Mod": lambda a, b, fmod=0: jnp.fmod(a, b) if fmod else jnp.mod(a, b),
    "Erf": jax.lax.erf,
    "Min": lambda *xs: functools.reduce(jnp.minimum, xs),
    "Max": lambda *xs: functools.reduce(jnp.maximum, xs),
    "Sum": lambda *xs: functools.reduce(operator.add, xs),
    "Mean": lambda *xs: functools.reduce(operator.add, xs) / len(xs),
    "Clip": lambda x, min=None, max=None: jnp.clip(x, min, max),
    "LessOrEqual": jnp.less_equal,
    "GreaterOrEqual": jnp.greater_equal,
    "IsInf": _is_infinite,
    "Not": jnp.logical_not,
    "And": jnp.logical_and,
    "Or": jnp.logical_or,
    "Xor": jnp.logical_xor,
    "Relu": jax.nn.relu,
    "LeakyRelu": lambda x, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: jnp.where(x < 0, slope * x, x),
    "ThresholdedRelu": lambda x, alpha=1.0: jnp.where(x > alpha, x, 0),
    "Elu": lambda x, alpha=1.0: jax.nn.elu(x, alpha),
    "Celu": lambda x, alpha=1.0: jax.nn.celu(x, alpha),
    "Selu": _selu,
    "Gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "Sigmoid": jax.nn.sigmoid,
    "HardSigmoid": _hard_sigmoid,
    "Swish": lambda x, alpha=1.0: x * jax.nn.sigmoid(alpha * x),
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "Mish": jax.nn.mish,
    "Softplus": jax.nn.softplus,
    "Softsign": jax.nn.soft_sign,
    "Shrink": _shrink,
}


def integers(values: Integers | None) -> tuple[int, ...]:
    """Returns an attribute or a constant input. One computed from the observation raises."""
    if values is None:
        return ()
    return tuple(int(x) for x in np.asarray(values).ravel())


def _reshape(x: Array, shape: Integers, allowzero: int = 0) -> Array:
    """Reshapes. Without `allowzero`, a size of 0 stands for the size that the axis has."""
    sizes = list(integers(shape))
    for axis, size in enumerate(sizes):
        if size == 0 and not allowzero:
            sizes[axis] = x.shape[axis]
    return x.reshape(sizes)


def _slice(
    x: Array,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Array:
    starts = integers(starts)
    axes = integers(axes) or range(len(starts))
    steps = integers(steps) or [1] * len(starts)
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, integers(ends), steps, strict=True):
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def _split(
    x: Array, split: Integers | None = None, axis: int = 0, *, num_outputs: int
) -> tuple[Array, ...]:
    """Splits along an axis. Without sizes, the parts are equal but for a smaller last one."""
    sizes = integers(split) or [math.ceil(x.shape[axis] / num_outputs)] * num_outputs
    return tuple(jnp.split(x, np.cumsum(sizes[:-1]).tolist(), axis))


def _from_the_start(indices: Array, size: int) -> Array:
    return indices + (indices < 0) * size


def _gather(x: Array, indices: Array, axis: int = 0) -> Array:
    return jnp.take(x, _from_the_start(indices, x.shape[axis]), axis, mode="clip")


def _gather_elements(x: Array, indices: Array, axis: int = 0) -> Array:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return jnp.asarray(x)[tuple(index)]


def _by_axis(indices: Array) -> tuple[Array, ...]:
    return tuple(indices[..., i] for i in range(indices.shape[-1]))


def _gather_nd(x: Array, indices: Array, batch_dims: int = 0) -> Array:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return jnp.asarray(x)[(*batch, *_by_axis(indices))]


def _scatter_nd(x: Array, indices: Array, updates: Array, reduction: str = "none") -> Array:
    method = {"none": "set", "mul": "multiply"}.get(reduction, reduction)
    return getattr(jnp.asarray(x).at[_by_axis(indices)], method)(updates)


def _pad(
    x: Array,
    pads: Integers,
    value: Array | None = None,
    axes: Integers | None = None,
    mode: str = "constant",
) -> Array:
    """Pads an array. Negative pads cut elements off."""
    widths = np.zeros((x.ndim, 2), int)
    widths[list(integers(axes) or range(x.ndim))] = np.reshape(integers(pads), (2, -1)).T
    fill = jnp.asarray(0 if value is None else value, x.dtype).reshape(())
    if mode == "constant":
        return jax.lax.pad(x, fill, [(a, b, 0) for a, b in widths.tolist()])
    x = jax.lax.pad(x, fill, [(a, b, 0) for a, b in widths.clip(max=0).tolist()])
    return jnp.pad(x, widths.clip(min=0).tolist(), mode)


def _triangle(x: Array, k: Integers | None = None, upper: int = 1) -> Array:
    return (jnp.triu if upper else jnp.tril)(x, *integers(k))


INDEXING: dict[str, Operator] = {
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Squeeze": lambda x, axes=None: jnp.squeeze(x, integers(axes) or None),
    "Unsqueeze": lambda x, axes: jnp.expand_dims(x, integers(axes)),
    "Transpose": lambda x, perm=None: jnp.transpose(x, perm),
    "Expand": lambda x, shape: jnp.broadcast_to(x, np.broadcast_shapes(x.shape, integers(shape))),
    "Tile": lambda x, repeats: jnp.tile(x, integers(repeats)),
    "Concat": lambda *xs, axis: jnp.concatenate(xs, axis),
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "Pad": _pad,
    "Trilu": _triangle,
}


_REDUCERS: dict[str, Callable[..., Array]] = {
    "ReduceSum": jnp.sum,
    "ReduceMean": jnp.mean,
    "ReduceProd": jnp.prod,
    "ReduceMin": jnp.min,
    "ReduceMax": jnp.max,
    "ReduceL1": lambda x, **where: jnp.sum(jnp.abs(x), **where),
    "ReduceL2": lambda x, **where: _square_root(jnp.sum(x * x, **where)),
    "ReduceSumSquare": lambda x, **where: jnp.sum(x * x, **where),
    "ReduceLogSum": lambda x, **where: jnp.log(jnp.sum(x, **where)),
    "ReduceLogSumExp": jax.nn.logsumexp,
}


def _reduce(
    how: Callable[..., Array],
    x: Array,
    axes: Integers | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Array:
    chosen = integers(axes)
    over_all = not chosen and not noop_with_empty_axes
    return how(x, axis=None if over_all else chosen, keepdims=bool(keepdims)).astype(x.dtype)


def _position(
    how: Callable[..., Array],
    x: Array,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Array:
    if not select_last_index:
        return how(x, axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - how(jnp.flip(x, axis), axis, keepdims=bool(keepdims))


def _cumulative_sum(x: Array, axis: Integers, exclusive: int = 0, reverse: int = 0) -> Array:
    total = jax.lax.cumsum(jnp.asarray(x), integers(axis)[0] % x.ndim, bool(reverse))
    return total - x if exclusive else total


def _softmax(
    how: Callable[..., Array], x: Array, axis: int = -1, joins_later_axes: int = 0
) -> Array:
    """Applies a softmax. Before opset 13, it ran over `axis` and all later ones together."""
    return how(x, axes_from(axis, x) if joins_later_axes else axis)


def axes_from(axis: int, x: Array) -> tuple[int, ...]:
    """Returns `axis` and all later axes of `x`."""
    return tuple(range(axis % x.ndim, x.ndim))


def _unit_length(x: Array, axis: int = -1, p: int = 2) -> Array:
    length = _REDUCERS[f"ReduceL{p}"](x, axis=axis, keepdims=True)
    return x / jnp.where(length == 0, math.inf, length)


REDUCTIONS: dict[str, Operator] = {
    **{name: functools.partial(_reduce, how) for name, how in _REDUCERS.items()},
    "ArgMin": functools.partial(_position, jnp.argmin),
    "ArgMax": functools.partial(_position, jnp.argmax),
    "CumSum": _cumulative_sum,
    "Softmax": functools.partial(_softmax, jax.nn.softmax),
    "LogSoftmax": functools.partial(_softmax, jax.nn.log_softmax),
    "LpNormalization": _unit_length,
}
