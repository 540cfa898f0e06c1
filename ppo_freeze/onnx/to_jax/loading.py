"""Loading an ONNX file and the weights beside it, with sizes checked before anything is read."""

import graphlib
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper

from ppo_freeze.errors import UsageError, refusing
from ppo_freeze.onnx.limits import MAX_DEPTH, MAX_NODES, check_size
from ppo_freeze.onnx.protos import bytes_of, opset_of

OLDEST_OPSET = 7  # before it, broadcasting had other rules

FunctionKey = tuple[str, str, str]  # the domain, the name and the overload


def load_model(path: Path) -> onnx.ModelProto:
    """Returns the model with its weights inside, and its own functions spelled out."""
    check_size(path.stat().st_size, "reading it")
    try:
        model = onnx.load_model_from_string(path.read_bytes())
        whole = model.graph.node and model.graph.output and opset_of(model)
    except DecodeError:
        whole = False
    if not whole:
        raise UsageError("it is damaged or cut short, or is no ONNX model. Download it again")
    if opset_of(model) < OLDEST_OPSET:
        raise UsageError(f"it has opset {opset_of(model)}, and we read {OLDEST_OPSET} and later")
    with refusing("it is damaged"):
        tensors = list(_tensors(model))
        check_size(sum(bytes_of(x.dims, x.data_type) for x in tensors), "its weights")
        for tensor in filter(external_data_helper.uses_external_data, tensors):
            _load_external(tensor, path.parent)
        _check_count(len(_nodes_in(model.graph)))
        return _inlined(model)


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model with its own functions spelled out, one level of calls at a time.

    onnx's inliner drops a function's default attributes, and doesn't limit the size of its result.
    """
    functions = {(x.domain, x.name, x.overload): x for x in model.functions}
    order = graphlib.TopologicalSorter(dict.fromkeys(functions, ()))
    for caller, function in functions.items():
        called = {_callee(node) for node in _nodes_in(function)}
        for callee in called & functions.keys():
            order.add(callee, caller)
    order.prepare()
    for _ in range(MAX_DEPTH + 1):
        level = {key: functions[key] for key in order.get_ready()}
        if not level:
            return model
        _prepare_calls(model.graph, level)
        model.ClearField("functions")
        model.functions.extend(level.values())
        model = onnx.inliner.inline_local_functions(model)
        order.done(*level)
    raise UsageError(f"its functions call each other deeper than the limit of {MAX_DEPTH} levels")


def _prepare_calls(
    graph: onnx.GraphProto, functions: dict[FunctionKey, onnx.FunctionProto]
) -> None:
    """Gives each call of `functions` its default attributes, and checks the size that it adds."""
    nodes = _nodes_in(graph)
    count = len(nodes)
    size = sum(node.ByteSize() for node in graph.node)
    for node in nodes:
        if function := functions.get(_callee(node)):
            given = {each.name for each in node.attribute}
            node.attribute.extend(x for x in function.attribute_proto if x.name not in given)
            count += len(_nodes_in(function)) - 1
            size += function.ByteSize()
            _check_count(count)
            check_size(size, "spelling out its functions")


def _callee(node: onnx.NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def _nodes_in(body: onnx.GraphProto | onnx.FunctionProto) -> list[onnx.NodeProto]:
    """Returns the nodes at any depth: those in branches too."""
    nodes = list(body.node)
    for node in body.node:
        for attribute in node.attribute:
            nodes += _nodes_in(attribute.g)
    return nodes


def _check_count(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise UsageError(
            f"with any functions spelled out, it has more than the limit of {MAX_NODES:,} nodes"
        )


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Yields every tensor at any depth: initializers, and those in nodes and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if isinstance(value, Message):
            yield from _tensors(value)
        elif field.message_type:  # a list of messages
            for each in value:
                yield from _tensors(each)


def _load_external(tensor: onnx.TensorProto, folder: Path) -> None:
    """Reads no more than the tensor's shape needs. onnx refuses a file outside the folder."""
    entries = {each.key: each.value for each in tensor.external_data}
    file = folder / entries["location"]
    size = bytes_of(tensor.dims, tensor.data_type)
    if not file.is_file():
        raise UsageError(f"its weights are in {entries['location']}, which must lie beside it")
    length = min(int(entries.get("length", size)), size)
    if file.stat().st_size < int(entries.get("offset", 0)) + length:
        raise UsageError(f"its weights are in {entries['location']}, which is cut short")
    del tensor.external_data[:]
    for key, value in (entries | {"length": str(length)}).items():
        tensor.external_data.add(key=key, value=value)
    external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
