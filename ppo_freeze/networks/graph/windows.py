"""The operators that slide a window over [batch, channel, *space]: convolutions and pooling."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class _Window(NamedTuple):
    """Each field has an entry for each axis of space."""

    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    padding: list[tuple[int, int]]
    overhang: list[int]  # what `ceil_mode` adds after the padding, to fit a last window


def _window(
    x: Any,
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
            total = max((-(-size // stride) - 1) * stride + reach - size, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        overhang = -(before + size + after - reach) % stride if ceil_mode else 0
        starts_in_padding = after + overhang >= reach
        window.padding.append((before, after))
        window.overhang.append(0 if starts_in_padding else overhang)
    return window


def _convolution(x: Any, kernel: Any, bias: Any = None, group: int = 1, **settings: Any) -> Any:
    window = _window(x, **settings | {"kernel_shape": kernel.shape[2:]})
    result = jax.lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        window.strides,
        window.padding,
        rhs_dilation=window.dilations,
        feature_group_count=group,
    )
    return result if bias is None else result + bias.reshape(-1, *[1] * (x.ndim - 2))


def _pool(x: Any, start: float, combine: Any, window: _Window) -> Any:
    ends = zip(window.padding, window.overhang, strict=True)
    padding = [(0, 0), (0, 0), *((before, after + more) for (before, after), more in ends)]
    sizes, strides, dilations = ((1, 1, *each) for each in window[:3])
    return jax.lax.reduce_window(x, start, combine, sizes, strides, padding, None, dilations)


def _max_pool(x: Any, storage_order: int = 0, **settings: Any) -> Any:
    return _pool(x, -np.inf, jax.lax.max, _window(x, **settings))


def _average_pool(x: Any, count_include_pad: int = 0, **settings: Any) -> Any:
    window = _window(x, **settings)
    sums, counts = _pool(x, 0.0, jax.lax.add, window), np.ones((), np.float32)
    for axis, (before, after) in enumerate(window.padding):
        starts = np.arange(sums.shape[2 + axis])[:, None] * window.strides[axis] - before
        places = starts + np.arange(window.sizes[axis]) * window.dilations[axis]
        first, end = (-before, after) if count_include_pad else (0, 0)
        counted = (places >= first) & (places < x.shape[2 + axis] + end)
        counts = np.multiply.outer(counts, counted.sum(axis=1, dtype=np.float32))
    return sums / counts


def _lp_pool(x: Any, p: int = 2, **settings: Any) -> Any:
    return _root(_pool(jnp.abs(x) ** p, 0.0, jax.lax.add, _window(x, **settings)), p)


def _global_lp_pool(x: Any, p: int = 2) -> Any:
    return _root(jnp.sum(jnp.abs(x) ** p, range(2, x.ndim), keepdims=True), p)


def _root(x: Any, degree: int) -> Any:
    """Takes a root, with a slope of 0 at zero, where the gradient would be NaN."""
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** (1 / degree))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Conv": _convolution,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "LpPool": _lp_pool,
    "GlobalLpPool": _global_lp_pool,
    "GlobalMaxPool": lambda x: jnp.max(x, range(2, x.ndim), keepdims=True),
    "GlobalAveragePool": lambda x: jnp.mean(x, range(2, x.ndim), keepdims=True),
}
