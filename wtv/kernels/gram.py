"""With fewer rows than columns, the rows' Gram matrix has the covariance's eigenvalues.

The rows then take less memory than the covariance would, so they are held whole. All is float64:
in a Gram matrix one large column touches every entry, and float32 would lose the others.
"""

import numpy as np

from wtv.kernels.backend import Backend
from wtv.kernels.moments import refuse_non_finite
from wtv.kernels.parallel import Advance, ignore
from wtv.kernels.products import decode
from wtv.kernels.rows import Array, Rows


def load(rows: Rows, backend: Backend, advance: Advance = ignore) -> Array:
    """All rows on the device, as float64 (rows, width)."""
    xp, size = backend.xp, rows.block_rows
    matrix = xp.empty((len(rows), rows.width))
    for number, raw in enumerate(backend.blocks(rows, size)):
        matrix[number * size : (number + 1) * size] = decode(xp, raw)
        advance(len(raw))
    with np.errstate(all="ignore"):
        if not np.isfinite(float(matrix.ravel() @ matrix.ravel())):
            refuse_non_finite(rows, backend, precise=True)
    return matrix


def centre(matrix: Array) -> Array:
    """Subtract the mean row in place, and return it. Constant columns become exactly zero."""
    origin = matrix[0].copy()
    matrix -= origin
    mean = matrix.mean(axis=0)
    matrix -= mean
    return origin + mean
