"""Mean and covariance in one pass, exact whatever the offset of the data.

Each block is shifted by the mean of the rows before it, so that its float32 products hold
variance, not offset. Blocks are summed in float64, and merged as by Chan, Golub and LeVeque.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from wtv.errors import WtvError
from wtv.kernels.backend import Backend
from wtv.kernels.device import select_backend
from wtv.kernels.parallel import Advance, footprint, for_each, ignore, threads_for
from wtv.kernels.products import Products, decode
from wtv.kernels.rows import Array, Rows, as_rows

BLOCKS_PER_CORE = 2  # fewer do not repay a thread
FLOAT32_VARIANCES = (1e-20, 1e24)  # outside them, products come near underflow or overflow


@dataclass(frozen=True)
class Moments:
    count: int
    mean: Array  # (width,) float64
    scatter: Array  # (width, width) float64: the sum of (x - mean)(x - mean)', or its diagonal
    precise: bool  # the products were float64

    @property
    def trace(self) -> float:
        return float(self.scatter.trace() if self.scatter.ndim == 2 else self.scatter.sum())

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows together."""
        count, step = self.count + other.count, other.mean - self.mean
        scaled = step * (self.count * other.count / count)
        scatter = (scaled[:, None] if self.scatter.ndim == 2 else scaled) * step
        scatter += self.scatter
        scatter += other.scatter
        mean = self.mean + step * (other.count / count)
        return Moments(count, mean, scatter, self.precise and other.precise)


def block_mean(products: Products, raw: Array, skip: np.ndarray | None = None) -> Array:
    """(width,) float64. Summed about one of the rows, so that a constant column's is exact."""
    xp = products.xp
    first, count = (0, len(raw)) if skip is None else (int(skip.argmin()), int((~skip).sum()))
    origin = decode(xp, raw[first : first + 1])[0].astype(products.dtype)
    sums = products.prepare(raw, origin, None if skip is None else xp.asarray(skip)).sums
    return origin + sums / count


class Accumulator:
    """Takes raw blocks one by one. It reads nothing back, so a GPU's queue stays full."""

    def __init__(self, backend: Backend, width: int, precise: bool, diagonal: bool) -> None:
        self.xp, self.precise, self.count = backend.xp, precise, 0
        self._products = backend.products(precise)
        self._total = None if diagonal else self.xp.zeros((width, width))
        self._squares = self.xp.zeros(width)
        self._centre: Array = None
        self._blocks: list[tuple[int, Array, Array]] = []  # rows, shift, sums about the shift

    def add(self, raw: Array, skip: np.ndarray | None = None) -> None:
        """Add the rows of `raw` but those flagged in the host array `skip`."""
        count = len(raw) - (0 if skip is None else int(skip.sum()))
        if count == 0:
            return
        if 2 * self.count < count:  # the rows so far are too few to say where these lie
            self._centre = block_mean(self._products, raw, skip)
        shift = self._centre.astype(self._products.dtype)
        flags = self.xp.asarray(skip) if count < len(raw) else None
        block = self._products.prepare(raw, shift, flags, squares=self._total is None)
        if self._total is not None:
            self._products.add_scatter(self._total, block)
        if block.squares is not None:
            self._squares += block.squares
        self._blocks.append((count, shift, block.sums))
        self.count += count
        self._centre = shift + block.sums / self.count

    def result(self) -> Moments:
        xp = self.xp
        counts, shifts, sums = zip(*self._blocks, strict=True)
        weights = xp.asarray(np.array(counts, np.float64)[:, None])
        origin = shifts[0].astype(np.float64)
        within = xp.stack(sums) / weights  # each block's mean, from its shift
        between = xp.stack(shifts) - origin + within
        mean = (weights * between).sum(axis=0) / self.count
        between -= mean
        both = xp.concatenate([between, within])
        weighted = xp.concatenate([weights, -weights]) * both
        if self._total is None:
            scatter = self._squares + (both * weighted).sum(axis=0)
        else:
            scatter = self._products.finish_scatter(self._total, self._squares)
            scatter += both.T @ weighted
        return Moments(self.count, origin + mean, scatter, self.precise)


def moments(
    rows: Rows,
    backend: Backend,
    *,
    precise: bool = False,
    diagonal: bool = False,
    advance: Advance = ignore,
) -> list[Moments]:
    """The moments of all rows; then, if some but not all are sinks, those of the others."""
    precise = precise or rows.dtype == np.float64
    size = rows.block_rows
    if diagonal:  # only a product repays a block that outgrows the cache
        size = min(size, backend.products(precise).product_rows(rows.width))
    rows = rows if rows.has_sinks else replace(rows, sinks=None)
    threads = threads_for(len(rows) // (BLOCKS_PER_CORE * size), footprint(rows), backend)
    runs = rows.split(threads) if threads > 1 else [rows]
    start = partial(Accumulator, backend, rows.width, precise, diagonal)
    passes = for_each(partial(_one_pass, backend, start, size), runs, threads, advance)
    kinds = [[part for part in kind if part] for kind in zip(*passes, strict=True)]
    with np.errstate(all="ignore"):
        others, *sinks = (reduce(Moments.merge, kind) for kind in kinds if kind)
        found = [others.merge(*sinks), others] if sinks else [others]
        variances = [part.trace / part.count for part in found]
    low, high = FLOAT32_VARIANCES
    if not np.isfinite(variances).all():
        refuse_non_finite(rows, backend, precise)
    elif precise or low < min(variances) <= max(variances) < high:
        return found
    return moments(rows, backend, precise=True, diagonal=diagonal)


@np.errstate(all="ignore")
def _one_pass(
    backend: Backend, start: Callable[[], Accumulator], size: int, rows: Rows, advance: Advance
) -> list[Moments | None]:
    """The moments of the rows that are no sinks and, if sinks are flagged, those of the sinks."""
    xp, kinds = backend.xp, [start() for _ in range(1 if rows.sinks is None else 2)]
    # Sinks are few and huge: they are held back until they fill a block of their own.
    held: list[Array] = []
    for number, raw in enumerate(backend.blocks(rows, size)):
        skip = None if rows.sinks is None else rows.sinks[number * size : (number + 1) * size]
        kinds[0].add(raw, skip)
        if skip is not None:
            held.append(raw[xp.asarray(np.flatnonzero(skip))])
            if sum(map(len, held)) >= size // 2 or (number + 1) * size >= len(rows):
                kinds[1].add(xp.concatenate(held))
                held.clear()
        advance(len(raw))
    return [kind.result() if kind.count else None for kind in kinds]


def refuse_non_finite(rows: Rows, backend: Backend, precise: bool) -> None:
    """Name the row behind a result that is not finite. Returns only if float64 may mend it."""
    xp, size = backend.xp, rows.block_rows
    for number, raw in enumerate(backend.blocks(rows, size)):
        finite = backend.to_host(xp.isfinite(decode(xp, raw)).all(axis=1))
        if not finite.all():
            row = rows.stored[number * size + int(finite.argmin())]
            raise WtvError(f"Row {row} (from 0) of {rows.name} holds NaN or infinity. Remove it.")
    if precise:
        raise WtvError(f"The squares of the values in {rows.name} overflow. Scale them down.")


def need_two_rows(rows: Rows) -> None:
    if len(rows) < 2:
        held = "one row" if len(rows) else "no rows"
        raise WtvError(f"{rows.name} has {held}, and a covariance needs at least two.")


def covariance(
    matrix: Any, device: str | Backend = "auto", precise: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The mean (width,) and the covariance (width, width) of the rows, in float64, over n - 1."""
    rows, backend = as_rows(matrix), select_backend(device)
    need_two_rows(rows)
    found = moments(rows, backend, precise=precise)[0]
    return backend.to_host(found.mean), backend.to_host(found.scatter) / (found.count - 1)
