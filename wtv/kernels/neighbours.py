"""Euclidean distances and nearest neighbours, in blocks, on either back end.

Distances come from matrix products, |a|² + |b|² - 2ab, which cancel badly where points lie
close together and far from the origin, as hidden states do. So all points are centred first,
and a float32 result is kept only where a bound on its rounding error is negligible beside it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from wtv.errors import WtvError
from wtv.kernels.backend import CPU, Backend
from wtv.kernels.rows import Array

BLOCK = 1 << 24  # entries of a block of distances
GATHERED = 1 << 19  # entries of a block of differences, which should stay in the cache
SPARE = 8  # candidates beyond the k wanted: the gap to the last one certifies the rest
NEGLIGIBLE = 1e4  # roundings of a squared distance: 0.1% in float32, as a bound that is far off


def distances(points: np.ndarray, backend: Backend = CPU) -> np.ndarray:
    """(n, n) float64, symmetric, with a zero diagonal, for `points` (n, width)."""
    xp = backend.xp
    centred = _centred(backend.asarray(points), np.float64)
    squares = centred @ centred.T
    norms = squares.diagonal().copy()
    squares *= -2
    squares += norms[:, None] + norms
    return backend.to_host(xp.sqrt(xp.maximum(squares, 0, out=squares), out=squares))


def nearest(
    points: np.ndarray, k: int, queries: np.ndarray | None = None, backend: Backend = CPU
) -> tuple[np.ndarray, np.ndarray]:
    """Distances and rows, each (queries, k), of the k nearest other points, nearest first.

    `queries` are rows of `points` (n, width); None is all of them.
    """
    if not 0 < k < len(points):
        raise WtvError(f"{k} neighbours need more than {k} points, and there are {len(points):,}.")
    given = backend.asarray(points)
    rows = backend.asarray(np.arange(len(points)) if queries is None else queries)
    found, where, sure = _search(_Cloud(backend.xp, given, np.float32), rows, k)
    if not bool(sure.all()):
        precise = _Cloud(backend.xp, given, np.float64)
        found[~sure], where[~sure], _ = _search(precise, rows[~sure], k)
    return backend.to_host(found), backend.to_host(where)


def neighbour_ranks(
    points: np.ndarray, queries: np.ndarray, others: np.ndarray, backend: Backend = CPU
) -> np.ndarray:
    """(queries, k): 1 where `others[i, j]` is the nearest point to `queries[i]`, 2 if second..."""
    given, rows, wanted = (backend.asarray(array) for array in (points, queries, others))
    dtype = np.result_type(points.dtype, np.float32)
    ranks, sure = _ranks(_Cloud(backend.xp, given, dtype), rows, wanted)
    if dtype == np.float32 and not bool(sure.all()):
        precise = _Cloud(backend.xp, given, np.float64)
        ranks[~sure], _ = _ranks(precise, rows[~sure], wanted[~sure])
    return backend.to_host(ranks)


def _centred(points: Array, dtype: Any) -> Array:
    """Any point near the mean saves the same digits, so some of the rows are enough for it."""
    origin = points[:: 1 + len(points) // 1000].mean(axis=0, dtype=np.float64)
    return (points - origin.astype(np.result_type(points.dtype, dtype))).astype(dtype, copy=False)


def _norms(points: Array) -> Array:
    """Squared lengths, without a copy of all the points."""
    return (points[:, None, :] @ points[:, :, None])[:, 0, 0]


class _Cloud:
    """Points, with a centred copy whose products are taken in `dtype`."""

    def __init__(self, xp: Any, points: Array, dtype: Any) -> None:
        self.xp, self.points = xp, points
        self._centred = _centred(points, dtype)
        self.norms = _norms(self._centred)
        self.eps = float(np.finfo(dtype).eps)
        self.negligible = NEGLIGIBLE * self.eps

    def blocks(self, rows: Array) -> Iterator[tuple[slice, Array]]:
        """Squared distances from some of `rows` to all points, infinite from a point to itself."""
        step = max(1, BLOCK // len(self.points))
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            squares = (-2 * self._centred[rows[part]]) @ self._centred.T
            squares += self.norms
            squares += self.norms[rows[part], None]
            squares[self.xp.arange(len(squares)), rows[part]] = np.inf
            yield part, squares

    def error(self, rows: Array, squares: Array) -> Array:
        """A bound on the rounding of `squares` (rows, any), which are distances from `rows`."""
        # The other point is no longer than this one's length and the distance together.
        reach = 2 * self.xp.sqrt(self.norms[rows, None]) + self.xp.sqrt(abs(squares))
        return self.eps * (4 + self.points.shape[1] ** 0.5) * reach**2

    def measured(self, rows: Array, others: Array) -> Array:
        """The squared distance from each of `rows` to its partner in `others`, by differences."""
        exact = self.xp.empty(len(rows))
        step = max(1, GATHERED // self.points.shape[1])
        dtype = np.result_type(self.points.dtype, np.float32)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            gaps = self.points[others[part]].astype(dtype, copy=False)
            gaps -= self.points[rows[part]]
            exact[part] = _norms(gaps)
        return exact


def _search(cloud: _Cloud, rows: Array, k: int) -> tuple[Array, Array, Array]:
    """Choose candidates, measure the doubtful ones again, and say which results are certain."""
    xp, count = cloud.xp, min(k + k // 4 + SPARE, len(cloud.points) - 1)
    candidates, near = xp.empty((len(rows), count), dtype=np.int64), xp.empty((len(rows), count))
    for part, squares in cloud.blocks(rows):
        candidates[part] = xp.argpartition(squares, count - 1, axis=1)[:, :count]
        near[part] = xp.take_along_axis(squares, candidates[part], axis=1)
    edge = near.max(axis=1, keepdims=True)
    doubtful = xp.nonzero(cloud.error(rows, near) >= cloud.negligible * near)
    near[doubtful] = cloud.measured(rows[doubtful[0]], candidates[doubtful])
    order = xp.argsort(near, axis=1)[:, :k]
    found = xp.take_along_axis(near, order, axis=1)
    last = found[:, -1:]
    error = cloud.error(rows, last)
    none_passed_over = (last <= edge - error) | (error < cloud.negligible * last)
    sure = none_passed_over[:, 0] | (count == len(cloud.points) - 1)
    return xp.sqrt(found), xp.take_along_axis(candidates, order, axis=1), sure


def _ranks(cloud: _Cloud, rows: Array, others: Array) -> tuple[Array, Array]:
    """The ranks, and for each of `rows` whether rounding is negligible in them."""
    xp = cloud.xp
    ranks, limits = xp.empty(others.shape, dtype=np.int64), xp.empty(others.shape)
    for part, squares in cloud.blocks(rows):
        limits[part] = own = xp.take_along_axis(squares, others[part], axis=1)
        own -= 16 * cloud.eps * cloud.norms[rows[part], None]  # copies of a point share one rank
        for column in range(others.shape[1]):
            closer = squares < own[:, column, None]
            ranks[part, column] = 1 + closer.sum(axis=1, dtype=np.int32)
    return ranks, (cloud.error(rows, limits) < cloud.negligible * limits).all(axis=1)
