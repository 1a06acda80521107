"""Singular vectors and eigenvectors of stacks of matrices, with the signs that TensorFlow gives them.

A vector's sign is the algorithm's choice, but a model may have been trained on it. So small matrices go
through the same reflections and rotations as in Eigen, a whole stack at a time. Large ones go to LAPACK.
"""

from __future__ import annotations

import numpy as np

from tailrace.kernels.arrays.linalg import adjoint_of
from tailrace.registry import Array, Error

JACOBI = 16  # Eigen rotates a matrix with fewer columns, and divides and conquers the others
LARGEST_SVD, LARGEST_EIGH = 32, 16
TALL = 4  # Eigen starts with a QR factorisation beyond this many rows for each column
ROUNDING = 4e-15  # what a rotation itself may leave off the diagonal
ROUNDS = 30  # for each row; a few are enough


def _identities(like: Array, n: int) -> Array:
    return np.tile(np.eye(n, dtype=like.dtype), (len(like), 1, 1))


def _scaled(x: Array) -> tuple[Array, Array]:
    """The matrices in double precision with 1 as their largest entry, and what they were divided by."""
    scale = abs(x).max((1, 2)).astype(np.float64)[:, None]
    scale[scale == 0] = 1
    return x.astype(np.promote_types(x.dtype, np.float64)) / scale[:, None], scale


def _reflector(column: Array, start: int) -> Array:
    """Householder's matrix, whose adjoint leaves nothing of a column below `start`."""
    unitary = _identities(column, column.shape[1])
    unitary[:, start:, start:] = np.linalg.qr(column[:, start:, None], "complete")[0]
    return unitary


def _rotations(like: Array, p: Array, q: Array, cos: Array, sin: Array) -> Array:
    unitary = _identities(like, like.shape[1])
    unitary[:, p, p], unitary[:, p, q], unitary[:, q, p], unitary[:, q, q] = cos, -sin, sin, cos
    return unitary


def _sorted(values: Array, keys: Array, *vectors: Array) -> tuple[Array, ...]:
    order = np.argsort(keys, 1, kind="stable")
    return np.take_along_axis(values, order, 1), *[np.take_along_axis(x, order[:, None], 2) for x in vectors]


def _jacobi(x: Array, eps: float) -> tuple[Array, ...]:
    """Two-sided rotations of square matrices. Pairs of one sum share no row, and so rotate at once."""
    n = x.shape[1]
    u, v = _identities(x, n), _identities(x, n)
    rows, columns = np.tril_indices(n, -1)
    waves = [(rows[rows + columns == i], columns[rows + columns == i]) for i in range(1, 2 * n - 2)]
    for _ in range(ROUNDS * n):
        turned, noise = False, max(2 * eps, ROUNDING) * abs(x.diagonal(0, 1, 2)).max(1, keepdims=True)
        for p, q in waves:
            a, b, c, d = x[:, p, p], x[:, p, q], x[:, q, p], x[:, q, q]
            if (needed := np.maximum(abs(b), abs(c)) > noise).any():
                # The left angle less the right one makes the block symmetric, and the right one is small.
                apart, together = np.arctan2(c - b, a + d), np.arctan2(c + b, a - d)
                right = ((together - apart) / 2 + np.pi / 4) % (np.pi / 2) - np.pi / 4
                angles = (right + apart) * needed, right * needed
                left, right = (_rotations(x, p, q, np.cos(angle), np.sin(angle)) for angle in angles)
                x, u, v, turned = adjoint_of(left) @ x @ right, u @ left, v @ right, True
        if not turned:
            s = x.diagonal(0, 1, 2)
            return _sorted(abs(s), -abs(s), np.where(s[:, None] < 0, -u, u), v)
    raise Error("the singular values do not converge")


def _pivots(x: Array) -> Array:
    """The permutation that takes, each time, the column of which the earlier ones leave the most."""
    each, order = np.arange(len(x)), np.zeros((len(x), x.shape[2], x.shape[2]))
    for i in range(x.shape[2]):
        best = np.where(order.any(2), -1, (x * x).sum(1)).argmax(1)
        order[each, best, i], column = 1, x[each, :, best][:, :, None]
        x = x - column * (adjoint_of(column) @ x) / np.maximum(
            (column * column).sum(1, keepdims=True), 1e-300
        )
    return order


def _times(basis: Array, block: Array) -> Array:
    """The block combines the first columns, and any others stay."""
    return np.concatenate([basis[:, :, : block.shape[1]] @ block, basis[:, :, block.shape[1] :]], 2)


def _rotated(x: Array, full: bool, eps: float) -> tuple[Array, ...]:
    m, n = x.shape[1:]
    if m == n:
        return _jacobi(x, eps)
    tall = x if m > n else adjoint_of(x)
    order = _pivots(tall)
    q, r = np.linalg.qr(tall @ order, "complete" if full else "reduced")
    s, u, v = _jacobi(r[:, :n] if m > n else adjoint_of(r[:, :m]), eps)
    return (s, _times(q, u), order @ v) if m > n else (s, order @ u, _times(q, v))


def _divided(x: Array, full: bool, eps: float) -> tuple[Array, ...]:
    """Through a bidiagonal matrix. There are no fewer rows than columns."""
    m, n = x.shape[1:]
    if m // TALL > n:
        q, r = np.linalg.qr(x, "complete" if full else "reduced")
        s, u, v = _divided(r[:, :n], full, eps)
        return s, _times(q, u), v
    left, right = _identities(x, m), _identities(x, n)
    for i in range(n):
        left, x = left @ (unitary := _reflector(x[:, :, i], i)), adjoint_of(unitary) @ x
        if i + 1 < n:
            right, x = right @ (unitary := _reflector(x[:, i], i + 1)), x @ unitary
    s, u, v = _merged(np.pad(x[:, :n], [(0, 0), (0, 0), (0, 1)]), eps)
    return s, _times(left, u)[:, :, : m if full else n], right @ v[:, :n]


def _merged(x: Array, eps: float) -> tuple[Array, ...]:
    """LAPACK's answer for n rows and n + 1 columns, signed as by a merge of the halves about the middle row.

    That makes a left vector's middle entry negative, unless it is a half's own, which the row does not touch.
    """
    n, k = x.shape[1], x.shape[1] // 2
    if n < JACOBI:
        s, v, u = _rotated(adjoint_of(x), False, eps)
        return s, u, v
    u, s, v = np.linalg.svd(x, False)
    signs = np.where(u[:, None, k] > 0, -1, 1)
    spans = [(slice(k), slice(k + 1)), (slice(k + 1, n), slice(k + 1, n + 1))]
    halves = [_merged(x[:, rows, columns], eps) for rows, columns in spans]
    noise = eps * np.maximum(halves[0][0][:, :1], halves[1][0][:, :1])
    for (rows, columns), (_, own_u, own_v) in zip(spans, halves):
        untouched = abs(x[:, None, k, columns] @ own_v) < noise[:, None]
        overlap = (adjoint_of(own_u * untouched) @ u[:, rows]).sum(1, keepdims=True)
        signs = np.where(abs(overlap) > 0.9, np.sign(overlap), signs)
    return s, u * signs, adjoint_of(v) * signs


def svd(x: Array, full: bool) -> tuple[Array, ...]:
    """The values, the left vectors and the right ones."""
    m, n = x.shape[1:]
    if x.dtype.kind == "c" or not x.size or min(m, n) > LARGEST_SVD:
        u, s, v = np.linalg.svd(x, full)
        return s, u, adjoint_of(v)
    eps, (x, scale) = float(np.finfo(x.dtype).eps), _scaled(x)
    if n < JACOBI:
        s, u, v = _rotated(x, full, eps)
    elif m >= n:
        s, u, v = _divided(x, full, eps)
    else:
        s, v, u = _divided(adjoint_of(x), full, eps)
    return s * scale, u, v


def eigh(x: Array) -> tuple[Array, ...]:
    """From lower triangles: reflections to a tridiagonal matrix, and QR steps with Wilkinson's shift."""
    n, each = x.shape[1], np.arange(len(x))
    if n > LARGEST_EIGH or n == 1:
        return np.linalg.eigh(x)
    eps, (x, scale) = np.finfo(x.dtype).eps, _scaled(x)
    x, v = np.tril(x, -1) + adjoint_of(np.tril(x, -1)) + np.eye(n) * x.real, _identities(x, n)
    for i in range(n - 1):
        unitary = _reflector(x[:, :, i], i + 1)
        x, v = adjoint_of(unitary) @ x @ unitary, v @ unitary
    on, below, places = x.diagonal(0, 1, 2).real.copy(), x.diagonal(-1, 1, 2).real.copy(), np.arange(n - 1)
    for _ in range(ROUNDS * n):
        below[(below / eps) ** 2 <= abs(on[:, :-1]) + abs(on[:, 1:])] = 0
        if not below.any():
            return _sorted(on * scale, on, v)
        # A step works on the last run of entries that are not zero. A finished matrix has none.
        end = np.where(below != 0, places + 1, 0).max(1)
        start = np.where((below == 0) & (places < end[:, None]), places + 1, 0).max(1)
        half, last = (on[each, end - 1] - on[each, end]) / 2, below[each, end - 1]
        shift = on[each, end] - last * last / (half + np.where(half < 0, -1, 1) * np.hypot(half, last))
        head, bulge = on[each, start] - shift, below[each, start]
        for k in range(start.min(), end.max()):
            active, length = (start <= k) & (k < end) & (bulge != 0), np.hypot(head, bulge)
            cos, sin = np.where(active, head / length, 1), np.where(active, bulge / length, 0)
            if k:
                below[:, k - 1] = np.where(active & (k > start), length, below[:, k - 1])
            a, b, d = on[:, k].copy(), below[:, k].copy(), on[:, k + 1].copy()
            moved = sin * (sin * (d - a) + 2 * cos * b)
            on[:, k], on[:, k + 1] = a + moved, d - moved
            below[:, k] = cos * sin * (d - a) + (cos * cos - sin * sin) * b
            if k + 2 < n:
                head, bulge = np.where(active, [below[:, k], sin * below[:, k + 1]], [head, bulge])
                below[:, k + 1] *= cos
            v[:, :, k : k + 2] = v[:, :, k : k + 2] @ np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
    raise Error("the eigenvalues do not converge")
