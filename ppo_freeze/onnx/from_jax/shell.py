"""Setting an export into the shell of the ONNX file that its base came from.

The shell is that file with its policy taken out. It has the file's inputs, outputs and metadata,
and the nodes of every output but the action and the next states.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx.compose
from onnx import TensorProto, helper

from ppo_freeze.errors import UsageError, warn
from ppo_freeze.onnx.from_jax.builder import OnnxBuilder, int64s
from ppo_freeze.onnx.from_jax.other_outputs import join_other_outputs
from ppo_freeze.onnx.from_jax.translate import TracedPolicy
from ppo_freeze.onnx.graph import Port, StartFlag, State, shape_of
from ppo_freeze.onnx.protos import declaration, declared, decoded, encoded, row_shape
from ppo_freeze.onnx.spec import GraphSpec

_GAINED = "new_observations"


class Feed(NamedTuple):
    """Inputs of a controller and inputs of the model that, each end to end, are one array."""

    keys: list[str]
    ports: list[Port]


def can_lengthen(base: GraphSpec) -> bool:
    """Returns whether the file has one flat input that only the action and the states read."""
    shell = decoded(base.shell)
    return len(base.inputs) == 1 and len(base.inputs[0]["shape"]) == 1 and not shell.graph.node


def widened(base: GraphSpec, controller: TracedPolicy) -> GraphSpec:
    """Returns the base's interface, with the entries that the policy's observation has gained.

    They lengthen the file's one input. If it has several, or other outputs, they are a new input.
    """
    keys = controller.keys_of(base)
    shape = controller.inputs.get(keys[0], ()) if len(keys) == 1 else ()
    gained = math.prod(shape) - base.observation_size
    if gained <= 0:
        return base
    shell = decoded(base.shell)
    port = base.inputs[0]
    value = next(each for each in shell.graph.input if each.name == port["name"])
    if not can_lengthen(base):
        warn(f"the policy was widened, so the export has an input {_GAINED} for the new entries")
        new = Port(name=_GAINED, dtype=port["dtype"], batched=port["batched"], shape=[gained])
        batch = declared(value)[0] if port["batched"] else 1
        shell.graph.input.append(declaration(new, batch))
        inputs = [*base.inputs, new]
    else:
        warn(f"the policy was widened, so {port['name']} has {gained} more entries than it had")
        value.type.tensor_type.shape.dim[-1].dim_value = math.prod(shape)
        inputs = [{**port, "shape": list(shape)}]
    return dataclasses.replace(base, inputs=inputs, shell=encoded(shell))


def without_other_outputs(base: GraphSpec) -> GraphSpec:
    """Returns the interface of a file that gives only its action, and then its next states."""
    shell = decoded(base.shell)
    action = next(each for each in shell.graph.output if each.name == base.output["name"])
    carried = {state["output"] for state in base.states}
    outputs = [action, *(each for each in shell.graph.output if each.name in carried)]
    shell.graph.CopyFrom(helper.make_graph([], shell.graph.name, shell.graph.input, outputs))
    return dataclasses.replace(base, shell=encoded(shell))


def stepwise(base: GraphSpec) -> GraphSpec:
    """Returns the interface of a base that plans chunks, as that of a file that gives one action.

    Its other outputs go with a plan and not with a step, so they are left out.
    """
    if base.chunk == 1:
        return base
    shell = decoded(without_other_outputs(base).shell)
    port = base.output.copy()
    port["shape"] = [base.action_size]
    action = shell.graph.output[0]
    action.CopyFrom(declaration(port, *declared(action)[: port["batched"]]))
    warn(f"the export gives one action as {port['name']}: call it at every step, with no queue")
    return dataclasses.replace(base, output=port, chunk=1, shell=encoded(shell))


def feeds_of(controller: TracedPolicy, base: GraphSpec | None) -> list[Feed]:
    """Returns where each of the controller's inputs comes from: a base's as in its file."""
    keys = controller.keys_of(base) if base else []
    feeds = []
    if base and len(keys) == len(base.inputs):
        feeds = [Feed([key], [port]) for key, port in zip(keys, base.inputs, strict=True)]
    elif base:
        feeds = [Feed(keys, base.inputs)]
    for key, shape in controller.inputs.items():
        if key in keys:
            continue
        if base:
            warn(
                f"the residual reads {key}, so the export has an input that the imported file lacks"
            )
        port = Port(name=key, dtype=TensorProto.FLOAT, batched=True, shape=list(shape))
        feeds.append(Feed([key], [port]))
    return [feed for feed in feeds if controller.inputs.keys() >= set(feed.keys)]


def exported_states(controller: TracedPolicy, base: GraphSpec | None) -> list[State]:
    """Returns each of the controller's states as the export has it: a base's as in its file."""
    theirs = {controller.base_states[x["input"]["name"]]: x for x in base.states} if base else {}
    taken = {name for x in theirs.values() for name in (x["input"]["name"], x["output"])}

    def ours(name: str, output: str) -> State:
        shape = [1, *controller.states[name]]
        while taken & {name, output}:  # the base may be an earlier export
            name, output = f"{name}_", f"{output}_"
        port = Port(name=name, dtype=TensorProto.FLOAT, batched=False, shape=shape)
        return State(input=port, output=output, batch_axis=0, initial=None)

    pairs = zip(controller.states, controller.outputs[1:], strict=True)
    return [theirs.get(name) or ours(name, output) for name, output in pairs]


def set_into_shell(
    policy: onnx.ModelProto,
    controller: TracedPolicy,
    base: GraphSpec,
    feeds: list[Feed],
    states: list[State],
    any_batch: bool,
) -> onnx.ModelProto:
    """Returns the imported file's model, with its action computed by `policy`."""
    shell = decoded(base.shell)
    action = next(each for each in shell.graph.output if each.name == base.output["name"])
    if not action.type.tensor_type.HasField("shape"):
        action.CopyFrom(declaration(base.output))
    prefix = _free_prefix(shell.graph)
    policy = _connected(policy, base, feeds, states, prefix)
    ours = {port["name"] for feed in feeds for port in feed.ports}
    added = ours - {port["name"] for port in base.inputs}
    new_states = [each for each in states if each not in base.states]
    if new_states:
        warn("the policy has a memory, so the export has states that the imported file lacks")
    added |= {name for each in new_states for name in (each["input"]["name"], each["output"])}
    shell.graph.input.extend(each for each in policy.graph.input if each.name in added)
    shell.graph.output.extend(each for each in policy.graph.output if each.name in added)
    if any_batch:
        _open_batch(shell.graph, base)

    if shell.graph.node or shell.graph.initializer:
        policy = join_other_outputs(policy, shell, base, controller, prefix)
    for field in ("input", "output"):
        policy.graph.ClearField(field)
        getattr(policy.graph, field).extend(getattr(shell.graph, field))
    policy.graph.ClearField("value_info")
    policy.metadata_props.extend(shell.metadata_props)
    policy.doc_string, policy.model_version = shell.doc_string, shell.model_version
    return policy


def _free_prefix(graph: onnx.GraphProto) -> str:
    """Returns what keeps the policy's names apart from the file's, which may be an export too."""
    names = [name for node in graph.node for name in (node.name, *node.input, *node.output)]
    prefix = "ppo_freeze/"
    while any(name.startswith(prefix) for name in names):
        prefix = f"_{prefix}"
    return prefix


def _connected(
    policy: onnx.ModelProto,
    base: GraphSpec,
    feeds: list[Feed],
    states: Sequence[State],
    prefix: str,
) -> onnx.ModelProto:
    """Returns the policy between nodes that give its inputs and its action the file's forms."""
    policy = onnx.compose.add_prefix(policy, prefix)
    inner = policy.graph
    joints = _Joints("", f"{prefix}joint/")
    shapes = {value.name.removeprefix(prefix): row_shape(value) for value in inner.input}
    for feed in feeds:
        joints.take_observations(feed, shapes, prefix)
    state_inputs = inner.input[len(inner.input) - len(states) :]
    for value, state in zip(state_inputs, states, strict=True):
        joints.take_state(value, state, base.start_flags)
    joints.nodes.extend(inner.node)
    for value, state in zip(inner.output[1:], states, strict=True):
        joints.give_state(value, state)
    joints.give_action(inner.output[0], base.output)

    inputs = [declaration(port) for feed in feeds for port in feed.ports]
    inputs += [declaration(flag["input"]) for flag in base.start_flags]
    outputs = [declaration(base.output)]
    for state in states:
        port = state["input"]
        dims = ["batch" if i == state["batch_axis"] else n for i, n in enumerate(port["shape"])]
        inputs.append(helper.make_tensor_value_info(port["name"], port["dtype"], dims))
        outputs.append(helper.make_tensor_value_info(state["output"], port["dtype"], dims))
    constants = [*joints.constants, *inner.initializer]
    policy.graph.CopyFrom(helper.make_graph(joints.nodes, "policy", inputs, outputs, constants))
    return policy


class _Joints(OnnxBuilder):
    """Builds the nodes between the file's inputs and outputs and the policy's rows of float32."""

    def take_observations(self, feed: Feed, shapes: dict[str, list[int]], prefix: str) -> None:
        """Computes the policy's inputs, named by `prefix` and a key, from the feed's ports."""
        keys, ports = feed
        if len(keys) == len(ports):
            self.name(self._rows_of(ports[0], shapes[keys[0]]), prefix + keys[0])
            return
        rows = [self._rows_of(port, [math.prod(port["shape"])]) for port in ports]
        joined = self.add("Concat", *rows, axis=1)
        for key in dict.fromkeys(keys):
            start = sum(math.prod(shapes[each]) for each in keys[: keys.index(key)])
            end = start + math.prod(shapes[key])
            part = self.add("Slice", joined, int64s([start]), int64s([end]), int64s([1]))
            self.name(self.reshape(part, shapes[key]), prefix + key)

    def take_state(self, ours: onnx.ValueInfoProto, state: State, flags: list[StartFlag]) -> None:
        port, axis = state["input"], state["batch_axis"]
        name = port["name"]
        if axis:  # the batch goes first
            others = [i for i in range(len(port["shape"])) if i != axis]
            name = self.add("Transpose", name, perm=[axis, *others])
        name = self._converted(name, port["dtype"], TensorProto.FLOAT)
        name = self.reshape(name, row_shape(ours))
        for flag in flags:  # these clear a residual's memory too
            at_start = np.array(flag["at_start"], np.float32)
            starts = self.add("Equal", self._rows_of(flag["input"], [1]), at_start)
            name = self.add("Where", starts, np.zeros((), np.float32), name)
        self.name(name, ours.name)

    def give_state(self, ours: onnx.ValueInfoProto, state: State) -> None:
        port, axis = state["input"], state["batch_axis"]
        shape = port["shape"]
        if axis is not None:
            shape = [-1, *shape[:axis], *shape[axis + 1 :]]
        name = self._converted(ours.name, TensorProto.FLOAT, port["dtype"])
        name = self.add("Reshape", name, int64s(shape))
        if axis:  # the batch goes back to its place
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape))]
            name = self.add("Transpose", name, perm=order)
        self.name(name, state["output"])

    def give_action(self, ours: onnx.ValueInfoProto, port: Port) -> None:
        name = self._converted(ours.name, TensorProto.FLOAT, port["dtype"])
        if not (port["batched"] and len(port["shape"]) == 1):
            name = self.add("Reshape", name, int64s(shape_of(port, batch=-1)))
        self.name(name, port["name"])

    def _rows_of(self, port: Port, shape: list[int]) -> str:
        """Returns one of the file's inputs as float32 of shape [batch, *shape]."""
        name = self._converted(port["name"], port["dtype"], TensorProto.FLOAT)
        return name if port["batched"] and port["shape"] == shape else self.reshape(name, shape)

    def _converted(self, name: str, now: int, wanted: int) -> str:
        return name if now == wanted else self.add("Cast", name, to=wanted)


def _open_batch(graph: onnx.GraphProto, base: GraphSpec) -> None:
    """Makes the batch axis of each input and output take any size."""
    for port in (*base.inputs, base.output):
        if not port["batched"]:
            raise UsageError(f"`any_batch`: in the imported file, {port['name']} has no batch axis")
    first = next(each for each in graph.input if each.name == base.inputs[0]["name"])
    batch = declared(first)[:1]
    axes = {}
    for state in base.states:
        axes[state["input"]["name"]] = axes[state["output"]] = state["batch_axis"]
    for value in (*graph.input, *graph.output):
        axis = axes.get(value.name, 0)
        if axis is None:
            raise UsageError(f"`any_batch`: in the imported file, {value.name} has no batch axis")
        if declared(value)[axis : axis + 1] == batch:
            value.type.tensor_type.shape.dim[axis].dim_param = "batch"
