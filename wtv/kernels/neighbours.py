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
from wtv.kernels.parallel import for_each, ignore, threads_for
from wtv.kernels.rows import Array, slices

BLOCK = 1 << 24  # entries of a block of distances
TILE = 1024  # points that are centred and multiplied at once, so that no whole copy is needed
GATHERED = 1 << 19  # entries of a block of differences, which should stay in the cache
QUERIES_A_THREAD = 100  # or more, since each thread centres all the points
SPARE = 8  # candidates beyond the k wanted: the gap to the last one certifies the rest
NEGLIGIBLE = 1e4  # roundings of a squared distance: 0.1% in float32, as a bound that is far off


def distances(points: np.ndarray, backend: Backend = CPU) -> np.ndarray:
    """(n, n) float64, symmetric, with a zero diagonal, for `points` (n, width)."""
    xp = backend.xp
    given = backend.asarray(points)
    centred = given - _origin(given)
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
    cloud = _Cloud(backend.xp, given, dtype)
    threads = threads_for(len(rows) // QUERIES_A_THREAD, BLOCK * (dtype.itemsize + 1), backend)
    parts = slices(0, len(rows), -(-len(rows) // threads))
    found = for_each(lambda at, _: _ranks(cloud, rows[at], wanted[at]), parts, threads, ignore)
    ranks, sure = (backend.xp.concatenate(each) for each in zip(*found, strict=True))
    if dtype == np.float32 and not bool(sure.all()):
        precise = _Cloud(backend.xp, given, np.float64)
        ranks[~sure], _ = _ranks(precise, rows[~sure], wanted[~sure])
    return backend.to_host(ranks)


def _origin(points: Array) -> Array:
    """Any point near the mean saves the same digits, so some of the rows are enough for it."""
    return points[:: 1 + len(points) // 1000].mean(axis=0, dtype=np.float64)


def _norms(points: Array) -> Array:
    """Squared lengths, without a copy of all the points."""
    return (points[:, None, :] @ points[:, :, None])[:, 0, 0]


class _Cloud:
    """Points whose products are taken in `dtype`, after centring."""

    def __init__(self, xp: Any, points: Array, dtype: Any) -> None:
        self.xp, self.points, self.dtype = xp, points, dtype
        self._origin = _origin(points).astype(np.result_type(points.dtype, dtype))
        runs = slices(0, len(points), TILE)
        self.norms = xp.concatenate([_norms(self._centred(run)) for run in runs])
        self.eps = float(np.finfo(dtype).eps)
        self.negligible = NEGLIGIBLE * self.eps

    def _centred(self, rows: Array | slice) -> Array:
        return (self.points[rows] - self._origin).astype(self.dtype, copy=False)

    def tiles(self, rows: Array, first: int = 0) -> Iterator[tuple[slice, Array]]:
        """Squared distances from `rows` to each run of the points from `first` on.

        The distance from a point to itself is infinite.
        """
        queries = self._centred(rows)
        queries *= -2
        for run in slices(first, len(self.points), TILE):
            squares = queries @ self._centred(run).T
            squares += self.norms[run]
            squares += self.norms[rows, None]
            [inside] = self.xp.nonzero((run.start <= rows) & (rows < run.stop))
            squares[inside, rows[inside] - run.start] = np.inf
            yield run, squares

    def blocks(self, rows: Array) -> Iterator[tuple[slice, Array]]:
        """Squared distances from some of `rows` to all points."""
        for part in slices(0, len(rows), max(1, BLOCK // len(self.points))):
            squares = self.xp.empty((len(rows[part]), len(self.points)), self.dtype)
            for run, tile in self.tiles(rows[part]):
                squares[:, run] = tile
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
        for part in slices(0, len(rows), step):
            gaps = self.points[others[part]].astype(dtype, copy=False)
            gaps -= self.points[rows[part]]
            exact[part] = _norms(gaps)
        return exact


def _candidates(cloud: _Cloud, rows: Array, count: int) -> tuple[Array, Array]:
    """The `count` points that seem nearest to each of `rows`, and their squared distances."""
    xp = cloud.xp
    candidates = xp.zeros((len(rows), count), dtype=np.int64)
    near = xp.full((len(rows), count), np.inf, dtype=cloud.dtype)

    def offer(part: slice, run: slice, squares: Array) -> None:
        both = xp.concatenate([near[part], squares], axis=1)
        best = xp.argpartition(both, count - 1, axis=1)[:, :count]
        known = xp.take_along_axis(candidates[part], xp.minimum(best, count - 1), axis=1)
        candidates[part] = xp.where(best < count, known, best - count + run.start)
        near[part] = xp.take_along_axis(both, best, axis=1)

    # Where all points are asked for, each tile also serves as its mirror image.
    mirrors = len(rows) == len(cloud.points) and bool((rows == xp.arange(len(rows))).all())
    for part in slices(0, len(rows), TILE):
        for run, squares in cloud.tiles(rows[part], part.start if mirrors else 0):
            offer(part, run, squares)
            if mirrors and run != part:
                offer(run, part, squares.T)
    return candidates, near.astype(np.float64)


def _search(cloud: _Cloud, rows: Array, k: int) -> tuple[Array, Array, Array]:
    """Choose candidates, measure the doubtful ones again, and say which results are certain."""
    xp, count = cloud.xp, min(k + k // 4 + SPARE, len(cloud.points) - 1)
    candidates, near = _candidates(cloud, rows, count)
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
