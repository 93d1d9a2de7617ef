"""Clusters by k-means, HDBSCAN or Ward's tree, and how well they agree with labels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from wtv.geometry import kmeans
from wtv.geometry.sampling import TooLittleData, distinct_rows, sample_rows
from wtv.geometry.scores import ranks
from wtv.kernels.backend import CPU, Backend
from wtv.kernels.neighbours import distances

FIRST_CEILING, LAST_CEILING = 15, 240  # of the search for the number of clusters
STARTS = 10
NOISE = -1


@dataclass(frozen=True)
class Clusters:
    labels: np.ndarray  # (n,) 0 is the largest cluster; NOISE is in none
    silhouette: float
    tree: np.ndarray | None = None  # SciPy's linkage matrix
    searched: int | None = None  # the largest number of clusters tried, if there was a search

    @property
    def count(self) -> int:
        return int(self.labels.max()) + 1


def k_means(
    points: np.ndarray,
    k: int | None = None,
    sample: int = 3000,
    seed: int = 0,
    backend: Backend = CPU,
    *,
    most: int = LAST_CEILING,
    weakest: float = -1,
) -> Clusters:
    """Cluster all points. Without `k`, the best silhouette on a sample chooses it, up to `most`.

    If even the best is under `weakest`, there is one cluster.
    """
    rows = sample_rows(len(points), sample, seed)
    some = points[rows]
    gaps = distances(some, backend)
    squares = gaps**2
    possible, searched = _most_possible(k, len(distinct_rows(some)), len(some)), None
    if k is None:
        k, searched = _best_size(
            lambda size: kmeans.from_distances(squares, size, 1, seed), gaps, min(possible, most)
        )
    labels = kmeans.from_distances(squares, k, STARTS, seed)
    strength = silhouette(gaps, labels)
    # The search's single starts may have needed spare clusters to find all groups.
    for size in range(k - 1, 1, -1) if searched else ():
        fewer = kmeans.from_distances(squares, size, STARTS, seed)
        if not silhouette(gaps, fewer) > strength:
            break
        labels, strength = fewer, silhouette(gaps, fewer)
    if strength < weakest:
        return Clusters(np.zeros(len(points), int), strength, searched=searched)
    if len(rows) < len(points):
        labels = kmeans.extended(points, rows, labels, backend)
    return Clusters(_by_size(labels), silhouette(gaps, labels[rows]), searched=searched)


def ward(gaps: np.ndarray, k: int | None = None) -> Clusters:
    """Ward's tree of the distances `gaps` (n, n), cut at `k` or at the best silhouette."""
    from scipy.cluster import hierarchy  # slow to import, and k-means does without it
    from scipy.spatial.distance import squareform

    tree = hierarchy.linkage(squareform(gaps, checks=False), "ward")
    distinct = 1 + int((tree[:, 2] > 1e-6 * tree[-1, 2]).sum())

    def cut(size: int) -> np.ndarray:
        return hierarchy.fcluster(tree, size, "maxclust")

    possible, searched = _most_possible(k, distinct, len(gaps)), None
    if k is None:
        k, searched = _best_size(cut, gaps, min(possible, LAST_CEILING))
    labels = _by_size(cut(k))
    return Clusters(labels, silhouette(gaps, labels), tree, searched)


def hdbscan(gaps: np.ndarray, smallest: int) -> Clusters:
    """Dense groups of at least `smallest` points, from the distances `gaps` (n, n)."""
    from sklearn.cluster import HDBSCAN  # slow to import, and k-means does without it

    if len(gaps) < 2 * smallest:
        raise TooLittleData(f"{len(gaps)} problems cannot form two clusters of {smallest}.")
    model = HDBSCAN(smallest, min_samples=min(smallest, 5), metric="precomputed", copy=True)
    labels = _by_size(model.fit_predict(gaps))
    return Clusters(labels, silhouette(gaps, labels))


def silhouette(gaps: np.ndarray, labels: np.ndarray) -> float:
    """The mean silhouette of the points that are in a cluster."""
    rows = np.flatnonzero(labels != NOISE)
    _, codes, sizes = np.unique(labels[rows], return_inverse=True, return_counts=True)
    if not 1 < len(sizes) < len(rows):
        return np.nan
    members = sparse.csr_array((np.ones(len(rows)), (codes, rows)), shape=(len(sizes), len(gaps)))
    sums, own = (members @ gaps)[:, rows], (codes, np.arange(len(rows)))
    within = sums[own] / np.maximum(sizes[codes] - 1, 1)
    sums[own] = np.inf
    between = (sums / sizes[:, None]).min(axis=0)
    each = (between - within) / np.maximum(within, between).clip(min=1e-300)
    return float(np.where(sizes[codes] > 1, each, 0).mean())


def _most_possible(k: int | None, distinct: int, count: int) -> int:
    """The most clusters that these points can form. Refuses a `k` beyond it."""
    most = min(distinct, count - 1)
    if (k or 2) > most:
        raise TooLittleData(
            f"{count:,} problems with {distinct:,} different states cannot form {k or 2} clusters."
        )
    return most


def _best_size(cut: Callable[[int], np.ndarray], gaps: np.ndarray, most: int) -> tuple[int, int]:
    """The number of clusters with the best silhouette, and the largest number that was tried.

    The ceiling doubles while the best lies in the top third: one start's silhouette is too
    uneven for the best to lie at the very edge whenever more clusters would do better.
    """
    strengths: dict[int, float] = {}
    ceiling = min(FIRST_CEILING, most)
    while True:
        for size in range(len(strengths) + 2, ceiling + 1):
            strengths[size] = np.nan_to_num(silhouette(gaps, cut(size)), nan=-1)
        best = max(strengths, key=strengths.__getitem__)
        if ceiling == most or 3 * best <= 2 * ceiling:
            return best, ceiling
        ceiling = min(2 * ceiling, most)


def _by_size(labels: np.ndarray) -> np.ndarray:
    inside = labels != NOISE
    _, codes, counts = np.unique(labels[inside], return_inverse=True, return_counts=True)
    renamed = np.full(len(labels), NOISE)
    renamed[inside] = np.argsort(np.argsort(-counts, kind="stable"))[codes]
    return renamed


def most_typical(points: np.ndarray, labels: np.ndarray, cluster: int) -> np.ndarray:
    """A cluster's rows, by their distance from its mean."""
    rows = np.flatnonzero(labels == cluster)
    offsets = points[rows]
    offsets -= offsets.mean(axis=0)
    return rows[np.argsort(np.vecdot(offsets, offsets), kind="stable")]


def rank_variance_explained(values: np.ndarray, labels: np.ndarray) -> float:
    """The share of the variance of the ranks that lies between clusters, less its share by chance.

    This is Kelley's epsilon squared: about 0 for unrelated clusters, however many there are.
    """
    ranked = ranks(values)
    _, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(counts) >= len(ranked) or np.ptp(ranked) == 0:
        return np.nan
    within = ranked - (np.bincount(codes, ranked) / counts)[codes]
    return float(1 - within @ within / (len(ranked) - len(counts)) / ranked.var(ddof=1))
