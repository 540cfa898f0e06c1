"""Comparing an imported policy with onnx's reference evaluator."""

from typing import Any

import jax
import numpy as np
import onnx
import onnx.version_converter
from onnx import helper

from ppo_freeze.errors import UsageError
from ppo_freeze.importers.onnx.evaluator import evaluator_of
from ppo_freeze.importers.onnx.file import needed_for, opset_of, refusing
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.params.tree import Tree

_SPREADS = 0.01, 0.1, 1.0  # of the observations. Small ones too, so that not all actions saturate.
TOLERANCE, HALF_TOLERANCE = 1e-3, 5e-2  # relative to the largest action, if that is above 1
_HALVES = {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}
# The evaluator gets these operators wrong before this opset, so it is given a converted model.
_MISREAD, _READ_WELL = {"BatchNormalization", "Softmax", "LogSoftmax"}, 14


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


def check_close(ours: Any, theirs: np.ndarray, tolerance: float, what: str, source: str) -> None:
    """Raises unless `ours` is near `theirs` wherever that is finite."""
    finite, difference = np.isfinite(theirs), np.inf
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
    generator, state = np.random.default_rng(0), spec.initial_state()
    rows, states, outputs = [], [], []
    for spread in _SPREADS:
        feed = {}
        for port in spec.inputs:
            dtype = helper.tensor_dtype_to_np_dtype(port["dtype"])
            draw = spread * generator.standard_normal([1] * port["batched"] + port["shape"])
            feed[port["name"]] = np.asarray(draw if dtype.kind == "f" else abs(draw), dtype)
        rows.append(np.concatenate([x.ravel() for x in feed.values()], dtype=np.float32))
        for port in (each["input"] for each in spec.states):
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
    *inputs, action = (
        helper.make_tensor_value_info(x["name"], x["dtype"], [1] * x["batched"] + x["shape"])
        for x in (*spec.inputs, *(each["input"] for each in spec.states), spec.output)
    )
    declared = {each.name: each for each in model.graph.output}
    outputs = [action, *(declared[name] for name in carried)]
    weights = [tensor for tensor in model.graph.initializer if tensor.name in needed]
    graph = helper.make_graph(nodes, "policy", inputs, outputs, weights)
    part = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset_of(model))])
    if opset_of(model) < _READ_WELL and any(node.op_type in _MISREAD for node in nodes):
        return onnx.version_converter.convert_version(part, _READ_WELL)
    return part
