"""An ONNX file as a base policy."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from brax.training.acme import running_statistics

from ppo_freeze.errors import UsageError
from ppo_freeze.importers.assumptions import Imported, warn_of_idle
from ppo_freeze.importers.onnx import file, interface
from ppo_freeze.importers.onnx.bounds import bounds_of
from ppo_freeze.importers.onnx.check import check_import
from ppo_freeze.importers.onnx.folding import Folded
from ppo_freeze.importers.onnx.naming import name_constants
from ppo_freeze.networks.description import Description
from ppo_freeze.networks.graph.inputs import joined_shape
from ppo_freeze.networks.graph.spec import GraphSpec
from ppo_freeze.params.tree import Tree
from ppo_freeze.store.weights import Weights


def read(path: Path, assume: Mapping[str, Any]) -> Imported:
    """Returns the file's policy, which has no critic, no noise and no normalizer of ours."""
    warn_of_idle(assume, ("output", "policy_obs_key"), path)
    try:
        model = file.load(path)
        with file.refusing("it is damaged"):
            spec, variables = _translate(model, assume.get("output"))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    if "policy_obs_key" in assume:
        spec = dataclasses.replace(spec, obs_keys=assume["policy_obs_key"].split("+"))
    shape = joined_shape(spec.inputs)
    options = {"spec": vars(spec), "policy_hidden_layer_sizes": None}
    description = Description("base", options, shape, spec.action_size, False)
    unused = running_statistics.init_state(np.zeros(shape[-1], np.float32))
    assumed = {"output": spec.output["name"]} if len(model.graph.output) > 1 else {}
    return Imported(Weights(unused, variables, None), description, assumed)


def _translate(model: Any, output: str | None) -> tuple[GraphSpec, Tree]:
    action = interface.choose_action(model.graph, output)
    interface.check_feed_forward(model.graph, action.name)
    inputs = interface.input_ports(model.graph, action)
    folded = Folded(model, inputs, action.name)
    port = interface.output_port(action, folded.shapes[action.name], inputs)
    nodes, literals, leaves, variables = name_constants(folded, action.name)
    spec = GraphSpec(inputs, port, nodes, literals, leaves, interface.shell_of(model, action))
    check_import(model, spec, variables)
    return dataclasses.replace(spec, **bounds_of(spec, variables)), variables
