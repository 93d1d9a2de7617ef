"""Intrinsic dimension, from the distances to nearest neighbours."""

from dataclasses import dataclass

import numpy as np

from wtv.geometry.sampling import distinct_rows, first_of_each, sample_rows
from wtv.kernels.backend import CPU, Backend
from wtv.kernels.neighbours import nearest

FEWEST_POINTS = 10


@dataclass(frozen=True)
class Dimension:
    lid: float
    twonn: float
    distinct: int  # the points left once duplicates are gone
    neighbours: int


def intrinsic_dimension(
    points: np.ndarray,
    neighbours: int = 100,
    sample: int = 2000,
    seed: int = 0,
    backend: Backend = CPU,
    inputs: np.ndarray | None = None,
) -> Dimension:
    """Both estimates, at up to `sample` of the points, with neighbours among all of them.

    Duplicates go first: a distance of zero would pull either estimate to zero. They are
    found by their values, and by equal `inputs` (n,), however far rounding has moved those.
    A small cloud gets fewer neighbours, a fifth of its points, to keep the estimates local.
    """
    rows = distinct_rows(points)
    rows = rows if inputs is None else rows[first_of_each(inputs[rows])]
    if len(rows) < FEWEST_POINTS:
        return Dimension(np.nan, np.nan, len(rows), 0)
    points = points if len(rows) == len(points) else points[rows]
    k = min(neighbours, max(3, len(rows) // 5))
    found, _ = nearest(points, k, sample_rows(len(rows), sample, seed), backend)
    return Dimension(likelihood_dimension(found), two_nn(found), len(rows), k)


def likelihood_dimension(found: np.ndarray) -> float:
    """Levina and Bickel's estimate from sorted distances (n, k).

    The points are pooled by the mean of their inverse estimates, as MacKay and Ghahramani
    showed to be the joint maximum of the likelihood.
    """
    growth = np.log(found[:, -1:] / found[:, :-1]).mean()
    return float(1 / growth) if growth > 1e-6 else np.nan


def two_nn(found: np.ndarray, discard: float = 0.1) -> float:
    """Facco et al.'s estimate from the ratio of the second distance to the first."""
    x = np.sort(np.log(found[:, 1] / found[:, 0]))[: int(len(found) * (1 - discard))]
    y = -np.log1p(-np.arange(1, len(x) + 1) / len(found))
    return float(x @ y / (x @ x)) if x.max() > 1e-6 else np.nan
