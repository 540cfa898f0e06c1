"""An ONNX model as a `GraphSpec` and its variables, with its start flags and its bounds."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from ppo_freeze.errors import UsageError, refusing, warn
from ppo_freeze.onnx.graph import Port, StartFlag, State, as_literal, results_of, run, shape_of
from ppo_freeze.onnx.operators.basic import DTYPES, Array
from ppo_freeze.onnx.operators.layers import RECURRENT
from ppo_freeze.onnx.protos import fed_inputs, shell_of
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.onnx.to_jax.folding import Folded
from ppo_freeze.onnx.to_jax.interface import (
    FIRST_STATE_INPUT,
    check_action,
    choose_action,
    find_pairs,
    input_ports,
    output_port,
    parse_pairs,
    states_of,
)
from ppo_freeze.onnx.to_jax.loading import load_model
from ppo_freeze.onnx.to_jax.naming import name_constants
from ppo_freeze.onnx.to_jax.reference import check_import
from ppo_freeze.params.tree import Tree

_USUAL_FLAG_NAMES = r"episode_?starts?|is_(first|init)|first|resets?|dones?"
_SPREADS = np.array([[0.01], [0.1], [1.0]])  # small ones too, so that not all results saturate

# Operators whose results are extreme where their operands are. Others may give anything.
_IN_ALL_OPERANDS = {"Add", "Sum", "Min", "Max", "Concat"}
_IN_EITHER_OPERAND = {"Mul", "Sub"}
_IN_THE_FIRST = {
    *("Tanh", "Sigmoid", "HardSigmoid", "Softsign", "Clip", "Relu", "Atan", "Erf", "Neg", "Div"),
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"),
    *("Slice", "Split", "Gather", "Dropout"),
}
# A finite stand-in for no bound, which survives a product with zero, and what counts as near it.
_FAR, _UNBOUNDED = 1e30, 1e15
_LARGEST = float(np.finfo(np.float32).max)


def read_file(path: Path, assume: Mapping[str, Any]) -> tuple[GraphSpec, Tree, dict[str, Any]]:
    """Returns an ONNX file's graph, its variables, and what had to be assumed of it."""
    model = load_model(path)
    with refusing("it is damaged"):
        action = choose_action(model.graph, assume.get("output"))
        if "state" in assume:
            pairs = parse_pairs(assume["state"])
        else:
            pairs = find_pairs(model.graph, action.name)
        spec, variables = _translate(model, action, states_of(model.graph, action, pairs))
    has_other_outputs = len(model.graph.output) > 1 + len(pairs)
    return spec, variables, {"output": action.name} if has_other_outputs else {}


def read_export(
    data: bytes, pairs: Mapping[str, str], initial: Mapping[str, np.ndarray]
) -> tuple[GraphSpec, Tree]:
    """Returns the graph and the variables of a model that an importer has just exported.

    Args:
        data: the serialized model. Its first output is the action.
        pairs: for each input that is a state, the output that gives its next value.
        initial: for each of those inputs, its value at the start of an episode.
    """
    model = onnx.load_model_from_string(data)
    fed = {each.name for each in fed_inputs(model.graph)}
    # torch's exporter drops the input of a tensor that is only written.
    unread = {output for name, output in pairs.items() if name not in fed}
    for output in list(model.graph.output):
        if output.name in unread:
            model.graph.output.remove(output)
    action = model.graph.output[0]
    states = states_of(model.graph, action, {k: x for k, x in pairs.items() if k in fed})
    for state in states:
        value = initial[state["input"]["name"]]
        if value.any():
            state["initial"] = as_literal(value)
    with refusing("its export to ONNX can't be read"):
        return _translate(model, action, states)


def _translate(
    model: onnx.ModelProto, action: onnx.ValueInfoProto, carried: list[State]
) -> tuple[GraphSpec, Tree]:
    """Returns the graph and its variables, checked against onnx's reference evaluator."""
    check_action(model.graph, action.name)
    pairs = {each["input"]["name"]: each["output"] for each in carried}
    inputs = input_ports(model.graph, action, pairs)
    outputs = list(pairs.values())
    folded = Folded(model, inputs + [each["input"] for each in carried], [action.name, *outputs])
    _check_states(folded, carried)
    port = output_port(action, folded.shapes[action.name], inputs)
    nodes, literals, leaves, variables = name_constants(folded, action.name, outputs)
    shell = shell_of(model, [action.name, *outputs])
    spec = GraphSpec(inputs, port, nodes, literals, leaves, shell, states=carried)
    check_import(model, spec, variables)
    spec = _without_start_flags(spec, variables)
    return _with_bounds(spec, variables), variables


def _check_states(folded: Folded, states: Sequence[State]) -> None:
    """Refuses a state that changes its size, and warns of a layer that can remember nothing."""
    for state in states:
        port = state["input"]
        shape = list(folded.shapes[state["output"]].shape)
        if math.prod(shape) != math.prod(port["shape"]):
            raise UsageError(
                f"its state {port['name']} has the shape {port['shape']}, "
                f"but comes back from {state['output']} as {shape}"
            )
    for node in folded.nodes:
        if node["op"] not in RECURRENT:
            continue
        steps = folded.shapes[node["outputs"][0]].shape[node["attributes"].get("layout", 0)]
        if steps == 1 and folded.shapes.keys().isdisjoint(node["inputs"][FIRST_STATE_INPUT:]):
            warn(
                f"the imported {node['op']} starts afresh at every step, so it remembers nothing. "
                "Export the policy with its state as inputs and outputs"
            )


def _without_start_flags(spec: GraphSpec, variables: Tree) -> GraphSpec:
    """Returns the graph with constants for inputs such as `episode_starts` or `masks`.

    Such a flag only clears the state, and is told by that. We clear the state ourselves, so the
    constant says that the episode goes on, and the flag is no part of the observation.
    """
    if not spec.states:
        return spec
    for port in spec.inputs:
        if math.prod(port["shape"]) != 1 or len(spec.inputs) == 1:
            continue
        at_start = _value_at_start(spec, variables, port)
        if at_start is not None:
            spec = _set_aside(spec, StartFlag(input=port, at_start=at_start))
        elif re.fullmatch(_USUAL_FLAG_NAMES, port["name"].lower()):
            raise UsageError(
                f"its input {port['name']} seems to mark an episode's start, but it does not "
                "just set the state to zero. Export the policy without it"
            )
    return spec


def _value_at_start(spec: GraphSpec, variables: Tree, port: Port) -> int | None:
    """Returns the input's value, 0 or 1, that does just what a state of zeros does, if one does."""
    generator = np.random.default_rng(0)
    step = jax.jit(spec.step)
    rows = _SPREADS * generator.standard_normal((len(_SPREADS), spec.observation_size))
    column = sum(math.prod(x["shape"]) for x in spec.inputs[: spec.inputs.index(port)])
    sizes = {name: x.size for name, x in spec.initial_state().items()}
    states = {k: _SPREADS * generator.standard_normal((len(_SPREADS), n)) for k, n in sizes.items()}
    zeros = jax.tree.map(np.zeros_like, states)

    def results(flag: int, state: dict[str, np.ndarray]) -> np.ndarray:
        flagged = np.where(np.arange(spec.observation_size) == column, flag, rows)
        return np.hstack(jax.tree.leaves(step(variables, flagged, state)))

    for at_start in (1, 0):
        fresh = results(1 - at_start, zeros)
        clears = np.allclose(results(at_start, states), fresh, atol=1e-6)
        remembers = not np.allclose(results(1 - at_start, states), fresh, atol=1e-6)
        if clears and remembers:
            return at_start
    return None


def _set_aside(spec: GraphSpec, flag: StartFlag) -> GraphSpec:
    port = flag["input"]
    going_on = np.full(shape_of(port), 1 - flag["at_start"], DTYPES[port["dtype"]])
    return dataclasses.replace(
        spec,
        inputs=[each for each in spec.inputs if each != port],
        literals=spec.literals | {port["name"]: as_literal(going_on)},
        start_flags=[*spec.start_flags, flag],
    )


def _with_bounds(spec: GraphSpec, variables: Tree) -> GraphSpec:
    """Returns the graph with `low` and `high` for each action, if any action has a bound."""
    ends = jax.jit(lambda variables: _range_of_action(spec, variables))(variables)
    low, high = (np.asarray(end, float).ravel() for end in ends)
    has_low, has_high = np.abs(low) < _UNBOUNDED, np.abs(high) < _UNBOUNDED
    if not (has_low | has_high).any():
        return spec
    return dataclasses.replace(
        spec,
        low=np.where(has_low, low, -_LARGEST).tolist(),
        high=np.where(has_high, high, _LARGEST).tolist(),
    )


def _range_of_action(spec: GraphSpec, variables: Tree) -> tuple[Array, Array]:
    """Carries an interval for each element through the graph."""
    values = run(spec.nodes, spec.given(variables, jnp.zeros(spec.observation_size)))
    fixed = {name: values[name] for name in (*spec.literals, *spec.leaves)}
    lows, highs = dict(fixed), dict(fixed)
    for name in values.keys() - fixed.keys():
        highs[name] = jnp.full(values[name].shape, _FAR, "float32")
        lows[name] = -highs[name]
    for node in spec.nodes:
        op = node["op"]
        varying = [i for i, x in enumerate(node["inputs"]) if x and x not in fixed]
        floats = values[node["outputs"][0]].dtype == jnp.float32
        if floats and (
            op in _IN_ALL_OPERANDS
            or (op in _IN_EITHER_OPERAND and len(varying) == 1)
            or (op in _IN_THE_FIRST and varying == [0])
        ):
            one, other = results_of(node, lows), results_of(node, highs)
            lows |= {name: jnp.minimum(one[name], other[name]) for name in one}
            highs |= {name: jnp.maximum(one[name], other[name]) for name in one}
    return lows[spec.output["name"]], highs[spec.output["name"]]
