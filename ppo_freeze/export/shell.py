"""Setting an export into the shell of the ONNX file that its base came from.

The shell has the file's inputs, outputs and metadata, and the nodes of every output but the action
and the next states.
"""

import base64
import dataclasses
import math
from collections.abc import Sequence

import onnx
import onnx.compose
from onnx import TensorProto, helper
from onnx.version_converter import convert_version

from ppo_freeze.errors import UsageError, warn
from ppo_freeze.export.controller import Controller
from ppo_freeze.export.graph import OnnxBuilder, integers
from ppo_freeze.importers.onnx.file import declared, needed_for, opset_of, refusing
from ppo_freeze.networks.graph.inputs import Port, State
from ppo_freeze.networks.graph.spec import GraphSpec

# For each input of a controller, the inputs of the model that lie end to end in it.
Parts = dict[str, list[Port]]

_INNER = "ppo_freeze/"  # keeps the names of the policy's tensors apart from the file's
_GAINED = "new_observations"


def widened(base: GraphSpec, controller: Controller) -> GraphSpec:
    """Returns the base's interface, with the entries that the policy's observation has gained.

    They lengthen the file's one input. If it has several, or other outputs, they are a new input.
    """
    keys = (base.obs_keys or []) if controller.takes_dict else list(controller.inputs)
    shape = controller.inputs.get(keys[0], ()) if len(keys) == 1 else ()
    gained = math.prod(shape) - base.observation_size
    if gained <= 0:
        return base
    shell, (port, *others) = onnx.load_model_from_string(base64.b64decode(base.shell)), base.inputs
    value = next(each for each in shell.graph.input if each.name == port["name"])
    dims, batch = value.type.tensor_type.shape.dim, declared(value)[: port["batched"]]
    if others or shell.graph.node or len(port["shape"]) != 1:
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
    text = base64.b64encode(shell.SerializeToString()).decode()
    return dataclasses.replace(base, inputs=inputs, shell=text)


def parts_of(controller: Controller, base: GraphSpec | None) -> Parts:
    parts = {
        key: [Port(name=key, dtype=TensorProto.FLOAT, batched=True, shape=list(shape))]
        for key, shape in controller.inputs.items()
    }
    if not base:
        return parts
    keys = (base.obs_keys or []) if controller.takes_dict else list(parts)
    groups = [base.inputs] if len(keys) == 1 else [[port] for port in base.inputs]
    for key in parts.keys() - set(keys):
        warn(f"the residual reads {key}, so the export has an input that the imported file lacks")
    return parts | {key: ports for key, ports in zip(keys, groups, strict=True) if key in parts}


def states_of(controller: Controller, base: GraphSpec | None) -> list[State]:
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
    policy: onnx.ModelProto, base: GraphSpec, parts: Parts, states: list[State], any_batch: bool
) -> onnx.ModelProto:
    """Returns the imported file's model, with its action computed by `policy`."""
    shell = onnx.load_model_from_string(base64.b64decode(base.shell))
    action = next(each for each in shell.graph.output if each.name == base.output["name"])
    if not action.type.tensor_type.HasField("shape"):
        shape = ["batch"] * base.output["batched"] + base.output["shape"]
        action.CopyFrom(helper.make_tensor_value_info(action.name, base.output["dtype"], shape))
    policy = _connected(policy, base, parts, states)
    ours = {port["name"] for ports in parts.values() for port in ports}
    added = ours - {port["name"] for port in base.inputs}
    new_states = [each for each in states if each not in base.states]
    if new_states:
        warn("the residual has a memory, so the export has states that the imported file lacks")
    added |= {name for each in new_states for name in (each["input"]["name"], each["output"])}
    shell.graph.input.extend(each for each in policy.graph.input if each.name in added)
    shell.graph.output.extend(each for each in policy.graph.output if each.name in added)
    _warn_of_lookalikes(shell.graph, action)
    if any_batch:
        _open_batch(shell.graph, base)

    if shell.graph.node:  # all nodes must be of one opset
        opset = max(opset_of(shell), opset_of(policy))
        given, computed = len(shell.graph.input), {each.name for each in policy.graph.output}
        shell.graph.input.extend(each for each in shell.graph.output if each.name in computed)
        with refusing(f"the imported file's other outputs can't be joined to it in opset {opset}"):
            rest, policy = convert_version(shell, opset), convert_version(policy, opset)
        del shell.graph.input[given:]
        policy.graph.node.extend(rest.graph.node)
        policy.graph.initializer.extend(rest.graph.initializer)
        policy.opset_import.extend(x for x in shell.opset_import if x.domain not in ("", "ai.onnx"))
        policy.ir_version = max(policy.ir_version, shell.ir_version)
    for field in ("input", "output"):
        policy.graph.ClearField(field)
        getattr(policy.graph, field).extend(getattr(shell.graph, field))
    policy.graph.ClearField("value_info")
    policy.metadata_props.extend(shell.metadata_props)
    policy.doc_string, policy.model_version = shell.doc_string, shell.model_version
    return policy


def _connected(
    policy: onnx.ModelProto, base: GraphSpec, parts: Parts, states: Sequence[State]
) -> onnx.ModelProto:
    """Returns the policy between nodes that give its inputs and its action the file's forms."""
    policy = onnx.compose.add_prefix(policy, _INNER)
    joints, inner = OnnxBuilder(""), policy.graph

    def converted(name: str, now: int, wanted: int, shape: list[int], same_shape: bool) -> str:
        name = name if now == wanted else joints.add("Cast", name, to=wanted)
        return name if same_shape else joints.add("Reshape", name, integers(shape))

    for value, ports in zip(inner.input, parts.values(), strict=False):
        rows = []
        for port in ports:
            shape = declared(value)[1:] if len(ports) == 1 else [math.prod(port["shape"])]
            same = port["batched"] and port["shape"] == shape
            rows.append(
                converted(port["name"], port["dtype"], TensorProto.FLOAT, [-1, *shape], same)
            )
        joined = rows[0]
        if len(rows) > 1:
            joined = joints.reshape(joints.add("Concat", *rows, axis=1), declared(value)[1:])
        joints.nodes.append(helper.make_node("Identity", [joined], [value.name]))
    for value, state in zip(inner.input[len(parts) :], states, strict=True):
        port, axis = state["input"], state["batch_axis"]
        order = sorted(range(len(port["shape"])), key=lambda x: x != axis)
        name = joints.add("Transpose", port["name"], perm=order) if axis else port["name"]
        name = converted(name, port["dtype"], TensorProto.FLOAT, [-1, *declared(value)[1:]], False)
        joints.nodes.append(helper.make_node("Identity", [name], [value.name]))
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
        joints.nodes.append(helper.make_node("Identity", [name], [state["output"]]))
    port, shape = base.output, [-1] * base.output["batched"] + base.output["shape"]
    same = port["batched"] and len(port["shape"]) == 1
    action = converted(inner.output[0].name, TensorProto.FLOAT, port["dtype"], shape, same)
    joints.nodes.append(helper.make_node("Identity", [action], [port["name"]]))

    *inputs, output = (
        helper.make_tensor_value_info(x["name"], x["dtype"], ["batch"] * x["batched"] + x["shape"])
        for x in (*(port for ports in parts.values() for port in ports), base.output)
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


def _warn_of_lookalikes(graph: onnx.GraphProto, action: onnx.ValueInfoProto) -> None:
    """Warns of other outputs, such as a sampled action, that a script may fetch in place of the
    tuned one.
    """
    for output in graph.output:
        nodes, needed = needed_for([output.name], graph.node)
        layered = any(node.op_type in ("Gemm", "MatMul") for node in nodes)
        if layered and action.name not in needed and declared(output) == declared(action):
            warn(
                f"the output {output.name} is still the imported file's. "
                f"The new action is {action.name}"
            )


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
