"""Which of a model's inputs and outputs are the observations, the action and the states."""

import collections
import enum
import math
import re
from collections.abc import Callable, Mapping, Sequence

import jax
import onnx
from onnx import helper, numpy_helper

from ppo_freeze.errors import UsageError, unknown
from ppo_freeze.onnx.graph import Port, State
from ppo_freeze.onnx.limits import check_size
from ppo_freeze.onnx.operators.basic import DTYPES, INDEXING
from ppo_freeze.onnx.operators.layers import RECURRENT
from ppo_freeze.onnx.protos import Dims, declared, fed_inputs, is_wide, needed_for, reads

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

# What the names of a state's input and output differ by, and words that name a memory.
_AFFIXES = r"(in|out)(put)?s?|next|new|prev|last|[\W_]"
_MEMORY = r"hidden|mem|carry|cell|rnn|lstm|gru|recurrent|^[hc]x?([\W_\d]|$)"
_REARRANGING = {*INDEXING, "Identity", "Cast"}
_CLEARS = {"Mul", "Where"}
FIRST_STATE_INPUT = 5  # of an LSTM's or a GRU's inputs, the first that holds a starting state
_CHOOSE = "Name each pair with `assume` state=IN=OUT+IN=OUT, or give state=none"

_Place = tuple[int, int]  # a recurrent node's number, and 0 for its hidden state or 1 for its cell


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
    ranked = [best, *unusable] if is_wide(best) else [*unusable, best]
    return max(ranked, key=_score)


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
    """Returns how each input varies, and each tensor that a node computes."""
    kinds = {each.name: _Variation.CONTINUOUS for each in fed_inputs(graph)}
    zeros = _zeros_of(graph)
    for node in graph.node:
        op = node.op_type
        operands = {node.input[0]} if op == "CastLike" else reads(node)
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


def batch_of(action: onnx.ValueInfoProto) -> Dims:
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
        batched = has_rows and bool(dims) and (isinstance(dims[0], str) or dims[0] in (1, *batch))
        shape = _fixed_shape(each, dims[1:] if batched else dims)
        if shape is None:
            raise UsageError(
                f"its input {each.name} has the shape {dims}, and only the batch may be left open"
            )
        if each.type.tensor_type.elem_type not in DTYPES:
            raise UsageError(f"its input {each.name} is not an array of numbers")
        check_size(4 * math.prod(shape), f"its input {each.name}")
        ports.append(_port(each, batched, shape))
    return ports


def output_port(
    action: onnx.ValueInfoProto, computed: jax.ShapeDtypeStruct, inputs: Sequence[Port]
) -> Port:
    """Describes the output. `computed` has the action's shape and type for one observation."""
    if computed.dtype.kind != "f":
        raise UsageError(f"its output {action.name} is discrete, and actions must be continuous")
    batched = any(x["batched"] for x in inputs) and computed.ndim > 1 and computed.shape[0] == 1
    return _port(action, batched, computed.shape[1:] if batched else computed.shape)


def _fixed_shape(value: onnx.ValueInfoProto, dims: Dims) -> list[int] | None:
    """Returns `dims` if the value declares a shape and none of them is open."""
    sizes = [n for n in dims if isinstance(n, int)]
    return sizes if value.type.tensor_type.HasField("shape") and sizes == dims else None


def _port(value: onnx.ValueInfoProto, batched: bool, shape: Sequence[int]) -> Port:
    dtype = value.type.tensor_type.elem_type
    return Port(name=value.name, dtype=dtype, batched=batched, shape=list(shape))


def parse_pairs(text: str) -> dict[str, str]:
    """Returns the output for each input, from `IN=OUT+IN=OUT` or `none`."""
    if text.lower() == "none":
        return {}
    pairs = [pair.split("=") for pair in text.split("+")]
    if any(len(pair) != 2 for pair in pairs):
        raise UsageError(f"`assume`: expected state=IN=OUT+IN=OUT, got {text!r}")
    return {pair[0]: pair[1] for pair in pairs}


def find_pairs(graph: onnx.GraphProto, action: str) -> dict[str, str]:
    """Returns the output that feeds each input of state that the action depends on."""
    places = _places(graph)
    pairs, fitting = _match_states(graph, action, places)
    _, needed = needed_for([action], graph.node)
    for _ in pairs:  # a state that is needed may itself need another
        carriers = [output for name, output in pairs.items() if name in needed]
        needed |= needed_for(carriers, graph.node)[1]
    inputs = [each.name for each in fed_inputs(graph) if each.name in needed]
    for name in inputs:
        if name not in pairs and (fitting.get(name) or name in places):
            found = f"it may be {' or '.join(fitting[name])}" if fitting.get(name) else "none fits"
            raise UsageError(
                f"its input {name} looks like a state, but it is unclear which output carries it "
                f"to the next step: {found}.\n  {_CHOOSE}"
            )
    return {name: pairs[name] for name in inputs if name in pairs}


def _match_states(
    graph: onnx.GraphProto, action: str, places: Mapping[str, frozenset[_Place]]
) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Returns the clear pairs of an input and an output, and the outputs that fit each input.

    A pair has one shape, and either one name, as `h_in` and `h_out` do, or one place in a
    recurrent layer. An input that is named like a memory needs only the shape.
    """
    inputs = fed_inputs(graph)
    if len(inputs) < 2:
        return {}, {}
    # Each takes the names of an input and an output. The surest comes first.
    tests: list[Callable[[str, str], bool]] = [
        lambda x, y: _same_name(x, y, ignored=_AFFIXES),
        lambda x, y: x in places and places[x] == places.get(y),
        lambda x, y: _same_name(x, y, ignored=rf"{_AFFIXES}|\d|n$"),
        lambda x, y: x in places or bool(re.search(_MEMORY, x.lower())),
    ]
    pairs: dict[str, str] = {}
    fitting: dict[str, list[str]] = {}
    for test in tests:
        free = [y for y in graph.output if y.name not in (action, *pairs.values())]
        unpaired = [x for x in inputs if x.name not in pairs]
        claims = collections.Counter[str]()
        for x in unpaired:
            fitting[x.name] = [y.name for y in free if _same_shape(x, y) and test(x.name, y.name)]
            claims.update(fitting[x.name])
        for x in unpaired:
            outputs = fitting[x.name]
            if len(outputs) == 1 and claims[outputs[0]] == 1:
                pairs[x.name] = outputs[0]
    return pairs, fitting


def _same_name(one: str, other: str, ignored: str) -> bool:
    """Returns whether the same letters remain of two names, without what `ignored` matches."""
    stem = re.sub(ignored, "", one.lower())
    return stem == re.sub(ignored, "", other.lower()) and bool(re.search("[a-z]", stem))


def states_of(
    graph: onnx.GraphProto, action: onnx.ValueInfoProto, pairs: Mapping[str, str]
) -> list[State]:
    """Returns each pair as a state that starts at zero, with the batch at one."""
    inputs = {each.name: each for each in fed_inputs(graph)}
    outputs = [each.name for each in graph.output]
    states = []
    for name, output in pairs.items():
        if name not in inputs:
            raise UsageError(f"`assume`: {unknown('input', name, inputs)}")
        if output not in outputs:
            raise UsageError(f"`assume`: {unknown('output', output, outputs)}")
        value = inputs[name]
        dims = declared(value)
        axis = _batch_axis(dims, batch_of(action))
        shape = _fixed_shape(value, [1 if i == axis else n for i, n in enumerate(dims)])
        if shape is None or value.type.tensor_type.elem_type not in DTYPES:
            raise UsageError(
                f"its state {name} has the shape {dims}. It must be an array of numbers, "
                "and only the batch may be left open"
            )
        check_size(4 * math.prod(shape), f"its state {name}")
        port = _port(value, batched=False, shape=shape)
        states.append(State(input=port, output=output, batch_axis=axis, initial=None))
    return states


def _places(graph: onnx.GraphProto) -> dict[str, frozenset[_Place]]:
    """Returns the recurrent layers' slots that a tensor fills or is taken from, if only rearranged.

    On its way in, a state may also be cleared by a flag, which is one number and fills no slot.
    """
    starts: dict[str, set[_Place]] = {}
    ends: dict[str, set[_Place]] = {}
    for number, node in reversed(list(enumerate(graph.node))):
        if node.op_type in RECURRENT:
            for slot, name in enumerate(node.input[FIRST_STATE_INPUT : FIRST_STATE_INPUT + 2]):
                starts.setdefault(name, set()).add((number, slot))
            ends |= {name: {(number, slot)} for slot, name in enumerate(node.output[1:]) if name}
        elif node.op_type in _REARRANGING | _CLEARS:
            slots = [starts.get(name, ()) for name in node.output]
            sources = node.input if node.op_type in _CLEARS else node.input[:1]
            for name in sources:
                starts.setdefault(name, set()).update(*slots)
    for node in graph.node:
        if node.op_type in _REARRANGING:
            ends[node.output[0]] = set().union(*(ends.get(name, ()) for name in node.input))
    found = {x.name: starts.get(x.name) for x in graph.input if is_wide(x)}
    found |= {y.name: ends.get(y.name) for y in graph.output}
    return {name: frozenset(slots) for name, slots in found.items() if slots}


def _same_shape(fed: onnx.ValueInfoProto, given: onnx.ValueInfoProto) -> bool:
    """Returns whether they fit. An open axis fits any size, and an undeclared shape any input."""
    one, other = declared(fed), declared(given)
    if len(one) != len(other):
        return not other or one[-1:] == other[-1:]
    return all(a == b or str in (type(a), type(b)) for a, b in zip(one, other, strict=True))


def _batch_axis(dims: Dims, batch: Dims) -> int | None:
    """Returns the open axis, or else the batch's in [layers, batch, size] or [batch, ...]."""
    for axis, size in enumerate(dims):
        if isinstance(size, str):
            return axis
    if len(dims) == 3 and dims[1] in batch:
        return 1
    if len(dims) > 1 and dims[0] in batch:
        return 0
    return None
