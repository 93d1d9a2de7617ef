"""Points in two or three dimensions, and how far the picture can be trusted."""

from dataclasses import dataclass

import numpy as np

from wtv.errors import require
from wtv.geometry.outside import alone_and_quiet
from wtv.geometry.sampling import TooLittleData, require_spread, sample_rows
from wtv.geometry.spaces import distance_matrix, isomap, principal_axes, transformed
from wtv.kernels.backend import CPU, Backend
from wtv.kernels.neighbours import nearest, neighbour_ranks

METHODS = {"pca": "PCA", "umap": "UMAP", "tsne": "t-SNE", "isomap": "Isomap"}
JUDGED_NEIGHBOURS = 10
JUDGED_POINTS = 1000
FFT_POINTS = 10_000  # from here on, t-SNE's forces come faster from a grid than from a tree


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
        coordinates, shares = axes.scores, axes.shares
    elif method in ("pca", "isomap"):
        coordinates = isomap(space, dimensions, neighbours).embedding_
    else:
        k = min(6 * neighbours if method == "tsne" else neighbours - 1, len(space) - 1)
        gaps, rows = _nearest(space, k, distance, neighbours, backend)
        start = principal_axes(space, dimensions, backend).scores
        embed = _tsne if method == "tsne" else _umap
        coordinates = embed(gaps, rows, start, seed)
    coordinates = coordinates.astype(np.float64)
    return Map(coordinates, shares, *faithfulness(space, coordinates, seed, backend))


def _nearest(
    space: np.ndarray, k: int, distance: str, neighbours: int, backend: Backend
) -> tuple[np.ndarray, np.ndarray]:
    """Distances and rows, each (n, k). They are exact, unlike those of the libraries' searches."""
    if distance != "geodesic":
        return nearest(space, k, backend=backend)
    paths = distance_matrix(space, distance, neighbours)
    np.fill_diagonal(paths, np.inf)
    rows = paths.argsort(axis=1)[:, :k]
    return np.take_along_axis(paths, rows, axis=1), rows


def _tsne(gaps: np.ndarray, rows: np.ndarray, start: np.ndarray, seed: int) -> np.ndarray:
    from joblib import cpu_count  # it is slow to import, and PCA does without it

    tsne = require("openTSNE", "geometry")
    count, dimensions = start.shape
    # The search for each point's bandwidth starts at 1, so the distances are brought to that size.
    known = tsne.nearest_neighbors.PrecomputedNeighbors(rows, gaps / (gaps.mean() or 1))
    model = tsne.TSNE(
        dimensions,
        negative_gradient_method="fft" if dimensions == 2 and count >= FFT_POINTS else "bh",
        n_jobs=cpu_count(),
        random_state=seed,
    )
    with alone_and_quiet():  # it uses all cores itself
        affinities = tsne.affinity.PerplexityBasedNN(knn_index=known, perplexity=rows.shape[1] / 3)
        first = 1e-4 * start / start[:, 0].std()
        return np.asarray(model.fit(affinities=affinities, initialization=first))


def _umap(gaps: np.ndarray, rows: np.ndarray, start: np.ndarray, seed: int) -> np.ndarray:
    """`start` only places the parts of a graph that falls apart."""
    # UMAP counts each point as its own first neighbour.
    rows, gaps = np.c_[np.arange(len(rows)), rows], np.c_[np.zeros(len(gaps)), gaps]
    with alone_and_quiet():  # it warns about TensorFlow and inverse maps, which are not used
        model = require("umap", "geometry").UMAP(
            n_components=start.shape[1],
            n_neighbors=rows.shape[1],
            precomputed_knn=(rows.astype(np.int32), gaps.astype(np.float32)),
            force_approximation_algorithm=True,  # or a small graph would be ignored
            n_jobs=1,
            random_state=seed,
        )
        return model.fit_transform(start)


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
