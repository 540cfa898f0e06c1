"""The operators that combine elements along axes: products, reductions and norms."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ppo_freeze.networks.graph import elementwise
from ppo_freeze.networks.graph.moves import integers

_sqrt = elementwise.OPERATORS["Sqrt"]
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceSum": jnp.sum,
    "ReduceMean": jnp.mean,
    "ReduceProd": jnp.prod,
    "ReduceMin": jnp.min,
    "ReduceMax": jnp.max,
    "ReduceL1": lambda x, **where: jnp.sum(jnp.abs(x), **where),
    "ReduceL2": lambda x, **where: _sqrt(jnp.sum(x * x, **where)),
    "ReduceSumSquare": lambda x, **where: jnp.sum(x * x, **where),
    "ReduceLogSum": lambda x, **where: jnp.log(jnp.sum(x, **where)),
    "ReduceLogSumExp": jax.nn.logsumexp,
}


def _gemm(
    a: Any,
    b: Any,
    c: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    product = jnp.matmul(a.T if transA else a, b.T if transB else b)
    product = product if alpha == 1 else alpha * product
    return product if c is None else product + (c if beta == 1 else beta * c)


def _reduce(
    how: Any, x: Any, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    axes = integers(axes) or (() if noop_with_empty_axes else None)
    return how(x, axis=axes, keepdims=bool(keepdims)).astype(x.dtype)


def _position(
    how: Any, x: Any, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Any:
    found = how(jnp.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


def _cumulative_sum(x: Any, axis: Any, exclusive: int = 0, reverse: int = 0) -> Any:
    total = jax.lax.cumsum(x, integers(axis)[0] % x.ndim, bool(reverse))
    return total - x if exclusive else total


def _softmax(how: Any, x: Any, axis: int = -1, joins_later_axes: int = 0) -> Any:
    """Applies a softmax. Before opset 13, it ran over `axis` and all later ones together."""
    return how(x, _from(axis, x) if joins_later_axes else axis)


def _from(axis: int, x: Any) -> tuple[int, ...]:
    return tuple(range(axis % x.ndim, x.ndim))


def _by_channel(values: Any, x: Any) -> Any:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _standardized(x: Any, axis: int, epsilon: float) -> Any:
    centred = x - x.mean(_from(axis, x), keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(_from(axis, x), keepdims=True) + epsilon)


def _layer_norm(
    x: Any, scale: Any, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    scaled = _standardized(x, axis, epsilon) * scale
    return scaled if bias is None else scaled + bias


def _rms_norm(
    x: Any, scale: Any, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    return x * jax.lax.rsqrt((x**2).mean(_from(axis, x), keepdims=True) + epsilon) * scale


def _group_norm(
    x: Any, scale: Any, bias: Any, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    """Normalizes groups.

    Before opset 21, `scale` and `bias` had an entry for each group, not each channel.
    """
    normal = _standardized(x.reshape(len(x), num_groups, -1), 2, epsilon)
    normal = normal.reshape(len(x), len(scale), -1)
    return (normal * scale[:, None] + bias[:, None]).reshape(x.shape)


def _instance_norm(x: Any, scale: Any, bias: Any, epsilon: float = 1e-5) -> Any:
    return _group_norm(x, scale, bias, x.shape[1], epsilon)


def _batch_norm(
    x: Any,
    *parameters: Any,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    if training_mode:
        raise ValueError("it was exported in training mode")
    scale, bias, mean, variance = (_by_channel(each, x) for each in parameters)
    return (x - mean) * jax.lax.rsqrt(variance + epsilon) * scale + bias


def _unit_length(x: Any, axis: int = -1, p: int = 2) -> Any:
    length = _REDUCTIONS[f"ReduceL{p}"](x, axis=axis, keepdims=True)
    return x / jnp.where(length == 0, math.inf, length)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_reduce, how) for name, how in _REDUCTIONS.items()},
    "Gemm": _gemm,
    "MatMul": jnp.matmul,
    "Einsum": lambda *xs, equation: jnp.einsum(equation, *xs),
    "ArgMin": functools.partial(_position, jnp.argmin),
    "ArgMax": functools.partial(_position, jnp.argmax),
    "CumSum": _cumulative_sum,
    "Softmax": functools.partial(_softmax, jax.nn.softmax),
    "LogSoftmax": functools.partial(_softmax, jax.nn.log_softmax),
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "BatchNormalization": _batch_norm,
    "LpNormalization": _unit_length,
}
