"""Concept directions and the causal inner product (Park, Choe and Veitch 2024).

gamma is a row of the unembedding and lambda a `final` state, so that a logit is lambda'gamma.
The causal inner product of two unembedding directions is u' Cov(gamma)^-1 v.
"""

from dataclasses import dataclass

import numpy as np

from wtv.errors import WtvError

SINGULAR = 1e-12  # of the largest variance; float32 weights' own rounding is about 1e-14


@dataclass(frozen=True)
class CausalSpace:
    """One space for both sides: (gamma @ whitening) . (lambda @ colouring) is still the logit.

    An axis along which all tokens agree adds the same to every logit, and is left out.
    """

    axes: np.ndarray  # (width, rank): the covariance's eigenvectors
    deviations: np.ndarray  # (rank,)

    @classmethod
    def of(cls, covariance: np.ndarray) -> "CausalSpace":
        variances, axes = np.linalg.eigh(covariance)
        if not variances[-1] > 0:
            raise WtvError("All rows of the unembedding are equal, so it has no directions.")
        kept = variances > SINGULAR * variances[-1]
        return cls(axes[:, kept], np.sqrt(variances[kept]))

    def whiten(self, directions: np.ndarray) -> np.ndarray:
        """Cov^-1/2 u, for unembedding directions (..., width), along the covariance's axes."""
        return directions @ self.axes / self.deviations

    def colour(self, states: np.ndarray) -> np.ndarray:
        """Cov^1/2 lambda, for `final` states (..., width), along the same axes."""
        return states @ self.axes * self.deviations

    def state(self, point: np.ndarray) -> np.ndarray:
        """The `final` state at a point of the space. For `whiten(u)` it is Cov^-1 u."""
        return point / self.deviations @ self.axes.T


@dataclass(frozen=True)
class Measurement:
    """Every concept's direction as a probe on one set of paired contexts."""

    contexts: str
    concept: str  # the one in which the two sides differ
    unrelated: str | None  # the concept most nearly orthogonal to it
    scores: tuple[np.ndarray, np.ndarray]  # for each side, (texts, concepts)


def unit(vectors: np.ndarray) -> np.ndarray:
    """Length 1 along the last axis. Zero stays zero."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def cosines(vectors: np.ndarray) -> np.ndarray:
    """(n, n) for `vectors` (n, width)."""
    return unit(vectors) @ unit(vectors).T


def direction(differences: np.ndarray, space: CausalSpace) -> np.ndarray:
    """The mean of the pairs' `differences` (pairs, width), with a causal length of 1."""
    mean = differences.mean(axis=0)
    return mean / (np.linalg.norm(space.whiten(mean)) or 1.0)


def leave_one_out(differences: np.ndarray, ids: np.ndarray, space: CausalSpace) -> np.ndarray:
    """(pairs,): each difference's causal projection on the direction of the others.

    `ids` (pairs, 2) are the tokens. In a chain such as 1-2, 2-3, 3-4 a pair's neighbours hold
    its own words with the sign reversed, and would make any pair look wrong. They go out with it.
    """
    from scipy.sparse import csr_array  # slow to import, and every analysis reads this module

    points = space.whiten(differences)
    ones, pairs, shape = np.ones(len(ids)), np.arange(len(ids)), (len(ids), ids.max() + 1)
    starts, ends = (csr_array((ones, (pairs, tokens)), shape) for tokens in ids.T)
    chained = (starts @ ends.T + ends @ starts.T).sign()
    others = points.sum(axis=0) - points - chained @ points
    return (points * unit(others)).sum(axis=1)


def random_metric(directions: np.ndarray, seed: int) -> np.ndarray:
    """A u for each direction, where A'A is a random inner product and A's entries are |N(0, 1)|."""
    width = directions.shape[1]
    return directions @ abs(np.random.default_rng(seed).standard_normal((width, width), np.float32))


def auroc(lower: np.ndarray, higher: np.ndarray) -> float:
    """The chance that a value of `higher` exceeds one of `lower`. A tie counts half."""
    ordered = np.sort(lower)
    below = np.searchsorted(ordered, higher) + np.searchsorted(ordered, higher, "right")
    return float(below.mean() / (2 * len(lower)))
