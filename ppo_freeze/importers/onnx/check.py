"""Comparing an imported policy with onnx's reference evaluator."""

from typing import Any

import jax
import numpy as np
import onnx
import onnx.version_converter
from onnx import helper
from onnx.reference import ReferenceEvaluator

from ppo_freeze.errors import UsageError
from ppo_freeze.importers.onnx.file import needed_for, opset_of, refusing
from ppo_freeze.networks.graph.spec import GraphSpec
from ppo_freeze.params.tree import Tree

_SPREADS = 0.01, 0.1, 1.0  # of the observations. Small ones too, so that not all actions saturate.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2  # relative to the largest action, if that is above 1
_HALVES = {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}
# The evaluator gets these operators wrong before this opset, so it is given a converted model.
_MISREAD, _READ_WELL = {"BatchNormalization", "Softmax", "LogSoftmax"}, 14


def check_import(model: onnx.ModelProto, spec: GraphSpec, variables: Tree) -> None:
    """Raises unless the graph gives the file's actions for some random observations."""
    generator = np.random.default_rng(0)
    feeds: list[dict[str, np.ndarray]] = [{} for _ in _SPREADS]
    for port in spec.inputs:
        dtype = helper.tensor_dtype_to_np_dtype(port["dtype"])
        for feed, spread in zip(feeds, _SPREADS, strict=True):
            draw = spread * generator.standard_normal([1] * port["batched"] + port["shape"])
            feed[port["name"]] = np.asarray(draw if dtype.kind == "f" else abs(draw), dtype)
    with refusing("onnx's reference evaluator can't run it"), np.errstate(all="ignore"):
        evaluator: Any = ReferenceEvaluator(_action_only(model, spec))
        expected = np.array([np.ravel(evaluator.run(None, feed)[0]) for feed in feeds], float)
    rows = [np.concatenate([x.ravel() for x in feed.values()], dtype=np.float32) for feed in feeds]
    with jax.default_matmul_precision("highest"):
        actions = np.asarray(jax.jit(spec.act)(variables, np.stack(rows)))
    finite = np.isfinite(expected)
    if not finite.any():
        raise UsageError("its actions are NaN or infinite")
    types = {x.data_type for x in model.graph.initializer} | {x["dtype"] for x in spec.inputs}
    tolerance = _HALF_TOLERANCE if types & _HALVES else _TOLERANCE
    same_shape = actions.shape == expected.shape
    difference = np.abs(actions - expected)[finite].max() if same_shape else np.inf
    if not difference <= tolerance * max(np.abs(expected[finite]).max(), 1):
        raise UsageError(
            f"once imported, its actions differ from those of onnx's reference evaluator by "
            f"{difference:.1e}, so it is not used"
        )


def _action_only(model: onnx.ModelProto, spec: GraphSpec) -> onnx.ModelProto:
    """Returns the model for a batch of one, without its other outputs."""
    nodes, needed = needed_for([spec.output["name"]], model.graph.node)
    *inputs, output = (
        helper.make_tensor_value_info(x["name"], x["dtype"], [1] * x["batched"] + x["shape"])
        for x in (*spec.inputs, spec.output)
    )
    weights = [tensor for tensor in model.graph.initializer if tensor.name in needed]
    graph = helper.make_graph(nodes, "policy", inputs, [output], weights)
    part = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset_of(model))])
    if opset_of(model) < _READ_WELL and any(node.op_type in _MISREAD for node in nodes):
        return onnx.version_converter.convert_version(part, _READ_WELL)
    return part
