"""Several layers, or several runs of one layer's rows, at once on the CPU: one for each core.

A threaded BLAS spreads only the products. Reading, checksums, the shift and most of an
eigenproblem stay on one core while the others wait. With a matrix a core, nothing waits.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Lock
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from wtv.kernels.backend import Backend
from wtv.kernels.rows import Rows

R = TypeVar("R")
Advance = Callable[[int], None]

MEMORY = 1 << 30  # for all threads; a larger job is nearly all products, which the BLAS spreads
ENOUGH_THREADS = 8  # these beat one thread of reading, however many cores multiply


def ignore(count: int) -> None:
    """Progress that nobody watches."""


def threads_for(jobs: int, largest: Rows, backend: Backend) -> int:
    """How many of `jobs` to run at once. 1 leaves all cores to the BLAS."""
    most = min(jobs, MEMORY // _footprint(largest))
    if backend.name != "cpu" or most < 2:
        return 1
    cores = min((pool["num_threads"] for pool in _blas().info()), default=1)
    threads = min(cores, most)
    return threads if 2 * threads >= cores or threads >= ENOUGH_THREADS else 1


def _footprint(rows: Rows) -> int:
    """Bytes that a thread holds at most: three blocks and five square matrices."""
    return rows.width * (12 * min(len(rows), rows.block_rows) + 40 * min(len(rows), rows.width))


def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def for_each(
    job: Callable[[Rows, Advance], R], matrices: Sequence[Rows], backend: Backend, advance: Advance
) -> list[R]:
    """`job` for each matrix, in order."""
    threads = threads_for(len(matrices), max(matrices, key=_footprint), backend)
    if threads == 1:
        return [job(rows, advance) for rows in matrices]
    with _blas().limit(limits=1):
        return _in_threads(job, matrices, threads, advance)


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
