"""An ONNX graph being built from a program that was traced for one observation.

What depends on the observation gains a leading batch axis, as under `jax.vmap`. So every shape that
a rule sees is a number, and the graph still takes any batch size.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ppo_freeze.onnx.graph import Shape


class UntranslatableError(Exception):
    """This use of a primitive has no translation. The message, if any, says what kind of use."""


@dataclasses.dataclass(frozen=True)
class Rows:
    """A tensor of shape [batch, *held], each row of which is an array of the program's.

    `shape` is that array's. It has the same elements in the same order as `held`, so a reshape
    costs nothing until a node needs it.
    """

    name: str
    held: Shape
    shape: Shape = ()


Value = Rows | np.ndarray  # an array is a constant, the same for each row
Operand = str | np.ndarray  # of a node: a tensor's name, or a constant


class OnnxBuilder:
    """Nodes and constants, whose names start with `prefix`.

    `some_input` names a tensor from which to read the batch size.
    """

    def __init__(self, some_input: str, prefix: str = "") -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._some_input, self._prefix = some_input, prefix

    def add(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        """Adds a node, and returns its output's name."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        name = f"{self._prefix}{op}:{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def name(self, tensor: str, name: str) -> None:
        """Gives a tensor another name too."""
        self.nodes.append(helper.make_node("Identity", [tensor], [name]))

    def cast(self, x: Operand, dtype: DTypeLike) -> str:
        return self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, name: str, dims: Sequence[int]) -> str:
        """Reshapes to [whatever is left, *dims]."""
        return self.add("Reshape", name, int64s([-1, *dims]))

    def operand(self, x: Value, dims: Sequence[int]) -> Operand:
        """Returns `x` as [batch, *dims], or a constant as `dims`, for a node that broadcasts."""
        return self.rows(x, dims) if isinstance(x, Rows) else x.reshape(dims)

    def rows(self, x: Value, dims: Sequence[int]) -> str:
        """Returns `x` as [batch, *dims]. A constant is repeated."""
        if isinstance(x, Rows):
            return x.name if x.held == tuple(dims) else self.reshape(x.name, dims)
        batch = self.add("Gather", self.add("Shape", self._some_input), int64s([0]))
        shape = self.add("Concat", batch, int64s(dims), axis=0)
        return self.add("Expand", x.reshape(dims), shape)

    def transposed(self, x: Value, order: Sequence[int]) -> Value:
        """Transposes as NumPy does. Moving axes of size 1 takes no node."""
        if not isinstance(x, Rows):
            return x.transpose(order)
        shape = tuple(x.shape[axis] for axis in order)
        after = [axis for axis in order if x.shape[axis] != 1]
        before = sorted(after)
        if before == after:
            return Rows(x.name, x.held, shape)
        source = self.rows(x, [x.shape[axis] for axis in before])
        name = self.add("Transpose", source, perm=[0, *(1 + before.index(a) for a in after)])
        return Rows(name, tuple(x.shape[axis] for axis in after), shape)

    def _constant(self, array: np.ndarray) -> str:
        name = f"{self._prefix}constant:{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name


def int64s(values: Sequence[int]) -> np.ndarray:
    return np.array(values, np.int64)


def spare_axes(shape: Shape, used: Sequence[int] = ()) -> int:
    """Returns how many of the first axes the batch axis can stand in for: a batch of one, or none.

    It can't stand in for one of the axes that are `used`.
    """
    return int(shape[:1] == (1,) and 0 not in used)
