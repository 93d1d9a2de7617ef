"""Lloyd's k-means from matrix products alone.

Only the points that change cluster enter a step's sums, so late steps cost little. There is no
thread pool here: scikit-learn's OpenMP threads wait for each other in every step, which stalls
wherever another job holds one of the cores.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from wtv.kernels.backend import Backend

MOST_STEPS = 300
SETTLED = 1000  # the search ends when under one point in so many changes its cluster

# From weights (k, m) on the m given rows to (k, n): each weighted sum's product with every point.
SumProducts = Callable[[np.ndarray, np.ndarray], np.ndarray]


def members(labels: np.ndarray, k: int) -> np.ndarray:
    """(k, n): 1 where a point is in a cluster."""
    return (labels == np.arange(k)[:, None]).astype(np.float32)


def from_distances(squares: np.ndarray, k: int, starts: int, seed: int) -> np.ndarray:
    """The tightest clusters of several starts, for the squared distances `squares` (n, n)."""
    random = np.random.default_rng([seed, k])

    def products(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
        # Minus half a squared distance is the product, but for terms that favour no cluster.
        clusters, places = np.nonzero(weights)
        entries = (-0.5 * weights[clusters, places], (clusters, rows[places]))
        return sparse.csr_array(entries, shape=(k, len(squares))) @ squares

    runs = [_lloyd(products, _spread_start(squares, k, random), k) for _ in range(starts)]
    return max(runs, key=lambda run: run[1])[0]


def extended(
    points: np.ndarray, rows: np.ndarray, labels: np.ndarray, backend: Backend
) -> np.ndarray:
    """Clusters of all `points` (n, width), starting from the `labels` of some `rows`."""
    centred = backend.asarray(points - points[rows].mean(axis=0))
    k = int(labels.max()) + 1

    def products(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
        some = centred if len(rows) == len(points) else centred[backend.asarray(rows)]
        sums = backend.asarray(weights, points.dtype) @ some
        return backend.to_host(centred @ sums.T).T.astype(np.float64)

    sums = products(members(labels, k), rows)
    return _lloyd(products, _costs(sums, rows, labels).argmin(axis=0), k)[0]


def _spread_start(squares: np.ndarray, k: int, random: np.random.Generator) -> np.ndarray:
    """Greedy k-means++: each new centre is the best of a few drawn far from those so far."""
    centres = [int(random.integers(len(squares)))]
    nearest = squares[centres[0]]
    for _ in range(k - 1):
        drawn = random.choice(len(squares), 2 + int(np.log(k)), p=nearest / nearest.sum())
        with_each = np.minimum(nearest, squares[drawn])
        best = with_each.sum(axis=1).argmin()
        centres.append(drawn[best])
        nearest = with_each[best]
    return squares[centres].argmin(axis=0)


def _costs(sums: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(k, n): each point's squared distance from each centre, less its own squared length."""
    sizes = np.bincount(labels, minlength=len(sums)).clip(min=1)
    squared_centres = np.bincount(labels, sums[labels, rows], len(sums)) / sizes**2
    return squared_centres[:, None] - sums * (2 / sizes[:, None])


def _lloyd(products: SumProducts, labels: np.ndarray, k: int) -> tuple[np.ndarray, float]:
    """The settled labels, and the sum of squares between the clusters, up to a constant."""
    everyone = np.arange(len(labels))
    sums = products(members(labels, k), everyone)
    for _ in range(MOST_STEPS):
        costs = _costs(sums, everyone, labels)
        nearest = costs.argmin(axis=0)
        for emptied in np.flatnonzero(np.bincount(nearest, minlength=k) == 0):
            nearest[costs[emptied].argmin()] = emptied
        moved = np.flatnonzero(nearest != labels)
        sums += products(members(nearest[moved], k) - members(labels[moved], k), moved)
        labels = nearest
        if len(moved) * SETTLED < len(labels):
            break
    return labels, float((sums[labels, everyone] / np.bincount(labels)[labels]).sum())
