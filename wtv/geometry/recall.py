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
    own = np.linalg.norm(variants.astype(np.float64) - originals[of], axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        near = np.bincount(of, own, len(originals)) / np.bincount(of, minlength=len(originals))
        return near / (between.sum(axis=1) / (len(originals) - 1))


def local_dimension(between: np.ndarray) -> np.ndarray:
    """(n,): Levina and Bickel's estimate at each point, from the distances (n, n) of all."""
    k = min(NEIGHBOURS, max(3, len(between) // 5))
    apart = np.where(between > 1e-6 * between.max(), between, np.inf)  # itself, and its copies
    found = np.sort(apart, axis=1)[:, :k]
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
        states = states.astype(np.float64)
        if self.first is None or self.last is None:
            self.first = self.last = states
            return np.full(len(states), np.nan), np.full(len(states), np.nan)
        self.length = self.length + np.linalg.norm(states - self.last, axis=1)
        self.angle = self.angle + _angles(states, self.last)
        self.last = states
        with np.errstate(invalid="ignore", divide="ignore"):
            straight = np.linalg.norm(states - self.first, axis=1)
            return self.length / straight, self.angle / _angles(states, self.first)


def _angles(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    norms = np.maximum(np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1), 1e-300)
    return np.arccos(np.clip(np.einsum("ij,ij->i", a, b) / norms, -1, 1))


def mean_direction(
    states: np.ndarray, truth: np.ndarray
) -> Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Features for `Probe.score`: the place on the line between the training classes' means."""

    def split(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        centred = states - states[train].mean(axis=0, dtype=np.float64)
        along = centred @ (centred[train].T @ (truth[train] - truth[train].mean()))
        return along[train, None], along[test, None]

    return split
