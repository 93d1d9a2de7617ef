"""Where arrays live and how blocks reach them. Algorithms are written once, over a `Backend`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from wtv.kernels.products import Products
from wtv.kernels.rows import Array, Rows, read_ahead

LARGE_EIGENPROBLEM = 3000  # from this side on, float32 saves more than SciPy's import costs


class Backend:
    """The CPU. `gpu.CudaBackend` overrides what differs on a GPU."""

    name = "cpu"
    xp: Any = np
    doubt = 5e-6  # a share of the variance from float32 products may be off by this much
    flops_per_byte_read = 100.0  # roughly; it only weighs one method against the other

    def asarray(self, array: Any, dtype: Any = None) -> Array:
        """An array on this device."""
        return self.xp.asarray(array, dtype=dtype)

    def to_host(self, array: Array) -> np.ndarray:
        return array

    def products(self, precise: bool) -> Products:
        """Block arithmetic for one job: in float64 if `precise`, else at float32 accuracy."""
        return Products(self.xp, np.float64 if precise else np.float32)

    def eigenvalues(self, symmetric: Array, precise: bool) -> np.ndarray:
        """Rising, in float64. Unless `precise`, their running sums are only right to `doubt`."""
        if precise or len(symmetric) < LARGE_EIGENPROBLEM:
            return np.linalg.eigvalsh(symmetric)
        from scipy.linalg import eigvalsh  # NumPy computes in float64 whatever it is given

        single = symmetric.astype(np.float32).T
        values = eigvalsh(single, overwrite_a=True, check_finite=False, driver="evd")
        return values.astype(np.float64)

    def streams(self, rows: Rows) -> bool:
        """Whether each pass over `rows` must fetch them again."""
        return rows.in_file or rows.on_gpu

    def blocks(self, rows: Rows, size: int) -> Iterator[Array]:
        """Raw blocks of `size` rows on this device, each valid until the next is asked for."""
        if self.streams(rows):
            return read_ahead(rows, size, readers=1)
        return (rows.view(start, start + size) for start in range(0, len(rows), size))

    def sketch(self, width: int, first: int, count: int, seed: int) -> Array:
        """Columns `first:first + count` of a random matrix: float32 (width, count) in (-1, 1).

        An entry is SplitMix64's output for the counter column * width + row. It is an odd
        multiple of 2^-24, so that cuda/sketch.cu gives the same bits.
        """
        columns = np.arange(first, first + count, dtype=np.uint64)
        counter = columns * np.uint64(width) + np.arange(width, dtype=np.uint64)[:, None]
        state = _mix(np.array([seed], np.uint64)) + (counter + 1) * np.uint64(0x9E3779B97F4A7C15)
        odd = 2 * (_mix(state) >> 40).astype(np.int32) + 1 - (1 << 24)
        return odd.astype(np.float32) * np.float32(2.0**-24)

    def count_components(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """For each target, how many leading values it takes to reach it; width + 1 if all fail.

        `values` is (spectra, width), not negative; `targets` and the result are (spectra, n).
        """
        sums = np.cumsum(values, axis=1)
        short = np.array([np.searchsorted(*pair) for pair in zip(sums, targets, strict=True)])
        return short + (targets > 0)


def _mix(state: np.ndarray) -> np.ndarray:
    state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> 31)


CPU = Backend()
