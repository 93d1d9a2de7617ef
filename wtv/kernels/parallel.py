"""Several matrices at once on the CPU, one for each core.

A threaded BLAS spreads only the products. Reading, checksums, the shift and most of an
eigenproblem stay on one core while the others wait. With a matrix a core, nothing waits.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Lock
from typing import TypeVar

from wtv.kernels.backend import Backend
from wtv.kernels.moments import Advance, block_rows
from wtv.kernels.rows import Rows

R = TypeVar("R")

MEMORY_PER_CORE = 512 << 20  # a larger job is nearly all products, which the BLAS spreads well


def footprint(rows: Rows) -> int:
    """Bytes that the exact method needs at most: three blocks, and five square matrices."""
    return rows.width * (12 * min(len(rows), block_rows(rows)) + 40 * min(len(rows), rows.width))


def for_each(
    job: Callable[[Rows, Advance], R], matrices: Sequence[Rows], backend: Backend, advance: Advance
) -> list[R]:
    """`job` for each matrix, in order."""
    if backend.name == "cpu" and len(matrices) > 1:
        from threadpoolctl import ThreadpoolController

        blas = ThreadpoolController().select(user_api="blas")
        cores = min((library["num_threads"] for library in blas.info()), default=1)
        if 1 < cores <= 2 * len(matrices) and max(map(footprint, matrices)) <= MEMORY_PER_CORE:
            with blas.limit(limits=1):
                return _in_threads(job, matrices, cores, advance)
    return [job(rows, advance) for rows in matrices]


def _in_threads(
    job: Callable[[Rows, Advance], R], matrices: Sequence[Rows], threads: int, advance: Advance
) -> list[R]:
    lock, stop = Lock(), Event()

    def step(count: int) -> None:
        if stop.is_set():  # an error elsewhere, or Ctrl-C
            raise InterruptedError
        with lock:
            advance(count)

    with ThreadPoolExecutor(threads) as pool:
        try:
            return list(pool.map(lambda rows: job(rows, step), matrices))
        finally:
            stop.set()
