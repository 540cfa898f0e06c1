"""A program of scalar operations as C++, in which every scalar is a vector with a lane an env.

Each piece is a function. Values that outlive their piece go through one array of vectors, `m`.
"""

from collections.abc import Iterable

from ppo_freeze.sim.fused.graph import Cycle, ScalarGraph
from ppo_freeze.sim.fused.instructions import Instruction, assign_slots, instructions_of
from ppo_freeze.sim.fused.program import Program
from ppo_freeze.sim.fused.spelling import float_literal, operation

_OPERATIONS_A_FILE = 8000  # files are compiled side by side, and each takes a few seconds
_TYPES = {"float": "F", "int": "I", "uint": "U", "bool": "I"}  # a true lane has every bit set
Slots = dict[int, int]


def sources(program: Program) -> dict[str, str]:
    """Returns the kernel's source files by name.

    `kernel.cc` defines the FFI handler `FusedStep`.
    """
    graph = program.graph
    instructions = list(instructions_of(graph, program.work))
    slots = assign_slots(program, instructions)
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
    return (
        f"words({value}u)" if kind == "uint" else f"integers({-value if kind == 'bool' else value})"
    )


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
            return (
                call("copy", instruction.reads, instruction.writes)
                + " for (int round = 1;; ++round) {"
            )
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
