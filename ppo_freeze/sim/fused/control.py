"""Branches and loops. Each rule is given `lower`, to turn the jaxprs inside into nodes.

All of a branch's sides are computed and one is selected. A loop stays a loop, and ends early.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ppo_freeze.sim.fused.arrays import Ids, JaxprEqn, each
from ppo_freeze.sim.fused.graph import Cycle, Graph

Lower = Callable[[Any, Sequence[Ids]], list[Ids]]


def select_n(graph: Graph, eqn: JaxprEqn, which: Ids, *cases: Ids) -> Ids:
    result = cases[0]
    for number, case in enumerate(cases[1:], start=1):
        chosen = which
        if eqn.invars[0].aval.dtype != bool:
            chosen = each(graph, "eq", which, graph.const(number, "int"))
        result = each(graph, "select", chosen, case, result)
    return result


def _cond(lower: Lower, graph: Graph, eqn: JaxprEqn, which: Ids, *args: Ids) -> list[Ids]:
    branches = eqn.params["branches"]
    if int(which) in graph.values:
        return lower(branches[int(graph.values[int(which)])], args)
    outcomes = zip(*(lower(branch, args) for branch in branches), strict=True)
    return [select_n(graph, eqn, which, *cases) for cases in outcomes]


def _while(lower: Lower, graph: Graph, eqn: JaxprEqn, *args: Ids) -> list[Ids]:
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]
    state = _placeholders(graph, args[second:])
    (going,) = lower(eqn.params["cond_jaxpr"], [*args[:first], *state])
    following = lower(eqn.params["body_jaxpr"], [*args[first:second], *state])
    return _cycle(graph, args[second:], state, int(going), following)


def _scan(lower: Lower, graph: Graph, eqn: JaxprEqn, *args: Ids) -> list[Ids]:
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    # What is scanned over or stacked has one axis more outside the body than inside.
    xs = [x for x, aval in zip(args, body.in_avals, strict=True) if x.ndim > aval.ndim]
    carried = sum(a.aval.ndim == b.ndim for a, b in zip(eqn.outvars, body.out_avals, strict=True))
    fixed = len(args) - len(xs) - carried
    consts, start = args[:fixed], list(args[fixed : fixed + carried])

    def step(*inputs: Ids) -> list[Ids]:
        return lower(body, [*consts, *inputs])

    if not xs and carried == len(eqn.outvars):
        return _repeated(graph, step, start, length)
    order, stacked = -1 if eqn.params["reverse"] else 1, []
    for i in range(length)[::order]:
        results = step(*start, *(x[i, ...] for x in xs))
        start = results[:carried]
        stacked.append(results[carried:])
    return [*start, *(np.stack(ys) for ys in zip(*stacked[::order], strict=True))]


def _repeated(
    graph: Graph, step: Callable[..., list[Ids]], start: list[Ids], times: int
) -> list[Ids]:
    """Solvers spell `while` as a scan with a flag, and a step that does nothing once it is off."""
    zero, one, limit = (graph.const(x, "int") for x in (0, 1, times))
    start = [np.array(zero), *start]
    count, *state = _placeholders(graph, start)
    going, inputs = graph.apply("lt", int(count), limit), state
    for i, flag in enumerate(state):
        if flag.ndim == 0 and graph.nodes[int(flag)].kind == "bool":
            off, on = (
                [*state[:i], np.array(graph.const(x, "bool")), *state[i + 1 :]] for x in (0, 1)
            )
            if all(map(np.array_equal, step(*off), off)):
                going, inputs = graph.apply("and", going, int(flag)), on
                break
    following = [each(graph, "add", count, one), *step(*inputs)]
    return _cycle(graph, start, [count, *state], going, following)[1:]


def _placeholders(graph: Graph, arrays: Sequence[Ids]) -> list[Ids]:
    fresh = [[graph.input(graph.nodes[node].kind) for node in x.flat] for x in arrays]
    return [np.array(ids, np.int32).reshape(x.shape) for ids, x in zip(fresh, arrays, strict=True)]


def _cycle(
    graph: Graph, start: Sequence[Ids], state: Sequence[Ids], going: int, following: Sequence[Ids]
) -> list[Ids]:
    """Whatever doesn't depend on the state is left outside the loop, as an argument of it."""
    first, old, new = (
        tuple(int(node) for x in arrays for node in x.flat) for arrays in (start, state, following)
    )
    varies = set(old)
    inside = graph.dependents(graph.needed([going, *new], since=min(old)), varies)
    in_test = set(graph.needed([going], since=min(old)))
    test, body = (tuple(n for n in inside if (n in in_test) == wanted) for wanted in (True, False))
    read = {going, *new}.union(*(graph.nodes[node].args for node in inside))
    args = *first, *sorted(read - varies.union(inside))
    kinds = [graph.nodes[node].kind for node in old]
    results = graph.call("cycle", args, Cycle(old, test, going, body, new), kinds)
    parts = np.split(np.array(results), np.cumsum([x.size for x in start])[:-1])
    return [part.reshape(x.shape) for part, x in zip(parts, start, strict=True)]


def _linear_solve(lower: Lower, graph: Graph, eqn: JaxprEqn, *args: Ids) -> list[Ids]:
    lengths = eqn.params["const_lengths"]
    first = lengths.matvec + lengths.vecmat
    consts, right = args[first : first + lengths.solve], args[sum(lengths) :]
    return lower(eqn.params["jaxprs"].solve, [*consts, *right])


def _called(parameter: str) -> Callable[..., list[Ids]]:
    return lambda lower, graph, eqn, *args: lower(eqn.params[parameter], args)


RULES: dict[str, Callable[..., list[Ids]]] = {
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "custom_linear_solve": _linear_solve,
    "jit": _called("jaxpr"),
    "closed_call": _called("call_jaxpr"),
    "custom_jvp_call": _called("call_jaxpr"),
}
