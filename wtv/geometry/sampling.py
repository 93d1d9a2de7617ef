"""Seeded samples, and points that are there twice."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from wtv.errors import WtvError

Found = TypeVar("Found")

SAME_POINT = 1e-4  # of the cloud's radius; batching moves a float32 state by about 1e-6
CACHED_VALUES = 1 << 18


class TooLittleData(WtvError):
    """The data are sound, but too few or too alike for this method."""


def attempt(method: Callable[..., Found], *arguments: Any) -> Found | TooLittleData:
    """The method's result, or the reason why the data are too few for one."""
    try:
        return method(*arguments)
    except TooLittleData as reason:
        return reason.with_traceback(None)  # its frames would keep the data in memory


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
    rounding = 1e-6 * np.abs(points[0]).max()
    # The first few rows nearly always settle it.
    return all(np.ptp(rows, axis=0).max() <= rounding for rows in (points[:16], points))


def require_spread(points: np.ndarray) -> None:
    if is_constant(points):
        raise TooLittleData("All problems have the same state here. Choose another layer or pool.")


def shadow_of(points: np.ndarray) -> np.ndarray:
    """(n, 8) float64: the points along fixed random directions, which tell different ones apart."""
    directions = np.random.default_rng(0).standard_normal((points.shape[1], 8))
    blocks = np.array_split(points, 1 + points.size // CACHED_VALUES)
    return np.concatenate([block @ directions for block in blocks])


def distinct_rows(points: np.ndarray) -> np.ndarray:
    """One row of each set of points that are equal but for rounding, in ascending order."""
    from scipy.spatial import KDTree  # slow to import, and a map does without it

    if is_constant(points):
        return np.arange(1)
    shadow = shadow_of(points)
    shadow -= np.median(shadow, axis=0)
    radii = np.linalg.norm(shadow, axis=1)
    shadow /= SAME_POINT * max(np.median(radii), 0.1 * radii.mean())
    # A grid thins out each large set cheaply; a search then joins what its lines have split.
    rows = np.sort(np.unique(np.round(shadow), axis=0, return_index=True)[1])
    pairs = KDTree(shadow[rows]).query_pairs(1.0, output_type="ndarray")
    return np.delete(rows, pairs[:, 1])
