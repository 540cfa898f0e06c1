"""A loop as steps that the CPU takes in turn, and a place in memory for what passes between them.

A compiler's time grows faster than a function's length, so operations are cut into short pieces.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ppo_freeze.sim.fused.graph import Cycle, Graph
from ppo_freeze.sim.fused.loop import Loop

_OPERATIONS_A_PIECE = 600


class Step(NamedTuple):
    """An inner loop is an `enter`, its test, a `check`, its body, and a `repeat`."""

    action: Literal["piece", "product", "copy", "enter", "check", "repeat"]
    reads: Sequence[int]
    writes: Sequence[int]
    payload: Any = None


def steps_of(graph: Graph, nodes: Sequence[int]) -> Iterator[Step]:
    work = (node for node in nodes if graph.nodes[node].op != "result")
    for are_calls, group in itertools.groupby(work, graph.results.__contains__):
        if are_calls:
            for node in group:
                yield from _call(graph, node)
            continue
        while piece := list(itertools.islice(group, _OPERATIONS_A_PIECE)):
            yield Step("piece", [arg for node in piece for arg in graph.nodes[node].args], piece)


def _call(graph: Graph, node: int) -> Iterator[Step]:
    op, _, args, payload = graph.nodes[node]
    if op == "product":
        yield Step("product", args, graph.results[node], payload)
        return
    cycle: Cycle = payload
    yield Step("enter", args[: len(cycle.state)], cycle.state)
    yield from steps_of(graph, cycle.test)
    yield Step("check", [cycle.going], [])
    yield from steps_of(graph, cycle.body)
    # The next round reads the loop's other arguments again, so they must last until here.
    yield Step("repeat", [cycle.going, *cycle.following, *args[len(cycle.state) :]], [], cycle)
    yield Step("copy", cycle.state, graph.results[node])


def assign_slots(loop: Loop, before: list[Step], rest: list[Step]) -> dict[int, int]:
    """A place for each value that leaves its step, reused so as to fit the cache.

    The inputs come first. A constant has one if anything but a piece reads it.
    """
    steps, outputs = before + rest, [node for ids in loop.outputs for node in ids]
    last_use = {node: i for i, step in enumerate(steps) for node in step.reads}
    kept = {node for step in before for node in step.writes if last_use.get(node, 0) >= len(before)}
    kept.update(outputs)
    in_tables = [node for step in steps if step.action != "piece" for node in step.reads]
    fixed = [node for ids in loop.inputs for node in ids]
    fixed += sorted(loop.graph.values.keys() & {*outputs, *in_tables})
    slots = {node: slot for slot, node in enumerate(fixed)}
    size = len(slots)
    busy: list[tuple[float, int]] = []  # (the last step that reads it, slot)
    for i, step in enumerate(steps):
        for node in step.writes:
            until = math.inf if node in kept else last_use.get(node, i)
            if until == i and step.action == "piece":
                continue
            if busy and busy[0][0] < i:
                slots[node] = heapq.heappop(busy)[1]
            else:
                slots[node], size = size, size + 1
            heapq.heappush(busy, (until, slots[node]))
    return slots
