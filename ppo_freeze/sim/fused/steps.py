"""A program as steps for the CPU to take in turn, and a place for what passes between them.

A compiler's time grows faster than a function's length, so operations are cut into short pieces.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ppo_freeze.sim.fused.graph import Graph
from ppo_freeze.sim.fused.program import Program

_OPERATIONS_A_PIECE = 600


class Step(NamedTuple):
    """A loop is an `enter`, a `check` or a `count` that leaves it, and an `again`."""

    action: Literal["piece", "routine", "enter", "check", "count", "again"]
    reads: Sequence[int]
    writes: Sequence[int]
    payload: Any = None


def steps_of(graph: Graph, nodes: Sequence[int]) -> Iterator[Step]:
    for are_calls, group in itertools.groupby(nodes, lambda n: bool(graph.nodes[n].payload)):
        if are_calls:
            for node in group:
                yield from _call(graph, node)
            continue
        while piece := list(itertools.islice(group, _OPERATIONS_A_PIECE)):
            yield Step("piece", [arg for node in piece for arg in graph.nodes[node].args], piece)


def _call(graph: Graph, node: int) -> Iterator[Step]:
    op, _, args, loop = graph.nodes[node]
    if op == "routine":
        yield Step("routine", args, graph.results[node], loop)
        return
    yield Step("enter", args[: len(loop.state)], loop.state)
    if op == "cycle":
        yield from steps_of(graph, loop.test)
        yield Step("check", [loop.going], [])
    yield from steps_of(graph, loop.body)
    if op == "repeat":
        yield Step("count", [], [], loop.times)
    # The next round reads the state and the loop's other arguments, so they must last until here.
    lasting = [*loop.state, *args[len(loop.state) :], *([loop.going] if op == "cycle" else [])]
    yield Step("again", [*loop.following, *lasting], [], loop)
    if op == "cycle":
        yield Step("routine", loop.state, graph.results[node], "copy")


def assign_slots(program: Program, steps: list[Step]) -> dict[int, int]:
    """A place for each value that leaves its step, reused so as to fit the cache.

    The inputs come first. A constant has one if anything but a piece reads it.
    """
    outputs = {node for ids in program.outputs for node in ids}
    last_use = {node: i for i, step in enumerate(steps) for node in step.reads}
    in_tables = [node for step in steps if step.action != "piece" for node in step.reads]
    fixed = [node for ids in program.inputs for node in ids]
    fixed += sorted(program.graph.values.keys() & {*outputs, *in_tables})
    slots = {node: slot for slot, node in enumerate(fixed)}
    size = len(slots)
    busy: list[tuple[float, int]] = []  # (the last step that reads it, slot)
    for i, step in enumerate(steps):
        for node in step.writes:
            until = math.inf if node in outputs else last_use.get(node, i)
            if until == i and step.action == "piece":
                continue
            if busy and busy[0][0] < i:
                slots[node] = heapq.heappop(busy)[1]
            else:
                slots[node], size = size, size + 1
            heapq.heappush(busy, (until, slots[node]))
    return slots
