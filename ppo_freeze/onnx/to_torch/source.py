"""The nodes of an exported model as lines of TorchScript.

These are only the nodes that `from_jax` and `fusions.py` write, in the forms that they have there.
No name of the model's gets into the source. Each operator is old, as a robot's libtorch often is.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from ppo_freeze.errors import UsageError
from ppo_freeze.onnx.graph import Shape
from ppo_freeze.onnx.protos import needed_for
from ppo_freeze.onnx.to_torch.fusions import Fusion

# torch has these under the same name, in lower case.
_NAMESAKES = (
    *("Add", "Sub", "Mul", "Pow", "Neg", "Abs", "Sign", "Floor", "Ceil", "Round", "Reciprocal"),
    *("Sqrt", "Exp", "Log", "Erf", "Sigmoid", "Where", "MatMul", "Elu", "Linear"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
    *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
)
_FUNCTIONS = {name: name.lower() for name in _NAMESAKES} | {
    "Min": "minimum",
    "Max": "maximum",
    "Mod": "fmod",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
    "Not": "logical_not",
}


class Source:
    """The lines that compute a model's outputs.

    Attributes:
        lines: the statements, in order.
        weights: the arrays that they read, by their names as attributes of `self`.
        variables: the expression for each tensor, by its name in the model.
        constants: the model's arrays, by their names there.
        shapes: the names of the tensors that are shapes, which TorchScript holds as lists.
    """

    def __init__(self, model: onnx.ModelProto, inputs: Mapping[str, str]) -> None:
        """`inputs` has the variable that holds each of the model's inputs."""
        graph = model.graph
        self.lines: list[str] = []
        self.weights: dict[str, np.ndarray] = {}
        self.variables = dict(inputs)
        self.shapes: set[str] = set()
        self._types, sizes = _types_and_shapes(model)
        constants = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
        fusion = Fusion(graph, constants, sizes)
        self.constants = fusion.constants
        nodes, _ = needed_for([x.name for x in graph.output], fusion.nodes)
        for node in nodes:
            self._add(node)

    def tensor(self, name: str) -> str:
        """Returns the expression for one of the model's tensors."""
        if name not in self.variables:
            self.variables[name] = self.weight(self.constants[name])
        return self.variables[name]

    def weight(self, array: np.ndarray) -> str:
        """Returns the expression for an array that the module then holds."""
        name = f"weight_{len(self.weights)}"
        self.weights[name] = array
        return f"self.{name}"

    def numbers(self, name: str) -> Any:
        """Returns a constant as a list, or as a number."""
        return self.constants[name].tolist()

    def dtype(self, name: str) -> np.dtype[Any]:
        """Returns the type of a node's result."""
        return helper.tensor_dtype_to_np_dtype(self._types[name])

    def _add(self, node: onnx.NodeProto) -> None:
        op, (result,) = node.op_type, node.output
        if op == "Identity":
            self.variables[result] = self.tensor(node.input[0])
            return
        if op in _FUNCTIONS:
            value = f"torch.ops.aten.{_FUNCTIONS[op]}({', '.join(map(self.tensor, node.input))})"
        else:
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            value = _RULES[op](self, node, **attributes)
        if op == "Shape" or node.input[0] in self.shapes:
            self.shapes.add(result)
        self.variables[result] = f"_{len(self.lines)}"
        self.lines.append(f"{self.variables[result]} = {value}")


def _types_and_shapes(model: onnx.ModelProto) -> tuple[dict[str, int], dict[str, Shape]]:
    """Returns those of the inputs and of what nodes compute, for a batch of one."""
    single = onnx.ModelProto()
    single.CopyFrom(model)
    for value in single.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.dim_value = dim.dim_value or 1
    graph = onnx.shape_inference.infer_shapes(single, data_prop=True).graph
    tensors = {x.name: x.type.tensor_type for x in (*graph.input, *graph.value_info)}
    types, shapes = {}, {}
    for name, tensor in tensors.items():
        types[name] = tensor.elem_type
        if tensor.HasField("shape"):
            shapes[name] = tuple(dim.dim_value for dim in tensor.shape.dim)
    return types, shapes


def _torch_dtype(dtype: np.dtype[Any]) -> str:
    """Returns the expression for a type."""
    return str(torch.from_numpy(np.zeros(1, dtype)).dtype)


def _first(source: Source, node: onnx.NodeProto) -> str:
    return source.tensor(node.input[0])


def _cast(source: Source, node: onnx.NodeProto, to: int) -> str:
    return f"{_first(source, node)}.to({_torch_dtype(helper.tensor_dtype_to_np_dtype(to))})"


def _divide(source: Source, node: onnx.NodeProto) -> str:
    rounding = "" if source.dtype(node.output[0]).kind == "f" else ", rounding_mode='trunc'"
    return f"torch.div({', '.join(map(source.tensor, node.input))}{rounding})"


def _lstm(source: Source, node: onnx.NodeProto) -> str:
    x, hidden, cell, *weights = map(source.tensor, node.input)
    settings = "True, 1, 0.0, False, False, False"  # it has biases and one layer, and no more
    return f"torch.lstm({x}, [{hidden}, {cell}], [{', '.join(weights)}], {settings})"


def _reshape(source: Source, node: onnx.NodeProto) -> str:
    return f"{_first(source, node)}.reshape({source.numbers(node.input[1])})"


def _expand(source: Source, node: onnx.NodeProto) -> str:
    shape = node.input[1]
    sizes = source.tensor(shape) if shape in source.shapes else [-1, *source.numbers(shape)[1:]]
    return f"{_first(source, node)}.expand({sizes})"


def _concatenate(source: Source, node: onnx.NodeProto, axis: int) -> str:
    if node.input[0] in source.shapes:
        return f"{_first(source, node)} + {source.numbers(node.input[1])}"
    return f"torch.cat([{', '.join(map(source.tensor, node.input))}], {axis})"


def _gather(source: Source, node: onnx.NodeProto, axis: int = 0) -> str:
    """Takes the batch from a shape, or else entries from flat rows."""
    x, indices = _first(source, node), source.constants[node.input[1]]
    flat, start = indices.ravel(), int(indices.flat[0])
    if node.input[0] in source.shapes:
        return f"[{x}[{start}]]"
    if np.array_equal(flat, np.arange(start, start + flat.size)):
        taken = f"{x}.narrow({axis}, {start}, {flat.size})"
    else:
        taken = f"{x}.index_select({axis}, {source.weight(flat.astype(np.int64))})"
    return taken if indices.ndim == 1 else f"{taken}.reshape({[-1, *indices.shape]})"


def _slice(source: Source, node: onnx.NodeProto) -> str:
    (start,), (end,), (axis,) = map(source.numbers, node.input[1:])
    return f"{_first(source, node)}.narrow({axis}, {start}, {end - start})"


def _sum(source: Source, node: onnx.NodeProto, keepdims: int) -> str:
    dtype = _torch_dtype(source.dtype(node.output[0]))  # or torch would widen integers
    return f"{_first(source, node)}.sum({source.numbers(node.input[1])}, dtype={dtype})"


def _product(source: Source, node: onnx.NodeProto, axes: list[int], keepdims: int) -> str:
    dtype = _torch_dtype(source.dtype(node.output[0]))
    calls = [f".prod({axis}, dtype={dtype})" for axis in sorted(axes, reverse=True)]
    return _first(source, node) + "".join(calls)


def _cumulative_sum(source: Source, node: onnx.NodeProto, reverse: int) -> str:
    axis, dtype = source.numbers(node.input[1]), _torch_dtype(source.dtype(node.output[0]))
    flip = f".flip([{axis}])" if reverse else ""
    return f"{_first(source, node)}{flip}.cumsum({axis}, dtype={dtype}){flip}"


def _padded(x: str, pads: Sequence[int], value: str) -> str:
    """Pads the last axes. ONNX lists the starts and then the ends, and torch pairs, last first."""
    if not any(pads):
        return x
    pairs = np.reshape(pads, (2, -1)).T[::-1]
    return f"torch.constant_pad_nd({x}, {pairs.ravel().tolist()}, {value})"


def _pad(source: Source, node: onnx.NodeProto) -> str:
    value = f"float('{float(source.numbers(node.input[2]))}')"
    return _padded(_first(source, node), source.numbers(node.input[1]), value)


def _in_space(operator: str, strides: Sequence[int]) -> str:
    """Returns the function that slides a window along so many axes."""
    if len(strides) > 3:
        raise UsageError(
            f"the policy slides a window along {len(strides)} axes, and torch along 3 at most. "
            "Export it to ONNX"
        )
    return f"torch.ops.aten.{operator}{len(strides)}d"


def _convolution(
    source: Source,
    node: onnx.NodeProto,
    strides: list[int],
    pads: list[int],
    dilations: list[int],
    group: int,
    kernel_shape: Sequence[int] = (),
) -> str:
    x, kernel = _padded(_first(source, node), pads, "0.0"), source.tensor(node.input[1])
    settings = f"{strides}, {[0] * len(strides)}, {dilations}, {group}"
    return f"{_in_space('conv', strides)}({x}, {kernel}, None, {settings})"


def _max_pool(
    source: Source,
    node: onnx.NodeProto,
    kernel_shape: list[int],
    strides: list[int],
    dilations: list[int],
    pads: Sequence[int] = (),
) -> str:
    x = _padded(_first(source, node), pads, "float('-inf')")
    settings = f"{kernel_shape}, {strides}, {[0] * len(strides)}, {dilations}"
    return f"{_in_space('max_pool', strides)}({x}, {settings})"


def _average_pool(
    source: Source,
    node: onnx.NodeProto,
    kernel_shape: list[int],
    strides: list[int],
    pads: list[int],
    count_include_pad: int,
) -> str:
    x = _padded(_first(source, node), pads, "0.0")
    return f"{_in_space('avg_pool', strides)}({x}, {kernel_shape}, {strides})"


# Each takes the source, the node and its attributes, and returns an expression.
_RULES: dict[str, Callable[..., str]] = {
    "Cast": _cast,
    "Div": _divide,
    "Lstm": _lstm,
    "Item": lambda source, node, index: f"{_first(source, node)}[{index}]",
    "Shape": lambda source, node: f"{_first(source, node)}.size()",
    "Reshape": _reshape,
    "Transpose": lambda source, node, perm: f"{_first(source, node)}.permute({perm})",
    "Expand": _expand,
    "Concat": _concatenate,
    "Gather": _gather,
    "Slice": _slice,
    "ReduceSum": _sum,
    "ReduceProd": _product,
    "ReduceMin": lambda source, node, axes, keepdims: f"{_first(source, node)}.amin({axes})",
    "ReduceMax": lambda source, node, axes, keepdims: f"{_first(source, node)}.amax({axes})",
    "ArgMin": lambda source, node, axis, keepdims: f"{_first(source, node)}.argmin({axis})",
    "ArgMax": lambda source, node, axis, keepdims: f"{_first(source, node)}.argmax({axis})",
    "CumSum": _cumulative_sum,
    "Pad": _pad,
    "Conv": _convolution,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
}
