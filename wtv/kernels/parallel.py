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

MEMORY_PER_CORE = 512 << 20  # a larger job is nearly all products, which the BLAS spreads well


def ignore(count: int) -> None:
    """Progress that nobody watches."""


def cores_for(matrices: Sequence[Rows], backend: Backend) -> int:
    """Among how many threads to share these matrices: the BLAS's own number, or else 1."""
    # At most three blocks and five square matrices are alive in a thread.
    needs = [
        r.width * (12 * min(len(r), r.block_rows) + 40 * min(len(r), r.width)) for r in matrices
    ]
    if backend.name != "cpu" or max(needs) > MEMORY_PER_CORE:
        return 1
    return min((pool["num_threads"] for pool in _blas().info()), default=1)


def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def for_each(
    job: Callable[[Rows, Advance], R], matrices: Sequence[Rows], backend: Backend, advance: Advance
) -> list[R]:
    """`job` for each matrix, in order."""
    cores = cores_for(matrices, backend) if len(matrices) > 1 else 1
    if not 1 < cores <= 2 * len(matrices):
        return [job(rows, advance) for rows in matrices]
    with _blas().limit(limits=1):
        return _in_threads(job, matrices, cores, advance)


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
