"""A loop of scalar operations as CUDA, with a thread for each env.

It is one function of plain scalars, so that nvcc decides what stays in registers. `step.h` is also
ordinary C++, which lets its arithmetic be tested where there is no GPU.
"""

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
        # In two stages, since one carried value may be another's old one.
        *(f"const float next{old} = {_name(loop, new)};" for old, new in loop.carry.items()),
        *(f"v{old} = next{old};" for old in loop.carry),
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


def _statements(loop: Loop, nodes: list[int]) -> list[str]:
    def statement(node: int) -> str:
        _, kind, args, _ = loop.graph.nodes[node]
        value = operation(loop.graph, node, [_name(loop, arg) for arg in args])
        return f"const {kind} v{node} = {value};"

    return [statement(node) for node in nodes]


def _name(loop: Loop, node: int) -> str:
    if node not in loop.graph.values:
        return f"v{node}"
    kind, value = loop.graph.nodes[node].kind, loop.graph.values[node].item()
    return f"{kind}({float_literal(value) if kind == 'float' else int(value)})"
