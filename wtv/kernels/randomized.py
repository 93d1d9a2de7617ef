"""The leading right singular vectors from a random sketch.

The method is that of Halko, Martinsson and Tropp, "Finding structure with randomness" (2011),
with every power step orthonormalised. All steps are kept and searched together (Musco and Musco
2015), which reaches a given error in fewer passes over the rows.
"""

from functools import reduce
from operator import add
from typing import Any

import numpy as np

from wtv.kernels.backend import Backend
from wtv.kernels.moments import Moments
from wtv.kernels.parallel import Advance, for_each, ignore, threads_for
from wtv.kernels.rows import Array, Rows

OVERSAMPLE = 10
STEPS = 4
OFFSET_LIMIT = 100  # rows are shifted once their mean holds this many times their variance


class Operator:
    """Products with X'X, where X is the rows, less their mean if `centre`. X is never formed.

    Rows with a large offset are shifted block by block, and others are used as they lie. The
    step from there to the wanted origin enters as a rank-one term.
    """

    def __init__(self, rows: Rows, backend: Backend, survey: Moments, centre: bool) -> None:
        self.rows, self.backend, self._precise = rows, backend, survey.precise
        self.products = backend.products(survey.precise)
        mean = survey.mean
        large = float(mean @ mean) >= OFFSET_LIMIT * survey.trace / survey.count
        self._shift = mean.astype(self.products.dtype) if large else None
        self._step: Array = None
        if self._shift is not None:
            self._step = self._shift - mean if centre else self._shift.astype(np.float64)
        elif centre:
            self._step = -mean

    def __call__(self, basis: Array, image: Array = None) -> Array:
        """X'X Q in one pass, for float64 Q (width, k). X Q goes into `image` if that is given."""
        rows, size = self.rows, self.products.product_rows(self.rows.width)
        size = min(size, rows.block_rows) if self.backend.streams(rows) else size
        threads = threads_for(len(rows) // (2 * size), 12 * size * rows.width, self.backend)
        runs = rows.split(threads) if threads > 1 else [rows]
        starts = np.cumsum([0, *map(len, runs)]).tolist()

        def of_run(at: int, _: Advance) -> Array:
            own = None if image is None else image[starts[at] : starts[at + 1]]
            return self._of_rows(runs[at], size, basis, own)

        return reduce(add, for_each(of_run, range(threads), threads, ignore))

    def _of_rows(self, rows: Rows, size: int, basis: Array, image: Array) -> Array:
        xp, products = self.backend.xp, self.backend.products(self._precise)
        thin, total = products.thin(basis), xp.zeros(basis.shape[::-1])
        moved = None if self._step is None else self._step @ basis
        sums = xp.zeros(basis.shape[1])
        for number, raw in enumerate(self.backend.blocks(rows, size)):
            block = products.operand(raw, self._shift)
            part = products.times(block, thin)
            if moved is not None:
                part += moved
                sums += part.sum(axis=0, dtype=np.float64)
            products.add_transposed(total, block, part)
            if image is not None:
                image[number * size : (number + 1) * size] = part
        return total.T if moved is None else total.T + self._step[:, None] * sums


def orthonormal(xp: Any, columns: Array, known: Array = None) -> Array:
    """An orthonormal basis that keeps the columns' order, and is orthogonal to `known`."""
    basis = columns
    try:
        with np.errstate(all="ignore"):
            for _ in range(2):  # Cholesky QR, twice: ten times faster than Householder's
                if known is not None:
                    basis = basis - known @ (known.T @ basis)
                factor = xp.linalg.cholesky(basis.T @ basis)
                basis = basis @ xp.linalg.inv(factor).T
        # If the second round had little to mend, its result is orthonormal to rounding.
        if float(abs(factor - xp.eye(len(factor))).max()) < 0.1:
            return basis
    except np.linalg.LinAlgError:
        pass
    if known is None:
        return xp.linalg.qr(columns)[0]
    return xp.linalg.qr(xp.concatenate([known, columns], axis=1))[0][:, known.shape[1] :]


def sketch_size(rank: int, oversample: int, width: int) -> int:
    """Rounded up to a multiple of 16: matrix units work on such tiles, filled or not."""
    return min(width, -(-(rank + oversample) // 16) * 16)


def leading(operator: Operator, start: Array, rank: int, steps: int) -> tuple[Array, Array]:
    """The `rank` largest eigenvalues of X'X, each from below, and vectors (width, rank).

    `start` is (width, at least rank). It takes 1 + `steps` passes.
    """
    xp, width = operator.backend.xp, operator.rows.width
    # The first product is not searched: every column of it is as large as the largest component,
    # and its rounding would bury the small ones.
    basis = orthonormal(xp, operator(start.astype(np.float64)))
    product = latest = operator(basis)
    for _ in range(steps - 1):
        room = width - basis.shape[1]
        if room == 0:
            break
        fresh = orthonormal(xp, latest[:, :room], basis)
        latest = operator(fresh)
        basis = xp.concatenate([basis, fresh], axis=1)
        product = xp.concatenate([product, latest], axis=1)
    # Later columns have smaller products, and so smaller errors: the upper triangle is the better.
    values, vectors = xp.linalg.eigh(basis.T @ product, UPLO="U")
    values, vectors = values[::-1][:rank], vectors[:, ::-1][:, :rank]
    return values, orthonormal(xp, product @ vectors)  # one more power step, already paid for
