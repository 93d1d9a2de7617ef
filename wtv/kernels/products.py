"""The steps on one block of rows, in plain array operations.

This is the CPU's arithmetic, and the float64 arithmetic of both devices. `gpu.TensorCores` has
the same methods. An instance serves one job: it reuses one buffer for every block.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from wtv.kernels.rows import BFLOAT16, Array


@dataclass(frozen=True)
class Block:
    """Decoded and shifted rows, in the form that their products need."""

    values: Any
    sums: Array = None  # (width,) float64
    squares: Array = None  # (width,) float64


def decode(xp: Any, raw: Array, out: Array = None) -> Array:
    """Stored values as floats. `out` is float32 room for bfloat16, the only type that needs it."""
    if raw.dtype != BFLOAT16:
        return raw
    bits = None if out is None else out.view(np.uint32)
    return xp.left_shift(raw, 16, dtype=np.uint32, out=bits).view(np.float32)


class Products:
    def __init__(self, xp: Any, dtype: type[np.floating]) -> None:
        self.xp, self.dtype = xp, np.dtype(dtype)
        self._buffer: Array = None

    def operand(self, raw: Array, shift: Array = None) -> Block:
        """`raw - shift`, or `raw` itself, ready for products."""
        if shift is None and raw.dtype == self.dtype:
            return Block(raw)
        if self._buffer is None or len(self._buffer) < len(raw):
            self._buffer = self.xp.empty(raw.shape, self.dtype)
        out = self._buffer[: len(raw)]
        values = decode(self.xp, raw, out if self.dtype == np.float32 else None)
        self.xp.subtract(values, 0 if shift is None else shift, out=out, dtype=self.dtype)
        return Block(out)

    def prepare(self, raw: Array, shift: Array, skip: Array = None, squares: bool = False) -> Block:
        """`operand` with the rows flagged in `skip` set to zero, and its column sums."""
        xp, values = self.xp, self.operand(raw, shift).values
        if skip is not None:
            values[skip] = 0
        sums = (xp.ones(len(values), self.dtype) @ values).astype(np.float64)
        summed = xp.einsum("ij,ij->j", values, values).astype(np.float64) if squares else None
        return Block(values, sums, summed)

    def add_scatter(self, total: Array, block: Block) -> None:
        """Add B'B to the float64 matrix `total`, in a form that `finish_scatter` completes."""
        total += block.values.T @ block.values

    def finish_scatter(self, total: Array, squares: Array) -> Array:
        return total

    def product_rows(self, width: int) -> int:
        """Rows of a block for `times` and `add_transposed`: the second finds it in the cache."""
        return max(512, (1 << 21) // width)

    def thin(self, matrix: Array) -> Any:
        """A (width, k) matrix, ready for `times`."""
        return self.xp.ascontiguousarray(matrix, self.dtype)

    def times(self, block: Block, thin: Any) -> Array:
        """B Q, (rows, k)."""
        return block.values @ thin

    def add_transposed(self, total: Array, block: Block, image: Array) -> None:
        """Add Y'B to the float64 matrix `total`, (k, width), for the `image` Y, (rows, k)."""
        total += image.T @ block.values
