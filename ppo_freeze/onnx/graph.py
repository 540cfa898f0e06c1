"""The parts of an imported graph as JSON holds them, and running its nodes in JAX."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

import numpy as np

from ppo_freeze.onnx.operators.basic import ELEMENTWISE, INDEXING, REDUCTIONS, Array
from ppo_freeze.onnx.operators.layers import CONVOLUTION_AND_POOLING, DENSE_AND_NORMS, RECURRENT

OPERATORS = ELEMENTWISE | INDEXING | REDUCTIONS
OPERATORS |= DENSE_AND_NORMS | CONVOLUTION_AND_POOLING | RECURRENT

# The methods that clear a TorchScript module's state, in Legged Gym's and Isaac Lab's exports.
RESETS = "reset_memory", "reset"

Shape = tuple[int, ...]
NamedArrays = Mapping[str, Array]  # tensors, or a policy's inputs, by name


class ArrayLiteral(TypedDict):
    """A small array that is part of the graph, such as a shape."""

    dtype: str
    shape: list[int]
    values: list[float | str]  # flat, with infinities and NaNs as text


class Leaf(TypedDict):
    """An array that is kept among the policy's variables."""

    path: list[str]
    shape: list[int]


class Port(TypedDict):
    """An input or an output of a file."""

    name: str
    dtype: int  # ONNX's number for it
    batched: bool  # whether the file has a batch axis in front of `shape`
    shape: list[int]  # of one observation or action


class State(TypedDict):
    """A tensor that a file gives at each step, and takes again at the next."""

    input: Port  # never `batched`: its shape is the whole one, with the batch at one
    output: str
    batch_axis: int | None  # which axis of that shape is the batch, if any
    initial: ArrayLiteral | None  # its value at an episode's start; None for zeros


class StartFlag(TypedDict):
    """An input by which a recurrent file is told to clear its state."""

    input: Port
    at_start: int  # its value at an episode's first step, 0 or 1. Later it has the other.


class ScriptForm(TypedDict):
    """What a script may rely on in a TorchScript file, and its graph doesn't show."""

    argument: str  # the name of `forward`'s argument
    results: int | None  # the length of the tuple that it returns, if it returns one
    place: int | None  # the action's, in that tuple
    buffers: list[str]  # in their order, named as states are
    extra_files: dict[str, str]  # the content of each in Base64, by its name


class Node(TypedDict):
    """One use of an operator."""

    op: str
    inputs: list[str]  # "" stands for an optional input that is left out
    outputs: list[str]
    attributes: dict[str, Any]


def shape_of(port: Port, batch: int = 1) -> list[int]:
    """Returns a port's whole shape, with `batch` in front if it has a batch axis."""
    return [batch, *port["shape"]] if port["batched"] else list(port["shape"])


def results_of(node: Node, values: NamedArrays) -> dict[str, Array]:
    """Returns the node's outputs by name, without optional ones such as a dropout's mask."""
    operands = [values[name] if name else None for name in node["inputs"]]
    results = OPERATORS[node["op"]](*operands, **node["attributes"])
    if not isinstance(results, tuple):
        results = (results,)
    return dict(zip(node["outputs"], results, strict=False))


def run(nodes: Iterable[Node], given: NamedArrays) -> dict[str, Array]:
    """Returns every tensor by name, from the inputs and constants that are `given`."""
    values = dict(given)
    for node in nodes:
        values |= results_of(node, values)
    return values


def as_literal(array: np.ndarray) -> ArrayLiteral:
    """Returns an array as JSON can hold it, with infinities and NaNs as text."""
    values = [x if np.isfinite(x) else str(x) for x in array.ravel().tolist()]
    return {"dtype": array.dtype.name, "shape": list(array.shape), "values": values}


def from_literal(literal: ArrayLiteral) -> np.ndarray:
    """Undoes `as_literal`."""
    return np.array(literal["values"], literal["dtype"]).reshape(literal["shape"])
