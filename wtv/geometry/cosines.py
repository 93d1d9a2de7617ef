"""Mean cosines between and within token types (Cai et al. 2021), over all pairs in linear time.

The mean cosine between two types is the dot product of their mean unit vectors, so sums by
type give exactly what sampling pairs would only estimate. Every type counts once, however
often it occurs.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

BLOCK_ROWS = 8192


@dataclass(frozen=True)
class Cosines:
    """NaN where there is no pair to compare."""

    inter: float  # between occurrences of two different types
    intra: float  # between two occurrences of one type


def type_cosines(
    points: np.ndarray, types: np.ndarray, *, centre: bool = False, rows: np.ndarray | None = None
) -> Cosines:
    """Cosines of `rows` (default: all) of `points` (n, width), whose types are `types` (n,)."""
    rows = np.arange(len(points)) if rows is None else rows
    rows = rows[np.argsort(types[rows], kind="stable")]  # a block then touches few types
    codes = np.unique(types[rows], return_inverse=True)[1]
    parts = [slice(start, start + BLOCK_ROWS) for start in range(0, len(rows), BLOCK_ROWS)]
    origin = np.zeros(points.shape[1])
    for part in parts if centre else []:
        origin += points[rows[part]].sum(axis=0, dtype=np.float64) / len(rows)
    sums, counts = np.zeros((codes[-1] + 1, points.shape[1])), np.zeros(codes[-1] + 1)
    for part in parts:
        block = points[rows[part]] - origin
        lengths = np.sqrt(np.einsum("ij,ij->i", block, block))
        pointed = lengths > 1e-6 * np.linalg.norm(origin)  # a point at the origin has no direction
        weights = np.divide(1, lengths, out=np.zeros_like(lengths), where=pointed)
        first, local = codes[part][0], codes[part] - codes[part][0]
        span = slice(first, first + local[-1] + 1)
        sums[span] += sparse.csr_array((weights, (local, np.arange(len(block))))) @ block
        counts[span] += np.bincount(local, pointed)
    return _from_sums(sums[counts > 0], counts[counts > 0])


def _from_sums(sums: np.ndarray, counts: np.ndarray) -> Cosines:
    squares = np.einsum("ij,ij->i", sums, sums)
    total = (1 / counts) @ sums
    pairs = len(counts) * (len(counts) - 1)
    inter = (total @ total - (squares / counts**2).sum()) / pairs if pairs else np.nan
    n, within = counts[counts > 1], squares[counts > 1]
    intra = np.mean((within - n) / (n * (n - 1))) if len(n) else np.nan
    return Cosines(float(inter), float(intra))


def cluster_cosines(points: np.ndarray, types: np.ndarray, clusters: np.ndarray) -> Cosines:
    """Cosines inside each cluster, around its own mean, averaged over the clusters.

    A cluster weighs as much as it has types. One that holds only [CLS] and [SEP] has a cosine
    near -1 once it is centred, and would otherwise count like one of thousands of words.
    """
    members = [np.flatnonzero(clusters == cluster) for cluster in np.unique(clusters)]
    each = [type_cosines(points, types, centre=True, rows=rows) for rows in members]
    counts = [np.unique(types[rows], return_counts=True)[1] for rows in members]
    return Cosines(
        _mean([c.inter for c in each], [len(n) for n in counts]),
        _mean([c.intra for c in each], [int((n > 1).sum()) for n in counts]),
    )


def _mean(values: list[float], weights: list[int]) -> float:
    known = np.isfinite(values)
    if not known.any():
        return np.nan
    return float(np.average(np.array(values)[known], weights=np.array(weights)[known]))
