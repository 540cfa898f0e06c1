"""A loop of scalar operations as CUDA, with a thread for each env.

It is one function of plain scalars, so that nvcc decides what stays in registers. `step.h` is also
ordinary C++, which lets its arithmetic be tested where there is no GPU.
"""

from collections.abc import Sequence

from ppo_freeze.sim.fused.graph import Cycle
from ppo_freeze.sim.fused.loop import Loop
from ppo_freeze.sim.fused.spelling import float_literal, operation


def sources(loop: Loop) -> dict[str, str]:
    """The kernel's source files by name. `kernel.cu` defines the FFI handler `FusedStep`."""
    lines = [
        '#include "scalar.h"',
        f"constexpr int kArgs = {len(loop.inputs)}, kResults = {len(loop.outputs)};",
        f"constexpr int kFirstArgSize = {len(loop.inputs[0])};",
        "struct Buffers { const float* args[kArgs]; float* results[kResults]; };",
        "INLINE void step_env(const Buffers& b, int64_t env) {",
        *_loads(loop),
        *_statements(loop, loop.before),
        "#pragma unroll 1",
        "for (int repeat = 1;; ++repeat) {",
        *_statements(loop, loop.body),
        f"if (repeat == {loop.repeats}) {{",
        *_statements(loop, loop.after),
        *_stores(loop),
        "return;",
        "}",
        *_carry(loop, loop.carry),
        "}",
        "}\n",
    ]
    return {"step.h": "\n".join(lines), "kernel.cu": '#include "step.h"\n#include "launch.cuh"\n'}


def _loads(loop: Loop) -> list[str]:
    """An env that arrives with a NaN is `broken`, as in `runtime.h`, which says why."""
    lines = ["bool broken = false;"]
    for arg, nodes in enumerate(loop.inputs):
        is_state = arg < len(loop.outputs)
        for element, node in enumerate(nodes):
            lines.append(f"float v{node} = b.args[{arg}][env * {len(nodes)} + {element}];")
            test = f"!op_is_finite(v{node})" if is_state else f"v{node} != v{node}"
            lines.append(f"broken |= {test};")
    return lines


def _stores(loop: Loop) -> list[str]:
    return [
        f"b.results[{result}][env * {len(nodes)} + {element}] = broken ? NAN : {_name(loop, node)};"
        for result, nodes in enumerate(loop.outputs)
        for element, node in enumerate(nodes)
    ]


def _statements(loop: Loop, nodes: Sequence[int]) -> list[str]:
    lines = []
    for node in nodes:
        op, kind, args, _ = loop.graph.nodes[node]
        if op in ("cycle", "product"):
            lines += _cycle(loop, node) if op == "cycle" else _product(loop, node)
        elif op != "result":
            value = operation(loop.graph, node, [_name(loop, arg) for arg in args])
            lines.append(f"const {kind} v{node} = {value};")
    return lines


def _cycle(loop: Loop, node: int) -> list[str]:
    nodes, results = loop.graph.nodes, loop.graph.results[node]
    cycle: Cycle = nodes[node].payload
    starts = zip(cycle.state, nodes[node].args, strict=False)
    return [
        *(f"{nodes[old].kind} v{old} = {_name(loop, first)};" for old, first in starts),
        "#pragma unroll 1",
        "for (;;) {",
        *_statements(loop, cycle.test),
        f"if (!{_name(loop, cycle.going)}) break;",
        *_statements(loop, cycle.body),
        *_carry(loop, dict(zip(cycle.state, cycle.following, strict=True))),
        "}",
        *(f"const auto v{new} = v{old};" for new, old in zip(results, cycle.state, strict=True)),
    ]


def _carry(loop: Loop, changes: dict[int, int]) -> list[str]:
    """In two stages, since one carried value may be another's old one."""
    return [
        *(f"const auto next{old} = {_name(loop, new)};" for old, new in changes.items()),
        *(f"v{old} = next{old};" for old in changes),
    ]


def _product(loop: Loop, node: int) -> list[str]:
    _, _, args, shape = loop.graph.nodes[node]
    results = loop.graph.results[node]
    return [
        f"const float factors{node}[] = {{{', '.join(_name(loop, arg) for arg in args)}}};",
        f"float product{node}[{len(results)}];",
        f"product<{', '.join(map(str, shape))}>(factors{node}, product{node});",
        *(f"const float v{result} = product{node}[{i}];" for i, result in enumerate(results)),
    ]


def _name(loop: Loop, node: int) -> str:
    if node not in loop.graph.values:
        return f"v{node}"
    kind, value = loop.graph.nodes[node].kind, loop.graph.values[node].item()
    return f"{kind}({float_literal(value) if kind == 'float' else int(value)})"
