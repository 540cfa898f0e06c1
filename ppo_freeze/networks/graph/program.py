"""A graph's nodes, and running them on one observation."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

import numpy as np

from ppo_freeze.networks.graph import elementwise, moves, recurrent, reductions, windows

OPERATORS = elementwise.OPERATORS | moves.OPERATORS | reductions.OPERATORS | windows.OPERATORS
OPERATORS |= recurrent.OPERATORS


class Node(TypedDict):
    op: str
    inputs: list[str]  # "" stands for an optional input that is left out
    outputs: list[str]
    attributes: dict[str, Any]


def results_of(node: Node, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the node's outputs by name, without optional ones such as a dropout's mask."""
    operands = [values[name] if name else None for name in node["inputs"]]
    results = OPERATORS[node["op"]](*operands, **node["attributes"])
    results = results if isinstance(results, tuple) else (results,)
    return dict(zip(node["outputs"], results, strict=False))


def run(nodes: Iterable[Node], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns every tensor by name, from the inputs and constants that are `given`."""
    values = dict(given)
    for node in nodes:
        values |= results_of(node, values)
    return values


def as_literal(array: np.ndarray) -> dict[str, Any]:
    """Returns an array as JSON can hold it, with infinities and NaNs as text."""
    values = [x if np.isfinite(x) else str(x) for x in array.ravel().tolist()]
    return {"dtype": array.dtype.name, "shape": list(array.shape), "values": values}


def from_literal(literal: Mapping[str, Any]) -> np.ndarray:
    return np.array(literal["values"], literal["dtype"]).reshape(literal["shape"])
