"""Points in two or three dimensions, and how far the picture can be trusted."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata
from sklearn.manifold import TSNE

from wtv.errors import WtvError, require
from wtv.geometry.sampling import TooLittleData, require_spread, sample_rows
from wtv.geometry.spaces import distance_matrix, isomap, principal_axes, transformed
from wtv.kernels.backend import CPU, Backend
from wtv.kernels.neighbours import nearest, neighbour_ranks

METHODS = {"pca": "PCA", "umap": "UMAP", "tsne": "t-SNE", "isomap": "Isomap"}
JUDGED_NEIGHBOURS = 10
JUDGED_POINTS = 1000


@dataclass(frozen=True)
class Map:
    coordinates: np.ndarray  # (n, dimensions)
    shares: np.ndarray | None  # each axis's share of the variance, for a linear map
    neighbours_kept: float
    trustworthiness: float


def is_quadratic(method: str, distance: str) -> bool:
    return method == "isomap" or distance == "geodesic"


def make_map(
    points: np.ndarray,
    method: str = "pca",
    distance: str = "euclidean",
    dimensions: int = 2,
    neighbours: int = 15,
    seed: int = 0,
    backend: Backend = CPU,
) -> Map:
    """Map `points` (n, width). PCA of geodesic distances is Isomap."""
    if method not in METHODS:
        raise WtvError(f"The method must be one of {', '.join(METHODS)}, not {method!r}.")
    fewest = 2 if method == "pca" and distance != "geodesic" else dimensions + 2
    if len(points) < fewest:
        raise TooLittleData(f"This map needs {fewest} problems or more, not {len(points)}.")
    require_spread(points)
    space, shares = transformed(points, distance, backend), None
    if method == "pca" and distance == "whitened":
        # Whitening leaves no direction longer than another, so the first ones keep their place.
        coordinates = np.pad(space, ((0, 0), (0, dimensions)))[:, :dimensions]
    elif method == "pca" and distance != "geodesic":
        axes = principal_axes(space, dimensions, backend)
        coordinates, shares = axes.project(space), axes.shares
    elif method in ("pca", "isomap"):
        coordinates = isomap(space, dimensions, neighbours).embedding_
    else:
        paths = distance_matrix(space, distance, neighbours) if distance == "geodesic" else None
        coordinates = _by_neighbours(space, paths, method, dimensions, neighbours, seed)
    return Map(coordinates, shares, *faithfulness(space, coordinates, seed, backend))


def _by_neighbours(
    space: np.ndarray,
    paths: np.ndarray | None,
    method: str,
    dimensions: int,
    neighbours: int,
    seed: int,
) -> np.ndarray:
    data = space - space.mean(axis=0, dtype=np.float64) if paths is None else paths
    common = {
        "n_components": dimensions,
        "metric": "euclidean" if paths is None else "precomputed",
        "random_state": seed,
    }
    if method == "tsne":
        start = principal_axes(space, dimensions).project(space)
        perplexity = min(2 * neighbours, (len(space) - 1) / 3)
        model = TSNE(perplexity=perplexity, init=1e-4 * start / start[:, 0].std(), **common)
        return model.fit_transform(data)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about TensorFlow and inverse maps, which are not used
        umap = require("umap", "geometry")
        model = umap.UMAP(n_neighbors=min(neighbours, len(space) - 1), n_jobs=1, **common)
        return model.fit_transform(data)


def faithfulness(
    points: np.ndarray, coordinates: np.ndarray, seed: int = 0, backend: Backend = CPU
) -> tuple[float, float]:
    """The share of a point's 10 neighbours on the map that are among its 10 true ones, and
    Venna and Kaski's trustworthiness, which is 1 if all are and about 0.5 for a random map.
    """
    n = len(points)
    k = min(JUDGED_NEIGHBOURS, (n - 1) // 2)
    if k < 1:
        return np.nan, np.nan
    queries = sample_rows(n, JUDGED_POINTS, seed)
    _, shown = nearest(coordinates, k, queries, backend)
    ranks = neighbour_ranks(points, queries, shown, backend)
    excess = np.maximum(ranks - k, 0).mean()
    return float((ranks <= k).mean()), float(1 - 2 * excess / (2 * n - 3 * k - 1))


def rank_correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Spearman's, or NaN where one side is constant."""
    if np.ptp(one) == 0 or np.ptp(other) == 0:
        return np.nan
    return float(np.corrcoef(rankdata(one), rankdata(other))[0, 1])
