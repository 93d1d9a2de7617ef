"""Ridge regression that chooses its own penalty, for many targets from one eigendecomposition."""

from typing import Any

import numpy as np
from scipy import sparse

from wtv.kernels.backend import CPU, Backend
from wtv.kernels.rows import Array

PENALTIES = 10.0 ** np.arange(-4, 4.1, 0.5)  # times the mean eigenvalue


def ridge_predictions(
    train: Any,
    targets: np.ndarray,
    groups: np.ndarray,
    test: Any,
    backend: Backend = CPU,
    penalties: np.ndarray = PENALTIES,
) -> np.ndarray:
    """Fit `targets` (n, tasks, outputs) from `train` (n, width); predict (m, tasks, outputs).

    The features are dense or sparse. Each task takes the penalty with the least error when each
    of the `groups` (n,) is left out in turn, which has a closed form. The predictions lack the
    intercept: add the targets' mean.
    """
    xp = backend.xp
    basis, values, projected = _spectrum(train, test, backend)
    flat = backend.asarray((targets - targets.mean(axis=0)).reshape(len(targets), -1))
    if not len(values):
        return np.zeros((test.shape[0], *targets.shape[1:]))
    loads = basis.T @ flat
    alphas = backend.asarray(penalties) * values.mean()
    kept = values / (values + alphas[:, None])  # (penalties, rank)
    fits = basis @ (kept.T[:, :, None] * loads[:, None]).reshape(len(values), -1)  # one product
    residuals = flat - fits.reshape(len(flat), len(kept), -1).transpose(1, 0, 2)
    errors = _left_out_errors(backend, basis, kept, residuals, groups)
    best = errors.reshape(len(alphas), *targets.shape[1:]).sum(axis=2).argmin(axis=0)
    chosen = xp.repeat(alphas[best], targets.shape[2])
    predictions = projected @ (loads / (values[:, None] + chosen))
    return backend.to_host(predictions).reshape(-1, *targets.shape[1:])


def _spectrum(train: Any, test: Any, backend: Backend) -> tuple[Array, Array, Array]:
    """Eigenvectors (n, rank) and eigenvalues of the centred Gram matrix, and the test rows'
    products with the training rows in that basis (m, rank). The smaller side is decomposed.
    """
    if sparse.issparse(train) and train.shape[1] > train.shape[0]:
        gram, cross = (backend.asarray((side @ train.T).toarray()) for side in (train, test))
        means = gram.mean(axis=0)
        gram, cross = (k - means - k.mean(axis=1)[:, None] + means.mean() for k in (gram, cross))
        values, basis = _eigen(backend, gram)
        return basis, values, cross @ basis
    train, test = (
        backend.asarray(side.toarray() if sparse.issparse(side) else side, np.float64)
        for side in (train, test)
    )
    train, test = train - train.mean(axis=0), test - train.mean(axis=0)
    if train.shape[1] > train.shape[0]:
        values, basis = _eigen(backend, train @ train.T)
        return basis, values, test @ train.T @ basis
    values, axes = _eigen(backend, train.T @ train)
    return train @ (axes / values**0.5), values, test @ (axes * values**0.5)


def _eigen(backend: Backend, square: Array) -> tuple[Array, Array]:
    values, vectors = backend.xp.linalg.eigh(square)
    real = values > 1e-10 * max(float(values[-1]), 1e-10)
    return values[real], vectors[:, real]


def _left_out_errors(
    backend: Backend, basis: Array, kept: Array, residuals: Array, groups: np.ndarray
) -> Array:
    """(penalties, columns): squared errors on each group of a fit to all the others.

    With H the hat matrix, a group's left-out residuals are (I - H[group, group])⁻¹ times its
    ordinary ones. Groups of one size are solved together.
    """
    xp, n = backend.xp, len(groups)
    _, codes, counts = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(codes, kind="stable")
    errors = xp.zeros((len(kept), residuals.shape[2]))
    for size in np.unique(counts).tolist():
        rows = backend.asarray(order[counts[codes[order]] == size].reshape(-1, size))
        part = basis[rows]  # (groups, size, rank)
        if size == 1:
            free = 1 - 1 / n - kept @ (part[:, 0] ** 2).T
            errors += ((residuals[:, rows[:, 0]] / free[:, :, None]) ** 2).sum(axis=1)
            continue
        for index, share in enumerate(kept):
            hat = (part * share) @ part.transpose(0, 2, 1) + 1 / n
            left_out = xp.linalg.solve(xp.eye(size) - hat, residuals[index][rows])
            errors[index] += (left_out**2).sum(axis=(0, 1))
    return errors
