"""The nodes of an imported file's other outputs, joined to a new policy.

What the file computed from its action, from its states or from the last steps to its action follows
the new policy. The rest, such as a value, is computed as before.
"""

import graphlib
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import onnx
import onnx.compose
from onnx import TensorProto, helper
from onnx.version_converter import convert_version

from ppo_freeze.errors import UsageError, refusing, warn
from ppo_freeze.jaxprs import trace
from ppo_freeze.onnx.from_jax.action_head import ActionHead
from ppo_freeze.onnx.from_jax.builder import OnnxBuilder
from ppo_freeze.onnx.from_jax.translate import TracedPolicy, program_to_model
from ppo_freeze.onnx.graph import NamedArrays
from ppo_freeze.onnx.protos import declared, needed_for, opset_of, reads, row_shape
from ppo_freeze.onnx.spec import GraphSpec


def join_other_outputs(
    policy: onnx.ModelProto,
    shell: onnx.ModelProto,
    base: GraphSpec,
    controller: TracedPolicy,
    prefix: str,
) -> onnx.ModelProto:
    """Returns `policy` with the shell's nodes. `prefix` starts the names of its own tensors."""
    head = ActionHead(base, controller.variables)
    old = f"{prefix}old/"
    computed = {each.name for each in policy.graph.output}
    rest = _without_old_policy(shell, computed, head.known, old)
    outputs = [each.name for each in shell.graph.output]
    followed = sorted(head.known & needed_for(outputs, rest.graph.node)[1])
    _check_outputs(rest.graph, base.output["name"], followed, head)

    opset = max(opset_of(shell), opset_of(policy))  # all nodes must be of one opset
    types = _element_types(shell, computed)
    rest.graph.input.extend(each for each in shell.graph.output if each.name in computed)
    rest.graph.input.extend(helper.make_tensor_value_info(x, types[x], None) for x in followed)
    rest.graph.output.extend(
        helper.make_tensor_value_info(old + x, types[x], None) for x in followed
    )
    with refusing(f"the imported file's other outputs can't be joined to it in opset {opset}"):
        rest, policy = convert_version(rest, opset), convert_version(policy, opset)
    parts = [policy.graph, rest.graph]
    if followed:
        follower = convert_version(_follower(head, followed, base, controller), opset)
        parts.append(_connected(follower, {x: types[x] for x in followed}, head, base, prefix))

    nodes, needed = needed_for(outputs, _in_order([x for part in parts for x in part.node]))
    weights = [x for part in parts for x in part.initializer if x.name in needed]
    policy.graph.CopyFrom(helper.make_graph(nodes, "policy", [], [], weights))
    policy.opset_import.extend(x for x in shell.opset_import if x.domain not in ("", "ai.onnx"))
    policy.ir_version = max(policy.ir_version, shell.ir_version)
    return policy


def _without_old_policy(
    shell: onnx.ModelProto, computed: set[str], known: set[str], old: str
) -> onnx.ModelProto:
    """Returns a copy in which no node computes a tensor that the new policy gives.

    A node may be needed for another of its results, so it stays, and its result gets an old name.
    Only the old steps to the action read those, with the nodes that work out shapes for them.
    """
    rest = onnx.ModelProto()
    rest.CopyFrom(shell)
    _, old_steps = needed_for(known, rest.graph.node)
    for node in rest.graph.node:
        if (old_steps | computed).intersection(node.output):
            node.input[:] = [old + name if name in known else name for name in node.input]
            node.output[:] = [old + x if x in known or x in computed else x for x in node.output]
    return rest


def _element_types(shell: onnx.ModelProto, computed: set[str]) -> dict[str, int]:
    """Returns ONNX's number for the type of each of the shell's tensors."""
    whole = onnx.ModelProto()
    whole.CopyFrom(shell)
    made = {name for node in shell.graph.node for name in node.output}
    whole.graph.input.extend(x for x in shell.graph.output if x.name in computed - made)
    graph = onnx.shape_inference.infer_shapes(whole).graph
    types = dict.fromkeys(made, int(TensorProto.FLOAT))
    for value in (*graph.value_info, *graph.output):
        types[value.name] = value.type.tensor_type.elem_type or TensorProto.FLOAT
    return types


def _check_outputs(
    graph: onnx.GraphProto, action: str, followed: list[str], head: ActionHead
) -> None:
    """Looks for outputs of the action's size, which a script may send to the robot in its place."""
    shapes = {output.name: declared(output) for output in graph.output}
    for name, shape in shapes.items():
        if shape[-1:] != shapes[action][-1:]:
            continue
        nodes, needed = needed_for([name], graph.node)
        if needed.intersection([action, *followed]):
            continue
        if needed & head.unknown:
            raise UsageError(
                f"the imported file computes its output {name} on the way to {action}, from a "
                f"value that the new action doesn't determine, so {name} would be the old "
                f"policy's.\n  Export the original without it, or compute it from {action}"
            )
        if any(node.op_type in ("Gemm", "MatMul") for node in nodes):
            warn(f"the output {name} is still the imported file's. The new action is {action}")


def _follower(
    head: ActionHead, followed: list[str], base: GraphSpec, controller: TracedPolicy
) -> onnx.ModelProto:
    """Returns a model from the new action and the old `followed` tensors to the new ones.

    These are flat, and come first among its inputs. The others are the controller's.
    """
    sizes = {f"tail:{x}": (math.prod(head.shapes[x]),) for x in (base.output["name"], *followed)}

    def follow(given: NamedArrays) -> list[jax.Array]:
        action, *old = (given[name] for name in sizes)
        row = jnp.concatenate([given[key].ravel() for key in controller.keys_of(base)])
        state = base.initial_state()
        for name, ours in controller.base_states.items():
            state[name] = state[name] + given[ours].ravel()
        new = head.follow(action, dict(zip(followed, old, strict=True)), row, state)
        return [jnp.reshape(new[name], (1, -1)) for name in followed]

    inputs = sizes | controller.inputs | controller.states
    one = {name: jax.ShapeDtypeStruct((1, *x), jnp.float32) for name, x in inputs.items()}
    outputs = [f"new:{name}" for name in followed]
    return program_to_model(trace(follow, one), inputs, outputs)


def _connected(
    follower: onnx.ModelProto, types: dict[str, int], head: ActionHead, base: GraphSpec, prefix: str
) -> onnx.GraphProto:
    """Returns the follower's graph between the file's tensors, which `types` lists."""
    own, old = f"{prefix}tail/", f"{prefix}old/"
    action = base.output["name"]
    graph = onnx.compose.add_prefix(follower, own).graph
    joints = OnnxBuilder("", f"{own}joint/")
    sources = [action, *(old + name for name in types)]
    for value, source in zip(graph.input, sources, strict=False):
        rows = joints.reshape(joints.add("Cast", source, to=TensorProto.FLOAT), row_shape(value))
        joints.name(rows, value.name)
    for value in graph.input[len(sources) :]:  # the policy has these as rows already
        joints.name(prefix + value.name.removeprefix(own), value.name)
    for value, name in zip(graph.output, types, strict=True):
        # With the action's shape, the old network need not run just to tell its own.
        like = action if head.shapes[name] == head.shapes[action] else old + name
        shaped = joints.add("Reshape", value.name, joints.add("Shape", like))
        joints.name(joints.add("Cast", shaped, to=types[name]), name)
    graph.node.extend(joints.nodes)
    graph.initializer.extend(joints.constants)
    return graph


def _in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Returns the nodes so that each comes after those whose results it reads."""
    makers = {name: i for i, node in enumerate(nodes) for name in node.output}
    needs = {
        i: sorted(makers[x] for x in reads(node) if x in makers) for i, node in enumerate(nodes)
    }
    return [nodes[i] for i in graphlib.TopologicalSorter(needs).static_order()]
