"""A loop of scalar operations as C++, in which every scalar is a vector with a lane an env.

A compiler's time grows faster than a function's length, so the operations are cut into short
functions. Values that outlive their function go through one array of vectors, `m`.
"""

import heapq
import math

from ppo_freeze.sim.fused.graph import Graph
from ppo_freeze.sim.fused.loop import Loop
from ppo_freeze.sim.fused.spelling import float_literal, operation

_OPERATIONS_A_FUNCTION = 600
_FILES = 2  # of such functions, compiled side by side
_TYPES = {"float": "F", "int": "I", "bool": "I"}  # a true lane has every bit set


def sources(loop: Loop) -> dict[str, str]:
    """The kernel's source files by name. `kernel.cc` defines the FFI handler `FusedStep`."""
    stages = [_cut(nodes) for nodes in (loop.before, loop.body, loop.after)]
    pieces = [piece for stage in stages for piece in stage]
    slots = _assign_slots(loop, pieces, len(stages[0]))
    functions = [_function(loop.graph, i, piece, slots) for i, piece in enumerate(pieces)]
    files = {
        f"part{i}.cc": "\n".join(['#include "simd.h"', *functions[i::_FILES]])
        for i in range(_FILES)
    }
    return {"kernel.cc": _entry(loop, [len(stage) for stage in stages], slots), **files}


def _cut(nodes: list[int]) -> list[list[int]]:
    size = _OPERATIONS_A_FUNCTION
    return [nodes[start : start + size] for start in range(0, len(nodes), size)]


def _assign_slots(loop: Loop, pieces: list[list[int]], num_before: int) -> dict[int, int]:
    """A place in `m` for each value that leaves its function, reused so as to fit the cache."""
    nodes = loop.graph.nodes
    last_use = {arg: i for i, piece in enumerate(pieces) for n in piece for arg in nodes[n].args}
    inputs = [node for ids in loop.inputs for node in ids]
    kept = {node for ids in loop.outputs for node in ids}
    kept |= {node for piece in pieces[:num_before] for node in piece if node in last_use}
    slots = {node: slot for slot, node in enumerate(inputs)}
    size = len(slots)
    busy: list[tuple[float, int]] = []  # (the last function that reads it, slot)
    for i, piece in enumerate(pieces):
        for node in piece:
            until = math.inf if node in kept else last_use[node]
            if until == i:
                continue
            if busy and busy[0][0] < i:
                slots[node] = heapq.heappop(busy)[1]
            else:
                slots[node], size = size, size + 1
            heapq.heappush(busy, (until, slots[node]))
    return slots


def _function(graph: Graph, number: int, piece: list[int], slots: dict[int, int]) -> str:
    local = set(piece)
    lines = [f"void piece{number}(F* __restrict m) {{"]
    for node in piece:
        args = [f"v{a}" if a in local else _load(graph, a, slots) for a in graph.nodes[node].args]
        lines.append(f"{_TYPES[graph.nodes[node].kind]} v{node} = {operation(graph, node, args)};")
        if node in slots:
            lines.append(f"m[{slots[node]}] = (F)v{node};")
    return "\n".join([*lines, "}"])


def _load(graph: Graph, node: int, slots: dict[int, int]) -> str:
    kind = graph.nodes[node].kind
    if node not in graph.values:
        return f"m[{slots[node]}]" if kind == "float" else f"(I)m[{slots[node]}]"
    value = graph.values[node].item()
    if kind != "float":
        return f"integers({-int(value) if kind == 'bool' else value})"
    return f"floats({float_literal(value)})"


def _entry(loop: Loop, stage_sizes: list[int], slots: dict[int, int]) -> str:
    graph = loop.graph
    outputs = [node for ids in loop.outputs for node in ids]
    size = max(slots.values()) + 1
    constants = {node: size + i for i, node in enumerate(sorted(graph.values.keys() & outputs))}
    places = slots | constants
    numbers = iter(range(sum(stage_sizes)))
    before, body, after = (
        " ".join(f"piece{next(numbers)}(m);" for _ in range(count)) for count in stage_sizes
    )
    tables = {
        "kArgSizes": [len(ids) for ids in loop.inputs],
        "kResultSizes": [len(ids) for ids in loop.outputs],
        "kResultSlots": [places[node] for node in outputs],
        "kCarryFrom": [places[node] for node in loop.carry.values()],
        "kCarryTo": [places[node] for node in loop.carry],
    }
    return "\n".join(
        [
            '#include "simd.h"',
            "#include <array>",
            *(f"void piece{number}(F*);" for number in range(sum(stage_sizes))),
            f"constexpr int kSlots = {size + len(constants)}, kRepeats = {loop.repeats};",
            *(
                f"constexpr std::array<int, {len(row)}> {name} = {{{', '.join(map(str, row))}}};"
                for name, row in tables.items()
            ),
            "static void before(F* m) {",
            *(f"m[{slot}] = {_load(graph, node, slots)};" for node, slot in constants.items()),
            f"{before} }}",
            f"static void body(F* m) {{ {body} }}",
            f"static void after(F* m) {{ {after} }}",
            '#include "runtime.h"',
            '#include "handler.h"\n',
        ]
    )
