"""Truncated SVD and PCA, by the exact moments or by a random sketch."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Annotated, Any

import numpy as np

from wtv.errors import WtvError
from wtv.kernels import gram
from wtv.kernels.backend import Backend
from wtv.kernels.cost import check_method, sketch_is_cheaper
from wtv.kernels.device import select_backend
from wtv.kernels.moments import Moments, moments, need_two_rows
from wtv.kernels.randomized import OVERSAMPLE, STEPS, Operator, leading, orthonormal, sketch_size
from wtv.kernels.rows import Array, Rows, as_rows
from wtv.keywords import public
from wtv.options import Device, Range, SvdMethod

RESOLVED = 1e-4  # of its columns' variance: float32 products give a smaller eigenvalue few digits
NEGLIGIBLE = 1e-6  # of the largest singular value


@dataclass(frozen=True)
class Decomposition:
    """X - mean is near (U * S) @ Vt. The largest entry of each row of Vt is positive."""

    U: Array  # (rows, k), orthonormal columns
    S: Array  # (k,), falling
    Vt: Array  # (k, width), orthonormal rows
    mean: Array  # (width,) float64; zeros if the rows were not centred
    trace: float  # the sum of all squared singular values, not only of these
    residual: float  # the largest |X'u - s v| / s: X has a singular value within this share of s
    method: str  # "exact" or "randomized"

    @property
    def scores(self) -> Array:
        """(rows, k): each row's coordinates along the components."""
        return self.U * self.S

    @property
    def variances(self) -> Array:
        return self.S.astype(np.float64) ** 2 / (len(self.U) - 1)

    @property
    def shares(self) -> Array:
        """(k,): each component's share of the variance. Zeros for constant data."""
        return self.S.astype(np.float64) ** 2 / (self.trace or 1.0)


def decompose(
    matrix: Any,
    k: int,
    *,
    centre: bool,
    method: str = "auto",
    oversample: int = OVERSAMPLE,
    steps: int = STEPS,
    seed: int = 0,
    device: str | Backend = "auto",
) -> Decomposition:
    """The k leading singular triplets. Arrays are NumPy's, or CuPy's if `matrix` is on the GPU."""
    rows, backend = replace(as_rows(matrix), sinks=None), select_backend(device)
    if centre:
        need_two_rows(rows)
    _check_integer("k", k, 1, min(len(rows), rows.width), f" for {len(rows):,} x {rows.width:,}")
    _check_integer("oversample", oversample, 0, 100_000)
    _check_integer("steps", steps, 1, 100)
    _check_integer("seed", seed, 0, 2**64 - 1)
    size = sketch_size(int(k), int(oversample), rows.width)
    if check_method(method) == "auto":
        method = "randomized" if sketch_is_cheaper(rows, backend, size, steps) else "exact"
    if method == "exact":
        find = _by_gram if len(rows) < rows.width else _by_covariance
        survey, vectors = find(rows, backend, k, centre)
        operator = Operator(rows, backend, survey, centre)
    else:
        (survey,) = moments(rows, backend, diagonal=True)
        operator = Operator(rows, backend, survey, centre)
        vectors = leading(operator, backend.sketch(rows.width, 0, size, seed), k, steps)[1]
    *factors, residual = _triplets(operator, vectors)
    offset = 0.0 if centre else survey.count * float(survey.mean @ survey.mean)
    origin = survey.mean if centre else backend.xp.zeros(rows.width)
    dtype = np.float64 if rows.dtype == np.float64 else np.float32
    arrays = [*(factor.astype(dtype, copy=False) for factor in factors), origin]
    U, S, Vt, mean = arrays if rows.on_gpu else map(backend.to_host, arrays)
    return Decomposition(U, S, Vt, mean, survey.trace + offset, residual, method)


def _check_integer(name: str, value: Any, low: int, high: int, where: str = "") -> None:
    if not isinstance(value, Integral) or not low <= int(value) <= high:
        raise WtvError(f"{name} must be an integer from {low} to {high:,}{where}, not {value!r}.")


def _by_covariance(rows: Rows, backend: Backend, k: int, centre: bool) -> tuple[Moments, Array]:
    for precise in (False, True):
        (found,) = moments(rows, backend, precise=precise)
        offset = 0.0 if centre else (found.count * found.mean)[:, None] * found.mean
        values, vectors = backend.xp.linalg.eigh(found.scatter + offset)
        values, vectors = values[::-1][:k], vectors[:, ::-1][:, :k]
        if found.precise or (values > RESOLVED * (found.scatter.diagonal() @ vectors**2)).all():
            break
    return found, vectors


def _by_gram(rows: Rows, backend: Backend, k: int, centre: bool) -> tuple[Moments, Array]:
    matrix = gram.load(rows, backend)
    mean = gram.centre(matrix)
    survey = Moments(len(rows), mean, (matrix * matrix).sum(axis=0), precise=True)
    if not centre:
        matrix += mean
    left = backend.xp.linalg.eigh(matrix @ matrix.T)[1][:, ::-1][:, :k]
    return survey, orthonormal(backend.xp, matrix.T @ left)


def _triplets(operator: Operator, vectors: Array) -> tuple[Array, Array, Array, float]:
    """U, S, Vt and the residual, from one pass: the best that the span of `vectors` holds."""
    xp = operator.backend.xp
    image = xp.empty((len(operator.rows), vectors.shape[1]), operator.products.dtype)
    product = operator(vectors, image)
    U, S, turn = _thin_svd(xp, image)
    vectors, product = vectors @ turn, product @ turn
    sound = S[0] * NEGLIGIBLE < S
    errors = xp.linalg.norm(product - vectors * S**2, axis=0)[sound] / S[sound] ** 2
    # The one place that fixes a component's sign, for `wtv pca`, every map and the report.
    signs = xp.sign(vectors[abs(vectors).argmax(axis=0), xp.arange(len(S))])
    U *= signs.astype(U.dtype)
    Vt = xp.ascontiguousarray((vectors * signs).T)
    return U, S, Vt, float(errors.max()) if len(errors) else 0.0


def _thin_svd(xp: Any, image: Array) -> tuple[Array, Array, Array]:
    """U, S and V of a tall matrix whose columns are nearly orthogonal. U takes its place."""
    parts = [image[start : start + (1 << 16)] for start in range(0, len(image), 1 << 16)]
    inner = sum(wide.T @ wide for wide in (part.astype(np.float64) for part in parts))
    values, turn = xp.linalg.eigh(inner)
    if not values[0] > 1e-9 * values[-1]:  # the Gram matrix has lost the smallest
        U, S, Vt = xp.linalg.svd(image.astype(np.float64), full_matrices=False)
        return U, S, Vt.T
    S, turn = xp.sqrt(values[::-1]), turn[:, ::-1]
    for part in parts:
        part[:] = part @ (turn / S)
    return image, S, turn


def pca(matrix: Any, k: int, **options: Any) -> Decomposition:
    """The k leading principal components. The options are those of `decompose`."""
    return decompose(matrix, k, centre=True, **options)


@public
def randomized_svd(
    X: Any,
    k: int,
    *,
    method: SvdMethod = "auto",
    oversample: int = OVERSAMPLE,
    steps: int = STEPS,
    seed: Annotated[int, Range(0)] = 0,
    device: Device = "auto",
    return_residual: bool = False,
) -> tuple[Any, ...]:
    """Return U (rows, k), S (k,) and Vt (k, width) of X as given, not centred.

    Args:
        X: A NumPy, CuPy or torch matrix, a memory map or `dump.array(layer, pool)`.
        k: The number of singular values.
        method: auto is that of Halko, Martinsson and Tropp (2011), unless the exact one costs less.
        oversample: The columns of the sketch beyond k.
        steps: The power iterations.
        return_residual: Also return the largest |X'u - s v| / s.
    """
    found = decompose(
        X,
        k,
        centre=False,
        method=method,
        oversample=oversample,
        steps=steps,
        seed=seed,
        device=device,
    )
    factors = (found.U, found.S, found.Vt)
    return (*factors, found.residual) if return_residual else factors
