"""Questions about ONNX's protos that both importing and exporting ask."""

import base64
import math
from collections.abc import Iterable, Sequence

import onnx
import onnx.inliner
from onnx import helper

from ppo_freeze.onnx.graph import Port

Dims = list[int | str]  # a number for each fixed axis, and a name for each open one


def opset_of(model: onnx.ModelProto) -> int:
    """Returns the version of the standard operators, or 0 if it names none."""
    return max((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), default=0)


def bytes_of(shape: Sequence[int], element_type: int) -> int:
    return abs(math.prod(shape)) * helper.tensor_dtype_to_np_dtype(element_type).itemsize


def declared(value: onnx.ValueInfoProto) -> Dims:
    """Returns the shape that an input or an output is declared with."""
    dims = value.type.tensor_type.shape.dim
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in dims]


def row_shape(value: onnx.ValueInfoProto) -> list[int]:
    """Returns the shape of one row of a tensor in which only the first axis is open."""
    return [dim.dim_value for dim in value.type.tensor_type.shape.dim[1:]]


def is_wide(value: onnx.ValueInfoProto) -> bool:
    """Returns whether it is declared with more than one entry, other than for an open batch."""
    return any(isinstance(n, int) and n > 1 for n in declared(value))


def reads(node: onnx.NodeProto) -> set[str]:
    """Returns the names of a node's inputs, and of what the branches inside it read."""
    inner = [each for attribute in node.attribute for each in attribute.g.node]
    return set(node.input).union(*map(reads, inner)) - {""}


def needed_for(
    names: Iterable[str], nodes: Sequence[onnx.NodeProto], given: Iterable[str] = ()
) -> tuple[list[onnx.NodeProto], set[str]]:
    """Returns the nodes that compute `names`, in order, and the tensors involved."""
    needed, given = set(names), set(given)
    kept = []
    for node in reversed(nodes):
        if (needed - given).intersection(node.output):
            kept.append(node)
            needed |= reads(node)
    return kept[::-1], needed


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Returns what a caller must feed. Older exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [each for each in graph.input if each.name not in weights]


def shell_of(model: onnx.ModelProto, computed: Sequence[str]) -> str:
    """Returns the file's shell, as text: all that a deploy script may rely on but `computed`.

    That is a model with the file's inputs, outputs and metadata, and with the nodes for every
    output but the action and the states. What is computed from those will so follow the new ones.
    """
    others = [each.name for each in model.graph.output if each.name not in computed]
    nodes, needed = needed_for(others, model.graph.node, computed)
    weights = [tensor for tensor in model.graph.initializer if tensor.name in needed]
    graph = helper.make_graph(nodes, "policy", fed_inputs(model.graph), model.graph.output, weights)
    fields = ("ir_version", "opset_import", "metadata_props", "doc_string", "model_version")
    shell = onnx.ModelProto(graph=graph, **{name: getattr(model, name) for name in fields})
    return encoded(shell)


def declaration(port: Port, batch: int | str = "batch") -> onnx.ValueInfoProto:
    """Returns a port as a graph declares it, with this size or name for its batch axis."""
    shape: Dims = [batch, *port["shape"]] if port["batched"] else [*port["shape"]]
    return helper.make_tensor_value_info(port["name"], port["dtype"], shape)


def encoded(model: onnx.ModelProto) -> str:
    """Returns a model as the text that `GraphSpec.shell` holds."""
    return base64.b64encode(model.SerializeToString()).decode()


def decoded(text: str) -> onnx.ModelProto:
    """Undoes `encoded`."""
    return onnx.load_model_from_string(base64.b64decode(text))
