"""Persistent homology, beside that of Gaussian clouds with the same covariance."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from wtv.errors import require
from wtv.geometry.outside import alone_and_quiet
from wtv.geometry.sampling import TooLittleData, distinct_rows
from wtv.geometry.spaces import distance_matrix, transformed
from wtv.kernels.backend import CPU, Backend

FEWEST_POINTS = 10
CLEARLY_LONGER = 1.5


@dataclass(frozen=True)
class Homology:
    """One dimension's features: components (0) or loops (1). Bars are (birth, death) rows."""

    bars: np.ndarray
    null_bars: list[np.ndarray]  # of each Gaussian cloud

    @property
    def longest(self) -> float:
        return _longest(self.bars)

    @property
    def null_longest(self) -> np.ndarray:
        return np.array([_longest(bars) for bars in self.null_bars])

    @property
    def threshold(self) -> float:
        """The length from which a bar is long: well past any bar of any Gaussian cloud."""
        return CLEARLY_LONGER * float(self.null_longest.max())

    @property
    def long(self) -> int:
        return int((np.diff(self.bars) > self.threshold).sum())

    @property
    def p_value(self) -> float:
        """How often a Gaussian cloud has a bar as long as the longest."""
        return float(1 + (self.null_longest >= self.longest).sum()) / (1 + len(self.null_bars))


def _longest(bars: np.ndarray) -> float:
    return float(np.diff(bars).max(initial=0))


def persistence(
    points: np.ndarray,
    distance: str = "euclidean",
    nulls: int = 19,
    seed: int = 0,
    backend: Backend = CPU,
) -> tuple[list[Homology], int]:
    """Vietoris-Rips homology in dimensions 0 and 1, and the number of distinct points used."""
    ripser = require("ripser", "geometry").ripser
    points = points[distinct_rows(points)]
    if len(points) < FEWEST_POINTS:
        raise TooLittleData(
            f"Topology needs {FEWEST_POINTS} different states or more, not {len(points)}."
        )
    space = transformed(points, distance, backend)
    between = "geodesic" if distance == "geodesic" else "euclidean"

    def bars(cloud: np.ndarray) -> list[np.ndarray]:
        gaps = distance_matrix(cloud, between, backend=backend)
        with alone_and_quiet():  # it guesses that a square input was a mistake
            diagrams = ripser(gaps, maxdim=1, distance_matrix=True)["dgms"]
        return [diagram[np.isfinite(diagram[:, 1])] for diagram in diagrams]

    found, null = bars(space), [bars(cloud) for cloud in gaussian_clouds(space, nulls, seed)]
    return [Homology(found[d], [each[d] for each in null]) for d in (0, 1)], len(points)


def gaussian_clouds(points: np.ndarray, count: int, seed: int) -> Iterator[np.ndarray]:
    """Gaussian clouds of the same size, in principal axes, with exactly the points' covariance.

    Fresh draws from an estimated covariance would spread its eigenvalues a second time. Fixing
    them makes the test exact for Gaussian data, even with fewer points than dimensions.
    """
    centred = points - points.mean(axis=0, dtype=np.float64)
    scales = np.linalg.svd(centred, compute_uv=False)[: len(points) - 1]
    random = np.random.default_rng([seed, 1])
    for _ in range(count):
        draw = random.standard_normal((len(points), len(scales)))
        yield np.linalg.qr(draw - draw.mean(axis=0))[0] * scales
