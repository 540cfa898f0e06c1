"""A policy as an ONNX model with the inputs and outputs that a deploy script expects."""

import abc
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ppo_freeze.errors import refusing
from ppo_freeze.onnx.from_jax.shell import (
    exported_states,
    feeds_of,
    set_into_shell,
    stepwise,
    widened,
)
from ppo_freeze.onnx.from_jax.translate import TracedPolicy, policy_to_model
from ppo_freeze.onnx.graph import NamedArrays, shape_of
from ppo_freeze.onnx.protos import Dims, declared
from ppo_freeze.onnx.spec import GraphSpec

OWN_METADATA = "ppo_freeze."  # the start of each key that describes the exported policy

Runner = Callable[[dict[str, np.ndarray]], list[np.ndarray]]  # the inputs by name to all outputs


class ExportedModel(abc.ABC):
    """A controller as an ONNX model. With an imported `base`, it has that file's interface.

    A subclass writes it in one format, and runs what it wrote. `metadata` is written beside the
    imported file's own. Its keys should start with `OWN_METADATA`.
    """

    runtime: str  # the library that runs the file

    def __init__(
        self,
        controller: TracedPolicy,
        base: GraphSpec | None,
        any_batch: bool,
        metadata: Mapping[str, str],
    ) -> None:
        base = base and widened(stepwise(base), controller)
        self._base = base
        self._feeds = feeds_of(controller, base)
        flags = base.start_flags if base else []
        self._going_on = {flag["input"]["name"]: 1 - flag["at_start"] for flag in flags}
        self._states = dict(zip(controller.states, exported_states(controller, base), strict=True))
        self._model = policy_to_model(controller)
        if base:
            states = list(self._states.values())
            self._model = set_into_shell(
                self._model, controller, base, self._feeds, states, any_batch
            )
        graph = self._model.graph
        self._action = base.output["name"] if base else controller.outputs[0]
        names = [each.name for each in graph.output]
        next_states = [state["output"] for state in self._states.values()]
        self._ours = [names.index(name) for name in (self._action, *next_states)]
        self._inputs = {each.name: each for each in graph.input}  # by their names before renaming
        _set_metadata(self._model, metadata)

    @abc.abstractmethod
    def _runner(self, data: bytes) -> Runner:
        """Returns the content of a file as a function with the model's inputs and outputs."""

    def tensors(self) -> dict[str, list[tuple[str, Dims, np.dtype[Any]]]]:
        """Returns the name, shape and type of each input and output."""
        outputs = list(self._model.graph.output)
        action, *states = (outputs[i] for i in self._ours)
        others = [x for i, x in enumerate(outputs) if i not in self._ours]
        groups = {
            "inputs": self._model.graph.input,
            "output": [action],
            "next states": states,
            "other outputs": others,
        }
        described = {}
        for group, values in groups.items():
            described[group] = [(x.name, declared(x), _dtype(x)) for x in values]
        return described

    def load(self, data: bytes) -> Callable[[NamedArrays], list[np.ndarray]]:
        """Returns the file as its runtime runs it, in the form of the controller's `step`."""
        runner = self._runner(data)
        fixed_batch = self._fixed_batch()

        def step(obs: NamedArrays) -> list[np.ndarray]:
            """Runs any number of rows. A fixed batch is filled as often as it takes."""
            size = len(next(iter(obs.values())))
            batch = fixed_batch or size
            calls = []
            for start in range(0, size, batch):
                rows = np.arange(start, start + batch) % size
                calls.append(self._run(runner, {k: np.asarray(x)[rows] for k, x in obs.items()}))
            return [np.concatenate(each)[:size] for each in zip(*calls, strict=True)]

        return step

    def _fixed_batch(self) -> int | None:
        """Returns the number of rows that the model takes, or None if it takes any."""
        port = self._feeds[0].ports[0]
        if not port["batched"] or any(x["batch_axis"] is None for x in self._states.values()):
            return 1
        size = declared(self._inputs[port["name"]])[0]
        return size if isinstance(size, int) else None

    def _run(self, runner: Runner, obs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Returns the actions and the next states for one batch, each as flat rows."""
        size = len(next(iter(obs.values())))
        given = self._in_files_form(obs, size)
        feed = {}
        for name, value in self._inputs.items():  # those that the action doesn't read get zeros
            shape = [n if isinstance(n, int) else size for n in declared(value)]
            blank = np.full(shape, self._going_on.get(name, 0))
            feed[value.name] = np.asarray(given.get(name, blank), _dtype(value))
        with refusing(f"{self.runtime} cannot run the export for a batch of {size}"):
            results = runner(feed)
        batch_axes = [0, *(state["batch_axis"] or 0 for state in self._states.values())]
        outputs = []
        for index, axis in zip(self._ours, batch_axes, strict=True):
            outputs.append(np.moveaxis(np.atleast_1d(results[index]), axis, 0).reshape(size, -1))
        return outputs

    def _in_files_form(self, obs: Mapping[str, np.ndarray], size: int) -> dict[str, np.ndarray]:
        """Returns a batch of the controller's inputs as the model's inputs."""
        given = {}
        for keys, ports in self._feeds:
            ends = np.cumsum([math.prod(port["shape"]) for port in ports])
            joined = np.hstack([obs[key].reshape(size, -1) for key in keys])
            parts = np.split(joined, ends[:-1], axis=1)
            for port, part in zip(ports, parts, strict=True):
                given[port["name"]] = part.reshape(shape_of(port, batch=-1))
        for key, state in self._states.items():
            port, axis = state["input"], state["batch_axis"]
            rows = [row.reshape(port["shape"]) for row in obs[key]]
            given[port["name"]] = rows[0] if axis is None else np.concatenate(rows, axis)
        return given


def _set_metadata(model: onnx.ModelProto, metadata: Mapping[str, str]) -> None:
    """Adds `metadata`, and drops what an earlier export said of the policy that it held."""
    kept = {x.key: x.value for x in model.metadata_props if not x.key.startswith(OWN_METADATA)}
    helper.set_model_props(model, {**kept, **metadata})


def _dtype(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
