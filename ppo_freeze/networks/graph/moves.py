"""The operators that only rearrange elements."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def integers(values: Any) -> tuple[int, ...]:
    """Returns an attribute or a constant input. One computed from the observation raises."""
    return () if values is None else tuple(int(x) for x in np.asarray(values).ravel())


def _reshape(x: Any, shape: Any, allowzero: int = 0) -> Any:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(integers(shape))])


def _slice(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    starts, index = integers(starts), [slice(None)] * x.ndim
    axes, steps = integers(axes) or range(len(starts)), integers(steps) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, integers(ends), steps, strict=True):
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def _split(x: Any, split: Any = None, axis: int = 0, *, num_outputs: int) -> Any:
    """Splits along an axis. Without sizes, the parts are equal but for a smaller last one."""
    sizes = integers(split) or [-(-x.shape[axis] // num_outputs)] * num_outputs
    return tuple(jnp.split(x, np.cumsum(sizes[:-1]).tolist(), axis))


def _from_the_start(indices: Any, size: Any) -> Any:
    return indices + (indices < 0) * size


def _gather(x: Any, indices: Any, axis: int = 0) -> Any:
    return jnp.take(x, _from_the_start(indices, x.shape[axis]), axis, mode="clip")


def _gather_elements(x: Any, indices: Any, axis: int = 0) -> Any:
    index = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return jnp.asarray(x)[tuple(index)]


def _by_axis(indices: Any) -> tuple[Any, ...]:
    return tuple(indices[..., i] for i in range(indices.shape[-1]))


def _gather_nd(x: Any, indices: Any, batch_dims: int = 0) -> Any:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return jnp.asarray(x)[(*batch, *_by_axis(indices))]


def _scatter_nd(x: Any, indices: Any, updates: Any, reduction: str = "none") -> Any:
    method = {"none": "set", "mul": "multiply"}.get(reduction, reduction)
    return getattr(jnp.asarray(x).at[_by_axis(indices)], method)(updates)


def _pad(x: Any, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Any:
    """Pads an array. Negative pads cut elements off."""
    widths = np.zeros((x.ndim, 2), int)
    widths[list(integers(axes) or range(x.ndim))] = np.reshape(integers(pads), (2, -1)).T
    fill = jnp.asarray(0 if value is None else value, x.dtype).reshape(())
    if mode == "constant":
        return jax.lax.pad(x, fill, [(a, b, 0) for a, b in widths.tolist()])
    x = jax.lax.pad(x, fill, [(a, b, 0) for a, b in widths.clip(max=0).tolist()])
    return jnp.pad(x, widths.clip(min=0).tolist(), mode)


def _triangle(x: Any, k: Any = None, upper: int = 1) -> Any:
    return (jnp.triu if upper else jnp.tril)(x, *integers(k))


OPERATORS: dict[str, Callable[..., Any]] = {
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
