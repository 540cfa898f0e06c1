"""A model's inputs and outputs, and what an export must keep of them."""

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from ppo_freeze.errors import UsageError
from ppo_freeze.importers.onnx.file import check_size, declared, needed_for
from ppo_freeze.networks.graph.elementwise import DTYPES
from ppo_freeze.networks.graph.inputs import Port


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Returns what a caller must feed. Older exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [each for each in graph.input if each.name not in weights]


def batch_of(action: onnx.ValueInfoProto) -> list[Any]:
    """Returns the size of the batch in a list, or an empty one. It may be fixed at any size."""
    return declared(action)[:1] if len(declared(action)) > 1 else []


def input_ports(
    graph: onnx.GraphProto, action: onnx.ValueInfoProto, pairs: Mapping[str, str]
) -> list[Port]:
    """Returns the inputs that the action depends on, other than the states that are in `pairs`."""
    _, needed = needed_for([action.name, *pairs.values()], graph.node)
    inputs = [each for each in fed_inputs(graph) if each.name in needed - pairs.keys()]
    if pairs and not inputs:
        raise UsageError("all its inputs are states, so it reads no observation")
    batch = batch_of(action)
    has_rows = any(len(declared(each)) > 1 for each in inputs)
    ports = []
    for each in inputs:
        dims = declared(each)
        fixed = [isinstance(n, int) for n in dims]
        batched = has_rows and bool(dims) and (not fixed[0] or dims[:1] in ([1], batch))
        if not (each.type.tensor_type.HasField("shape") and all(fixed[batched:])):
            raise UsageError(
                f"its input {each.name} has the shape {dims}, and only the batch may be left open"
            )
        if each.type.tensor_type.elem_type not in DTYPES:
            raise UsageError(f"its input {each.name} is not an array of numbers")
        check_size(4 * math.prod(dims[batched:]), f"its input {each.name}")
        ports.append(_port(each, batched, dims[batched:]))
    return ports


def output_port(action: onnx.ValueInfoProto, computed: Any, inputs: Sequence[Port]) -> Port:
    """Describes the output. `computed` has the action's shape and type for one observation."""
    if computed.dtype.kind != "f":
        raise UsageError(f"its output {action.name} is discrete, and actions must be continuous")
    batched = any(x["batched"] for x in inputs) and computed.ndim > 1 and computed.shape[0] == 1
    return _port(action, batched, computed.shape[batched:])


def shell_of(model: onnx.ModelProto, computed: Sequence[str]) -> str:
    """Returns what a script that runs the file may rely on, other than `computed`, in base64.

    That is a model with the file's inputs, outputs and metadata, and with the nodes for every
    output but the action and the states. What is computed from those will so follow the new ones.
    """
    others = [each.name for each in model.graph.output if each.name not in computed]
    nodes, needed = needed_for(others, model.graph.node, computed)
    weights = [tensor for tensor in model.graph.initializer if tensor.name in needed]
    graph = helper.make_graph(nodes, "policy", fed_inputs(model.graph), model.graph.output, weights)
    fields = ("ir_version", "opset_import", "metadata_props", "doc_string", "model_version")
    shell = onnx.ModelProto(graph=graph, **{name: getattr(model, name) for name in fields})
    return base64.b64encode(shell.SerializeToString()).decode()


def _port(value: onnx.ValueInfoProto, batched: bool, shape: Sequence[int]) -> Port:
    dtype = value.type.tensor_type.elem_type
    return Port(name=value.name, dtype=dtype, batched=batched, shape=list(shape))
