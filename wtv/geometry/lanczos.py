"""Ridge regression for every penalty at once, by the method of Lanczos.

Ridge solves (K + penalty) a = y, where K holds the products of the training rows. The vectors
y, Ky, KKy, ... span the same space whatever the penalty, so one run of products with K serves all
penalties, and large penalties converge first. K itself is never formed or factored.
"""

import numpy as np

from wtv.kernels.backend import Backend
from wtv.kernels.rows import Array

FIRST_ROOM = 24  # steps; the room doubles when it is used up
EXHAUSTED = 1e-6  # a new direction this much shorter than the product is only rounding


class Lanczos:
    """Many runs side by side: one for each fit and output. Vectors are (fits, outputs, n)."""

    def __init__(
        self, targets: np.ndarray, training: np.ndarray, penalties: np.ndarray, backend: Backend
    ) -> None:
        """`targets` is (outputs, n), `training` (fits, n) flags, `penalties` (fits, penalties)."""
        self.backend, self.steps = backend, 0
        self._training = backend.asarray(training[:, None], np.float32)
        self._shares = self._training / self._training.sum(axis=2, keepdims=True)
        self._penalties = penalties[:, None]
        start = self._centred(backend.asarray(targets[None], np.float32)) * self._training
        lengths = backend.xp.sqrt(self._dot(start, start))
        self.vector = start / backend.xp.maximum(lengths, 1e-30)
        # On a fit's training rows this holds each step's vector, and on the others its product.
        self._kept = backend.xp.empty((*start.shape[:2], FIRST_ROOM, start.shape[2]), np.float32)
        # The tridiagonal matrix plus each penalty, and the right side, under Gaussian elimination.
        self._couplings: list[np.ndarray] = []
        self._pivots: list[np.ndarray] = []
        self._sides = [backend.to_host(lengths) * np.ones_like(self._penalties)]

    def _dot(self, one: Array, other: Array) -> Array:
        """(fits, outputs, 1)."""
        return (one[:, :, None] @ other[:, :, :, None])[:, :, 0]

    def _centred(self, vectors: Array) -> Array:
        return vectors - self._dot(vectors, self._shares)

    def advance(self, product: Array) -> None:
        """Take one step, given the products of all n rows with the features' sum by `vector`."""
        xp = self.backend.xp
        product = self._centred(product)
        fresh = product * self._training
        self._keep(product - fresh + self.vector)
        diagonal = self._dot(fresh, self.vector)
        # The last two vectors hold all but rounding. Taking off the others too keeps the large
        # eigenvalues from being found again, which would double the number of steps.
        for first in (max(self.steps - 2, 0), 0):
            known = self._kept[:, :, first : self.steps]
            overlaps = known @ fresh[:, :, :, None]
            fresh -= (overlaps.transpose(0, 1, 3, 2) @ known)[:, :, 0]
            fresh *= self._training
        fresh = self._centred(fresh) * self._training
        coupling = xp.sqrt(self._dot(fresh, fresh))
        coupling = xp.where(coupling > EXHAUSTED * diagonal, coupling, 0)
        self.vector = fresh / xp.where(coupling > 0, coupling, np.inf)
        self._eliminate(self.backend.to_host(diagonal), self.backend.to_host(coupling))

    def _keep(self, vectors: Array) -> None:
        fits, outputs, room, n = self._kept.shape
        if self.steps == room:
            larger = self.backend.xp.empty((fits, outputs, 2 * room, n), np.float32)
            larger[:, :, :room] = self._kept
            self._kept = larger
        self._kept[:, :, self.steps] = vectors
        self.steps += 1

    def _eliminate(self, diagonal: np.ndarray, coupling: np.ndarray) -> None:
        pivot = diagonal + self._penalties
        if self._pivots:
            pivot -= self._couplings[-1] ** 2 / self._pivots[-1]
        self._couplings.append(coupling.astype(np.float64))
        self._pivots.append(pivot)
        self._sides.append(-self._sides[-1] * coupling / pivot)

    def has_converged(self, penalty: int, tolerance: float) -> bool:
        """Whether every fit's residual is within this share of its targets' length."""
        first, last = (self._sides[step][:, :, penalty] for step in (0, -1))
        return bool(((last**2).sum(axis=1) <= tolerance**2 * (first**2).sum(axis=1)).all())

    def _solution(self, penalty: int) -> np.ndarray:
        """(fits, outputs, steps): the weight of each step's vector."""
        weights = np.zeros((self.steps + 1, *self.vector.shape[:2]))
        for step in reversed(range(self.steps)):
            side, pivot = self._sides[step][:, :, penalty], self._pivots[step][:, :, penalty]
            weights[step] = (side - self._couplings[step][:, :, 0] * weights[step + 1]) / pivot
        return weights[:-1].transpose(1, 2, 0).copy()

    def predictions(self, penalty: int) -> np.ndarray:
        """(fits, outputs, n), without the intercept. Only a fit's held-out rows have a meaning."""
        weights = self.backend.asarray(self._solution(penalty)[:, :, None], np.float32)
        return self.backend.to_host((weights @ self._kept[:, :, : self.steps])[:, :, 0])

    def training_errors(self, penalty: int) -> np.ndarray:
        """(fits,): the sum of squared errors on each fit's own rows."""
        return (self._solution(penalty) ** 2).sum(axis=(1, 2)) * self._penalties[:, 0, penalty] ** 2
