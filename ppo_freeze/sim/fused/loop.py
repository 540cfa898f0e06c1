"""A substep's scalar graph, ordered into a loop over substeps. It knows no target."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np

from ppo_freeze.sim.fused.arrays import each
from ppo_freeze.sim.fused.graph import FusionError, Graph, kind_of
from ppo_freeze.sim.fused.lower import lower


@dataclasses.dataclass(frozen=True)
class Loop:
    """Run `before`; run `body` `repeats` times, applying `carry` in between; run `after`."""

    graph: Graph
    inputs: list[list[int]]  # the nodes of each argument's elements
    outputs: list[list[int]]
    before: list[int]  # the same in every substep
    body: list[int]
    after: list[int]  # read by no later substep, so only the last one needs them
    carry: dict[int, int]  # input node <- the node that replaces it in the next substep
    repeats: int


def trace_loop(
    substep: Callable[..., Sequence[jax.Array]], args: Sequence[jax.ShapeDtypeStruct], repeats: int
) -> Loop:
    """Traces `substep`, whose results replace its first arguments each time round.

    The loop's inputs and outputs are floats, whatever the arguments are.
    """
    graph = Graph()
    inputs = [[graph.input("float") for _ in range(arg.size)] for arg in args]
    arrays = [
        each(graph, "convert", np.array(ids, np.int32).reshape(arg.shape), kind=kind_of(arg.dtype))
        for ids, arg in zip(inputs, args, strict=True)
    ]
    jaxpr = jax.make_jaxpr(substep)(*args)
    if any(
        (new.shape, new.dtype) != (old.shape, old.dtype)
        for new, old in zip(jaxpr.out_avals, args, strict=False)
    ):
        raise FusionError("the step changes the shape or type of its state")
    outputs = [
        each(graph, "convert", ids, kind="float").ravel().tolist()
        for ids in lower(graph, jaxpr, arrays)
    ]

    results = [node for ids in outputs for node in ids]
    state = (node for ids in inputs for node in ids)
    changes = {old: new for old, new in zip(state, results, strict=False) if old != new}
    everything = graph.needed(results)
    carry = {node: changes[node] for node in everything if node in changes}
    varies = set(graph.dependents(everything, carry))

    operations = [node for node in everything if graph.nodes[node].args]
    body = [node for node in graph.needed(carry.values()) if node in varies]
    rest = varies.difference(body)
    before = [node for node in operations if node not in varies]
    after = [node for node in operations if node in rest]
    return Loop(graph, inputs, outputs, before, body, after, carry, repeats)
