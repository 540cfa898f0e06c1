"""onnx's reference evaluator, with pooling done as the standard describes it.

The evaluator's own pooling fails, or gives other values than onnxruntime, for many a valid padding.
This one visits each window in turn, and shares no code with the operators that it checks.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun


def evaluator_of(
    proto: onnx.ModelProto | onnx.GraphProto, opsets: dict[str, int] | None = None
) -> ReferenceEvaluator:
    """Returns what runs a model, or a graph in the given opsets."""
    pools: list[type[OpRun]] = [MaxPool, AveragePool, LpPool, GlobalMaxPool, GlobalLpPool]
    return ReferenceEvaluator(proto, opsets=opsets, new_ops=pools)


class _Pool(OpRun):
    def combine(self, window: np.ndarray, padded_size: int, settings: dict[str, Any]) -> np.ndarray:
        """Returns [batch, channel] from a window's elements, [batch, channel, element]."""
        raise NotImplementedError

    def _run(self, x: np.ndarray, **settings: Any) -> tuple[np.ndarray]:
        axes = [_windows(x.shape[2:], axis, settings) for axis in range(x.ndim - 2)]
        result = np.empty((*x.shape[:2], *map(len, axes)), x.dtype)
        for place in np.ndindex(result.shape[2:]):
            indices, sizes = zip(*(axes[axis][i] for axis, i in enumerate(place)), strict=True)
            window = x[..., *np.ix_(*indices)].reshape(*x.shape[:2], -1)
            result[..., *place] = self.combine(window, math.prod(sizes), settings)
        return (result,)


class MaxPool(_Pool):
    def combine(self, window: np.ndarray, padded_size: int, settings: dict[str, Any]) -> np.ndarray:
        return window.max(axis=-1)


class AveragePool(_Pool):
    def combine(self, window: np.ndarray, padded_size: int, settings: dict[str, Any]) -> np.ndarray:
        count = padded_size if settings.get("count_include_pad") else window.shape[-1]
        return window.sum(axis=-1) / count


class LpPool(_Pool):
    def combine(self, window: np.ndarray, padded_size: int, settings: dict[str, Any]) -> np.ndarray:
        return np.linalg.norm(window, settings["p"], axis=-1)


class GlobalMaxPool(MaxPool):
    """The evaluator finds an operator by its class's name."""


class GlobalLpPool(LpPool):
    """Without a `kernel_shape`, the one window is the whole input."""


def _windows(
    space: Sequence[int], axis: int, settings: dict[str, Any]
) -> list[tuple[list[int], int]]:
    """Returns, for each window along an axis, its indices, and its size with the padding."""
    rank, size = len(space), space[axis]
    kernel = (settings.get("kernel_shape") or space)[axis]
    stride = (settings.get("strides") or [1] * rank)[axis]
    dilation = (settings.get("dilations") or [1] * rank)[axis]
    before, after = (settings.get("pads") or [0] * 2 * rank)[axis::rank]
    extent = (kernel - 1) * dilation + 1
    auto_pad = settings.get("auto_pad", "NOTSET")
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        padding = max((math.ceil(size / stride) - 1) * stride + extent - size, 0)
        before = padding // 2 if auto_pad == "SAME_UPPER" else math.ceil(padding / 2)
        after = padding - before
    rounded = math.ceil if settings.get("ceil_mode") else math.floor
    count = rounded((before + size + after - extent) / stride) + 1
    windows = []
    for start in range(-before, min(count * stride - before, size), stride):
        places = range(start, min(start + extent, size + after), dilation)
        windows.append(([i for i in places if 0 <= i < size], len(places)))
    return windows
