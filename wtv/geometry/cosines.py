"""Mean cosines between and within token types (Cai et al. 2021), over all pairs in linear time.

The mean cosine between two types is the dot product of their mean unit vectors, so sums by
type give exactly what sampling pairs would only estimate. Every type counts once, however
often it occurs.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from wtv.kernels.rows import slices

BLOCK_VALUES = 1 << 20  # a block stays in the cache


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
    _, codes, occurrences = np.unique(types[rows], return_inverse=True, return_counts=True)
    size = max(1, BLOCK_VALUES // points.shape[1])
    parts = slices(0, len(rows), size)
    origin = np.zeros(points.shape[1])
    for part in parts if centre else []:
        origin += points[rows[part]].sum(axis=0, dtype=np.float64) / len(rows)
    # Types that occur once need no sum of their own: they share the last one.
    is_repeated = occurrences > 1
    slots = np.where(is_repeated, np.cumsum(is_repeated) - 1, is_repeated.sum())[codes]
    sums = np.zeros((is_repeated.sum() + 1, points.shape[1]))
    counts = np.zeros(len(sums))
    for part in parts:
        block = points[rows[part]]
        block -= origin.astype(block.dtype)
        lengths = np.sqrt(np.vecdot(block, block))
        pointed = lengths > 1e-6 * np.linalg.norm(origin)  # a point at the origin has no direction
        weights = np.divide(1, lengths, out=np.zeros_like(lengths), where=pointed)
        touched, local = np.unique(slots[part], return_inverse=True)
        sums[touched] += sparse.csr_array((weights, (local, np.arange(len(block))))) @ block
        counts[touched] += np.bincount(local, pointed)
    present = np.flatnonzero(counts[:-1])
    return _from_sums(sums[present], counts[present], sums[-1], counts[-1])


def _from_sums(
    sums: np.ndarray, counts: np.ndarray, sum_of_singles: np.ndarray, singles: float
) -> Cosines:
    """Compute both means from the sums of unit vectors: each repeated type's, and the rest's."""
    squares = np.vecdot(sums, sums)
    total = (1 / counts) @ sums + sum_of_singles
    types = len(counts) + singles
    with_itself = (squares / counts**2).sum() + singles
    inter = (total @ total - with_itself) / (types * (types - 1)) if types > 1 else np.nan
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
