"""A program as a list of instructions for the CPU, and slots for the values between them.

A compiler's time grows faster than a function's length, so operations are cut into short pieces.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ppo_freeze.sim.fused.graph import ScalarGraph
from ppo_freeze.sim.fused.program import Program

_OPERATIONS_A_PIECE = 600


class Instruction(NamedTuple):
    """A loop is an `enter`, a `check` or a `count` that leaves it, and an `again`."""

    action: Literal["piece", "routine", "enter", "check", "count", "again"]
    reads: Sequence[int]
    writes: Sequence[int]
    payload: Any = None


def instructions_of(graph: ScalarGraph, nodes: Sequence[int]) -> Iterator[Instruction]:
    for are_calls, group in itertools.groupby(nodes, lambda n: bool(graph.nodes[n].payload)):
        if are_calls:
            for node in group:
                yield from _call(graph, node)
            continue
        while piece := list(itertools.islice(group, _OPERATIONS_A_PIECE)):
            yield Instruction(
                "piece", [arg for node in piece for arg in graph.nodes[node].args], piece
            )


def _call(graph: ScalarGraph, node: int) -> Iterator[Instruction]:
    op, _, args, loop = graph.nodes[node]
    if op == "routine":
        yield Instruction("routine", args, graph.results[node], loop)
        return
    yield Instruction("enter", args[: len(loop.state)], loop.state)
    if op == "cycle":
        yield from instructions_of(graph, loop.test)
        yield Instruction("check", [loop.going], [])
    yield from instructions_of(graph, loop.body)
    if op == "repeat":
        yield Instruction("count", [], [], loop.times)
    # The next round reads the state and the loop's other arguments, so they must last until here.
    lasting = [*loop.state, *args[len(loop.state) :], *([loop.going] if op == "cycle" else [])]
    yield Instruction("again", [*loop.following, *lasting], [], loop)
    if op == "cycle":
        yield Instruction("routine", loop.state, graph.results[node], "copy")


def assign_slots(program: Program, instructions: list[Instruction]) -> dict[int, int]:
    """Returns a place for each value that leaves its instruction, reused so as to fit the cache.

    The inputs come first. A constant has one if anything but a piece reads it.
    """
    outputs = {node for ids in program.outputs for node in ids}
    last_use = {node: i for i, instruction in enumerate(instructions) for node in instruction.reads}
    in_tables = [
        node
        for instruction in instructions
        if instruction.action != "piece"
        for node in instruction.reads
    ]
    fixed = [node for ids in program.inputs for node in ids]
    fixed += sorted(program.graph.values.keys() & {*outputs, *in_tables})
    slots = {node: slot for slot, node in enumerate(fixed)}
    size = len(slots)
    busy: list[tuple[float, int]] = []  # (the last instruction that reads it, slot)
    for i, instruction in enumerate(instructions):
        for node in instruction.writes:
            until = math.inf if node in outputs else last_use.get(node, i)
            if until == i and instruction.action == "piece":
                continue
            if busy and busy[0][0] < i:
                slots[node] = heapq.heappop(busy)[1]
            else:
                slots[node], size = size, size + 1
            heapq.heappush(busy, (until, slots[node]))
    return slots
