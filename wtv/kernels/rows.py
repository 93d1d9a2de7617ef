"""A matrix as blocks of rows, wherever it lies: in an array, on a GPU or in a file.

Blocks come as stored. Inside this package the type uint16 always means the bits of bfloat16.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wtv.errors import WtvError, require_cupy

Array = Any  # of NumPy or of CuPy

BFLOAT16 = np.dtype(np.uint16)
FLOATS = (np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64))
BLOCK_ROWS = 8192
BLOCK_VALUES = 1 << 26
LONGEST_GAP = 256  # more unwanted rows than this in a run are skipped, not read


@dataclass(frozen=True)
class Rows:
    """Rows of `source`: an array, or a file's array with `shape` and `read(start, stop, out)`."""

    source: Any
    dtype: np.dtype
    name: str = "X"  # for messages
    index: np.ndarray | None = None  # the rows in use, rising; None is all
    sinks: Array = None  # (len(self),) bool, on the host: rows to measure with and without

    def __len__(self) -> int:
        return self.source.shape[0] if self.index is None else len(self.index)

    @property
    def width(self) -> int:
        return self.source.shape[1]

    @property
    def stored(self) -> np.ndarray:
        """(len(self),): where each row lies in the source."""
        return np.arange(len(self)) if self.index is None else self.index

    @property
    def on_gpu(self) -> bool:
        return hasattr(self.source, "__cuda_array_interface__")

    @property
    def in_file(self) -> bool:
        return hasattr(self.source, "read")

    @property
    def has_sinks(self) -> bool:
        """Some rows are sinks, and some are not."""
        return self.sinks is not None and bool(self.sinks.any() and not self.sinks.all())

    @property
    def block_rows(self) -> int:
        return max(1, min(BLOCK_ROWS, BLOCK_VALUES // self.width))

    def split(self, count: int) -> list["Rows"]:
        """`count` runs of rows, of about one length."""
        indices = np.array_split(self.stored, count)
        flags = [None] * count if self.sinks is None else np.array_split(self.sinks, count)
        return [replace(self, index=i, sinks=f) for i, f in zip(indices, flags, strict=True)]

    def _locate(self, start: int, stop: int) -> Any:
        """Where rows `start:stop` lie in the source: a slice if they are adjacent."""
        if self.index is None:
            return slice(start, min(stop, len(self)))
        index = self.index[start:stop]
        adjacent = index[-1] - index[0] == len(index) - 1
        return slice(int(index[0]), int(index[-1]) + 1) if adjacent else index

    def where(self, keep: np.ndarray) -> "Rows":
        """The rows whose flag in `keep`, (len(self),) bool, is set."""
        if keep.all():
            return self
        sinks = None if self.sinks is None else self.sinks[keep]
        return replace(self, index=self.stored[keep], sinks=sinks)

    def view(self, start: int, stop: int) -> Array:
        """Rows of an array, on its own device. They are copied only to select or convert."""
        return self.source[self._locate(start, stop)].astype(self.dtype, copy=False)

    def read(self, start: int, stop: int, out: np.ndarray) -> np.ndarray:
        """Copy rows `start:stop` into the first rows of the host array `out`, and return those."""
        stop = min(stop, len(self))
        out = out[: stop - start]
        if not self.in_file:
            out[:] = self.view(start, stop).get() if self.on_gpu else self.view(start, stop)
        elif isinstance(place := self._locate(start, stop), slice):
            self.source.read(place.start, place.stop, out)
        else:
            self._gather(place, out)
        return out

    def _gather(self, wanted: np.ndarray, out: np.ndarray) -> None:
        # Spans of a few megabytes stay in the cache between the read and the selection.
        span = max(1, (4 << 20) // out[0].nbytes)
        cuts = (np.diff(wanted) > LONGEST_GAP) | (np.diff(wanted // span) > 0)
        edges = [0, *(np.flatnonzero(cuts) + 1).tolist(), len(wanted)]
        buffer = np.empty((span, self.width), self.dtype)
        for a, b in zip(edges, edges[1:], strict=False):
            first, end = int(wanted[a]), int(wanted[b - 1]) + 1
            if end - first == b - a:
                self.source.read(first, end, out[a:b])
            else:
                self.source.read(first, end, buffer[: end - first])
                np.take(buffer, wanted[a:b] - first, axis=0, out=out[a:b], mode="clip")


def as_rows(matrix: Any, name: str = "X") -> Rows:
    """Wrap, without a copy, a NumPy, CuPy or torch array, a memory map or a dump's array."""
    if isinstance(matrix, Rows):
        return matrix
    dtype = None
    if "torch" in sys.modules and isinstance(matrix, sys.modules["torch"].Tensor):
        matrix, dtype = _from_torch(matrix.detach())
    elif hasattr(matrix, "raw_dtype"):
        dtype = matrix.raw_dtype
    elif hasattr(matrix, "__cuda_array_interface__"):
        import cupy

        matrix = cupy.asarray(matrix)
    elif np.ma.is_masked(matrix):
        raise WtvError(f"{name} has masked entries. Fill them, or leave their rows out.")
    else:
        matrix = np.asarray(matrix)
    if dtype is None and matrix.dtype.name == "bfloat16":  # the type of ml_dtypes, as in JAX
        matrix, dtype = matrix.view(BFLOAT16), BFLOAT16
    check_shape(matrix.shape, name)
    return Rows(matrix, float_type(matrix.dtype, name) if dtype is None else dtype, name)


def check_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) != 2 or 0 in shape:
        raise WtvError(f"{name} has the shape {shape}. Give a matrix with one vector a row.")


def float_type(dtype: np.dtype, name: str) -> np.dtype:
    """The floating type that holds values of `dtype`."""
    if dtype.kind not in "fiub":
        raise WtvError(f"{name} holds values of type {dtype}. Give real numbers.")
    native = dtype.newbyteorder("=")
    return native if native in FLOATS else FLOATS[1 if dtype.itemsize <= 2 else 2]


def _from_torch(tensor: Any) -> tuple[Array, np.dtype | None]:
    torch = sys.modules["torch"]
    bits = tensor.dtype == torch.bfloat16
    tensor = tensor.view(torch.int16) if bits else tensor
    if tensor.is_cuda:
        with torch.cuda.device(tensor.device):  # DLPack hands over on the current device only
            array = require_cupy().from_dlpack(tensor)
    else:
        array = tensor.cpu().numpy()
    return (array.view(BFLOAT16), BFLOAT16) if bits else (array, None)


def read_ahead(
    rows: Rows, size: int, readers: int, empty: Callable[..., np.ndarray] = np.empty
) -> Iterator[np.ndarray]:
    """Host blocks of `size` rows, read by threads. A block is valid until the next is asked for."""
    starts = range(0, len(rows), size)
    shape = (min(size, len(rows)), rows.width)
    buffers = [empty(shape, rows.dtype) for _ in range(min(readers + 1, len(starts)))]
    pending: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(readers) as pool:
        for number, start in enumerate(starts):
            if len(pending) == len(buffers):
                yield pending.popleft().result()
            buffer = buffers[number % len(buffers)]
            pending.append(pool.submit(rows.read, start, start + size, buffer))
        while pending:
            yield pending.popleft().result()


def slices(first: int, end: int, size: int) -> list[slice]:
    """The rows from `first` up to `end`, in parts of at most `size`."""
    return [slice(start, min(start + size, end)) for start in range(first, end, size)]
