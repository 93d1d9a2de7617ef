"""Principal axes, and the four distances as changes of the points."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from wtv.geometry.outside import alone_and_quiet
from wtv.kernels.backend import CPU, Backend
from wtv.kernels.neighbours import distances
from wtv.kernels.svd import NEGLIGIBLE, pca

WHITENED_COMPONENTS = 50
LARGEST_RESIDUAL, MORE_STEPS = 1e-3, 16


@dataclass(frozen=True)
class Axes:
    """The leading principal axes of a cloud. Those past its rank are zero."""

    mean: np.ndarray  # (width,)
    directions: np.ndarray  # (width, k)
    shares: np.ndarray  # (k,) of the total variance
    scores: np.ndarray  # (n, k): the cloud's own points along the axes

    def project(self, points: np.ndarray) -> np.ndarray:
        return (points - self.mean) @ self.directions


def principal_axes(points: np.ndarray, k: int, backend: Backend = CPU) -> Axes:
    """PCA, padded to `k` axes, so that a flat or tiny cloud still has a map."""
    rank = min(k, *points.shape)
    found = pca(points, rank, device=backend)
    if found.method == "randomized" and found.residual > LARGEST_RESIDUAL:  # a flat spectrum
        found = pca(points, rank, steps=MORE_STEPS, device=backend)
    real = found.shares > NEGLIGIBLE**2 * found.shares[0]
    missing = (0, k - int(real.sum()))
    directions = np.pad(found.Vt[real].T, ((0, 0), missing))
    scores = np.pad(found.scores[:, real], ((0, 0), missing)).astype(np.float64)
    return Axes(found.mean, directions, np.pad(found.shares[real], missing), scores)


def transformed(points: np.ndarray, distance: str, backend: Backend = CPU) -> np.ndarray:
    """Points between which the Euclidean distance is the one asked for.

    For "cosine" that is the chord between unit vectors, which ranks pairs as the cosine does
    and is a metric. A geodesic is Euclidean between neighbours, so its points are unchanged.
    """
    if distance == "cosine":
        lengths = np.sqrt(np.vecdot(points, points))[:, None]
        return points / np.where(lengths > 0, lengths, 1)
    if distance == "whitened":
        # Whitened in all directions, n points in n dimensions or more are equally far apart.
        count = min(WHITENED_COMPONENTS, max(3, len(points) // 5))
        axes = principal_axes(points, count, backend)
        scores = axes.scores[:, axes.shares > 0]
        return scores / scores.std(axis=0, ddof=1)
    return points


def isomap(points: np.ndarray, dimensions: int, neighbours: int) -> Any:
    """A fitted Isomap. Parts of the neighbour graph are joined at their closest points."""
    from sklearn.manifold import Isomap  # slow to import, and PCA does without it

    model = Isomap(
        n_neighbors=min(neighbours, len(points) - 1), n_components=dimensions, eigen_solver="dense"
    )
    with alone_and_quiet():  # it warns about that joining, and its cost
        return model.fit(points - points.mean(axis=0, dtype=np.float64))


def distance_matrix(
    points: np.ndarray, distance: str, neighbours: int = 15, backend: Backend = CPU
) -> np.ndarray:
    """(n, n) for `points` (n, width). A geodesic is the shortest path through neighbours."""
    if distance == "geodesic":
        paths = isomap(points, 1, neighbours).dist_matrix_
        return np.minimum(paths, paths.T)
    return distances(transformed(points, distance, backend), backend)
