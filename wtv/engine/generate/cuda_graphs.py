"""A step as a CUDA graph, which spares the host a thousand launches for every token."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from wtv.engine.memory import out_of_memory
from wtv.engine.tuning.fallback import reason
from wtv.messages import log


def graph_size(rows: int, most_rows: int) -> int:
    """The size of the graph that serves this many rows: a power of two, or a multiple of 64."""
    size = 1 << (rows - 1).bit_length() if rows <= 64 else -(-rows // 64) * 64
    return min(size, most_rows)


class CudaGraphs:
    """Graphs that never run at the same time, and so share one pool of memory."""

    def __init__(self, device: torch.device, checking: bool) -> None:
        """In a self-check a failed capture is an error. A run goes on without that graph."""
        self._checking = checking
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool: Any = None  # that of the first graph

    def capture(self, step: Callable[[], None], rows: int) -> Callable[[], None]:
        """Returns the replay. `step` really runs twice here, so the caller resets its tensors."""
        try:
            return self._capture(step)
        except RuntimeError as error:
            if self._checking or out_of_memory(error):
                raise
            log.warning("Steps of %s rows go on without a CUDA graph: %s.", rows, reason(error))
            return step

    def _capture(self, step: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            step()  # compiles the kernels, and lets hooks move their tensors to the card
            # A failed capture can leave CUDA unusable, so look for its usual cause beforehand.
            with _refusing_to_wait():
                step()
            # A capture cannot use what torch has cached. torch.cuda.graph would free it each time.
            cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            if torch.cuda.mem_get_info()[0] < cached:
                torch.cuda.empty_cache()
            main = torch.cuda.current_stream()
            self._stream.wait_stream(main)
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    step()
                finally:
                    graph.capture_end()
            main.wait_stream(self._stream)
        self._pool = graph.pool()
        return graph.replay


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Raise where the host reads a value from the card, as some routers of experts do."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
