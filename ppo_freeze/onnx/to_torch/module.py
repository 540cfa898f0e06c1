"""An export as a TorchScript module: observations in, the action out, and the state in buffers."""

import base64
import contextlib
import io
import json
import keyword
import math
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import helper

from ppo_freeze.errors import refusing, warn
from ppo_freeze.onnx.from_jax.exported import ExportedModel, Runner
from ppo_freeze.onnx.from_jax.shell import without_other_outputs
from ppo_freeze.onnx.from_jax.translate import TracedPolicy
from ppo_freeze.onnx.graph import RESETS, Port, ScriptForm, State, from_literal
from ppo_freeze.onnx.protos import Dims, decoded
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.onnx.to_torch.source import Source

METADATA_FILE = "ppo_freeze.json"  # among the module's extra files

_PLAIN_FORM = ScriptForm(argument="", results=None, place=None, buffers=[], extra_files={})
_RESERVED = {"self", "torch", "ops", "float", "int", "bool", "annotate", "forward", *RESETS}


class _Buffer(NamedTuple):
    """One of the model's states as the module holds it."""

    name: str
    state: State
    initial: np.ndarray

    @property
    def input(self) -> str:
        return self.state["input"]["name"]


class TorchScriptExport(ExportedModel):
    """The model as a module. If the base came from TorchScript, it is called as that file was."""

    runtime = "torch"
    label = "TorchScript"

    def __init__(
        self, controller: TracedPolicy, base: GraphSpec | None, metadata: Mapping[str, str]
    ) -> None:
        if base:
            _warn_of_other_outputs(base)
            base = without_other_outputs(base)
        super().__init__(controller, base, bool(base and _has_batch_axes(base)), metadata)
        self._form = (base and base.script) or _PLAIN_FORM
        self._buffers = _buffers_of(self._states.values(), self._form["buffers"])
        carried = [buffer.input for buffer in self._buffers]
        self._arguments: dict[str, str] = {}  # the name in `forward` of each other input
        for name in self._inputs:
            if name not in carried:
                wanted = name if self._arguments else self._form["argument"] or name
                self._arguments[name] = _identifier(wanted, {*_RESERVED, *self._arguments.values()})

    def serialize(self) -> bytes:
        """Returns the module's file, with the metadata and the original's extra files in it."""
        inputs = {name: f"_input_{i}" for i, name in enumerate(self._inputs)}
        source = Source(self._model, inputs)
        methods = [self._forward(source), *(self._reset(source, name) for name in RESETS)]
        extra = {name: base64.b64decode(x) for name, x in self._form["extra_files"].items()}
        metadata = {each.key: each.value for each in self._model.metadata_props}
        extra[METADATA_FILE] = json.dumps(metadata, indent=1).encode()

        class Policy(torch.nn.Module):  # a new class, since all modules of one share their methods
            pass

        policy = Policy()
        for name, array in source.weights.items():
            weight = torch.nn.Parameter(_tensor(array), requires_grad=False)
            policy.register_parameter(name, weight)
        for buffer in self._buffers:
            policy.register_buffer(buffer.name, _tensor(buffer.initial))
        file = io.BytesIO()
        with refusing("torch can't compile this policy"), warnings.catch_warnings(action="ignore"):
            module = torch.jit.script(policy.eval())
            module.define("".join(methods))
            torch.jit.save(module, file, _extra_files=extra)
        return file.getvalue()

    def tensors(self) -> dict[str, list[tuple[str, Dims, np.dtype[Any]]]]:
        """Returns the name, shape and type of each argument, of the action, and of each buffer."""
        batch = self._fixed_batch() or "batch"

        def sized(shape: Dims) -> Dims:
            return [n if isinstance(n, int) else batch for n in shape]

        groups = super().tensors()
        inputs = []
        for name, shape, dtype in groups["inputs"]:
            if name in self._arguments:
                inputs.append((self._arguments[name], sized(shape), dtype))
        return {
            "inputs": inputs,
            "output": [(name, sized(shape), dtype) for name, shape, dtype in groups["output"]],
            "buffers": [(x.name, [*x.initial.shape], x.initial.dtype) for x in self._buffers],
        }

    def _fixed_batch(self) -> int | None:
        return 1 if self._buffers else super()._fixed_batch()

    def _forward(self, source: Source) -> str:
        """Returns the method's source. The model takes a state less its initial value."""
        ports = {port["name"]: port for feed in self._feeds for port in feed.ports}
        lines = []
        for name, argument in self._arguments.items():
            value = argument
            if name in ports:
                lines += self._shape_checks(argument, ports[name])
                if ports[name]["batched"]:
                    value += f".reshape({[-1, *ports[name]['shape']]})"
            lines.append(f"{source.tensor(name)} = {value}")
        writes = []
        for buffer in self._buffers:
            now, after = f"self.{buffer.name}.clone()", source.tensor(buffer.state["output"])
            if buffer.initial.any():
                initial = source.weight(buffer.initial)
                now, after = f"self.{buffer.name} - {initial}", f"{after} + {initial}"
            lines.append(f"{source.tensor(buffer.input)} = {now}")
            writes.append(f"self.{buffer.name}.copy_({after})")
        lines += [*source.lines, *writes, f"return {self._result(source)}"]
        return _method("forward", self._arguments.values(), lines)

    def _shape_checks(self, argument: str, port: Port) -> list[str]:
        """Returns lines that raise unless it is one observation, or without memory a batch."""
        shape = port["shape"]
        lines = []
        for axis, size in enumerate(shape, -len(shape)):
            message = f"the shape of {argument} must end in {shape}"
            lines.append(f"assert {argument}.size({axis}) == {size:d}, {message!r}")
        if self._buffers:
            message = "a policy with memory takes one observation at a time"
            lines.append(f"assert {argument}.numel() == {math.prod(shape):d}, {message!r}")
        return lines

    def _result(self, source: Source) -> str:
        """Returns the expression for the action, with the observation's leading axes."""
        action, port = source.tensor(self._action), self._feeds[0].ports[0]
        if port["batched"] and (not self._base or self._base.output["batched"]):
            obs = self._arguments[port["name"]]
            leading = f"{obs}.size()[:{obs}.dim() - {len(port['shape'])}]"
            action = f"{action}.reshape({leading} + {action}.size()[1:])"
        action += ".contiguous()"
        if self._form["results"] is None:
            return action
        places = range(self._form["results"])
        return "".join(f"{action if i == self._form['place'] else None}, " for i in places)

    def _reset(self, source: Source, name: str) -> str:
        lines = [f"self.{x.name}.copy_({source.weight(x.initial)})" for x in self._buffers]
        return _method(name, [], [*lines, "return None"])

    def _runner(self, data: bytes) -> Runner:
        """Returns a function that calls the module as a script does, from the given states."""
        with refusing("torch cannot load the export"), warnings.catch_warnings(action="ignore"):
            module = torch.jit.load(io.BytesIO(data))
        starts = {x.name: getattr(module, x.name).clone() for x in self._buffers}

        def run(feed: dict[str, np.ndarray]) -> list[np.ndarray]:
            for buffer in self._buffers:
                value = starts[buffer.name] + _tensor(feed[buffer.input])
                getattr(module, buffer.name).copy_(value)
            with _one_thread():
                result = module(*(_tensor(feed[name]) for name in self._arguments))
            place = self._form["place"]
            results = {self._action: result if place is None else result[place]}
            for buffer in self._buffers:
                results[buffer.state["output"]] = getattr(module, buffer.name) - starts[buffer.name]
            return [results[each.name].numpy() for each in self._model.graph.output]

        return run


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """On cores that are in use, torch's pool makes each small step a hundred times as slow."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _warn_of_other_outputs(base: GraphSpec) -> None:
    kept = {base.output["name"], *(state["output"] for state in base.states)}
    others = [x.name for x in decoded(base.shell).graph.output if x.name not in kept]
    if others:
        warn(f"the module gives only {base.output['name']}. An ONNX export has {', '.join(others)}")
    if base.script and (base.script["results"] or 0) > 1:
        warn(
            f"the module returns a tuple as the original did, with the action at index "
            f"{base.script['place']}. Its other entries are None"
        )


def _has_batch_axes(base: GraphSpec) -> bool:
    batched = all(port["batched"] for port in (*base.inputs, base.output))
    return batched and all(state["batch_axis"] is not None for state in base.states)


def _buffers_of(states: Collection[State], order: list[str]) -> list[_Buffer]:
    """Returns a buffer for each state. Those of the original come first, in its `order`."""
    by_name = {state["input"]["name"]: state for state in states}
    taken = {*_RESERVED, "_c", *dir(torch.jit.RecursiveScriptModule), *vars(torch.nn.Module())}
    buffers = []
    for name in dict.fromkeys([*order, *by_name]):
        if name in by_name:
            buffers.append(
                _Buffer(_identifier(name, taken), by_name[name], _initial(by_name[name]))
            )
            taken.add(buffers[-1].name)
    return buffers


def _initial(state: State) -> np.ndarray:
    port, initial = state["input"], state["initial"]
    value = from_literal(initial) if initial else np.zeros(port["shape"])
    return value.reshape(port["shape"]).astype(helper.tensor_dtype_to_np_dtype(port["dtype"]))


def _identifier(name: str, taken: Collection[str]) -> str:
    """Returns the name, changed if it must be to stand in source beside the `taken` ones."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", name)
    if not name or re.match(r"_?\d|__|_input_|weight_", name):  # no name, or one of the source's
        name = f"x{name}"
    while name in taken or keyword.iskeyword(name):
        name += "_"
    return name


def _method(name: str, arguments: Collection[str], lines: list[str]) -> str:
    signature = ", ".join(["self", *(f"{each}: Tensor" for each in arguments)])
    return "\n    ".join([f"def {name}({signature}):", *lines]) + "\n"


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.array(array, order="C"))
