"""Which of a model's inputs and outputs are the observations, the action and the states."""

import enum
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper

from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.onnx.graph import Port, State
from ppo_freeze.onnx.limits import check_size
from ppo_freeze.onnx.operators.basic import DTYPES, INDEXING
from ppo_freeze.onnx.operators.layers import RECURRENT
from ppo_freeze.onnx.protos import declared, fed_inputs, is_wide, needed_for, reads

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


_AFFIXES = r"(in|out)(put)?s?|next|new|prev|last|[\W_]"
_MEMORY = r"hidden|mem|carry|cell|rnn|lstm|gru|recurrent|^[hc]x?([\W_\d]|$)"
_REARRANGING = {*INDEXING, "Identity", "Cast"}
_CLEARS = {"Mul", "Where"}
FIRST_STATE_INPUT = 5  # of an LSTM's or a GRU's inputs, the first that holds a starting state
_CHOOSE = "Name each pair with `assume` state=IN=OUT+IN=OUT, or give state=none"


class _Variation(enum.IntEnum):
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
    kinds = _variations_of(graph)
    usable, unusable = [], []
    for output in graph.output:
        kind = kinds.get(output.name, _Variation.CONSTANT)
        if kind == _Variation.CONTINUOUS and not _is_random(graph, output):
            usable.append(output)
        elif kind != _Variation.CONSTANT:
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
    kind = _variations_of(graph).get(action, _Variation.CONSTANT)
    if kind != _Variation.CONTINUOUS:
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


def _variations_of(graph: onnx.GraphProto) -> dict[str, _Variation]:
    """Returns the kind of each input, and of each tensor that a node computes."""
    kinds = {each.name: _Variation.CONTINUOUS for each in fed_inputs(graph)}
    zeros = _zeros_of(graph)
    for node in graph.node:
        op, operands = node.op_type, reads(node)
        if op == "CastLike":
            operands = {node.input[0]}
        kind = max(
            (kinds.get(name, _Variation.CONSTANT) for name in operands), default=_Variation.CONSTANT
        )
        if op in _SHAPE_ONLY or (op == "Mul" and operands & zeros):
            kind = _Variation.CONSTANT
        elif op in _CHOOSING or _casts_to_integers(node):
            kind = min(kind, _Variation.DISCRETE)
        elif (
            op in _LAYERS and kind == _Variation.DISCRETE
        ):  # such as a network on a one-hot observation
            kind = _Variation.CONTINUOUS
        kinds |= dict.fromkeys(node.output, kind)
    for output in graph.output:
        element_type = output.type.tensor_type.elem_type
        if element_type and DTYPES.get(element_type) != "float32" and output.name in kinds:
            kinds[output.name] = min(kinds[output.name], _Variation.DISCRETE)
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


def _port(value: onnx.ValueInfoProto, batched: bool, shape: Sequence[int]) -> Port:
    dtype = value.type.tensor_type.elem_type
    return Port(name=value.name, dtype=dtype, batched=batched, shape=list(shape))


def parse_pairs(text: str) -> dict[str, str]:
    """Returns the output for each input, from `IN=OUT+IN=OUT` or `none`."""
    pairs = [] if text.lower() == "none" else [pair.split("=") for pair in text.split("+")]
    if any(len(pair) != 2 for pair in pairs):
        raise UsageError(f"`assume`: expected state=IN=OUT+IN=OUT, got {text!r}")
    return {pair[0]: pair[1] for pair in pairs}


def find_pairs(graph: onnx.GraphProto, action: str) -> dict[str, str]:
    """Returns the output that feeds each input of state that the action depends on.

    A pair has one shape, and either one name, as `h_in` and `h_out` do, or one place in a
    recurrent layer. An input that is named like a memory needs only the shape.
    """
    inputs, pairs = fed_inputs(graph), dict[str, str]()
    places = _places(graph)

    def same_name(ignored: str) -> Callable[[onnx.ValueInfoProto, onnx.ValueInfoProto], bool]:
        def test(*values: onnx.ValueInfoProto) -> bool:
            one, other = (re.sub(ignored, "", value.name.lower()) for value in values)
            return one == other and bool(re.search("[a-z]", one))

        return test

    tests: list[Callable[[onnx.ValueInfoProto, onnx.ValueInfoProto], bool]] = [
        same_name(_AFFIXES),
        lambda x, y: x.name in places and places[x.name] == places.get(y.name),
        same_name(rf"{_AFFIXES}|\d|n$"),
        lambda x, y: x.name in places or bool(re.search(_MEMORY, x.name.lower())),
    ]
    fitting: dict[str, list[str]] = {}
    for test in tests if len(inputs) > 1 else ():
        free = [y for y in graph.output if y.name not in (action, *pairs.values())]
        for x in (x for x in inputs if x.name not in pairs):
            fitting[x.name] = [y.name for y in free if _same_shape(x, y) and test(x, y)]
        claims = [y for x, outputs in fitting.items() if x not in pairs for y in outputs]
        pairs |= {x: y[0] for x, y in fitting.items() if len(y) == 1 == claims.count(y[0])}

    needed = needed_for([action], graph.node)[1]
    for _ in pairs:
        needed |= needed_for([y for x, y in pairs.items() if x in needed], graph.node)[1]
    for name in (x.name for x in inputs if x.name in needed and x.name not in pairs):
        if fitting.get(name) or name in places:
            found = f"it may be {' or '.join(fitting[name])}" if fitting.get(name) else "none fits"
            raise UsageError(
                f"its input {name} looks like a state, but it is unclear which output carries it "
                f"to the next step: {found}.\n  {_CHOOSE}"
            )
    return {x.name: pairs[x.name] for x in inputs if x.name in pairs and x.name in needed}


def states_of(
    graph: onnx.GraphProto, action: onnx.ValueInfoProto, pairs: Mapping[str, str]
) -> list[State]:
    """Returns each pair as a state that starts at zero, with the batch at one."""
    inputs = {each.name: each for each in fed_inputs(graph)}
    outputs, states = [each.name for each in graph.output], []
    for name, output in pairs.items():
        for what, given, choices in (("input", name, list(inputs)), ("output", output, outputs)):
            if given not in choices:
                raise UsageError(f"`assume`: {unknown(what, given, choices)}")
        dims, tensor = declared(inputs[name]), inputs[name].type.tensor_type
        axis = _batch_axis(dims, batch_of(action))
        shape = [1 if i == axis else n for i, n in enumerate(dims)]
        fixed = tensor.HasField("shape") and all(isinstance(n, int) for n in shape)
        if not (fixed and tensor.elem_type in DTYPES):
            raise UsageError(
                f"its state {name} has the shape {dims}. It must be an array of numbers, "
                "and only the batch may be left open"
            )
        check_size(4 * math.prod(shape), f"its state {name}")
        port = Port(name=name, dtype=tensor.elem_type, batched=False, shape=shape)
        states.append(State(input=port, output=output, batch_axis=axis, initial=None))
    return states


def _places(graph: onnx.GraphProto) -> dict[str, frozenset[tuple[int, int]]]:
    """Returns the recurrent layers' slots that a tensor fills or is taken from, by moves alone.

    On its way in, a state may also be cleared by a flag, which is one number and fills no slot.
    """
    starts: dict[str, set[tuple[int, int]]] = {}
    ends: dict[str, set[tuple[int, int]]] = {}
    for number, node in reversed(list(enumerate(graph.node))):
        if node.op_type in RECURRENT:
            for slot, name in enumerate(node.input[FIRST_STATE_INPUT : FIRST_STATE_INPUT + 2]):
                starts.setdefault(name, set()).add((number, slot))
            ends |= {name: {(number, slot)} for slot, name in enumerate(node.output[1:]) if name}
        elif node.op_type in _REARRANGING | _CLEARS:
            slots = [starts.get(name, ()) for name in node.output]
            for name in node.input if node.op_type in _CLEARS else node.input[:1]:
                starts.setdefault(name, set()).update(*slots)
    for node in (node for node in graph.node if node.op_type in _REARRANGING):
        ends[node.output[0]] = set().union(*(ends.get(name, ()) for name in node.input))
    found = {x.name: starts.get(x.name) for x in graph.input if is_wide(x)}
    found |= {y.name: ends.get(y.name) for y in graph.output}
    return {name: frozenset(slots) for name, slots in found.items() if slots}


def _same_shape(*values: onnx.ValueInfoProto) -> bool:
    """Returns whether they fit. An open axis fits any size, and an undeclared shape any input."""
    one, other = map(declared, values)
    if len(one) != len(other):
        return not other or one[-1:] == other[-1:]
    return all(a == b or str in (type(a), type(b)) for a, b in zip(one, other, strict=True))


def _batch_axis(dims: Sequence[int | str], batch: Sequence[int | str]) -> int | None:
    """Returns the open axis, or else the batch's in [layers, batch, size] or [batch, ...]."""
    axes = [i for i, n in enumerate(dims) if isinstance(n, str)]
    usual = [1, 0] if len(dims) == 3 else [0] * (len(dims) > 1)
    return next(iter(axes + [i for i in usual if dims[i] in batch]), None)
