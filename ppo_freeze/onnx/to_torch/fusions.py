"""Groups of nodes that torch has one operator for: a dense layer, an ELU and a step of an LSTM.

With those operators, a base that came from torch rounds as it did there, and a step takes fewer
calls. A group that is spelled in another way is still translated, one node at a time.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ppo_freeze.onnx.from_jax.builder import int64s
from ppo_freeze.onnx.graph import Shape

# A node's operator and then its inputs, a name for any tensor, or a number that a constant is.
# Reshapes between the nodes don't count, so a group's sizes must be checked too.
Pattern = tuple[Any, ...] | str | int
Parts = dict[str, str]  # the tensor for each name in a pattern

_POSITIVE = ("Greater", "x", 0)
_EXPM1 = ("Sub", ("Exp", ("Where", _POSITIVE, 0, "x")), 1)
_ELU = ("Where", _POSITIVE, "x", ("Mul", 1, _EXPM1))
_DENSE = ("Add", ("MatMul", "x", "kernel"), "bias")

_GATES = ("Add", ("Add", _DENSE, ("MatMul", "hidden", "recurrent_kernel")), "recurrent_bias")
_KEPT = ("Mul", ("Sigmoid", ("Gather", "gates", "forget")), "cell")
_ADDED = ("Mul", ("Sigmoid", ("Gather", "gates", "input")), ("Tanh", ("Gather", "gates", "new")))
_HIDDEN = ("Mul", ("Sigmoid", ("Gather", "gates", "output")), ("Tanh", "next_cell"))
_GATE_ORDER = "input", "forget", "new", "output"  # torch's


class Fusion:
    """A graph's nodes, with the last of each group replaced. The others may then be unused.

    The new nodes are `Linear`, `Elu`, `Lstm`, and `Item`, which takes one of an LSTM's results.

    Attributes:
        constants: the graph's, and those of the new nodes, whose weights are laid out as torch's.
    """

    def __init__(
        self, graph: onnx.GraphProto, constants: Mapping[str, np.ndarray], shapes: dict[str, Shape]
    ) -> None:
        """`shapes` has those of the computed tensors, for a batch of one."""
        self.constants = dict(constants)
        self._shapes = shapes
        self._makers = {node.output[0]: node for node in graph.node}
        self._groups = {name: [node] for name, node in self._makers.items()}
        for name in self._makers:
            if self._origin(name) == name:
                self._fuse_elu(name)
                self._fuse_dense(name)
                self._fuse_lstm(name)

    @property
    def nodes(self) -> list[onnx.NodeProto]:
        return [node for group in self._groups.values() for node in group]

    def _fuse_elu(self, name: str) -> None:
        parts: Parts = {}
        if self._matches(name, _ELU, parts) and self._size(parts["x"]) == self._size(name) > 0:
            self._groups[name] = []
            self._give(name, self._add(name, "Elu", parts["x"]))

    def _fuse_dense(self, name: str) -> None:
        parts: Parts = {}
        if not (self._matches(name, _DENSE, parts) and self._is_layer(name, *parts.values())):
            return
        self._groups[name] = []
        kernel, bias = self.constants[parts["kernel"]], self.constants[parts["bias"]]
        x = self._add(name, "Reshape", parts["x"], int64s([-1, len(kernel)]))
        self._give(name, self._add(name, "Linear", x, kernel.T, bias.ravel()))

    def _fuse_lstm(self, name: str) -> None:
        parts = self._lstm_parts(name)
        if not parts:
            return
        order = np.concatenate([self.constants[parts[gate]].ravel() for gate in _GATE_ORDER])
        weights = [self.constants[parts[x]].T[order] for x in ("kernel", "recurrent_kernel")]
        weights += [self.constants[parts[x]].ravel()[order] for x in ("bias", "recurrent_bias")]
        cell = parts["next_cell"]  # the step goes in its place, since that is the earlier one
        self._groups[cell], self._groups[name] = [], []
        inputs = []
        for x in (parts["x"], parts["hidden"], parts["cell"]):
            inputs.append(self._add(cell, "Reshape", x, int64s([1, -1, self._size(x)])))
        step = self._add(cell, "Lstm", *inputs, *weights)
        self._give(cell, self._add(cell, "Item", step, index=2))
        self._give(name, self._add(name, "Item", step, index=1))

    def _lstm_parts(self, name: str) -> Parts | None:
        """Returns the parts of the LSTM's step whose new hidden state this is, if it is one."""
        parts: Parts = {}
        is_spelled_so = (
            self._matches(name, _HIDDEN, parts)
            and self._matches(parts["next_cell"], ("Add", _KEPT, _ADDED), parts)
            and self._matches(parts["gates"], _GATES, parts)
        )
        if not is_spelled_so:
            return None
        gates, size = parts["gates"], self._size(name)
        recalled = parts["hidden"], parts["recurrent_kernel"], parts["recurrent_bias"]
        fits = (
            self._is_layer(gates, parts["x"], parts["kernel"], parts["bias"])
            and self._is_layer(gates, *recalled)
            and self._size(parts["hidden"]) == self._size(parts["cell"]) == size
            and all(self.constants[parts[gate]].size == size for gate in _GATE_ORDER)
        )
        return parts if fits else None

    def _is_layer(self, result: str, x: str, kernel: str, bias: str) -> bool:
        """Returns whether constant weights take one vector to one vector."""
        if kernel not in self.constants or bias not in self.constants:
            return False
        sizes = self._size(x), self._size(result)
        return self.constants[kernel].shape == sizes and self.constants[bias].size == sizes[1]

    def _matches(self, name: str, pattern: Pattern, parts: Parts) -> bool:
        """Returns whether the pattern computes the tensor, and adds what it names to `parts`."""
        name = self._origin(name)
        if isinstance(pattern, str):
            return parts.setdefault(pattern, name) == name
        if isinstance(pattern, int):
            return name in self.constants and bool((self.constants[name] == pattern).all())
        op, *inputs = pattern
        if name not in self._makers or self._makers[name].op_type != op:
            return False
        pairs = zip(self._makers[name].input, inputs, strict=True)
        return all(self._matches(each, part, parts) for each, part in pairs)

    def _origin(self, name: str) -> str:
        """Returns the tensor before any reshapes."""
        while name in self._makers and self._makers[name].op_type in ("Reshape", "Identity"):
            name = self._makers[name].input[0]
        return name

    def _size(self, name: str) -> int:
        """Returns the number of entries, or 0 for a constant or a shape that is not known."""
        return math.prod(self._shapes.get(name, (0,)))

    def _add(self, group: str, op: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Adds a node to those that compute the tensor `group`, and returns its result's name."""
        result = f"{group}/{len(self._groups[group])}"
        names = []
        for i, x in enumerate(inputs):
            names.append(x if isinstance(x, str) else f"{result}/{i}")
            if not isinstance(x, str):
                self.constants[names[-1]] = x
        self._groups[group].append(helper.make_node(op, names, [result], **attributes))
        return result

    def _give(self, group: str, value: str) -> None:
        """Ends a group with `value`, in the shape of the tensor that it stands for."""
        self._add(group, "Reshape", value, int64s([-1, *self._shapes[group][1:]]))
        self._groups[group][-1].output[0] = group
