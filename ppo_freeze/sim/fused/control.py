"""Branches and loops. Each rule is given `lower`, to turn the jaxprs inside into nodes.

All of a branch's sides are computed and one is selected. A loop stays a loop, and ends early,
except for a scan along an axis, which is spelled out unless it holds physics.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ppo_freeze._compat import scan_operands
from ppo_freeze.sim.fused.arrays import Ids, JaxprEqn, each
from ppo_freeze.sim.fused.graph import Cycle, FusionError, Repeat, ScalarGraph, kind_of
from ppo_freeze.sim.fused.opaque import count_calls

Lower = Callable[[Any, Sequence[Ids]], list[Ids]]
LoopBody = Callable[..., list[Ids]]  # one round of a loop


def select_n(graph: ScalarGraph, eqn: JaxprEqn, which: Ids, *cases: Ids) -> Ids:
    result = cases[0]
    for number, case in enumerate(cases[1:], start=1):
        chosen = which
        if eqn.invars[0].aval.dtype != bool:
            chosen = each(graph, "eq", which, graph.const(number, "int"))
        result = each(graph, "select", chosen, case, result)
    return result


def _cond(lower: Lower, graph: ScalarGraph, eqn: JaxprEqn, which: Ids, *args: Ids) -> list[Ids]:
    branches = eqn.params["branches"]
    if int(which) in graph.values:
        return lower(branches[int(graph.values[int(which)])], args)
    outcomes = zip(*(lower(branch, args) for branch in branches), strict=True)
    return [select_n(graph, eqn, which, *cases) for cases in outcomes]


def _while(lower: Lower, graph: ScalarGraph, eqn: JaxprEqn, *args: Ids) -> list[Ids]:
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]
    state = _placeholders(graph, args[second:])
    (going,) = lower(eqn.params["cond_jaxpr"], [*args[:first], *state])
    following = lower(eqn.params["body_jaxpr"], [*args[first:second], *state])
    return _cycle(graph, args[second:], state, int(going), following)


def _scan(lower: Lower, graph: ScalarGraph, eqn: JaxprEqn, *args: Ids) -> list[Ids]:
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    fixed, carried = scan_operands(body, eqn.invars, eqn.outvars)
    consts = args[:fixed]
    start = list(args[fixed : fixed + carried])
    xs = args[fixed + carried :]

    def step(*inputs: Ids) -> list[Ids]:
        return lower(body, [*consts, *inputs])

    if not xs and carried == len(eqn.outvars):
        return _repeated(graph, step, start, length)
    order = -1 if eqn.params["reverse"] else 1
    if count_calls(eqn):
        ys = [np.full(y.aval.shape, graph.const(0, kind_of(y.aval.dtype))) for y in eqn.outvars]
        ends = _queued(graph, step, start, [x[::order] for x in xs], ys[carried:], length)
        return [*ends[:carried], *(y[::order] for y in ends[carried + len(xs) :])]
    stacked = []
    for i in range(length)[::order]:
        results = step(*start, *(x[i, ...] for x in xs))
        start = results[:carried]
        stacked.append(results[carried:])
    return [*start, *(np.stack(ys) for ys in zip(*stacked[::order], strict=True))]


def _queued(
    graph: ScalarGraph, step: LoopBody, start: list[Ids], xs: list[Ids], ys: list[Ids], times: int
) -> list[Ids]:
    """Lowers a scan as a plain loop, in whose state `xs` and `ys` move up by one row each round."""
    carried, queued = len(start), len(start) + len(xs)

    def moved(*state: Ids) -> list[Ids]:
        results = step(*state[:carried], *(x[0, ...] for x in state[carried:queued]))
        stacks = zip(state[queued:], results[carried:], strict=True)
        return [
            *results[:carried],
            *(np.roll(x, -1, 0) for x in state[carried:queued]),
            *(np.concatenate([stack[1:], y[None]]) for stack, y in stacks),
        ]

    return _repeat(graph, moved, [*start, *xs, *ys], times)


def _repeated(graph: ScalarGraph, step: LoopBody, start: list[Ids], times: int) -> list[Ids]:
    """Solvers spell `while` as a scan with a flag, and a step that does nothing once it is off."""
    zero, one, limit = (graph.const(x, "int") for x in (0, 1, times))
    count, *state = _placeholders(graph, [np.array(zero), *start])
    for i, flag in enumerate(state):
        if flag.ndim == 0 and graph.nodes[int(flag)].kind == "bool":
            off, on = (
                [*state[:i], np.array(graph.const(x, "bool")), *state[i + 1 :]] for x in (0, 1)
            )
            if all(map(np.array_equal, step(*off), off)):
                going = graph.apply("and", graph.apply("lt", int(count), limit), int(flag))
                following = [each(graph, "add", count, one), *step(*on)]
                first = [np.array(zero), *start]
                return _cycle(graph, first, [count, *state], going, following)[1:]
    graph.close_loop(int(count))
    return _repeat(graph, step, start, times)


def _repeat(graph: ScalarGraph, step: LoopBody, start: list[Ids], times: int) -> list[Ids]:
    """Builds a loop that carries only what a round reads, and computes only what the next needs."""
    if times < 2:
        return step(*start) if times else start
    since, state = len(graph.nodes), _placeholders(graph, start)
    following = step(*state)
    graph.close_loop(since)
    first, new = (dict(zip(_flat(state), _flat(x), strict=True)) for x in (start, following))
    for node in [node for node in new if new[node] == node]:
        graph.settle(node, first[node])
        del new[node]
    old = tuple(node for node in graph.needed(new.values(), since) if node in new)
    carried = tuple(new[node] for node in old)
    inside = graph.dependents(graph.needed(carried, since), old)
    args = *(first[node] for node in old), *_read_from_outside(graph, old, inside, carried)
    graph.repeat(args, Repeat(old, graph.work(inside), carried, times))
    return [np.where(b == c, a, c) for a, b, c in zip(start, state, following, strict=True)]


def _flat(arrays: Sequence[Ids]) -> tuple[int, ...]:
    return tuple(node for x in arrays for node in x.ravel().tolist())


def _read_from_outside(
    graph: ScalarGraph, state: Sequence[int], inside: Sequence[int], ends: Sequence[int]
) -> list[int]:
    """Returns the values that don't depend on a loop's state.

    They stay outside it, as its arguments.
    """
    return sorted({*ends}.union(*map(graph.sources, inside)).difference(state, inside))


def _placeholders(graph: ScalarGraph, arrays: Sequence[Ids]) -> list[Ids]:
    if any(graph.nodes[node].op == "key" for node in _flat(arrays)):
        raise FusionError("a loop of the step carries a typed random key")
    fresh = [[graph.input(graph.nodes[node].kind) for node in x.flat] for x in arrays]
    return [np.array(ids, np.int32).reshape(x.shape) for ids, x in zip(fresh, arrays, strict=True)]


def _cycle(
    graph: ScalarGraph,
    start: Sequence[Ids],
    state: Sequence[Ids],
    going: int,
    following: Sequence[Ids],
) -> list[Ids]:
    first, old, new = map(_flat, (start, state, following))
    graph.close_loop(min(old))
    inside = graph.dependents(graph.needed([going, *new], since=min(old)), old)
    in_test = set(graph.needed([going], since=min(old)))
    test, body = (graph.work(n for n in inside if (n in in_test) == x) for x in (True, False))
    args = *first, *_read_from_outside(graph, old, inside, [going, *new])
    kinds = [graph.nodes[node].kind for node in old]
    results = graph.call("cycle", args, Cycle(old, test, going, body, new), kinds)
    parts = np.split(np.array(results), np.cumsum([x.size for x in start])[:-1])
    return [part.reshape(x.shape) for part, x in zip(parts, start, strict=True)]


def _linear_solve(lower: Lower, graph: ScalarGraph, eqn: JaxprEqn, *args: Ids) -> list[Ids]:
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
    "custom_vjp_call": _called("call_jaxpr"),
}
