"""Which of a model's outputs come back as inputs at the next step."""

import math
import re
from collections.abc import Callable, Mapping, Sequence

import onnx

from ppo_freeze.errors import UsageError, unknown, warn
from ppo_freeze.importers.onnx.file import check_size, declared, is_wide, needed_for
from ppo_freeze.importers.onnx.folding import Folded
from ppo_freeze.importers.onnx.interface import batch_of, fed_inputs
from ppo_freeze.networks.graph import moves, recurrent
from ppo_freeze.networks.graph.elementwise import DTYPES
from ppo_freeze.networks.graph.inputs import Port, State

Value = onnx.ValueInfoProto

_AFFIXES = r"(in|out)(put)?s?|next|new|prev|last|[\W_]"
_MEMORY = r"hidden|mem|carry|cell|rnn|lstm|gru|recurrent|^[hc]x?([\W_\d]|$)"
_MOVES = {*moves.OPERATORS, "Identity", "Cast"}
_CLEARS = {"Mul", "Where"}
_FIRST_START = 5  # of an LSTM's or a GRU's inputs, the first that holds a starting state
_CHOOSE = "Name each pair with `assume` state=IN=OUT+IN=OUT, or give state=none"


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

    def same_name(ignored: str) -> Callable[[Value, Value], bool]:
        def test(*values: Value) -> bool:
            one, other = (re.sub(ignored, "", value.name.lower()) for value in values)
            return one == other and bool(re.search("[a-z]", one))

        return test

    tests: list[Callable[[Value, Value], bool]] = [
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


def states_of(graph: onnx.GraphProto, action: Value, pairs: Mapping[str, str]) -> list[State]:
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


def check_states(folded: Folded, states: Sequence[State]) -> None:
    """Refuses a state that changes its size, and warns of a layer that can remember nothing."""
    for state in states:
        port, shape = state["input"], list(folded.shapes[state["output"]].shape)
        if math.prod(shape) != math.prod(port["shape"]):
            raise UsageError(
                f"its state {port['name']} has the shape {port['shape']}, "
                f"but comes back from {state['output']} as {shape}"
            )
    for node in (node for node in folded.nodes if node["op"] in recurrent.OPERATORS):
        steps = folded.shapes[node["outputs"][0]].shape[node["attributes"].get("layout", 0)]
        if steps == 1 and folded.shapes.keys().isdisjoint(node["inputs"][_FIRST_START:]):
            warn(
                f"the imported {node['op']} starts afresh at every step, so it remembers nothing. "
                "Export the policy with its state as inputs and outputs"
            )


def _places(graph: onnx.GraphProto) -> dict[str, frozenset[tuple[int, int]]]:
    """Returns the recurrent layers' slots that a tensor fills or is taken from, by moves alone.

    On its way in, a state may also be cleared by a flag, which is one number and fills no slot.
    """
    starts: dict[str, set[tuple[int, int]]] = {}
    ends: dict[str, set[tuple[int, int]]] = {}
    for number, node in reversed(list(enumerate(graph.node))):
        if node.op_type in recurrent.OPERATORS:
            for slot, name in enumerate(node.input[_FIRST_START : _FIRST_START + 2]):
                starts.setdefault(name, set()).add((number, slot))
            ends |= {name: {(number, slot)} for slot, name in enumerate(node.output[1:]) if name}
        elif node.op_type in _MOVES | _CLEARS:
            slots = [starts.get(name, ()) for name in node.output]
            for name in node.input if node.op_type in _CLEARS else node.input[:1]:
                starts.setdefault(name, set()).update(*slots)
    for node in (node for node in graph.node if node.op_type in _MOVES):
        ends[node.output[0]] = set().union(*(ends.get(name, ()) for name in node.input))
    found = {x.name: starts.get(x.name) for x in graph.input if is_wide(x)}
    found |= {y.name: ends.get(y.name) for y in graph.output}
    return {name: frozenset(slots) for name, slots in found.items() if slots}


def _same_shape(*values: Value) -> bool:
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
