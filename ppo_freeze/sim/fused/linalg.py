"""Matrix products, Cholesky factors and triangular solves, on arrays of node ids."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppo_freeze.sim.fused.arrays import Ids, JaxprEqn, each, reduce
from ppo_freeze.sim.fused.graph import Graph, Kind, kind_of

_LARGE = 512  # multiplications, from which a dense product is a call and not spelled out


def _dot_general(graph: Graph, eqn: JaxprEqn, lhs: Ids, rhs: Ids) -> Ids:
    contracted, batch = eqn.params["dimension_numbers"]

    def arrange(ids: Ids, side: int) -> Ids:  # [batch, free, contracted]
        free = [axis for axis in range(ids.ndim) if axis not in (*batch[side], *contracted[side])]
        groups = (batch[side], free, contracted[side])
        sizes = [int(np.prod([ids.shape[axis] for axis in group])) for group in groups]
        return ids.transpose([axis for group in groups for axis in group]).reshape(sizes)

    kind = kind_of(eqn.outvars[0].aval.dtype)
    pairs = zip(arrange(lhs, 0), arrange(rhs, 1), strict=True)
    return np.array([_product(graph, rows, columns, kind) for rows, columns in pairs])


def _product(graph: Graph, rows: Ids, columns: Ids, kind: Kind = "float") -> Ids:
    """`rows @ columns.T`."""
    zero = graph.const(0, kind)
    needed = (rows != zero).sum(0) @ (columns != zero).sum(0)
    if kind == "float" and needed >= max(_LARGE, rows.size * len(columns) / 2):
        shape = len(rows), len(columns), rows.shape[1]
        args = *rows.ravel().tolist(), *columns.ravel().tolist()
        results = graph.call("product", args, shape, [kind] * (shape[0] * shape[1]))
        return np.reshape(results, shape[:2])
    return reduce(graph, "add", each(graph, "mul", rows[:, None], columns), [2], zero)


def _cholesky(graph: Graph, eqn: JaxprEqn, matrices: Ids) -> Ids:
    factors = np.full(matrices.shape, graph.const(0, "float"))
    for index in np.ndindex(matrices.shape[:-2]):
        matrix, factor = matrices[index], factors[index]
        for j in range(len(matrix)):
            known = _product(graph, factor[j:, :j], factor[j : j + 1, :j])[:, 0]
            column = each(graph, "sub", matrix[j:, j], known)
            factor[j, j] = graph.apply("sqrt", int(column[0]))
            factor[j + 1 :, j] = _divided(graph, column[1:], factor[j, j])
    return factors


def _triangular_solve(graph: Graph, eqn: JaxprEqn, a: Ids, b: Ids) -> Ids:
    # Transposing and reversing turn each case into `a @ x = b` with `a` lower triangular.
    left = eqn.params["left_side"]
    transposed = eqn.params["transpose_a"] == left
    order = 1 if eqn.params["lower"] != transposed else -1
    a = (a.mT if transposed else a)[..., ::order, ::order]
    x = (b if left else b.mT)[..., ::order, :].copy()
    for index in np.ndindex(a.shape[:-2]):
        matrix, rows = a[index], x[index]
        for i in range(len(matrix)):
            known = _product(graph, matrix[i : i + 1, :i], rows[:i].T)[0]
            rows[i] = each(graph, "sub", rows[i], known)
            if not eqn.params["unit_diagonal"]:
                rows[i] = _divided(graph, rows[i], matrix[i, i])
    return x[..., ::order, :] if left else x[..., ::order, :].mT


def _divided(graph: Graph, ids: Ids, divisor: int) -> Ids:
    """Through one reciprocal, since a division takes as long as many multiplications."""
    return each(graph, "mul", ids, graph.apply("div", graph.const(1, "float"), int(divisor)))


RULES: dict[str, Callable[..., Any]] = {
    "dot_general": _dot_general,
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
}
