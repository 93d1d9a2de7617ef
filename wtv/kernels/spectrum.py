"""The covariance's eigenvalues, and the effective dimension d(eps) that they give."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from wtv.errors import WtvError
from wtv.kernels import gram
from wtv.kernels.backend import Backend
from wtv.kernels.cost import EIGEN, check_method, sketch_is_cheaper
from wtv.kernels.device import select_backend
from wtv.kernels.moments import Moments, moments, need_two_rows
from wtv.kernels.parallel import Advance, footprint, for_each, ignore, threads_for
from wtv.kernels.products import decode
from wtv.kernels.randomized import OVERSAMPLE, Operator, leading, sketch_size
from wtv.kernels.rows import Array, Rows, as_rows
from wtv.keywords import public
from wtv.messages import log
from wtv.options import Device, SvdMethod

TIE = 1e-12  # a share this near to eps has reached it, so that d(1) is the rank
ALWAYS_EXACT = 16_384  # up to this many rows or columns; the matrix to factor is then 2 GiB
# What is left of the back end's doubt once a share is settled. That holds while the components
# near the share are larger than the rounding, so that only a few of them are in doubt.
SETTLED_DOUBT, MOST_IN_DOUBT = 0.01, 16
FIRST_RANK, GUESSED_RANK, GROWTH_STEPS = 54, 1024, 6


@dataclass(frozen=True)
class Spectrum:
    count: int  # of rows
    shares: np.ndarray  # of the trace, falling: all eigenvalues if exact, else the leading ones
    variance: float  # the covariance's trace
    exact: bool = True  # if not, shares are lower bounds, and dimensions upper bounds
    precise: bool = True  # the products were float64
    dimensions: tuple[int, ...] = ()  # d(eps) for each eps

    @property
    def participation_ratio(self) -> float:
        """The squared trace over the sum of squared eigenvalues. It needs them all."""
        return 1 / float(self.shares @ self.shares) if self.exact and self.variance else np.nan


def check_eps(eps: Sequence[Any]) -> list[float]:
    for value in eps or [None]:
        if not isinstance(value, Real) or not 0 < float(value) <= 1:
            raise WtvError(f"eps is a share above 0 and at most 1, such as 0.8, not {value!r}.")
    return [float(value) for value in eps]


def measure(
    matrices: Sequence[Rows],
    eps: Sequence[float],
    backend: Backend,
    method: str = "auto",
    seed: int = 0,
    advance: Advance = ignore,
) -> list[list[Spectrum]]:
    """For each matrix, the spectrum of all rows; then, if it has sinks, that of the others."""
    targets = np.array(check_eps(eps))
    check_method(method)
    for rows in matrices:
        need_two_rows(rows)

    def spectra_of(rows: Rows, advance: Advance) -> list[Spectrum]:
        if not _sketches(rows, backend, method):
            return _exact(rows, backend, targets, advance)
        parts = _with_and_without_sinks(rows)
        spectra = [_sketched(part, backend, targets.max(), seed) for part in parts]
        advance(len(rows))
        return spectra

    threads = threads_for(len(matrices), max(map(footprint, matrices)), backend)
    found = for_each(spectra_of, matrices, threads, advance)
    return [
        [replace(spectrum, dimensions=each) for spectrum, each in zip(*pair, strict=True)]
        for pair in zip(found, _count(found, targets * (1 - TIE), backend), strict=True)
    ]


def _count(
    found: list[list[Spectrum]], targets: np.ndarray, backend: Backend
) -> list[list[tuple[int, ...]]]:
    """The components that each spectrum needs for each target, in one call to the back end."""
    flat = [spectrum for spectra in found for spectrum in spectra]
    shares = np.zeros((len(flat), max(len(spectrum.shares) for spectrum in flat)))
    for row, spectrum in zip(shares, flat, strict=True):
        row[: len(spectrum.shares)] = spectrum.shares
    wanted = np.array([targets if each.variance else np.zeros_like(targets) for each in flat])
    counts = iter(backend.count_components(shares, wanted).tolist())
    return [[tuple(next(counts)) for _ in spectra] for spectra in found]


def _with_and_without_sinks(rows: Rows) -> list[Rows]:
    return [rows, rows.where(~rows.sinks)] if rows.has_sinks else [rows]


def _sketches(rows: Rows, backend: Backend, method: str) -> bool:
    if method != "auto":
        return method == "randomized"
    large = min(len(rows), rows.width) > ALWAYS_EXACT
    return large and sketch_is_cheaper(rows, backend, 2 * GUESSED_RANK, GROWTH_STEPS)


def _exact(
    rows: Rows, backend: Backend, targets: np.ndarray | None, advance: Advance
) -> list[Spectrum]:
    """Right for these shares. With None, all products are float64."""
    if len(rows) >= rows.width:
        parts = moments(rows, backend, precise=targets is None, advance=advance)
        spectra = [_spectrum(part.scatter, part.count, part.precise, backend) for part in parts]
        if targets is None or parts[0].precise:
            return spectra
        for at, (own, part) in enumerate(zip(_with_and_without_sinks(rows), parts, strict=True)):
            if (settled := _settled(spectra[at], own, part, targets, backend)) is None:
                log.debug("A share of %s is within rounding of eps: again in float64.", rows.name)
                return _exact(rows, backend, None, ignore)
            spectra[at] = settled
        return spectra
    matrices = [gram.load(rows, backend, advance)]
    if rows.has_sinks:
        matrices.append(matrices[0][backend.asarray(np.logical_not(rows.sinks))])
    for matrix in matrices:
        gram.centre(matrix)
    return [_spectrum(matrix @ matrix.T, len(matrix), True, backend) for matrix in matrices]


def _settled(
    spectrum: Spectrum, rows: Rows, found: Moments, targets: np.ndarray, backend: Backend
) -> Spectrum | None:
    """A spectrum whose rounding changes no d(eps). None if that takes all products in float64.

    Where a sum of shares is in doubt, the rows' variance along the leading components is measured
    in float64. Rounding has turned those components a little, which changes the sum only to the
    second order.
    """
    low, high = _bounds(spectrum.shares, targets, backend.doubt)
    if (low == high).all():
        return spectrum
    rank = int(high[low != high].max()) + 1
    saved = len(rows) * (rows.width - 2 * rank)
    if (high - low).max() > MOST_IN_DOUBT or saved < EIGEN / 2 * rows.width**2:
        return None
    vectors = backend.xp.linalg.eigh(found.scatter)[1][:, ::-1][:, :rank]
    head, tail = _shares_along(rows, found.mean, vectors, backend), spectrum.shares[rank:]
    shares = np.r_[head, tail * (1 - head.sum()) / (tail.sum() or 1)]
    low, high = _bounds(shares, targets, SETTLED_DOUBT * backend.doubt)
    return replace(spectrum, shares=shares) if (low == high).all() else None


def _bounds(shares: np.ndarray, targets: np.ndarray, doubt: float) -> np.ndarray:
    """(2, targets): the first and the last component, from 0, that may reach each target."""
    return np.searchsorted(shares.cumsum(), [targets - doubt, targets + doubt])


def _shares_along(rows: Rows, mean: Array, vectors: Array, backend: Backend) -> np.ndarray:
    """The share of the variance along each of `vectors` (width, k), falling, in float64."""
    xp, products = backend.xp, backend.products(precise=True)
    thin, held, whole = products.thin(vectors), xp.zeros(vectors.shape[1]), 0.0
    for raw in backend.blocks(rows, rows.block_rows):
        block = products.operand(raw, mean)
        held += (products.times(block, thin) ** 2).sum(axis=0)
        whole += block.values.ravel() @ block.values.ravel()
    return np.sort(backend.to_host(held / whole))[::-1]


def _spectrum(scatter: Array, count: int, precise: bool, backend: Backend) -> Spectrum:
    values = backend.eigenvalues(scatter, precise)[::-1]
    values = values[: max(count - 1, 1)].clip(min=0)  # the rest are zero but for rounding
    trace = float(values.sum())
    return Spectrum(count, values / (trace or 1.0), trace / max(count - 1, 1), precise=precise)


def _sketched(rows: Rows, backend: Backend, eps: float, seed: int) -> Spectrum:
    """Double the rank until the leading eigenvalues hold the share `eps` of the exact trace."""
    rows, xp = replace(rows, sinks=None), backend.xp
    (survey,) = moments(rows, backend, diagonal=True)
    operator = Operator(rows, backend, survey, centre=True)
    rank, drawn, vectors = FIRST_RANK, 0, xp.zeros((rows.width, 0))
    # Past this rank the steps would span the whole space, which the exact method does faster.
    while survey.trace and 2 * rank <= min(len(rows), rows.width):
        fresh = sketch_size(rank, OVERSAMPLE, rows.width) - vectors.shape[1]
        start = xp.concatenate([vectors, backend.sketch(rows.width, drawn, fresh, seed)], axis=1)
        values, vectors = leading(operator, start, rank, GROWTH_STEPS)
        shares = backend.to_host(values).clip(min=0) / survey.trace
        if shares.sum() >= eps + backend.doubt:
            log.warning("d(eps) of %s comes from a sketch: it is an upper bound.", rows.name)
            return Spectrum(len(rows), shares, survey.trace / (len(rows) - 1), exact=False)
        rank, drawn = 2 * rank, drawn + fresh
    return _exact(rows, backend, None, ignore)[0]


@public
def effective_dimension(
    X: Any, eps: Any = 0.8, *, method: SvdMethod = "auto", seed: int = 0, device: Device = "auto"
) -> Any:
    """The least k for which the k largest eigenvalues of the covariance hold the share `eps`.

    Args:
        X: A NumPy, CuPy or torch matrix, a memory map or `dump.array(layer, pool)`, with one vector
            a row. Constant data gives 0.
        eps: A share of the variance, which gives an int, or a sequence, which gives a list.
        method: randomized uses a sketch and logs a warning, as auto does over 16,384 rows and
            columns.
    """
    single = np.ndim(eps) == 0
    wanted = check_eps(np.atleast_1d(eps).tolist())
    [[spectrum, *_]] = measure([as_rows(X)], wanted, select_backend(device), method, seed)
    return spectrum.dimensions[0] if single else list(spectrum.dimensions)


def influence_of_rows(
    rows: Rows, spectrum: Spectrum, dimensions: Sequence[int], backend: Backend, seed: int = 0
) -> np.ndarray:
    """(rows, dimensions): by about how much each row raises each of these values of d(eps).

    A row raises it if the leading d components hold less of that row than of all rows. The
    components come from a short sketch, which is enough for an interval.
    """
    rank = max(dimensions)
    if rank == 0:
        return np.zeros((len(rows), len(dimensions)))
    rows, xp = replace(rows, sinks=None), backend.xp
    (survey,) = moments(rows, backend, diagonal=True)
    start = backend.sketch(rows.width, 0, sketch_size(rank, OVERSAMPLE, rows.width), seed)
    _, vectors = leading(Operator(rows, backend, survey, centre=True), start, rank, steps=2)
    last = np.array(dimensions) - 1
    held, whole = [], []
    for raw in backend.blocks(rows, rows.block_rows):
        centred = decode(xp, raw) - survey.mean
        held.append(backend.to_host(xp.cumsum((centred @ vectors) ** 2, axis=1))[:, last])
        whole.append(backend.to_host(xp.einsum("ij,ij->i", centred, centred))[:, None])
    inside, total = np.concatenate(held) / survey.trace, np.concatenate(whole) / survey.trace
    return (total * inside.sum(axis=0) - inside) / spectrum.shares[last]
