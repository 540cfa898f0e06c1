"""A program of scalar operations as C++, in which every scalar is a vector with a lane an env.

A compiler's time grows faster than a function's length, so the operations are cut into short
pieces. Each is a function, and values that outlive theirs have a slot in one array of vectors, `m`.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ppo_freeze.sim.fused.expressions import float_literal, operation
from ppo_freeze.sim.fused.graph import Cycle, ScalarGraph
from ppo_freeze.sim.fused.program import Program

_OPERATIONS_A_PIECE = 600
_OPERATIONS_A_FILE = 8000  # files are compiled side by side, and each takes a few seconds
_TYPES = {"float": "F", "int": "I", "uint": "U", "bool": "I"}  # a true lane has every bit set
Slots = dict[int, int]


class Instruction(NamedTuple):
    """A loop is an `enter`, a `check` or a `count` that leaves it, and an `again`."""

    action: Literal["piece", "routine", "enter", "check", "count", "again"]
    reads: Sequence[int]
    writes: Sequence[int]
    payload: Any = None


def _instructions(graph: ScalarGraph, nodes: Sequence[int]) -> Iterator[Instruction]:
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
        yield from _instructions(graph, loop.test)
        yield Instruction("check", [loop.going], [])
    yield from _instructions(graph, loop.body)
    if op == "repeat":
        yield Instruction("count", [], [], loop.times)
    # The next round reads the state and the loop's other arguments, so they must last until here.
    lasting = [*loop.state, *args[len(loop.state) :]]
    if op == "cycle":
        lasting.append(loop.going)
    yield Instruction("again", [*loop.following, *lasting], [], loop)
    if op == "cycle":
        yield Instruction("routine", loop.state, graph.results[node], "copy")


def _assign_slots(program: Program, instructions: list[Instruction]) -> dict[int, int]:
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


def sources(program: Program) -> dict[str, str]:
    """Returns the kernel's source files by name.

    `kernel.cc` defines the FFI handler `FusedStep`.
    """
    graph = program.graph
    instructions = list(_instructions(graph, program.work))
    slots = _assign_slots(program, instructions)
    pieces = [instruction for instruction in instructions if instruction.action == "piece"]
    functions = [_function(graph, piece, slots) for piece in pieces]
    count = 1 + sum(len(piece.writes) for piece in pieces) // _OPERATIONS_A_FILE
    files = {
        f"part{i}.cc": "\n".join(['#include "simd.h"', *functions[i::count]]) for i in range(count)
    }
    lines = [
        '#include "routines.h"',
        *(f"void piece{piece.writes[0]}(F*);" for piece in pieces),
        f"constexpr int kSlots = {max(slots.values(), default=0) + 1};",
        _table("kArgSizes", map(len, program.inputs)),
        _table("kResultSizes", map(len, program.outputs)),
        _table("kResultSlots", (slots[node] for ids in program.outputs for node in ids)),
        "static void compute(F* m) {",
        *(
            f"m[{slot}] = (F){_load(graph, node, slots)};"
            for node, slot in slots.items()
            if node in graph.values
        ),
        *(_statement(instruction, slots) for instruction in instructions),
        '}\n#include "runtime.h"\n#include "handler.h"\n',
    ]
    return {"kernel.cc": "\n".join(lines), **files}


def _function(graph: ScalarGraph, piece: Instruction, slots: Slots) -> str:
    local = set(piece.writes)
    lines = [f"void piece{piece.writes[0]}(F* __restrict m) {{"]
    for node in piece.writes:
        args = [f"v{a}" if a in local else _load(graph, a, slots) for a in graph.nodes[node].args]
        lines.append(f"{_TYPES[graph.nodes[node].kind]} v{node} = {operation(graph, node, args)};")
        if node in slots:
            lines.append(f"m[{slots[node]}] = (F)v{node};")
    return "\n".join([*lines, "}"])


def _load(graph: ScalarGraph, node: int, slots: Slots) -> str:
    kind = graph.nodes[node].kind
    if node not in graph.values:
        return f"m[{slots[node]}]" if kind == "float" else f"({_TYPES[kind]})m[{slots[node]}]"
    value = graph.values[node].item()
    if kind == "float":
        return f"floats({float_literal(value)})"
    if kind == "uint":
        return f"words({value}u)"
    return f"integers({-value if kind == 'bool' else value})"


def _statement(instruction: Instruction, slots: Slots) -> str:
    def call(name: str, reads: Iterable[int], writes: Iterable[int], more: str = "") -> str:
        tables = _table("from", (slots[n] for n in reads)), _table("to", (slots[n] for n in writes))
        return f"{{ {' '.join(tables)} {name}(m, from, to{more}); }}"

    match instruction.action:
        case "piece":
            return f"piece{instruction.writes[0]}(m);"
        case "routine":
            return call(instruction.payload, instruction.reads, instruction.writes)
        case "enter":
            copy = call("copy", instruction.reads, instruction.writes)
            return copy + " for (int round = 1;; ++round) {"
        case "check":
            return f"if (!any((I)m[{slots[instruction.reads[0]]}])) break;"
        case "count":
            return f"if (round == {instruction.payload}) break;"
        case "again":
            loop = instruction.payload
            going = f"(I)m[{slots[loop.going]}]" if isinstance(loop, Cycle) else "integers(-1)"
            return call("carry", loop.following, loop.state, f", {going}") + " }"


def _table(name: str, numbers: Iterable[int]) -> str:
    row = list(map(str, numbers))
    return f"static constexpr Table<{len(row)}> {name} = {{{', '.join(row)}}};"
