"""Matrices with known spectra, and the float64 answers for them."""

import numpy as np


def activations(rows, width, seed=0, decay=0.5, dtype=np.float32):
    """Gaussian rows whose variances fall as a power law, along random axes."""
    rng = np.random.default_rng(seed)
    axes = np.linalg.qr(rng.normal(size=(width, width)))[0]
    return ((rng.normal(size=(rows, width)) / np.arange(1, width + 1) ** decay) @ axes).astype(
        dtype
    )


def singular_values(matrix, centre=True):
    matrix = np.asarray(matrix, np.float64)
    return np.linalg.svd(matrix - centre * matrix.mean(axis=0), compute_uv=False)


def true_dimension(matrix, eps):
    variances = singular_values(matrix) ** 2
    return int(np.argmax(np.cumsum(variances) >= eps * variances.sum())) + 1


def to_bfloat16(matrix):
    """The bits, and the float64 values that they stand for."""
    bits = (np.asarray(matrix, np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return bits, from_bfloat16(bits)


def from_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
