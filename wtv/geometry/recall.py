"""Numbers for each problem that might tell recall from a method, from one layer's states."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

NEIGHBOURS = 20


def variant_distance(
    originals: np.ndarray, variants: np.ndarray, of: np.ndarray, between: np.ndarray
) -> np.ndarray:
    """(n,): the mean distance to a problem's own variants over that to the other problems.

    `originals` is (n, width), `variants` (m, width), `of` (m,) the row of each one's original,
    and `between` (n, n) the originals' distances. NaN for a problem without variants.
    """
    own = _lengths(variants - originals[of])
    with np.errstate(invalid="ignore", divide="ignore"):
        near = np.bincount(of, own, len(originals)) / np.bincount(of, minlength=len(originals))
        return near / (between.sum(axis=1) / (len(originals) - 1))


def local_dimension(between: np.ndarray) -> np.ndarray:
    """(n,): Levina and Bickel's estimate at each point, from the distances (n, n) of all."""
    k = min(NEIGHBOURS, max(3, len(between) // 5))
    apart = np.where(between > 1e-6 * between.max(), between, np.inf)  # itself, and its copies
    apart.partition(k - 1, axis=1)
    found = np.sort(apart[:, :k], axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        return (k - 2) / np.log(found[:, -1:] / found[:, :-1]).sum(axis=1)


@dataclass
class LayerPath:
    """Chain-of-Embedding (Wang et al. 2025), for the layers given so far."""

    first: np.ndarray | None = None
    last: np.ndarray | None = None
    length: np.ndarray | float = 0.0
    angle: np.ndarray | float = 0.0

    def extend(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Add a layer (n, width). Returns the path's length over the straight distance from its
        first layer, and the sum of its angles over the angle from there, each (n,).
        """
        if self.first is None or self.last is None:
            self.first = self.last = states
            return np.full(len(states), np.nan), np.full(len(states), np.nan)
        distance, angle = _distances_and_angles(states, self.last)
        self.length, self.angle, self.last = self.length + distance, self.angle + angle, states
        straight, straight_angle = _distances_and_angles(states, self.first)
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.length / straight, self.angle / straight_angle


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))


def _distances_and_angles(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Between each row of `a` and the same row of `b`, with the angle by the law of cosines."""
    distances, of_a, of_b = _lengths(a - b), _lengths(a), _lengths(b)
    cosines = (of_a**2 + of_b**2 - distances**2) / np.maximum(2 * of_a * of_b, 1e-300)
    return distances, np.arccos(np.clip(cosines, -1, 1))


def mean_direction(
    states: np.ndarray, truth: np.ndarray
) -> Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Features for `Probe.score`: the place on the line between the training classes' means."""
    centred = states - states.mean(axis=0)  # this only saves digits

    def split(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = np.zeros(len(states), centred.dtype)
        weights[train] = truth[train] - truth[train].mean()
        along = (centred @ (weights @ centred)).astype(np.float64)
        along -= along[train].mean()
        return along[train, None], along[test, None]

    return split
