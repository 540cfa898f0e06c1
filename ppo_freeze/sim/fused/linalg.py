"""Matrix products, Cholesky factors and triangular solves, on arrays of node ids."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppo_freeze.sim.fused.arrays import Ids, JaxprEqn, each
from ppo_freeze.sim.fused.graph import ScalarGraph, ScalarType, kind_of

# A product is a call, and not spelled out, if it takes this many multiplications, of which this
# share is not by zero, in sums of more than this many terms. Short sums are mostly never read.
_LARGE, _DENSE, _SHALLOW = 512, 0.6, 6
_FULL = 0.5  # the share of nonzero entries that takes a row or a term into that call
_BAND = 3  # rows of a symmetric product that are computed together, up to the diagonal


def _dot_general(graph: ScalarGraph, eqn: JaxprEqn, lhs: Ids, rhs: Ids) -> Ids:
    contracted, batch = eqn.params["dimension_numbers"]

    def arrange(ids: Ids, side: int) -> Ids:  # [batch, free, contracted]
        free = [axis for axis in range(ids.ndim) if axis not in (*batch[side], *contracted[side])]
        groups = (batch[side], free, contracted[side])
        sizes = [int(np.prod([ids.shape[axis] for axis in group])) for group in groups]
        return ids.transpose([axis for group in groups for axis in group]).reshape(sizes)

    kind = kind_of(eqn.outvars[0].aval.dtype)
    pairs = zip(arrange(lhs, 0), arrange(rhs, 1), strict=True)
    return np.array([_product(graph, rows, columns, kind) for rows, columns in pairs])


def _product(graph: ScalarGraph, rows: Ids, columns: Ids, kind: ScalarType = "float") -> Ids:
    """`rows @ columns.T`."""
    zero = graph.const(0, kind)
    needed = (rows != zero).sum(0) @ (columns != zero).sum(0)
    dense = needed >= max(_LARGE, _DENSE * rows.size * len(columns))
    sums = np.full((len(rows), len(columns)), zero, np.int32)
    if kind == "float" and dense and rows.shape[1] > _SHALLOW:
        # A Jacobian has dense rows for contacts, and nearly empty ones for joints' limits.
        full = (rows != zero).mean(axis=1) >= _FULL
        deep = (rows != zero).mean(axis=0) >= _FULL
        block = np.ix_(full, deep)
        sums[full] = _called_product(graph, rows[block], columns[:, deep])
        rows = rows.copy()
        rows[block] = zero
    for left, right in zip(rows.T, columns.T, strict=True):
        block = np.ix_(left != zero, right != zero)
        terms = each(graph, "mul", left[left != zero, None], right[right != zero])
        sums[block] = each(graph, "add", sums[block], terms)
    return sums


def _called_product(graph: ScalarGraph, rows: Ids, columns: Ids) -> Ids:
    """`rows @ columns.T` by the routine. Of a symmetric product, that computes about half."""

    def call(rows: Ids, columns: Ids) -> Ids:
        name = f"product<{len(rows)}, {len(columns)}, {rows.shape[1]}>"
        args = *rows.ravel().tolist(), *columns.ravel().tolist()
        results = graph.call("routine", args, name, ["float"] * (len(rows) * len(columns)))
        return np.reshape(results, (len(rows), len(columns)))

    if not graph.is_symmetric_product(rows, columns):
        return call(rows, columns)
    sums = np.zeros((len(rows), len(rows)), np.int32)
    for top in range(0, len(rows), _BAND):
        end = top + _BAND
        sums[top:end, :end] = call(rows[top:end], columns[:end])
    return np.where(np.tri(len(rows), dtype=bool), sums, sums.T)


def _cholesky(graph: ScalarGraph, eqn: JaxprEqn, matrices: Ids) -> Ids:
    factors = np.empty_like(matrices)
    for index in np.ndindex(matrices.shape[:-2]):
        factors[index] = factor = _factor(graph, matrices[index])
        graph.memo["factor", _lower_half(factor)] = matrices[index]
    return factors


def _factor(graph: ScalarGraph, matrix: Ids) -> Ids:
    factor = np.full(matrix.shape, graph.const(0, "float"), np.int32)
    for j in range(len(matrix)):
        known = _product(graph, factor[j:, :j], factor[j : j + 1, :j])[:, 0]
        column = each(graph, "sub", matrix[j:, j], known)
        factor[j, j] = graph.apply("sqrt", int(column[0]))
        factor[j + 1 :, j] = _divided(graph, column[1:], factor[j, j])
    return factor


def _triangular_solve(graph: ScalarGraph, eqn: JaxprEqn, a: Ids, b: Ids) -> Ids:
    # Transposing turns each case into `a @ x = b`.
    left = eqn.params["left_side"]
    transposed = eqn.params["transpose_a"] == left
    lower, unit = eqn.params["lower"] != transposed, eqn.params["unit_diagonal"]
    a, x = a.mT if transposed else a, (b if left else b.mT).copy()
    for index in np.ndindex(a.shape[:-2]):
        matrix, right = a[index], x[index].copy()
        factor = None if unit else _lower_half(matrix if lower else matrix.T)
        # The second half of a Cholesky solve starts again, from the matrix that was factored.
        whole, first = graph.memo.get(("factor", factor)), graph.memo.get((factor, right.tobytes()))
        if lower or whole is None or first is None:
            x[index] = _substituted(graph, matrix, right, lower, unit)
        else:
            x[index] = _sparse_solve(graph, whole, first)
        if lower:
            graph.memo[factor, x[index].tobytes()] = right
    return x if left else x.mT


def _sparse_solve(graph: ScalarGraph, matrix: Ids, right: Ids) -> Ids:
    """Solves a positive definite system, eliminating first the rows with the fewest entries.

    A robot's mass matrix has its root's rows first. In that order, its factor has no zeros.
    """
    matrix = np.where(np.tri(len(matrix), dtype=bool), matrix, matrix.T)
    linked, order = matrix != graph.const(0, "float"), []
    for _ in matrix:
        row = min((i for i in range(len(matrix)) if i not in order), key=lambda i: linked[i].sum())
        linked |= np.outer(linked[row], linked[row])
        linked[:, row] = False
        order.append(row)
    factor = _factor(graph, matrix[np.ix_(order, order)])
    halfway = _substituted(graph, factor, right[order], lower=True)
    return _substituted(graph, factor.T, halfway, lower=False)[np.argsort(order)]


def _substituted(
    graph: ScalarGraph, matrix: Ids, right: Ids, lower: bool, unit: bool = False
) -> Ids:
    """Returns the `x` of `matrix @ x = right`, for a triangular matrix, maybe with a `unit`
    diagonal.
    """
    order = 1 if lower else -1
    matrix, rows = matrix[::order, ::order], right[::order].copy()
    for i in range(len(matrix)):
        known = _product(graph, matrix[i : i + 1, :i], rows[:i].T)[0]
        rows[i] = each(graph, "sub", rows[i], known)
        if not unit:
            rows[i] = _divided(graph, rows[i], matrix[i, i])
    return rows[::order]


def _lower_half(matrix: Ids) -> bytes:
    return np.tril(matrix).astype(np.int32).tobytes()


def _divided(graph: ScalarGraph, ids: Ids, divisor: int) -> Ids:
    """Divides through one reciprocal, since a division takes as long as many multiplications."""
    return each(graph, "mul", ids, graph.apply("div", graph.const(1, "float"), int(divisor)))


RULES: dict[str, Callable[..., Any]] = {
    "dot_general": _dot_general,
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
}
