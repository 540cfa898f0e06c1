"""A scalar operation as a C++ expression, which is the same for the CPU and for CUDA."""

from ppo_freeze.sim.fused.graph import ScalarGraph

INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "shl": "<<", "shr": ">>"}


def float_literal(value: float) -> str:
    """Spells a float in hexadecimal, which is exact."""
    special = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
    return special.get(value.hex(), value.hex() + "f")


def operation(graph: ScalarGraph, node: int, args: list[str]) -> str:
    """Returns an operator, or a call of one of the `op_` functions that each target's header
    defines.
    """
    op, kind, arg_nodes, _ = graph.nodes[node]
    if op in INFIX:
        return f"{args[0]} {INFIX[op]} {args[1]}"
    if op == "convert" and graph.nodes[arg_nodes[0]].kind == kind:
        return args[0]
    if op == "convert":
        op = f"{graph.nodes[arg_nodes[0]].kind}_to_{kind}"
    elif op in ("min", "max") and arg_nodes[1] in graph.values:
        op += "_constant"
    return f"op_{op}({', '.join(args)})"
