"""A program of scalar operations as CUDA, with a thread for each env.

It is one function of plain scalars, so that nvcc decides what stays in registers. `step.h` is also
ordinary C++, which lets its arithmetic be tested where there is no GPU.
"""

from collections.abc import Iterator, Sequence

from ppo_freeze.sim.fused.expressions import float_literal, operation
from ppo_freeze.sim.fused.graph import Cycle, Repeat, ScalarGraph
from ppo_freeze.sim.fused.program import Program


def sources(program: Program) -> dict[str, str]:
    """Returns the kernel's source files by name.

    `kernel.cu` defines the FFI handler `FusedStep`.
    """
    graph = program.graph
    loads = _elements(graph, "args", program.inputs)
    stores = _elements(graph, "results", program.outputs)
    lines = [
        '#include "scalar.h"',
        f"constexpr int kArgs = {len(program.inputs)}, kResults = {len(program.outputs)};",
        f"constexpr int kElementsAnEnv = {sum(map(len, program.outputs))};",
        "struct Buffers { void* results[kResults]; void* args[kArgs + 1]; };  // kArgs may be 0",
        "INLINE void step_env(const Buffers& b, int64_t env) {",
        *(f"const auto v{node} = {element};" for node, element in loads),
        *_statements(graph, program.work),
        *(f"{element} = {_name(graph, node)};" for node, element in stores),
        "}\n",
    ]
    return {"step.h": "\n".join(lines), "kernel.cu": '#include "step.h"\n#include "launch.cuh"\n'}


def _elements(graph: ScalarGraph, side: str, arrays: list[list[int]]) -> Iterator[tuple[int, str]]:
    for array, nodes in enumerate(arrays):
        for i, node in enumerate(nodes):
            yield node, f"(({graph.nodes[node].kind}*)b.{side}[{array}])[env * {len(nodes)} + {i}]"


def _statements(graph: ScalarGraph, nodes: Sequence[int]) -> Iterator[str]:
    for node in nodes:
        op, kind, args, _ = graph.nodes[node]
        if op in _CALLS:
            yield from _CALLS[op](graph, node)
        else:
            value = operation(graph, node, [_name(graph, arg) for arg in args])
            yield f"const {kind} v{node} = {value};"


def _cycle(graph: ScalarGraph, node: int) -> list[str]:
    cycle: Cycle = graph.nodes[node].payload
    ends = zip(graph.results[node], cycle.state, strict=True)
    return [
        *_enter(graph, node),
        "#pragma unroll 1",
        "for (;;) {",
        *_statements(graph, cycle.test),
        f"if (!{_name(graph, cycle.going)}) break;",
        *_statements(graph, cycle.body),
        *_carry(graph, cycle),
        "}",
        *(f"const auto v{new} = v{old};" for new, old in ends),
    ]


def _repeat(graph: ScalarGraph, node: int) -> list[str]:
    """Prints a loop as a jump and not a block, so that the last round's values stay in scope."""
    repeat: Repeat = graph.nodes[node].payload
    return [
        *_enter(graph, node),
        f"int round{node} = 0;",
        f"again{node}:;",
        *_statements(graph, repeat.body),
        f"if (++round{node} < {repeat.times}) {{",
        *_carry(graph, repeat),
        f"goto again{node};",
        "}",
    ]


def _enter(graph: ScalarGraph, node: int) -> list[str]:
    starts = zip(graph.nodes[node].payload.state, graph.nodes[node].args, strict=False)
    return [f"{graph.nodes[old].kind} v{old} = {_name(graph, first)};" for old, first in starts]


def _carry(graph: ScalarGraph, loop: Cycle | Repeat) -> list[str]:
    """Assigns the carried values in two stages, since one may be another's old value."""
    changes = zip(loop.state, loop.following, strict=True)
    return [
        *(f"const auto next{old} = {_name(graph, new)};" for old, new in changes),
        *(f"v{old} = next{old};" for old in loop.state),
    ]


def _routine(graph: ScalarGraph, node: int) -> list[str]:
    _, _, args, name = graph.nodes[node]
    results = graph.results[node]
    kind = graph.nodes[results[0]].kind
    return [
        f"const {kind} from{node}[] = {{{', '.join(_name(graph, arg) for arg in args)}}};",
        f"{kind} to{node}[{len(results)}];",
        f"{name}(from{node}, to{node});",
        *(f"const {kind} v{result} = to{node}[{i}];" for i, result in enumerate(results)),
    ]


def _name(graph: ScalarGraph, node: int) -> str:
    if node not in graph.values:
        return f"v{node}"
    kind, value = graph.nodes[node].kind, graph.values[node].item()
    return f"{kind}({float_literal(value) if kind == 'float' else int(value)})"


_CALLS = {"cycle": _cycle, "repeat": _repeat, "routine": _routine}
