"""A policy as an ONNX model with the inputs and outputs that a deploy script expects."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from ppo_freeze.errors import UsageError, brief, refusing
from ppo_freeze.onnx.from_jax.shell import (
    exported_states,
    feeds_of,
    set_into_shell,
    stepwise,
    widened,
)
from ppo_freeze.onnx.from_jax.translate import (
    OTHER_ROUTE,
    TracedPolicy,
    policy_to_model,
)
from ppo_freeze.onnx.graph import NamedArrays, shape_of
from ppo_freeze.onnx.protos import Dims, declared, opset_of
from ppo_freeze.onnx.spec import GraphSpec

OWN_METADATA = "ppo_freeze."  # the start of each key that describes the exported policy


class OnnxExport:
    """A controller as an ONNX model. With an imported `base`, it has that file's interface.

    `metadata` is written beside that file's own. Its keys should start with `OWN_METADATA`.
    """

    def __init__(
        self,
        controller: TracedPolicy,
        base: GraphSpec | None,
        input_names: Sequence[str] = (),
        output_names: Sequence[str] = (),
        any_batch: bool = False,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        base = base and widened(stepwise(base), controller)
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
        action = base.output["name"] if base else controller.outputs[0]
        names = [each.name for each in graph.output]
        next_states = [state["output"] for state in self._states.values()]
        self._ours = [names.index(name) for name in (action, *next_states)]
        self._inputs = {each.name: each for each in graph.input}  # by their names before renaming
        _rename(graph, input_names, output_names)
        _set_metadata(self._model, metadata or {})

    @property
    def label(self) -> str:
        return f"ONNX, opset {opset_of(self._model)}"

    def serialize(self) -> bytes:
        return self._model.SerializeToString()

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
        """Returns the model as onnxruntime runs it, in the form of the controller's `step`."""
        session = _session_of(data)
        fixed_batch = self._fixed_batch()

        def step(obs: NamedArrays) -> list[np.ndarray]:
            """Runs any number of rows. A fixed batch is filled as often as it takes."""
            size = len(next(iter(obs.values())))
            batch = fixed_batch or size
            calls = []
            for start in range(0, size, batch):
                rows = np.arange(start, start + batch) % size
                calls.append(self._run(session, {k: np.asarray(x)[rows] for k, x in obs.items()}))
            return [np.concatenate(each)[:size] for each in zip(*calls, strict=True)]

        return step

    def _fixed_batch(self) -> int | None:
        """Returns the number of rows that the model takes, or None if it takes any."""
        port = self._feeds[0].ports[0]
        if not port["batched"] or any(x["batch_axis"] is None for x in self._states.values()):
            return 1
        size = declared(self._inputs[port["name"]])[0]
        return size if isinstance(size, int) else None

    def _run(
        self, session: onnxruntime.InferenceSession, obs: Mapping[str, np.ndarray]
    ) -> list[np.ndarray]:
        """Returns the actions and the next states for one batch, each as flat rows."""
        size = len(next(iter(obs.values())))
        given = self._in_files_form(obs, size)
        feed = {}
        for name, value in self._inputs.items():  # those that the action doesn't read get zeros
            shape = [n if isinstance(n, int) else size for n in declared(value)]
            blank = np.full(shape, self._going_on.get(name, 0))
            feed[value.name] = np.asarray(given.get(name, blank), _dtype(value))
        with refusing(f"onnxruntime cannot run the export for a batch of {size}"):
            results = session.run(None, feed)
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


def _rename(graph: onnx.GraphProto, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    new: dict[str, str] = {}
    sides = [("input", graph.input, inputs), ("output", graph.output, outputs)]
    for side, values, names in sides:
        old = [each.name for each in values]
        if names and len(names) != len(old):
            raise UsageError(
                f"`{side}_names`: expected a name for each of {', '.join(old)}, "
                f"got {', '.join(names)}"
            )
        new.update(zip(old, names, strict=False))
    tensors = {x.name for x in (*graph.input, *graph.initializer)}
    final = [new.get(x, x) for x in tensors.union(*(node.output for node in graph.node))]
    for name in new.values():
        if final.count(name) > 1:
            raise UsageError(f"`input_names`, `output_names`: two tensors would be named {name!r}")
    for value in (*graph.input, *graph.output):
        value.name = new.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [new.get(name, name) for name in node.input]
        node.output[:] = [new.get(name, name) for name in node.output]


def _dtype(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def _session_of(data: bytes) -> onnxruntime.InferenceSession:
    """Returns the model as onnxruntime runs it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # its pool ignores the cores that a job is confined to
    options.log_severity_level = 4  # what goes wrong is raised too
    try:
        onnx.checker.check_model(data, full_check=True)
        return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no other base
        raise UsageError(
            f"onnxruntime cannot run this policy: {brief(error)}\n  {OTHER_ROUTE}"
        ) from error
