"""An ONNX file as a base policy."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from brax.training.acme import running_statistics

from ppo_freeze.errors import UsageError
from ppo_freeze.importers.assumptions import Imported, warn_of_idle
from ppo_freeze.importers.onnx import file, interface, states
from ppo_freeze.importers.onnx.bounds import bounds_of
from ppo_freeze.importers.onnx.check import check_import
from ppo_freeze.importers.onnx.folding import Folded
from ppo_freeze.importers.onnx.naming import name_constants
from ppo_freeze.importers.onnx.outputs import check_action, choose_action
from ppo_freeze.importers.onnx.start_flags import without_start_flags
from ppo_freeze.networks.description import Description
from ppo_freeze.networks.graph.inputs import State, joined_shape
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.params.tree import Tree
from ppo_freeze.store.weights import Weights


def read(path: Path, assume: Mapping[str, Any]) -> Imported:
    """Returns the file's policy, which has no critic, no noise and no normalizer of ours."""
    warn_of_idle(assume, ("output", "state", "policy_obs_key"), path)
    try:
        model = file.load(path)
        with file.refusing("it is damaged"):
            action = choose_action(model.graph, assume.get("output"))
            if "state" in assume:
                pairs = states.parse_pairs(assume["state"])
            else:
                pairs = states.find_pairs(model.graph, action.name)
            carried = states.states_of(model.graph, action, pairs)
            spec, variables = translate(model, action, carried)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    assumed = {"output": action.name} if len(model.graph.output) > 1 + len(pairs) else {}
    return as_imported(spec, variables, assume, assumed)


def translate(
    model: onnx.ModelProto, action: onnx.ValueInfoProto, carried: list[State]
) -> tuple[GraphSpec, Tree]:
    """Returns the graph and its variables, checked against onnx's reference evaluator."""
    check_action(model.graph, action.name)
    pairs = {each["input"]["name"]: each["output"] for each in carried}
    inputs, outputs = interface.input_ports(model.graph, action, pairs), list(pairs.values())
    folded = Folded(model, inputs + [each["input"] for each in carried], [action.name, *outputs])
    states.check_states(folded, carried)
    port = interface.output_port(action, folded.shapes[action.name], inputs)
    nodes, literals, leaves, variables = name_constants(folded, action.name, outputs)
    shell = interface.shell_of(model, [action.name, *outputs])
    spec = GraphSpec(inputs, port, nodes, literals, leaves, shell, states=carried)
    check_import(model, spec, variables)
    spec = without_start_flags(spec, variables)
    return dataclasses.replace(spec, **bounds_of(spec, variables)), variables


def as_imported(
    spec: GraphSpec, variables: Tree, assume: Mapping[str, Any], assumed: dict[str, Any]
) -> Imported:
    """Returns a graph as a base policy alone."""
    if "policy_obs_key" in assume:
        spec = dataclasses.replace(spec, obs_keys=assume["policy_obs_key"].split("+"))
    shape = joined_shape(spec.inputs)
    options = {"spec": vars(spec), "policy_hidden_layer_sizes": None}
    description = Description("base", options, shape, spec.action_size, False)
    unused = running_statistics.init_state(np.zeros(shape[-1], np.float32))
    return Imported(Weights(unused, variables, None), description, assumed)
