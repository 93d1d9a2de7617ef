"""Several layers, or several runs of one layer's rows, at once on the CPU: one for each core.

A threaded BLAS spreads only the products. Reading, checksums, the shift and most of an
eigenproblem stay on one core while the others wait. With a matrix a core, nothing waits.
The BLAS's threads also meet many times in each product, so where another job holds one of the
cores, all of them wait for its turn to end.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Lock
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from wtv.kernels.backend import Backend
from wtv.kernels.rows import Rows

Item = TypeVar("Item")
Found = TypeVar("Found")
Advance = Callable[[int], None]

MEMORY = 1 << 30  # for all threads; a larger job is nearly all products, which the BLAS spreads
ENOUGH_THREADS = 8  # these beat one thread of reading, however many cores multiply


def ignore(count: int) -> None:
    """Progress that nobody watches."""


def threads_for(jobs: int, bytes_each: int, backend: Backend, memory: int = MEMORY) -> int:
    """How many of `jobs` to run at once. 1 leaves all cores to the BLAS."""
    most = min(jobs, memory // max(bytes_each, 1))
    if backend.name != "cpu" or most < 2:
        return 1
    cores = min((pool["num_threads"] for pool in _blas().info()), default=1)
    threads = min(cores, most)
    return threads if 2 * threads >= cores or threads >= ENOUGH_THREADS else 1


def footprint(rows: Rows) -> int:
    """Bytes that the spectrum of `rows` takes at most: three blocks and five square matrices."""
    return rows.width * (12 * min(len(rows), rows.block_rows) + 40 * min(len(rows), rows.width))


def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def for_each(
    job: Callable[[Item, Advance], Found], items: Sequence[Item], threads: int, advance: Advance
) -> list[Found]:
    """`job` for each item, in order."""
    if threads == 1:
        return [job(item, advance) for item in items]
    lock, stop = Lock(), Event()

    def step(count: int) -> None:
        if stop.is_set():  # an error elsewhere, or Ctrl-C
            raise InterruptedError
        with lock:
            advance(count)

    with _blas().limit(limits=1), ThreadPoolExecutor(threads) as pool:
        try:
            return list(pool.map(lambda item: job(item, step), items))
        finally:
            stop.set()
