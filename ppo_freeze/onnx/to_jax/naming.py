"""Which of a graph's constants are weights, and the names that they get as flax variables.

A layer is a product, a convolution or a recurrence with constants, or a norm after one, and its
arrays train. Any other array, such as the input's mean, is among the `constants`, which never do.
"""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from flax import traverse_util

from ppo_freeze.errors import UsageError
from ppo_freeze.onnx.graph import ArrayLiteral, Leaf, Node, as_literal
from ppo_freeze.onnx.operators.layers import RECURRENT, as_kernel
from ppo_freeze.onnx.to_jax.folding import Folded
from ppo_freeze.params.tree import BASE_MODULES, CONSTANTS, Tree

# For each operator that makes a layer: the layer's kind, and the name of each input.
_LAYERS = {
    "Gemm": ("Dense", ["kernel", "kernel", "bias"]),
    "MatMul": ("Dense", ["kernel", "kernel"]),
    "Einsum": ("Dense", ["kernel", "kernel"]),
    "Conv": ("Conv", ["", "kernel", "bias"]),
    "LSTM": ("LSTM", ["", "kernel", "recurrent_kernel", "bias"]),
    "GRU": ("GRU", ["", "kernel", "recurrent_kernel", "bias"]),
    "LayerNormalization": ("LayerNorm", ["", "scale", "bias"]),
    "RMSNormalization": ("RMSNorm", ["", "scale"]),
    "GroupNormalization": ("GroupNorm", ["", "scale", "bias"]),
    "InstanceNormalization": ("InstanceNorm", ["", "scale", "bias"]),
    "BatchNormalization": ("BatchNorm", ["", "scale", "bias", "mean", "var"]),
    "PRelu": ("PReLU", ["", "slope"]),
    "Mul": ("Norm", ["scale", "scale"]),  # only at the end of a norm that is spelled out
}
_STATISTICS = {"mean", "var"}
_RESHAPES = {"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose"}


class NamedConstants(NamedTuple):
    """The fields of a `GraphSpec` that name its constants, and the variables that hold them."""

    nodes: list[Node]  # these read each leaf under its path
    literals: dict[str, ArrayLiteral]
    leaves: dict[str, Leaf]
    variables: Tree


@dataclasses.dataclass(eq=False)
class _Layer:
    """A layer's arrays by role, and for each use of one, the node, the input and the role."""

    kind: str
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    uses: list[tuple[Node, int, str]] = dataclasses.field(default_factory=list)

    def take(self, node: Node, position: int, role: str, value: np.ndarray) -> None:
        self.arrays[role] = value
        self.uses.append((node, position, role))


def name_constants(folded: Folded, action: str, states: Sequence[str]) -> NamedConstants:
    """Names the last layers on the way to the action `BCModel_0`, and the rest `Encoder_0`.

    `states` names the outputs that carry the state. A recurrent layer is always in `Encoder_0`.
    """
    nodes = _live(folded.nodes, [action, *states])
    layers = _find_layers(nodes, folded)
    last = _last_nodes(nodes, layers, action)
    encoder, head = BASE_MODULES
    arrays = {}
    counts = collections.Counter[tuple[str, str]]()
    for layer in layers:
        module = head if all(id(node) in last for node, _, _ in layer.uses) else encoder
        name = f"{layer.kind}_{counts[module, layer.kind]}"
        counts[module, layer.kind] += 1
        for node, position, role in layer.uses:
            collection = CONSTANTS if role in (*_STATISTICS, "value") else "params"
            if collection == "params" and not np.isfinite(layer.arrays[role]).all():
                raise UsageError(f"its tensor {node['inputs'][position]} holds NaNs or infinities")
            node["inputs"][position] = "/".join([collection, module, name, role])
            arrays[node["inputs"][position]] = layer.arrays[role]
    rest = [name for node in nodes for name in node["inputs"] if name in folded.constants]
    return NamedConstants(
        nodes,
        {name: as_literal(folded.operand(name)) for name in rest},
        {name: {"path": name.split("/"), "shape": list(x.shape)} for name, x in arrays.items()},
        traverse_util.unflatten_dict(arrays, "/"),
    )


def _last_nodes(nodes: list[Node], layers: list[_Layer], action: str) -> set[int]:
    """Returns the `id` of each node from the last products on the way to the action onwards."""
    products = set()
    for layer in layers:
        products |= {id(node) for node, _, role in layer.uses if role == "kernel"}
    inner: set[str] = set()  # the tensors that lie before a product
    last: set[int] = set()
    for node in reversed(_live(nodes, [action])):
        if inner.isdisjoint(node["outputs"]) and node["op"] not in RECURRENT:
            last.add(id(node))
        if id(node) in products or id(node) not in last:
            inner.update(node["inputs"])
    return last


def _live(nodes: list[Node], outputs: Sequence[str]) -> list[Node]:
    """Returns the nodes that the outputs need, which those read only for a shape are not."""
    needed = set(outputs)
    live = []
    for node in reversed(nodes):
        if needed.intersection(node["outputs"]):
            needed.update(node["inputs"])
            live.append(node)
    return live[::-1]


def _find_layers(nodes: list[Node], folded: Folded) -> list[_Layer]:
    """Returns the layers in order. Each array that is in none is one of the kind `Constant`."""
    layers: dict[Hashable, _Layer] = {}
    hidden: set[str] = set()  # the tensors that lie behind a kernel
    normed: set[str] = set()  # those with a reduction between them and their last layer
    unbiased: dict[str, Hashable] = {}  # for the output of a layer that has no bias yet, its key
    for number, node in enumerate(nodes):
        op, inputs = node["op"], node["inputs"]
        arrays = {i: folded.operand(x) for i, x in enumerate(inputs) if x in folded.constants}
        arrays = {i: x for i, x in arrays.items() if x.dtype.kind == "f" and x.ndim}
        kind, names = _LAYERS.get(op, ("", []))
        roles = {i: name for i, name in enumerate(names) if name and i in arrays}
        product = "kernel" in roles.values()
        behind = not hidden.isdisjoint(inputs)
        after_norm = not normed.isdisjoint(inputs)
        key: Hashable = None  # of the layer that takes the arrays
        transposed = op == "Gemm" and 1 in roles and node["attributes"].pop("transB", 0)
        if transposed:
            arrays[1] = np.ascontiguousarray(arrays[1].T)  # [inputs, outputs], as flax has it
        if op in RECURRENT:
            for i, role in roles.items():
                flax_form = arrays[i].ravel() if role == "bias" else as_kernel(arrays[i])
                arrays[i] = np.asarray(flax_form)
        if product:  # layers that read the same weights stay tied
            key = op, bool(transposed), *(inputs[i] for i in roles)
        elif roles and behind and (op != "Mul" or (after_norm and _is_vector(arrays))):
            key = number
        elif op == "Add" and arrays and (awaited := [x for x in inputs if x in unbiased]):
            key = unbiased[awaited[0]]
            roles = dict.fromkeys(arrays, "bias")
            bias = layers[key].arrays.get("bias")
            if bias is not None and not all(np.array_equal(bias, x) for x in arrays.values()):
                key = None
        for position, value in arrays.items():
            if key is not None and position in roles:
                layers.setdefault(key, _Layer(kind)).take(node, position, roles[position], value)
            elif value.size > 1:
                constant = layers.setdefault(inputs[position], _Layer("Constant"))
                constant.take(node, position, "value", value)

        output = node["outputs"][0]
        lacks_bias = "bias" not in roles.values() and kind not in ("PReLU", "LSTM", "GRU")
        if key is not None and lacks_bias:
            unbiased[output] = key
        elif inputs[0] in unbiased and op in _RESHAPES:
            unbiased[output] = unbiased[inputs[0]]
        elif op == "Mul" and (scales := [x for x in inputs if x in unbiased and x in normed]):
            unbiased[output] = unbiased[scales[0]]  # flax scales the deviation, and then the input
        if product or behind:
            hidden.update(node["outputs"])
        if op.startswith(("Reduce", "Instance", "GlobalAverage")) or (after_norm and not product):
            normed.update(node["outputs"])
    return list(layers.values())


def _is_vector(arrays: dict[int, np.ndarray]) -> bool:
    return all(x.size > 1 for x in arrays.values())
