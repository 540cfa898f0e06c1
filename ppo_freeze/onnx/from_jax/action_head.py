"""The tensors between an imported graph's last layer and its action, worked out from a new action.

A file may compute other outputs from these, such as joint targets from the action before it is
clipped, or a sample around its mean. A residual changes only the action itself, so an export undoes
each of those last steps to find the values that go with it.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ppo_freeze.onnx.graph import NamedArrays, Node, results_of, run
from ppo_freeze.onnx.operators.basic import DTYPES, Array
from ppo_freeze.onnx.spec import GraphSpec
from ppo_freeze.params.tree import Tree

_ROUNDING = 1e-6  # a result that moved by less than this has not changed
_EDGE = 1e-7  # keeps an inverse finite where its function has saturated

_REARRANGING = {
    *("Identity", "Cast", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Expand", "Tile", "Slice", "Split", "Gather", "GatherElements", "GatherND", "Concat"),
}
_LINEAR = {"Add", "Sum", "Sub", "Mul", "Div", "Neg"}
_INVERSES: dict[str, Callable[[Array], Array]] = {
    "Tanh": lambda y: jnp.arctanh(jnp.clip(y, _EDGE - 1, 1 - _EDGE)),
    "Sigmoid": lambda y: jax.scipy.special.logit(jnp.clip(y, _EDGE, 1 - _EDGE)),
    "Softsign": lambda y: y / jnp.maximum(1 - jnp.abs(y), _EDGE),
    **dict.fromkeys(["Clip", "Min", "Max", "Relu"], lambda y: y),
}


class ActionHead:
    """The nodes of a graph after its last layers, on the way to the action.

    Attributes:
        shapes: of each of the graph's tensors, for one observation.
        known: the tensors in the head that the action determines, other than the action itself.
        unknown: the other tensors in the head, such as the two terms of a sum.
    """

    def __init__(self, base: GraphSpec, variables: Tree) -> None:
        self._base = base
        self._variables = variables
        self._action = base.output["name"]
        row = np.zeros(base.observation_size, np.float32)
        arrays = jax.eval_shape(lambda: run(base.nodes, base.given(variables, row)))
        self.shapes = {name: x.shape for name, x in arrays.items()}

        self._learned = self._behind_layers() - {state["output"] for state in base.states}
        self._steps: list[Node] = []  # that can be undone, the last first
        self.unknown: set[str] = set()
        reached = {self._action}
        for node in reversed(base.nodes):
            if reached.isdisjoint(node["outputs"]) or self._is_layer(node):
                continue
            reached.update(self._operands(node))
            if self.unknown.isdisjoint(node["outputs"]) and self._can_undo(node):
                self._steps.append(node)
            else:
                self.unknown.update(self._operands(node))
        self.known = reached - self.unknown - {self._action}

    def follow(
        self, action: Array, old: NamedArrays, row: jax.Array, state: NamedArrays
    ) -> NamedArrays:
        """Returns the values that go with `action`, of the tensors that the file gave as `old`.

        Where a step has saturated and its result is as before, its operand keeps its old value.
        """
        values = self._base.given(self._variables, row, state)
        for node in self._base.nodes:
            for name, value in results_of(node, values).items():
                values[name] = old[name].reshape(value.shape) if name in old else value
        new = {self._action: action.reshape(self.shapes[self._action])}
        for node in self._steps:
            undo = self._undo_rearranging if node["op"] in _REARRANGING else self._undo_function
            new |= undo(node, values, new)
        return {name: new[name] for name in old}

    def _is_layer(self, node: Node) -> bool:
        leaves = self._base.leaves
        return any(leaves[x]["path"][0] == "params" for x in node["inputs"] if x in leaves)

    def _behind_layers(self) -> set[str]:
        names: set[str] = set()
        for node in self._base.nodes:
            if self._is_layer(node) or names.intersection(node["inputs"]):
                names.update(node["outputs"])
        return names

    def _operands(self, node: Node) -> list[str]:
        return [name for name in node["inputs"] if name in self._learned]

    def _can_undo(self, node: Node) -> bool:
        op, operands = node["op"], self._operands(node)
        first, *others = node["inputs"]
        if op == "Concat":
            return True
        if len(operands) != 1 or (op in ("Div", "Clip") and operands != [first]):
            return False
        if op == "Cast":
            return DTYPES[node["attributes"]["to"]] == "float32"
        if op in _REARRANGING:
            return all(name in self._base.literals for name in others if name)
        sizes = {math.prod(self.shapes[name]) for name in (operands[0], node["outputs"][0])}
        return len(sizes) == 1 and (op in _LINEAR or op in _INVERSES)

    def _undo_rearranging(
        self, node: Node, values: NamedArrays, new: NamedArrays
    ) -> dict[str, Array]:
        """Numbers the elements to see where each one goes, and puts the new ones back there."""
        names = node["inputs"][:1]
        if node["op"] == "Concat":
            names = list(dict.fromkeys(node["inputs"]))
        ends = np.cumsum([values[name].size for name in names])
        numbers = np.split(np.arange(ends[-1], dtype=np.float32), ends[:-1])
        numbered = {k: x.reshape(self.shapes[k]) for k, x in zip(names, numbers, strict=True)}
        with jax.ensure_compile_time_eval():
            moved = results_of(node, {**values, **numbered})
        flat = jnp.concatenate([jnp.ravel(new.get(name, values[name])) for name in names])
        for name in moved:
            if name not in new:
                continue
            origins = np.asarray(moved[name], int).ravel()
            if np.array_equal(origins, np.arange(ends[-1])):  # so that no old value is needed
                flat = jnp.ravel(new[name])
            else:
                flat = flat.at[origins].set(new[name].ravel())
        parts = dict(zip(names, jnp.split(flat, ends[:-1]), strict=True))
        return {name: parts[name].reshape(self.shapes[name]) for name in self._operands(node)}

    def _undo_function(self, node: Node, values: NamedArrays, new: NamedArrays) -> dict[str, Array]:
        """Inverts an elementwise step."""
        (name,) = self._operands(node)
        result = node["outputs"][0]
        if result not in new:
            return {}
        y = new[result]
        unchanged = jnp.abs(y - values[result]) <= _ROUNDING * (1 + jnp.abs(y))
        if node["op"] in _LINEAR:
            zeros = jnp.zeros(self.shapes[name], jnp.float32)
            offset = results_of(node, {**values, name: zeros})[result]
            slope = results_of(node, {**values, name: zeros + 1})[result] - offset
            x = (y - offset) / slope
            unchanged = unchanged | (slope == 0)
        else:
            x = _INVERSES[node["op"]](y)
        before = new.get(name, values[name])
        return {name: jnp.where(unchanged.reshape(before.shape), before, x.reshape(before.shape))}
