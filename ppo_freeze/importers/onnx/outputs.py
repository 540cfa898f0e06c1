"""Which of a model's outputs is the action."""

import enum
import re

import onnx
from onnx import helper, numpy_helper

from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.importers.onnx.file import is_wide, needed_for, reads
from ppo_freeze.importers.onnx.interface import fed_inputs
from ppo_freeze.networks.graph.elementwise import DTYPES

# Words in an output's name that speak for or against its being the action.
_HINTS = {
    r"std|sigma|var|prob|logit|value|critic|mask|shape|version|memory": -4,
    r"state|hidden|cell|recurrent|^[hc]x?_?(out|n)": -3,
    r"determin": 2,
    r"act": 2,
    r"mean|(\b|_)mus?(\b|_)": 1,
}
_SHAPE_ONLY = {"Shape", "Size", "RandomNormalLike", "RandomUniformLike", "EyeLike"}
_CHOOSING = {
    *("ArgMax", "ArgMin", "Hardmax", "Multinomial", "Bernoulli", "Sign", "Round", "Floor", "Ceil"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"),
}
_LAYERS = {"Gemm", "MatMul", "Einsum", "Conv", "LSTM", "GRU"}


class Kind(enum.IntEnum):
    """How a tensor varies with the model's inputs, whatever its type."""

    CONSTANT = 0
    DISCRETE = 1
    CONTINUOUS = 2


def choose_action(graph: onnx.GraphProto, chosen: str | None) -> onnx.ValueInfoProto:
    """Returns the output that is most like a deterministic action, or of equals the first.

    If the policy's action is discrete or random, that is returned, to be refused: a value or the
    logits beside it are no stand-in.
    """
    outputs = {each.name: each for each in graph.output}
    if chosen:
        if chosen not in outputs:
            raise UsageError(f"`assume`: {unknown('output', chosen, outputs)}")
        return outputs[chosen]
    kinds = _kinds_of(graph)
    usable, unusable = [], []
    for output in graph.output:
        kind = kinds.get(output.name, Kind.CONSTANT)
        if kind == Kind.CONTINUOUS and not _is_random(graph, output):
            usable.append(output)
        elif kind != Kind.CONSTANT:
            unusable.append(output)
    if not usable:
        return max(unusable or graph.output, key=_score)
    best = max(usable, key=lambda output: (_score(output), is_wide(output)))
    if _score(best) > 0:
        return best
    # Of equals the first counts, and a lone number without a telling name is likely a value.
    return max([best, *unusable] if is_wide(best) else [*unusable, best], key=_score)


def check_action(graph: onnx.GraphProto, action: str) -> None:
    """Raises unless the output varies continuously with the inputs."""
    kind = _kinds_of(graph).get(action, Kind.CONSTANT)
    if kind != Kind.CONTINUOUS:
        raise UsageError(
            f"its output {action} is {kind.name.lower()}, and an action must vary continuously "
            "with the observation. If another output is the action, name it with `assume` output"
        )


def _score(output: onnx.ValueInfoProto) -> int:
    if output.name.startswith("onnx::"):  # torch names an unnamed tensor after a node that reads it
        return 0
    return sum(x for words, x in _HINTS.items() if re.search(words, output.name.lower()))


def _is_random(graph: onnx.GraphProto, output: onnx.ValueInfoProto) -> bool:
    nodes, _ = needed_for([output.name], graph.node)
    return any(node.op_type.startswith(("Random", "Multinomial", "Bernoulli")) for node in nodes)


def _kinds_of(graph: onnx.GraphProto) -> dict[str, Kind]:
    """Returns the kind of each input, and of each tensor that a node computes."""
    kinds = {each.name: Kind.CONTINUOUS for each in fed_inputs(graph)}
    zeros = _zeros_of(graph)
    for node in graph.node:
        op, operands = node.op_type, reads(node)
        if op == "CastLike":
            operands = {node.input[0]}
        kind = max((kinds.get(name, Kind.CONSTANT) for name in operands), default=Kind.CONSTANT)
        if op in _SHAPE_ONLY or (op == "Mul" and operands & zeros):
            kind = Kind.CONSTANT
        elif op in _CHOOSING or _casts_to_integers(node):
            kind = min(kind, Kind.DISCRETE)
        elif op in _LAYERS and kind == Kind.DISCRETE:  # such as a network on a one-hot observation
            kind = Kind.CONTINUOUS
        kinds |= dict.fromkeys(node.output, kind)
    for output in graph.output:
        element_type = output.type.tensor_type.elem_type
        if element_type and DTYPES.get(element_type) != "float32" and output.name in kinds:
            kinds[output.name] = min(kinds[output.name], Kind.DISCRETE)
    return kinds


def _casts_to_integers(node: onnx.NodeProto) -> bool:
    if node.op_type != "Cast":
        return False
    return DTYPES.get(helper.get_node_attr_value(node, "to")) != "float32"


def _zeros_of(graph: onnx.GraphProto) -> set[str]:
    """Returns the factors that are zero. `0 * mean + log_std` gives a constant a batch axis."""
    factors = {name for node in graph.node if node.op_type == "Mul" for name in node.input}
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            tensors[node.output[0]] = node.attribute[0].t
    return {x for x in factors & tensors.keys() if not numpy_helper.to_array(tensors[x]).any()}
