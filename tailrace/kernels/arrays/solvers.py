"""Dense solvers, by NumPy's LAPACK. They stay on the host, where a singular matrix is reported."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tailrace.kernels.arrays import decompositions
from tailrace.kernels.arrays.linalg import adjoint_of
from tailrace.registry import Array, Error, Specs, kernel
from tailrace.registry.dtypes import widened
from tailrace.registry.ops import F


def solver(name: str) -> Callable[[F], F]:
    """Registers a function that gets no halves, and whose results may be of any dtype."""

    def register(function: F) -> F:
        def call(*matrices: Array, specs: Specs, **attrs: Any) -> list[Array]:
            if {out.size for out in specs if out.shape} == {0}:
                return [np.zeros(out.dims, out.dtype) for out in specs]
            results = function(*[x.astype(widened(x.dtype), copy=False) for x in matrices], **attrs)
            results = list(results) if isinstance(results, (tuple, list)) else [results]
            results += [0] * (len(specs) - len(results))  # what was not asked for
            return [np.asarray(x).astype(out.dtype, copy=False) for x, out in zip(results, specs)]

        kernel(name, device="cpu")(call)
        return function

    return register


@solver("Cholesky")
def cholesky(x: Array) -> Array:
    factors = np.tril(np.full_like(x, np.nan))
    for at in np.ndindex(x.shape[:-2]):
        with contextlib.suppress(np.linalg.LinAlgError):
            factors[at] = np.linalg.cholesky(x[at])
    return factors


@solver("MatrixSolve")
def solve(matrix: Array, rhs: Array, *, adjoint: bool = False) -> Array:
    rhs = rhs[(None,) * (matrix.ndim - rhs.ndim)]  # NumPy 1 takes one of a lower rank for vectors
    try:
        return np.linalg.solve(adjoint_of(matrix) if adjoint else matrix, rhs)
    except np.linalg.LinAlgError:
        raise Error("the matrix is not invertible") from None


@solver("MatrixTriangularSolve")
def triangular_solve(matrix: Array, rhs: Array, *, lower: bool, adjoint: bool) -> Array:
    return solve(np.tril(matrix) if lower else np.triu(matrix), rhs, adjoint=adjoint)


@solver("MatrixInverse")
def inverse(x: Array, *, adjoint: bool) -> Array:
    return solve(x, np.broadcast_to(np.eye(x.shape[-1], dtype=x.dtype), x.shape), adjoint=adjoint)


solver("MatrixDeterminant")(np.linalg.det)
solver("LogMatrixDeterminant")(np.linalg.slogdet)


@solver("MatrixSolveLs")
def least_squares(matrix: Array, rhs: Array, l2_regularizer: Array, *, fast: bool) -> Array:
    if not l2_regularizer >= 0:
        raise Error(f"l2_regularizer={l2_regularizer} is negative")
    rows, columns = matrix.shape[-2:]
    if not fast:
        return np.linalg.pinv(matrix, np.finfo(matrix.dtype).eps * min(rows, columns)) @ rhs
    adjoint, ridge = adjoint_of(matrix), l2_regularizer * np.eye(min(rows, columns))
    if rows >= columns:
        return solve(adjoint @ matrix + ridge, adjoint @ rhs)
    return adjoint @ solve(matrix @ adjoint + ridge, rhs)


@solver("TridiagonalSolve")
def tridiagonal_solve(diagonals: Array, rhs: Array, *, partial_pivoting: bool, **_: Any) -> Array:
    """Each row is three coefficients, from the first that may not be zero, and then its right sides."""
    rows = np.moveaxis(np.concatenate([diagonals[..., ::-1, :].swapaxes(-1, -2), rhs], -1), -2, 0)
    rows[-1, ..., 2] = 0

    def shifted(row: Array) -> Array:
        return np.concatenate([row[..., 1:3], np.zeros_like(row[..., :1]), row[..., 3:]], -1)

    rows[0] = shifted(rows[0])
    for i in range(len(rows) - 1):
        swaps = (abs(rows[i + 1, ..., :1]) > abs(rows[i, ..., :1])) & partial_pivoting
        pivot, other = np.where(swaps, rows[i : i + 2][::-1], rows[i : i + 2])
        rows[i], rows[i + 1] = pivot, shifted(other - pivot * (other[..., :1] / pivot[..., :1]))
    x = [0, 0]
    for row in rows[::-1]:
        x.append((row[..., 3:] - row[..., 1:2] * x[-1] - row[..., 2:3] * x[-2]) / row[..., :1])
    return np.where((rows[..., 0] == 0).any(0)[..., None, None], np.nan, np.stack(x[:1:-1], -2))


@solver("Lu")
def lu(x: Array, **_: Any) -> tuple[Array, Array]:
    n = x.shape[-1]
    factors = x.reshape(-1, n, n).copy()
    each, order = np.arange(len(factors)), np.tile(np.arange(n), (len(factors), 1))
    for i in range(n):
        pivot = i + abs(factors[:, i:, i]).argmax(1)
        for rows in (factors, order):
            rows[each, i], rows[each, pivot] = rows[each, pivot], rows[each, i]
        if not factors[:, i, i].all():
            raise Error("the matrix is not invertible")
        factors[:, i + 1 :, i] /= factors[:, i, i, None]
        factors[:, i + 1 :, i + 1 :] -= factors[:, i + 1 :, i, None] * factors[:, None, i, i + 1 :]
    return factors.reshape(x.shape), order.reshape(x.shape[:-1])


@solver("Qr")
def qr(x: Array, *, full_matrices: bool) -> Any:
    return np.linalg.qr(x, "complete" if full_matrices else "reduced")


def _where_finite(decompose: Callable[[Array], Any], x: Array) -> list[Array]:
    """`decompose` takes a stack of finite matrices. The others give NaN."""
    stack = x.reshape(np.prod(x.shape[:-2], dtype=int), *x.shape[-2:])
    finite = np.isfinite(stack).all((1, 2))
    parts = [np.array(part) for part in decompose(np.where(finite[:, None, None], stack, 0))]
    for part in parts:
        part[~finite] = np.nan
    return [part.reshape(*x.shape[:-2], *part.shape[1:]) for part in parts]


@solver("Svd")
def svd(x: Array, *, compute_uv: bool, full_matrices: bool) -> list[Array]:
    if compute_uv:
        return _where_finite(functools.partial(decompositions.svd, full=full_matrices), x)
    return _where_finite(lambda stack: [np.linalg.svd(stack, compute_uv=False)], x)


@solver("SelfAdjointEigV2")
def self_adjoint_eig(x: Array, *, compute_v: bool) -> list[Array]:
    return _where_finite(
        decompositions.eigh if compute_v else lambda stack: [np.linalg.eigvalsh(stack)], np.tril(x)
    )


@solver("Eig")
def eig(x: Array, *, compute_v: bool, **_: Any) -> list[Array]:
    return _where_finite(np.linalg.eig if compute_v else lambda stack: [np.linalg.eigvals(stack)], x)
