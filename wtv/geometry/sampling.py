"""Seeded samples, and points that are there twice."""

import numpy as np
from scipy.spatial import KDTree

from wtv.errors import WtvError

SAME_POINT = 1e-4  # of the cloud's radius; batching moves a float32 state by about 1e-6


class TooLittleData(WtvError):
    """The data are sound, but too few or too alike for this method."""


def sample_rows(count: int, most: int, seed: int) -> np.ndarray:
    """All of `count` rows, or a seeded choice of `most`, in ascending order."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(seed).choice(count, most, replace=False))


def first_of_each(keys: np.ndarray) -> np.ndarray:
    """The first position of each value, in ascending order."""
    return np.sort(np.unique(keys, return_index=True)[1])


def is_constant(points: np.ndarray) -> bool:
    """Whether all rows are one point, as the embeddings of a template's last token are."""
    spread = (points.max(axis=0) - points.min(axis=0)).max()
    return bool(spread <= 1e-6 * np.abs(points[0]).max())


def require_spread(points: np.ndarray) -> None:
    if is_constant(points):
        raise TooLittleData("All problems have the same state here. Choose another layer or pool.")


def distinct_rows(points: np.ndarray) -> np.ndarray:
    """One row of each set of points that are equal but for rounding, in ascending order."""
    directions = np.random.default_rng(0).standard_normal((points.shape[1], 8))
    blocks = np.array_split(points, len(points) // 8192 + 1)
    shadow = np.concatenate([block @ directions for block in blocks])
    shadow -= np.median(shadow, axis=0)
    radii = np.linalg.norm(shadow, axis=1)
    if is_constant(points):
        return np.arange(1)
    shadow /= SAME_POINT * max(np.median(radii), 0.1 * radii.mean())
    # A grid thins out each large set cheaply; a search then joins what its lines have split.
    rows = np.sort(np.unique(np.round(shadow), axis=0, return_index=True)[1])
    pairs = KDTree(shadow[rows]).query_pairs(1.0, output_type="ndarray")
    return np.delete(rows, pairs[:, 1])
