"""A loop of scalar operations as C++, in which every scalar is a vector with a lane an env.

Each piece is a function. Values that outlive their step go through one array of vectors, `m`.
"""

from collections.abc import Iterable

from ppo_freeze.sim.fused.graph import Graph
from ppo_freeze.sim.fused.loop import Loop
from ppo_freeze.sim.fused.spelling import float_literal, operation
from ppo_freeze.sim.fused.steps import Step, assign_slots, steps_of

_FILES = 2  # of pieces, compiled side by side
_TYPES = {"float": "F", "int": "I", "bool": "I"}  # a true lane has every bit set
Slots = dict[int, int]


def sources(loop: Loop) -> dict[str, str]:
    """The kernel's source files by name. `kernel.cc` defines the FFI handler `FusedStep`."""
    before, body, after = (
        list(steps_of(loop.graph, nodes)) for nodes in (loop.before, loop.body, loop.after)
    )
    slots = assign_slots(loop, before, body + after)
    pieces = [step for step in before + body + after if step.action == "piece"]
    functions = [_function(loop.graph, piece, slots) for piece in pieces]
    files = {
        f"part{i}.cc": "\n".join(['#include "simd.h"', *functions[i::_FILES]])
        for i in range(_FILES)
    }
    lines = [
        '#include "routines.h"',
        *(f"void piece{piece.writes[0]}(F*);" for piece in pieces),
        *_tables(loop, slots),
        "static void before(F* m) {",
        *(
            f"m[{slot}] = (F){_load(loop.graph, node, slots)};"
            for node, slot in slots.items()
            if node in loop.graph.values
        ),
        *(_statement(step, slots) for step in before),
        "}\nstatic void body(F* m) {",
        *(_statement(step, slots) for step in body),
        "}\nstatic void after(F* m) {",
        *(_statement(step, slots) for step in after),
        '}\n#include "runtime.h"\n#include "handler.h"\n',
    ]
    return {"kernel.cc": "\n".join(lines), **files}


def _function(graph: Graph, piece: Step, slots: Slots) -> str:
    local = set(piece.writes)
    lines = [f"void piece{piece.writes[0]}(F* __restrict m) {{"]
    for node in piece.writes:
        args = [f"v{a}" if a in local else _load(graph, a, slots) for a in graph.nodes[node].args]
        lines.append(f"{_TYPES[graph.nodes[node].kind]} v{node} = {operation(graph, node, args)};")
        if node in slots:
            lines.append(f"m[{slots[node]}] = (F)v{node};")
    return "\n".join([*lines, "}"])


def _load(graph: Graph, node: int, slots: Slots) -> str:
    kind = graph.nodes[node].kind
    if node not in graph.values:
        return f"m[{slots[node]}]" if kind == "float" else f"(I)m[{slots[node]}]"
    value = graph.values[node].item()
    if kind != "float":
        return f"integers({-int(value) if kind == 'bool' else value})"
    return f"floats({float_literal(value)})"


def _statement(step: Step, slots: Slots) -> str:
    def call(name: str, reads: Iterable[int], writes: Iterable[int], more: str = "") -> str:
        tables = _table("from", (slots[n] for n in reads)), _table("to", (slots[n] for n in writes))
        return f"{{ {' '.join(tables)} {name}(m, from, to{more}); }}"

    match step.action:
        case "piece":
            return f"piece{step.writes[0]}(m);"
        case "product":
            return call(f"product<{', '.join(map(str, step.payload))}>", step.reads, step.writes)
        case "copy":
            return call("copy", step.reads, step.writes)
        case "enter":
            return call("copy", step.reads, step.writes) + " for (;;) {"
        case "check":
            return f"if (!any((I)m[{slots[step.reads[0]]}])) break;"
        case "repeat":
            going = f", (I)m[{slots[step.payload.going]}]"
            return call("carry", step.payload.following, step.payload.state, going) + " }"


def _tables(loop: Loop, slots: Slots) -> list[str]:
    return [
        f"constexpr int kSlots = {max(slots.values()) + 1}, kRepeats = {loop.repeats};",
        _table("kArgSizes", map(len, loop.inputs)),
        _table("kResultSizes", map(len, loop.outputs)),
        _table("kResultSlots", (slots[node] for ids in loop.outputs for node in ids)),
        _table("kCarryFrom", (slots[node] for node in loop.carry.values())),
        _table("kCarryTo", (slots[node] for node in loop.carry)),
    ]


def _table(name: str, numbers: Iterable[int]) -> str:
    row = list(map(str, numbers))
    return f"static constexpr Table<{len(row)}> {name} = {{{', '.join(row)}}};"
