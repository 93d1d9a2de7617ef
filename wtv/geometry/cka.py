"""Linear CKA with the unbiased HSIC of Song et al. 2012.

The usual, biased estimate tends to 1 for any two clouds once the width passes the number of
points. This one stays near 0 for independent clouds, and can be slightly negative.
"""

from collections.abc import Sequence

import numpy as np

from wtv.geometry.sampling import TooLittleData, is_constant
from wtv.kernels.backend import CPU, Backend

FEWEST_POINTS = 5
STRETCH = 1 << 14


def signature(points: np.ndarray, backend: Backend = CPU) -> np.ndarray:
    """The upper triangle of the U-centred Gram matrix, at unit length. NaN for a constant cloud.

    The CKA of two clouds (n, any width) is the dot product of their signatures.
    """
    n = len(points)
    if n < FEWEST_POINTS:
        raise TooLittleData(f"CKA needs {FEWEST_POINTS} different problems or more, not {n}.")
    if is_constant(points):
        return np.full(n * (n - 1) // 2, np.nan, np.float32)
    xp = backend.xp
    centred = backend.asarray(points - points.mean(axis=0))
    gram = (centred @ centred.T).astype(np.float64)
    xp.fill_diagonal(gram, 0)
    means = gram.sum(axis=0) / (n - 2)
    means -= means.sum() / (2 * (n - 1))
    gram -= means
    gram -= means[:, None]
    upper = gram[xp.arange(n)[:, None] < xp.arange(n)]
    return backend.to_host((upper / xp.linalg.norm(upper)).astype(np.float32))


def cka(left: Sequence[np.ndarray], right: Sequence[np.ndarray]) -> np.ndarray:
    """(left, right): the CKA of each pair of signatures, summed in float64."""
    total = np.zeros((len(left), len(right)))
    for start in range(0, len(left[0]), STRETCH):
        one, other = (
            np.array([each[start : start + STRETCH] for each in side], dtype=np.float64)
            for side in (left, right)
        )
        total += one @ other.T
    return np.clip(total, -1, 1)
