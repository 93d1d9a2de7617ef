"""Clusters by k-means, HDBSCAN or Ward's tree, and how well they agree with labels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform
from scipy.stats import rankdata
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.metrics import silhouette_score

from wtv.geometry.sampling import TooLittleData, distinct_rows, sample_rows
from wtv.kernels.backend import CPU, Backend
from wtv.kernels.neighbours import distances

MOST_CLUSTERS = 15
WEAK_SILHOUETTE = 0.1  # under it Cai et al. 2021 count one cluster
NOISE = -1


@dataclass(frozen=True)
class Clusters:
    labels: np.ndarray  # (n,) 0 is the largest cluster; NOISE is in none
    silhouette: float
    tree: np.ndarray | None = None  # SciPy's linkage matrix

    @property
    def count(self) -> int:
        return int(self.labels.max()) + 1


def k_means(
    points: np.ndarray,
    k: int | None = None,
    sample: int = 3000,
    seed: int = 0,
    backend: Backend = CPU,
    weakest: float = -1,
) -> Clusters:
    """Cluster all points. Without `k`, the best silhouette on a sample chooses it from 2 to 15.

    If even the best is under `weakest`, there is one cluster.
    """
    rows = sample_rows(len(points), sample, seed)
    mean = points[rows].mean(axis=0, dtype=np.float64).astype(points.dtype)
    some = points[rows] - mean
    gaps = distances(some, backend)
    sizes = _sizes(k, len(distinct_rows(some)), len(some))
    size = k or _best(
        sizes, lambda n: KMeans(n, n_init=1, random_state=seed).fit_predict(some), gaps
    )
    model = KMeans(size, n_init=10, random_state=seed).fit(some)
    if (strength := silhouette(gaps, model.labels_)) < weakest:
        return Clusters(np.zeros(len(points), int), strength)
    if len(rows) < len(points):  # the sample's centres, refined on all the points
        model = KMeans(size, init=model.cluster_centers_, n_init=1, copy_x=False).fit(points - mean)
    return Clusters(_by_size(model.labels_), silhouette(gaps, model.labels_[rows]))


def ward(gaps: np.ndarray, k: int | None = None) -> Clusters:
    """Ward's tree of the distances `gaps` (n, n), cut at `k` or at the best silhouette."""
    tree = hierarchy.linkage(squareform(gaps, checks=False), "ward")
    distinct = 1 + int((tree[:, 2] > 1e-6 * tree[-1, 2]).sum())

    def cut(size: int) -> np.ndarray:
        return hierarchy.fcluster(tree, size, "maxclust")

    labels = _by_size(cut(_best(_sizes(k, distinct, len(gaps)), cut, gaps)))
    return Clusters(labels, silhouette(gaps, labels), tree)


def hdbscan(gaps: np.ndarray, smallest: int) -> Clusters:
    """Dense groups of at least `smallest` points, from the distances `gaps` (n, n)."""
    if len(gaps) < 2 * smallest:
        raise TooLittleData(f"{len(gaps)} problems cannot form two clusters of {smallest}.")
    model = HDBSCAN(smallest, min_samples=min(smallest, 5), metric="precomputed", copy=True)
    labels = _by_size(model.fit_predict(gaps))
    return Clusters(labels, silhouette(gaps, labels))


def silhouette(gaps: np.ndarray, labels: np.ndarray) -> float:
    """The mean silhouette of the points that are in a cluster."""
    inside = labels != NOISE
    if not 1 < len(np.unique(labels[inside])) < inside.sum():
        return np.nan
    gaps = gaps if inside.all() else gaps[np.ix_(inside, inside)]
    return float(silhouette_score(gaps, labels[inside], metric="precomputed"))


def _sizes(k: int | None, distinct: int, count: int) -> range:
    most = min(distinct, count - 1)
    if (k or 2) > most:
        raise TooLittleData(
            f"{count:,} problems with {distinct:,} different states cannot form {k or 2} clusters."
        )
    return range(k, k + 1) if k else range(2, min(MOST_CLUSTERS, most) + 1)


def _best(sizes: range, cut: Callable[[int], np.ndarray], gaps: np.ndarray) -> int:
    return max(sizes, key=lambda size: np.nan_to_num(silhouette(gaps, cut(size)), nan=-1))


def _by_size(labels: np.ndarray) -> np.ndarray:
    inside = labels != NOISE
    _, codes, counts = np.unique(labels[inside], return_inverse=True, return_counts=True)
    renamed = np.full(len(labels), NOISE)
    renamed[inside] = np.argsort(np.argsort(-counts, kind="stable"))[codes]
    return renamed


def most_typical(points: np.ndarray, labels: np.ndarray, cluster: int) -> np.ndarray:
    """A cluster's rows, by their distance from its mean."""
    rows = np.flatnonzero(labels == cluster)
    offsets = points[rows] - points[rows].mean(axis=0, dtype=np.float64)
    return rows[np.argsort(np.linalg.norm(offsets, axis=1), kind="stable")]


def rank_variance_explained(values: np.ndarray, labels: np.ndarray) -> float:
    """The share of the variance of the ranks that lies between clusters, less its share by chance.

    This is Kelley's epsilon squared: about 0 for unrelated clusters, however many there are.
    """
    ranks = rankdata(values)
    _, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(counts) >= len(ranks) or np.ptp(ranks) == 0:
        return np.nan
    within = ranks - (np.bincount(codes, ranks) / counts)[codes]
    return float(1 - within @ within / (len(ranks) - len(counts)) / ranks.var(ddof=1))
