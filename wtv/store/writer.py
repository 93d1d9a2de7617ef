"""Fill a dump that `create` laid out: rows first, then a sync, then the done flags.

Rows go to their byte offsets by `os.pwrite`. HDF5 never has the file open for writing, so
no kill can leave its structures half changed.
"""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from wtv.errors import WtvError
from wtv.store import schema
from wtv.store.reader import Dump
from wtv.store.schema import ArraySpec

COMMIT_SECONDS = 1.0

# Problems, and by path the raw rows of each array for them, in that order.
Rows = tuple[np.ndarray, Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class _Place:
    spec: ArraySpec
    chunk_rows: int
    chunks: np.ndarray  # the byte offset of each chunk
    checksums: int  # the byte offset of the first problem's checksum


def _locate(file: h5py.File, spec: ArraySpec) -> _Place:
    dataset = file[spec.path]
    rows = dataset.chunks[0]
    chunks = np.empty(-(-len(dataset) // rows), np.int64)

    def note(chunk: h5py.h5d.StoreInfo) -> None:
        chunks[chunk.chunk_offset[0] // rows] = chunk.byte_offset

    dataset.id.chunk_iter(note)
    return _Place(spec, rows, chunks, file[f"checksums/{spec.path}"].id.get_offset())


class Writer:
    """`guard` is called before anything is written, and raises if the file is no longer ours."""

    def __init__(self, path: Path, guard: Callable[[], None] = lambda: None) -> None:
        self.path, self._guard = path, guard
        with Dump(path, partial=True) as dump:
            self.done = dump.done
            self._offsets = dump.offsets
            self._flags = dump.file["done"].id.get_offset()
            self._places = [_locate(dump.file, array.spec) for array in dump.arrays()]
        self._written: list[np.ndarray] = []
        self._fd = os.open(path, os.O_WRONLY)

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.commit()
        finally:
            os.close(self._fd)

    def write(self, problems: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
        self._guard()
        spans = list(schema.runs(problems))
        with self._disk_errors():
            for place in self._places:
                spec, raw = place.spec, np.ascontiguousarray(arrays[place.spec.path])
                starts = spec.bounds(self._offsets, problems)
                bounds = np.r_[0, np.cumsum(spec.bounds(self._offsets, problems + 1) - starts)]
                if raw.shape != spec.shape(bounds[-1]) or raw.dtype != schema.RAW[spec.dtype]:
                    raise RuntimeError(f"{raw.dtype}{raw.shape} does not fit {spec}")
                sums = schema.row_checksums(raw, bounds)
                for a, b in spans:
                    self._write_rows(place, int(starts[a]), raw[bounds[a] : bounds[b]])
                    self._pwrite(sums[a:b], place.checksums + 4 * int(problems[a]))
        self._written.append(problems)

    def commit(self) -> None:
        """Mark what has been written as done, once it is on the disk."""
        if not self._written:
            return
        problems, self._written = np.sort(np.concatenate(self._written)), []
        self._guard()
        with self._disk_errors():
            os.fsync(self._fd)
            for a, b in schema.runs(problems):
                self._pwrite(np.ones(b - a, np.uint8), self._flags + int(problems[a]))
            os.fsync(self._fd)
        self.done[problems] = True

    def _write_rows(self, place: _Place, row: int, raw: np.ndarray) -> None:
        while len(raw):
            chunk, within = divmod(row, place.chunk_rows)
            part, raw = raw[: place.chunk_rows - within], raw[place.chunk_rows - within :]
            self._pwrite(part, int(place.chunks[chunk]) + within * place.spec.row_bytes)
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
                "Mend the cause, then run the same command to resume."
            ) from error


@contextmanager
def in_background(
    writer: Writer, on_written: Callable[[np.ndarray], None], depth: int = 2
) -> Iterator[Callable[[Callable[[], Rows]], None]]:
    """Yield a function that hands a batch to a writer thread, and blocks past `depth` batches.

    A batch is a function that returns its rows, so the wait for a device's copy happens in
    that thread too. The thread's error is raised by the next call, or at the end.
    """
    waiting: queue.Queue[Callable[[], Rows] | None] = queue.Queue(depth)
    errors: list[Exception] = []

    def work() -> None:
        committed = time.monotonic()
        while True:
            with suppress(queue.Empty):
                batch = waiting.get(timeout=COMMIT_SECONDS / 4)
                if batch is None:
                    return
                attempt(store, batch)
                del batch  # its buffers are free for the next one
            if time.monotonic() - committed > COMMIT_SECONDS:
                attempt(writer.commit)
                committed = time.monotonic()

    def store(batch: Callable[[], Rows]) -> None:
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

    def submit(batch: Callable[[], Rows]) -> None:
        if errors:
            raise errors[0]
        waiting.put(batch)

    thread = threading.Thread(target=work, name="wtv-writer", daemon=True)
    thread.start()
    try:
        yield submit
    finally:
        waiting.put(None)
        thread.join()
    if errors:
        raise errors[0]
