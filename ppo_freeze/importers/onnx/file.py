"""Loading an ONNX file and the weights beside it, with sizes checked before anything is read."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper, helper

from ppo_freeze.errors import UsageError, brief

MAX_BYTES = 2**30  # for the file, for all its weights, and for what is computed from them
OLDEST_OPSET = 7  # before it, broadcasting had other rules


def check_size(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise UsageError(
            f"{what} would take {size / 2**30:,.1f} GiB, past the limit of {MAX_BYTES >> 30} GiB"
        )


@contextlib.contextmanager
def refusing(problem: str) -> Iterator[None]:
    """Turns what a library raises about a file's content into a short error."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # onnx's errors have no other base
        raise UsageError(f"{problem}: {brief(error)}") from error


def load(path: Path) -> onnx.ModelProto:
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
        return onnx.inliner.inline_local_functions(model) if model.functions else model


def opset_of(model: onnx.ModelProto) -> int:
    return max((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), default=0)


def bytes_of(shape: Sequence[int], element_type: int) -> int:
    return abs(math.prod(shape)) * helper.tensor_dtype_to_np_dtype(element_type).itemsize


def declared(value: onnx.ValueInfoProto) -> list[Any]:
    """Returns a number for each fixed axis, and a name for each open one."""
    dims = value.type.tensor_type.shape.dim
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in dims]


def reads(node: onnx.NodeProto) -> set[str]:
    """Returns the names of a node's inputs, and of what the branches inside it read."""
    inner = [each for attribute in node.attribute for each in attribute.g.node]
    return set(node.input).union(*map(reads, inner)) - {""}


def needed_for(
    names: Iterable[str], nodes: Sequence[onnx.NodeProto], given: Iterable[str] = ()
) -> tuple[list[onnx.NodeProto], set[str]]:
    """Returns the nodes that compute `names`, in order, and the tensors involved."""
    needed, given, kept = set(names), set(given), []
    for node in reversed(nodes):
        if (needed - given).intersection(node.output):
            kept.append(node)
            needed |= reads(node)
    return kept[::-1], needed


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Yields every tensor at any depth: initializers, and those in nodes and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if isinstance(value, Message) else value:
                yield from _tensors(each)


def _load_external(tensor: onnx.TensorProto, folder: Path) -> None:
    """Reads no more than the tensor's shape needs. onnx refuses a file outside the folder."""
    entries = {each.key: each.value for each in tensor.external_data}
    file, size = folder / entries["location"], bytes_of(tensor.dims, tensor.data_type)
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
