"""Exact Euclidean distances and nearest neighbours, in blocks, on either back end.

Distances come from matrix products, |a|² + |b|² - 2ab, which cancel badly where points lie
close together and far from the origin, as hidden states do. So all points are centred first,
and a float32 result is kept only where its rounding error cannot have changed it.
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


def distances(points: np.ndarray, backend: Backend = CPU) -> np.ndarray:
    """(n, n) float64, symmetric, with a zero diagonal, for `points` (n, width)."""
    xp = backend.xp
    centred = _centred(backend.asarray(points), np.float64)
    squares = _squared(centred, centred, _norms(centred))
    squares = xp.maximum(xp.minimum(squares, squares.T), 0)
    xp.fill_diagonal(squares, 0)
    return backend.to_host(xp.sqrt(squares))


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
    found, where, sure = _search(backend.xp, given, rows, k, np.float32)
    if not bool(sure.all()):
        found[~sure], where[~sure], _ = _search(backend.xp, given, rows[~sure], k, np.float64)
    return backend.to_host(found), backend.to_host(where)


def neighbour_ranks(
    points: np.ndarray, queries: np.ndarray, others: np.ndarray, backend: Backend = CPU
) -> np.ndarray:
    """(queries, k): 1 where `others[i, j]` is the nearest point to `queries[i]`, 2 if second..."""
    xp = backend.xp
    centred = _centred(backend.asarray(points), np.float64)
    wanted = backend.asarray(others)
    ranks = xp.empty(others.shape, dtype=np.int64)
    for part, squares in _blocks(xp, centred, backend.asarray(queries)):
        limits = xp.take_along_axis(squares, wanted[part], axis=1)
        limits -= 1e-12 * _norms(centred).mean()  # copies of a point share one rank
        for column in range(others.shape[1]):
            ranks[part, column] = 1 + (squares < limits[:, column, None]).sum(axis=1)
    return backend.to_host(ranks)


def _centred(points: Array, dtype: Any) -> Array:
    mean = points.mean(axis=0, dtype=np.float64).astype(np.result_type(points.dtype, dtype))
    return (points - mean).astype(dtype, copy=False)


def _norms(points: Array) -> Array:
    """Squared lengths, without a copy of all the points."""
    return (points[:, None, :] @ points[:, :, None])[:, 0, 0]


def _squared(queries: Array, points: Array, norms: Array) -> Array:
    squares = (-2 * queries) @ points.T
    squares += norms
    squares += _norms(queries)[:, None]
    return squares


def _blocks(xp: Any, centred: Array, rows: Array) -> Iterator[tuple[slice, Array]]:
    """Squared distances from some of `rows` to all points, infinite from a point to itself."""
    norms = _norms(centred)
    step = max(1, BLOCK // len(centred))
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        squares = _squared(centred[rows[part]], centred, norms)
        squares[xp.arange(len(squares)), rows[part]] = np.inf
        yield part, squares


def _search(xp: Any, points: Array, rows: Array, k: int, dtype: Any) -> tuple[Array, Array, Array]:
    """Choose candidates in `dtype`, measure them exactly, and say which results are certain."""
    centred = _centred(points, dtype)
    count = min(k + k // 4 + SPARE, len(points) - 1)
    candidates = xp.empty((len(rows), count), dtype=np.int64)
    edge = xp.empty(len(rows))
    for part, squares in _blocks(xp, centred, rows):
        candidates[part] = xp.argpartition(squares, count - 1, axis=1)[:, :count]
        edge[part] = xp.take_along_axis(squares, candidates[part], axis=1).max(axis=1)
    exact = _measured(xp, points, rows, candidates)
    order = xp.argsort(exact, axis=1)[:, :k]
    found = xp.take_along_axis(exact, order, axis=1)
    # A point that was passed over wrongly lies within the k-th distance, which bounds its length.
    reach = 2 * xp.sqrt(_norms(centred[rows])) + found[:, -1]
    error = np.finfo(dtype).eps * (4 + points.shape[1] ** 0.5) * reach**2
    sure = (found[:, -1] ** 2 <= edge - error) | (count == len(points) - 1)
    return found, xp.take_along_axis(candidates, order, axis=1), sure


def _measured(xp: Any, points: Array, rows: Array, others: Array) -> Array:
    """(rows, count): the distance from each of `rows` to each of its `others`, by differences."""
    exact = xp.empty(others.shape)
    step = max(1, GATHERED // (others.shape[1] * points.shape[1]))
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        gaps = points[others[part]].astype(np.result_type(points.dtype, np.float32), copy=False)
        gaps -= points[rows[part]][:, None]
        exact[part] = _norms(gaps.reshape(-1, points.shape[1])).reshape(len(gaps), -1)
    return xp.sqrt(exact)
