"""Fill a dump that `create` laid out: rows first, then a sync, then the done flags.

Rows go to their byte offsets by `os.pwrite`. HDF5 never has the file open for writing, so
no kill can leave its structures half changed.
"""

import math
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from wtv.background import in_thread
from wtv.errors import WtvError
from wtv.store import schema
from wtv.store.reader import Dump
from wtv.store.schema import ArraySpec

COMMIT_SECONDS = 1.0
# Checksums and copies into the page cache leave the interpreter free, so large batches use threads.
THREADS = 6
THREADED_BYTES = 16 << 20

# Problems, and by path the raw rows of each array for them, in that order.
Finished = tuple[np.ndarray, Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class _Extent:
    spec: ArraySpec
    offsets: np.ndarray  # the first row of each problem
    chunk_rows: int
    chunks: np.ndarray  # the byte offset of each chunk
    checksums: int  # the byte offset of the first problem's checksum


def _locate(dump: Dump, spec: ArraySpec) -> _Extent:
    dataset = dump.file[spec.path]
    rows = dataset.chunks[0]
    chunks = np.empty(math.ceil(len(dataset) / rows), np.int64)

    def note(chunk: h5py.h5d.StoreInfo) -> None:
        chunks[chunk.chunk_offset[0] // rows] = chunk.byte_offset

    dataset.id.chunk_iter(note)
    checksums = dump.file[f"checksums/{spec.path}"].id.get_offset()
    return _Extent(spec, dump.row_offsets(spec.pool), rows, chunks, checksums)


class Writer:
    """`guard` is called before anything is written, and raises if the file is no longer ours.

    One thread may commit while another writes.
    """

    def __init__(self, path: Path, guard: Callable[[], None] = lambda: None) -> None:
        self.path, self._guard = path, guard
        with Dump(path, partial=True) as dump:
            self.done = dump.done
            self._flags = dump.file["done"].id.get_offset()
            self._extents = [_locate(dump, array.spec) for array in dump.arrays() if array.nbytes]
        self._written: deque[np.ndarray] = deque()
        self._fd = os.open(path, os.O_WRONLY)
        self._threads = ThreadPoolExecutor(THREADS, "wtv-writer")

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._threads.shutdown()
            self.commit()
        finally:
            os.close(self._fd)

    def write(self, problems: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
        self._guard()
        spans = list(schema.runs(problems))

        def write_array(extent: _Extent) -> None:
            self._write_array(extent, problems, spans, arrays[extent.spec.path])

        is_large = sum(values.nbytes for values in arrays.values()) >= THREADED_BYTES
        each = self._threads.map if is_large else map
        with self._disk_errors():
            list(each(write_array, self._extents))
        self._written.append(problems)

    def commit(self) -> None:
        """Mark what has been written as done, once it is on the disk."""
        written = [self._written.popleft() for _ in range(len(self._written))]
        if not written:
            return
        problems = np.sort(np.concatenate(written))
        self._guard()
        with self._disk_errors():
            os.fsync(self._fd)
            for a, b in schema.runs(problems):
                self._pwrite(np.ones(b - a, np.uint8), self._flags + int(problems[a]))
            os.fsync(self._fd)
        self.done[problems] = True

    def _write_array(
        self, extent: _Extent, problems: np.ndarray, spans: list[tuple[int, int]], raw: np.ndarray
    ) -> None:
        spec, raw = extent.spec, np.ascontiguousarray(raw)
        starts = extent.offsets[problems]
        bounds = np.r_[0, np.cumsum(extent.offsets[problems + 1] - starts)]
        if raw.shape != spec.shape(bounds[-1]) or raw.dtype != schema.RAW[spec.dtype]:
            raise RuntimeError(f"{raw.dtype}{raw.shape} does not fit {spec}")
        sums = schema.row_checksums(raw, bounds)
        for a, b in spans:
            self._write_rows(extent, int(starts[a]), raw[bounds[a] : bounds[b]])
            self._pwrite(sums[a:b], extent.checksums + 4 * int(problems[a]))

    def _write_rows(self, extent: _Extent, row: int, raw: np.ndarray) -> None:
        while len(raw):
            chunk, within = divmod(row, extent.chunk_rows)
            part, raw = raw[: extent.chunk_rows - within], raw[extent.chunk_rows - within :]
            self._pwrite(part, int(extent.chunks[chunk]) + within * extent.spec.row_bytes)
            row += len(part)

    def _pwrite(self, values: np.ndarray, offset: int) -> None:
        data = values.data.cast("B")
        while data:
            written = os.pwrite(self._fd, data, offset)
            data, offset = data[written:], offset + written

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WtvError(
                f"Writing {self.path} failed: {error.strerror}. Finished problems are safe. "
                "Mend the cause, then run the command again, without --overwrite, to resume."
            ) from error


@contextmanager
def in_background(
    writer: Writer, on_written: Callable[[np.ndarray], None], depth: int = 2
) -> Iterator[Callable[[Callable[[], Finished]], None]]:
    """Yield a function that hands a batch to a writer thread, and blocks past `depth` batches.

    A batch is a function that returns its rows, so the wait for a device's copy happens in
    that thread too. The thread's error is raised by the next call, or at the end.
    """
    waiting: queue.Queue[Callable[[], Finished] | None] = queue.Queue(depth)
    errors: list[Exception] = []
    finished = threading.Event()

    def write_batches() -> None:
        while batch := waiting.get():
            attempt(store, batch)
            del batch  # its buffers are free for the next one
        finished.set()

    def commit_often() -> None:
        # Apart from the writing, which would otherwise stand still while the disk catches up.
        while not finished.wait(COMMIT_SECONDS):
            attempt(writer.commit)

    def store(batch: Callable[[], Finished]) -> None:
        problems, arrays = batch()
        writer.write(problems, arrays)
        on_written(problems)

    def attempt(step: Callable[..., None], *arguments: object) -> None:
        # After an error the queue is still drained, so that the producer never blocks.
        try:
            if not errors:
                step(*arguments)
        except Exception as error:
            errors.append(error)

    def submit(batch: Callable[[], Finished]) -> None:
        if errors:
            raise errors[0]
        waiting.put(batch)

    threads = [in_thread(write_batches), in_thread(commit_often)]
    try:
        yield submit
    finally:
        waiting.put(None)
        wait(threads)
    if errors:
        raise errors[0]
