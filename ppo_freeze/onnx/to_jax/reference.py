"""Comparing an imported policy with onnx's reference evaluator.

The evaluator's own pooling fails, or gives other values than onnxruntime, for many a valid padding.
The pooling here visits each window in turn, and shares no code with the operators that it checks.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import onnx
import onnx.version_converter
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from ppo_freeze.errors import UsageError, refusing
from ppo_freeze.onnx.graph import shape_of
from ppo_freeze.onnx.operators.basic import Array
from ppo_freeze.onnx.protos import declaration, needed_for, opset_of
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.params.tree import Tree

_SPREADS = 0.01, 0.1, 1.0  # of the observations. Small ones too, so that not all actions saturate.
TOLERANCE, HALF_TOLERANCE = 1e-3, 5e-2  # relative to the largest action, if that is above 1
_HALVES = {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}
# The evaluator gets these operators wrong before this opset, so it is given a converted model.
_MISREAD = {"BatchNormalization", "Softmax", "LogSoftmax"}
_READ_WELL = 14


def check_import(model: onnx.ModelProto, spec: GraphSpec, variables: Tree) -> None:
    """Raises unless the graph gives the file's actions and states for some random observations."""
    with refusing("onnx's reference evaluator can't run it"), np.errstate(all="ignore"):
        rows, states, expected = _reference_steps(model, spec)
    with jax.default_matmul_precision("highest"):
        actions, after = jax.jit(spec.step)(variables, rows, states)
    if not np.isfinite(expected[0]).any():
        raise UsageError("its actions are NaN or infinite")
    types = {x.data_type for x in model.graph.initializer} | {x["dtype"] for x in spec.inputs}
    tolerance = HALF_TOLERANCE if types & _HALVES else TOLERANCE
    check_close(actions, expected[0], tolerance, "actions", "onnx's reference evaluator")
    for name, theirs in zip(states, expected[1:], strict=True):
        check_close(after[name], theirs, tolerance, "states", "onnx's reference evaluator")


def check_close(ours: Array, theirs: np.ndarray, tolerance: float, what: str, source: str) -> None:
    """Raises unless `ours` is near `theirs` wherever that is finite."""
    finite = np.isfinite(theirs)
    difference = np.inf
    if ours.shape == theirs.shape:
        difference = np.abs(np.asarray(ours) - theirs)[finite].max(initial=0)
    if not difference <= tolerance * np.abs(theirs[finite]).max(initial=1):
        raise UsageError(
            f"once imported, its {what} differ from those of {source} by {difference:.1e}, "
            "so it is not used"
        )


def _reference_steps(
    model: onnx.ModelProto, spec: GraphSpec
) -> tuple[np.ndarray, dict[str, np.ndarray], list[np.ndarray]]:
    """Returns, for a few steps in a row, the observations, the states fed, and each output."""
    evaluator: Any = evaluator_of(_policy_only(model, spec))
    generator = np.random.default_rng(0)
    state = spec.initial_state()
    rows, states, outputs = [], [], []
    for spread in _SPREADS:
        feed = {}
        for port in spec.inputs:
            dtype = helper.tensor_dtype_to_np_dtype(port["dtype"])
            draw = spread * generator.standard_normal(shape_of(port))
            feed[port["name"]] = np.asarray(draw if dtype.kind == "f" else abs(draw), dtype)
        rows.append(np.concatenate([x.ravel() for x in feed.values()], dtype=np.float32))
        for each in spec.states:
            port = each["input"]
            dtype = helper.tensor_dtype_to_np_dtype(port["dtype"])
            feed[port["name"]] = state[port["name"]].reshape(port["shape"]).astype(dtype)
        states.append(state)
        outputs.append([np.ravel(x).astype(np.float32) for x in evaluator.run(None, feed)])
        state = dict(zip(state, outputs[-1][1:], strict=True))
    fed = {name: np.stack([each[name] for each in states]) for name in state}
    return np.stack(rows), fed, [np.array(each, float) for each in zip(*outputs, strict=True)]


def _policy_only(model: onnx.ModelProto, spec: GraphSpec) -> onnx.ModelProto:
    """Returns the model for a batch of one, with the action and the states as its only outputs."""
    carried = [each["output"] for each in spec.states]
    nodes, needed = needed_for([spec.output["name"], *carried], model.graph.node)
    ports = [*spec.inputs, *(each["input"] for each in spec.states)]
    inputs = [declaration(port, batch=1) for port in ports]
    by_name = {each.name: each for each in model.graph.output}
    outputs = [declaration(spec.output, batch=1), *(by_name[name] for name in carried)]
    weights = [tensor for tensor in model.graph.initializer if tensor.name in needed]
    graph = helper.make_graph(nodes, "policy", inputs, outputs, weights)
    part = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset_of(model))])
    if opset_of(model) < _READ_WELL and any(node.op_type in _MISREAD for node in nodes):
        return onnx.version_converter.convert_version(part, _READ_WELL)
    return part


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
