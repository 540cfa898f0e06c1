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
from ppo_freeze.onnx.graph import Port, State
from ppo_freeze.onnx.protos import declared, decoded, encoded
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
    shell, port = decoded(base.shell), base.inputs[0]
    value = next(each for each in shell.graph.input if each.name == port["name"])
    dims, batch = value.type.tensor_type.shape.dim, declared(value)[: port["batched"]]
    if not can_lengthen(base):
        warn(f"the policy was widened, so the export has an input {_GAINED} for the new entries")
        new = Port(name=_GAINED, dtype=port["dtype"], batched=port["batched"], shape=[gained])
        shell.graph.input.append(
            helper.make_tensor_value_info(_GAINED, new["dtype"], [*batch, gained])
        )
        inputs = [*base.inputs, new]
    else:
        warn(f"the policy was widened, so {port['name']} has {gained} more entries than it had")
        dims[-1].dim_value = math.prod(shape)
        inputs = [{**port, "shape": list(shape)}]
    return dataclasses.replace(base, inputs=inputs, shell=encoded(shell))


def feeds_of(controller: TracedPolicy, base: GraphSpec | None) -> list[Feed]:
    """Returns where each of the controller's inputs comes from: a base's as in its file."""
    keys, feeds = controller.keys_of(base) if base else [], []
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
        shape = ["batch"] * base.output["batched"] + base.output["shape"]
        action.CopyFrom(helper.make_tensor_value_info(action.name, base.output["dtype"], shape))
    prefix = _free_prefix(shell.graph)
    policy = _connected(policy, base, feeds, states, prefix)
    ours = {port["name"] for feed in feeds for port in feed.ports}
    added = ours - {port["name"] for port in base.inputs}
    new_states = [each for each in states if each not in base.states]
    if new_states:
        warn("the residual has a memory, so the export has states that the imported file lacks")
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
    joints, inner = OnnxBuilder("", f"{prefix}joint/"), policy.graph
    shapes = {value.name.removeprefix(prefix): declared(value)[1:] for value in inner.input}

    def converted(name: str, now: int, wanted: int, shape: list[int], same_shape: bool) -> str:
        name = name if now == wanted else joints.add("Cast", name, to=wanted)
        return name if same_shape else joints.add("Reshape", name, int64s(shape))

    def rows_of(port: Port, shape: list[int]) -> str:
        same = port["batched"] and port["shape"] == shape
        return converted(port["name"], port["dtype"], TensorProto.FLOAT, [-1, *shape], same)

    for keys, ports in feeds:
        if len(keys) == len(ports):
            joints.name(rows_of(ports[0], shapes[keys[0]]), prefix + keys[0])
            continue
        rows = [rows_of(port, [math.prod(port["shape"])]) for port in ports]
        joined = joints.add("Concat", *rows, axis=1)
        for key in dict.fromkeys(keys):
            start = sum(math.prod(shapes[each]) for each in keys[: keys.index(key)])
            bounds = int64s([start]), int64s([start + math.prod(shapes[key])])
            part = joints.add("Slice", joined, *bounds, int64s([1]))
            joints.name(joints.reshape(part, shapes[key]), prefix + key)
    zero = np.zeros((), np.float32)
    for value, state in zip(inner.input[len(inner.input) - len(states) :], states, strict=True):
        port, axis = state["input"], state["batch_axis"]
        order = sorted(range(len(port["shape"])), key=lambda x: x != axis)
        name = joints.add("Transpose", port["name"], perm=order) if axis else port["name"]
        name = converted(name, port["dtype"], TensorProto.FLOAT, [-1, *declared(value)[1:]], False)
        for flag in base.start_flags:  # these clear a residual's memory too
            at_start = np.array(flag["at_start"], np.float32)
            starts = joints.add("Equal", rows_of(flag["input"], [1]), at_start)
            name = joints.add("Where", starts, zero, name)
        joints.name(name, value.name)
    joints.nodes.extend(inner.node)
    for value, state in zip(inner.output[1:], states, strict=True):
        port, axis = state["input"], state["batch_axis"]
        shape = (
            port["shape"]
            if axis is None
            else [-1, *port["shape"][:axis], *port["shape"][axis + 1 :]]
        )
        name = converted(value.name, TensorProto.FLOAT, port["dtype"], shape, False)
        if axis:
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape))]
            name = joints.add("Transpose", name, perm=order)
        joints.name(name, state["output"])
    port, shape = base.output, [-1] * base.output["batched"] + base.output["shape"]
    same = port["batched"] and len(port["shape"]) == 1
    action = converted(inner.output[0].name, TensorProto.FLOAT, port["dtype"], shape, same)
    joints.name(action, port["name"])

    fed = [port for feed in feeds for port in feed.ports]
    flags = [flag["input"] for flag in base.start_flags]
    *inputs, output = (
        helper.make_tensor_value_info(x["name"], x["dtype"], ["batch"] * x["batched"] + x["shape"])
        for x in (*fed, *flags, base.output)
    )
    outputs = [output]
    for state in states:
        port, axis = state["input"], state["batch_axis"]
        dims = ["batch" if i == axis else n for i, n in enumerate(port["shape"])]
        inputs.append(helper.make_tensor_value_info(port["name"], port["dtype"], dims))
        outputs.append(helper.make_tensor_value_info(state["output"], port["dtype"], dims))
    constants = [*joints.constants, *inner.initializer]
    policy.graph.CopyFrom(helper.make_graph(joints.nodes, "policy", inputs, outputs, constants))
    return policy


def _open_batch(graph: onnx.GraphProto, base: GraphSpec) -> None:
    for port in (port for port in (*base.inputs, base.output) if not port["batched"]):
        raise UsageError(f"`any_batch`: in the imported file, {port['name']} has no batch axis")
    first = next(each for each in graph.input if each.name == base.inputs[0]["name"])
    batch = declared(first)[:1]
    axes = {k: x["batch_axis"] for x in base.states for k in (x["input"]["name"], x["output"])}
    for value in (*graph.input, *graph.output):
        axis = axes.get(value.name, 0)
        if axis is None:
            raise UsageError(f"`any_batch`: in the imported file, {value.name} has no batch axis")
        if declared(value)[axis : axis + 1] == batch:
            value.type.tensor_type.shape.dim[axis].dim_param = "batch"
