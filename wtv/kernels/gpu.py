"""The GPU's back end: the launches of cuda/*.cu, the cuBLAS calls, and the upload of blocks."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import numpy as np

from wtv.kernels.backend import Backend
from wtv.kernels.products import Block, Products
from wtv.kernels.rows import BFLOAT16, Array, Rows, read_ahead

THREADS = 256  # of every thread block
STRIP_ROWS = 128  # STRIP in prepare.cu
OPTIONS = ("--std=c++17",)
FORMATS = {BFLOAT16: "bfloat16", np.dtype(np.float16): "float16", np.dtype(np.float32): "float32"}
READERS = 4


def source(file: str) -> str:
    return (files("wtv.kernels") / "cuda" / f"{file}.cu").read_text(encoding="utf-8")


def _tiles(count: int, size: int) -> int:
    return -(-count // size)


class CudaBackend(Backend):
    name = "cuda"
    # Leaving out the product of two low parts costs up to 2^-16, and tensor cores round their sums
    # toward zero. Together they gave 1.4e-5 on an H100; this is eight times as much.
    doubt = 2.0**-13
    flops_per_byte_read = 20_000.0

    def __init__(self, cupy: Any) -> None:
        self.xp = cupy
        self._kernels: dict[str, Any] = {}

    def launch(self, file: str, name: str, grid: tuple[int, ...], *args: Any) -> None:
        """Run a kernel on the current stream. An int goes as 64 bits, None as a null pointer."""
        if name not in self._kernels:
            self._kernels[name] = self.xp.RawKernel(source(file), name, options=OPTIONS)
        args = tuple(np.int64(a or 0) if a is None or isinstance(a, int) else a for a in args)
        self._kernels[name](grid, (THREADS,), args)

    def check(self) -> None:
        """Use NVRTC, cuBLAS and cuSOLVER once, and compare the result with the CPU's."""
        xp, products = self.xp, self.products(precise=False)
        block, total = products.prepare(self.sketch(40, 0, 9, seed=0), None), xp.zeros((9, 9))
        products.add_scatter(total, block)
        found = xp.linalg.eigvalsh(products.finish_scatter(total, block.squares))
        plain = Backend().sketch(40, 0, 9, seed=0)
        if not np.allclose(self.to_host(found), np.linalg.eigvalsh(plain.T @ plain), rtol=1e-3):
            raise RuntimeError("a trial on the GPU gave other numbers than on the CPU")

    def to_host(self, array: Array) -> np.ndarray:
        return self.xp.asnumpy(array)

    def products(self, precise: bool) -> Products:
        return GpuFloat64(self.xp, np.float64) if precise else TensorCores(self)

    def eigenvalues(self, symmetric: Array, precise: bool) -> np.ndarray:
        return self.to_host(self.xp.linalg.eigvalsh(symmetric))

    def streams(self, rows: Rows) -> bool:
        return not rows.on_gpu

    def blocks(self, rows: Rows, size: int) -> Iterator[Array]:
        if self.streams(rows):
            return self._uploaded(rows, size)
        # asarray copies only from another GPU.
        return (self.xp.asarray(rows.view(at, at + size)) for at in range(0, len(rows), size))

    def _uploaded(self, rows: Rows, size: int) -> Iterator[Array]:
        """While the GPU works on one block, the next is copied and threads read those after it."""
        cuda = self.xp.cuda
        compute, copy = cuda.get_current_stream(), cuda.Stream(non_blocking=True)
        buffers = [self.xp.empty((min(size, len(rows)), rows.width), rows.dtype) for _ in range(2)]
        free = [compute.record(), compute.record()]  # the pool's memory may still be in use
        readers = min(READERS, os.cpu_count() or 1)
        for number, host in enumerate(read_ahead(rows, size, readers, self._pinned)):
            block = buffers[number % 2][: len(host)]
            copy.wait_event(free[number % 2])
            block.set(host, stream=copy)
            copy.synchronize()  # a reader is about to refill `host`
            yield block
            free[number % 2] = compute.record()

    def _pinned(self, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        memory = self.xp.cuda.alloc_pinned_memory(shape[0] * shape[1] * dtype.itemsize)
        return np.ndarray(shape, dtype, buffer=memory)

    def sketch(self, width: int, first: int, count: int, seed: int) -> Array:
        out = self.xp.empty((width, count), np.float32)
        grid = (_tiles(width * count, THREADS),)
        self.launch("sketch", "sketch", grid, out, width, first, count, np.uint64(seed))
        return out

    def count_components(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        sums, wanted = (self.xp.array(a, np.float64, order="C") for a in (values, targets))
        counts = self.xp.empty(targets.shape, np.int64)
        arguments = (sums, values.shape[1], wanted, targets.shape[1], counts)
        self.launch("threshold", "count_components", (len(values),), *arguments)
        return self.to_host(counts)


@dataclass(frozen=True)
class Matrix:
    """Device memory as cuBLAS is to read it: bfloat16 rows, `stride` values apart."""

    owner: Array  # keeps the memory alive
    rows: int
    columns: int
    stride: int
    offset: int = 0  # in values
    transposed: bool = False

    @property
    def T(self) -> "Matrix":
        return replace(self, rows=self.columns, columns=self.rows, transposed=not self.transposed)

    @property
    def pointer(self) -> int:
        return self.owner.data.ptr + self.offset * BFLOAT16.itemsize


class GpuFloat64(Products):
    def product_rows(self, width: int) -> int:
        return max(512, (1 << 25) // width)


class TensorCores(Products):
    """Products at float32 accuracy from bfloat16 factors, each a high and a low part.

    A block's `values` are its parts. Rows that are bfloat16 already, and need no shift, are their
    own high part: they are read where they lie.
    """

    def __init__(self, backend: CudaBackend) -> None:
        super().__init__(backend.xp, np.float32)
        self._launch = backend.launch

    def split(
        self, raw: Array, shift: Array = None, skip: Array = None, partial: Array = None
    ) -> Matrix:
        """The fused pass. Each row of the result is [high | low]."""
        (rows, width), size = raw.shape, raw.dtype.itemsize
        if raw.strides[1] != size or raw.strides[0] % size:
            raw = self.xp.ascontiguousarray(raw)
        padded = _tiles(width, 8) * 8
        out = self.xp.empty((rows, 2 * padded), BFLOAT16)
        grid = (_tiles(rows, STRIP_ROWS), _tiles(width, THREADS))
        arguments = (raw, rows, width, raw.strides[0] // size, shift, skip, out, padded, partial)
        self._launch("prepare", f"prepare_{FORMATS[raw.dtype]}", grid, *arguments)
        return Matrix(out, rows, 2 * padded, 2 * padded)

    @staticmethod
    def _parts(both: Matrix, width: int) -> list[Matrix]:
        return [replace(both, columns=width, offset=at) for at in (0, both.columns // 2)]

    def operand(self, raw: Array, shift: Array = None) -> Block:
        rows, width = raw.shape
        aligned = raw.flags.c_contiguous and width % 8 == 0 and raw.data.ptr % 16 == 0
        if shift is None and raw.dtype == BFLOAT16 and aligned:
            return Block([Matrix(raw, rows, width, width)])
        return Block(self._parts(self.split(raw, shift), width))

    def prepare(self, raw: Array, shift: Array, skip: Array = None, squares: bool = False) -> Block:
        partial = self.xp.empty((_tiles(len(raw), STRIP_ROWS), 2, raw.shape[1]), np.float64)
        parts = self._parts(self.split(raw, shift, skip, partial), raw.shape[1])
        totals = partial.sum(axis=0)
        return Block(parts, totals[0], totals[1])

    def _product(self, terms: list[tuple[float, Matrix, Matrix]]) -> Array:
        """The sum of scale * a @ b, as float32 rows that are padded to a multiple of 8."""
        cublas, runtime = self.xp.cuda.cublas, self.xp.cuda.runtime
        rows, columns = terms[0][1].rows, terms[0][2].columns
        out = self.xp.empty((rows, _tiles(columns, 8) * 8), np.float32)
        handle = self.xp.cuda.get_cublas_handle()
        cublas.setPointerMode(handle, cublas.CUBLAS_POINTER_MODE_HOST)
        for number, (scale, a, b) in enumerate(terms):
            scalars = np.array([scale, number > 0], np.float32)
            # cuBLAS reads columns first, so it is asked for the transpose, b' a'.
            cublas.gemmEx(
                *(handle, int(b.transposed), int(a.transposed), columns, rows, a.columns),
                scalars.ctypes.data,
                *(b.pointer, runtime.CUDA_R_16BF, b.stride),
                *(a.pointer, runtime.CUDA_R_16BF, a.stride),
                scalars.ctypes.data + scalars.itemsize,
                *(out.data.ptr, runtime.CUDA_R_32F, out.shape[1]),
                *(cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT),
            )
        return out

    def accumulate(self, total: Array, partial: Array, layers: int) -> None:
        """Add each of the `layers` stacked in the float32 `partial` to the float64 `total`."""
        rows, width = total.shape
        grid = (_tiles(rows, 4), _tiles(width, THREADS))
        layout = (partial.shape[1], layers, partial.size // layers)
        self._launch("accumulate", "accumulate", grid, total, rows, width, partial, *layout)

    def add_scatter(self, total: Array, block: Block) -> None:
        # H'H + H'L + L'H is the symmetric part of H'H + 2 H'L: two products, not three.
        high, low = block.values
        self.accumulate(total, self._product([(2.0, high.T, low), (1.0, high.T, high)]), 1)

    def finish_scatter(self, total: Array, squares: Array) -> Array:
        # Tensor cores round sums toward zero, and L'L was left out. Both shrink the diagonal,
        # which the fused pass knows exactly. Scaling to it keeps the correlations as they are.
        diagonal = total.diagonal()
        scale = self.xp.sqrt(squares / self.xp.where(diagonal > 0, diagonal, 1.0))
        return (total + total.T) * (0.5 * scale[:, None] * scale)

    def product_rows(self, width: int) -> int:
        return max(512, min(1 << 15, (1 << 27) // width))

    def thin(self, matrix: Array) -> tuple[Matrix, int]:
        return self.split(super().thin(matrix)), matrix.shape[1]

    def times(self, block: Block, thin: tuple[Matrix, int]) -> Array:
        both, count = thin
        out = self._product([(1.0, part, both) for part in reversed(block.values)])
        return out[:, :count] + out[:, both.columns // 2 :][:, :count]

    def add_transposed(self, total: Array, block: Block, image: Array) -> None:
        both = self.split(image).T
        self.accumulate(total, self._product([(1.0, both, p) for p in reversed(block.values)]), 2)
