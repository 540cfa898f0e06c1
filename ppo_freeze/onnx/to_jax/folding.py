"""Splitting a model into constants and the nodes that depend on the observation.

With the batch at one, every shape is a number. So arithmetic on shapes and on weights is done here,
once, by onnx's own evaluator, and only what remains needs an operator of ours.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

from ppo_freeze.errors import UsageError, refusing
from ppo_freeze.onnx.graph import OPERATORS, Node, Port, results_of, shape_of
from ppo_freeze.onnx.limits import check_size
from ppo_freeze.onnx.operators.basic import DTYPES
from ppo_freeze.onnx.protos import bytes_of, needed_for, opset_of, reads
from ppo_freeze.onnx.to_jax.reference import evaluator_of

_SHAPE_ONLY = {"Shape", "Size"}
_SMALL = 64  # elements. Only so small a tensor can be a shape.


class Folded:
    """The part of a model that computes `outputs`.

    Attributes:
        nodes: those that depend on the observation or the state, in order.
        shapes: the shape and type of each tensor that does.
        constants: the value of each tensor that doesn't.
    """

    def __init__(
        self, model: onnx.ModelProto, inputs: Sequence[Port], outputs: Sequence[str]
    ) -> None:
        self._opset = opset_of(model)
        self._computed_bytes = 0
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self.shapes = {
            x["name"]: jax.ShapeDtypeStruct(shape_of(x), DTYPES[x["dtype"]]) for x in inputs
        }
        self._add_graph(model.graph, outputs)
        for name in outputs:
            if name not in self.shapes:
                raise UsageError(f"its output {name} is not computed from any input")

    def operand(self, name: str) -> np.ndarray:
        """Returns a constant as our operators take it, with floats of any width as float32."""
        value = self.constants[name]
        if value.dtype.kind in "biu":
            return value
        with np.errstate(over="ignore"):
            return value.astype(np.float32)

    def _add_graph(self, graph: onnx.GraphProto, outputs: Iterable[str]) -> None:
        nodes, needed = needed_for(outputs, graph.node)
        for tensor in graph.initializer:
            if tensor.name in needed:
                with refusing(f"its tensor {tensor.name} is damaged"):
                    self.constants[tensor.name] = numpy_helper.to_array(tensor)
        for node in nodes:
            with refusing(f"its {node.op_type} node for {node.output[0]} can't be run"):
                self._add(node)

    def _add(self, node: onnx.NodeProto) -> None:
        op = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        for name in node.input:
            if name and name not in self.constants and name not in self.shapes:
                raise UsageError(f"it is damaged: nothing computes {name} before a node reads it")
        constant = op in _SHAPE_ONLY or reads(node) <= self.constants.keys()
        if op == "If" and node.input[0] in self.constants:
            self._add_branch(node)
        elif op.startswith("Random") or op in ("Multinomial", "Bernoulli"):
            raise UsageError(f"its action is drawn at random, by {op}. Export a deterministic one")
        elif constant and onnx.defs.has(op) and op not in ("Loop", "Scan"):
            self._fold(node)
        elif op == "ScatterND" and self._replaces_all(node):
            self._add(helper.make_node("Identity", node.input[2:], node.output))
        elif op in OPERATORS:
            self._trace(node)
        else:
            raise UsageError(f"it uses the operator {op}, which we can't run")

    def _add_branch(self, node: onnx.NodeProto) -> None:
        taken = "then_branch" if self.constants[node.input[0]] else "else_branch"
        branch = helper.get_node_attr_value(node, taken)
        self._add_graph(branch, [each.name for each in branch.output])
        for inner, outer in zip(branch.output, node.output, strict=True):
            self._add(helper.make_node("Identity", [inner.name], [outer]))

    def _replaces_all(self, scatter: onnx.NodeProto) -> bool:
        """Returns whether it writes each row in order, as torch exports `state[:] = new`."""
        data, indices, updates = (self.constants.get(x, self.shapes.get(x)) for x in scatter.input)
        if not isinstance(indices, np.ndarray) or data is None or updates is None:
            return False
        replaces = all(_plain(each) == "none" for each in scatter.attribute)
        in_order = np.array_equal(indices, np.arange(data.shape[0])[:, None])
        return replaces and in_order and data.shape == updates.shape

    def _fold(self, node: onnx.NodeProto) -> None:
        """Computes a node's results now, as constants."""
        values = {}
        for name in reads(node):
            if name in self.shapes:  # only its shape is read
                values[name] = np.broadcast_to(np.float32(0), self.shapes[name].shape)
            else:
                values[name] = self.constants[name]
        if node.op_type not in ("Constant", "Identity"):
            self._computed_bytes += _bytes_of_results(node, values, self._opset)
            check_size(self._computed_bytes, "the constants that it computes")
        graph = helper.make_graph(
            [node],
            "constant",
            [helper.make_empty_tensor_value_info(name) for name in values],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        evaluator = evaluator_of(graph, {node.domain: self._opset})
        results = map(np.asarray, evaluator.run(None, values))
        self.constants.update(zip(evaluator.output_names, results, strict=True))

    def _trace(self, proto: onnx.NodeProto) -> None:
        """Keeps a node that depends on the observation, and works out its results' shapes."""
        attributes = {each.name: _plain(each) for each in proto.attribute}
        if proto.op_type == "Split":
            attributes["num_outputs"] = len(proto.output)
        if proto.op_type.endswith("Softmax") and self._opset < 13:
            attributes = {"axis": 1, "joins_later_axes": 1} | attributes
        if proto.op_type.endswith("Pool"):
            _check_pooling(attributes)
        inputs = list(proto.input)
        outputs = [name or f"unused/{len(self.nodes)}/{i}" for i, name in enumerate(proto.output)]
        node = Node(op=proto.op_type, inputs=inputs, outputs=outputs, attributes=attributes)
        fixed = {name: self.operand(name) for name in inputs if name in self.constants}
        varying = {name: self.shapes[name] for name in inputs if name in self.shapes}
        try:
            results = jax.eval_shape(lambda values: results_of(node, fixed | values), varying)
        except jax.errors.JAXTypeError:
            raise UsageError(
                f"its {node['op']} node has a shape or an axis that depends on the observation"
            ) from None
        for name, result in results.items():
            check_size(result.dtype.itemsize * math.prod(result.shape), f"its tensor {name}")
        self.shapes |= results
        self.nodes.append(node)


def _check_pooling(attributes: dict[str, Any]) -> None:
    axes = zip(attributes.get("kernel_shape", ()), attributes.get("dilations", ()), strict=False)
    dilated = any(size > 1 and dilation > 1 for size, dilation in axes)
    if dilated and attributes.get("auto_pad", "").startswith("SAME"):
        raise UsageError(
            "it pools with dilations under auto_pad, which onnxruntime and the ONNX standard "
            "pad differently. Export it with explicit pads"
        )


def _plain(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [each.decode() for each in value]
    return value.decode() if isinstance(value, bytes) else value


def _bytes_of_results(node: onnx.NodeProto, values: dict[str, np.ndarray], opset: int) -> int:
    """Returns what a node's outputs would take, without computing them."""
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in values.items()
    }
    data = {name: numpy_helper.from_array(x) for name, x in values.items() if x.size <= _SMALL}
    schema = onnx.defs.get_schema(node.op_type, opset)
    results = onnx.shape_inference.infer_node_outputs(
        schema, node, types, data, opset_imports=[helper.make_opsetid("", opset)]
    )
    tensors = [each.tensor_type for each in results.values() if each.tensor_type.elem_type]
    return sum(bytes_of([n.dim_value for n in x.shape.dim], x.elem_type) for x in tensors)
