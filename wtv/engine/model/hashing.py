"""The checksums of a file of weights. A large file is read again only once it has changed."""

import json
import os
import threading
import time
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import constants

from wtv.background import map_in_threads
from wtv.io.identity import digest

HASHED_PIECE = 32 << 20
THREADS = 8
LEAST_RECORDED_BYTES = 200_000_000
SETTLED_SECONDS = 5  # a file's times are coarse, so a newer one could change without a trace


def file_sums(path: Path) -> list[int]:
    """The CRC-32 of each piece. It keeps up with a fast disk, where SHA-256 would add minutes."""
    with path.open("rb") as file:  # a network file system refreshes the status on opening
        status = os.fstat(file.fileno())
    # Every write sets st_ctime, and no program can set it back.
    key = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    record = Path(constants.HF_ASSETS_CACHE, "wtv", "sums", digest([str(path.resolve()), key]))
    with suppress(OSError, ValueError):
        return json.loads(record.read_bytes())
    is_settled = time.time() - status.st_ctime >= SETTLED_SECONDS
    starts = range(0, status.st_size, HASHED_PIECE)
    sums = map_in_threads(partial(_crc, threading.local(), path), list(starts), THREADS)
    if is_settled and status.st_size >= LEAST_RECORDED_BYTES:
        with suppress(OSError):  # a read-only home costs only time
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps(sums), encoding="utf-8")
    return sums


def _crc(thread: threading.local, path: Path, start: int) -> int:
    """Each thread keeps one buffer, since fresh memory costs more than the hash."""
    if not hasattr(thread, "buffer"):
        thread.buffer = np.empty(HASHED_PIECE, np.uint8)
    # In two large steps, since each step waits for the interpreter while another thread imports.
    with path.open("rb") as file:
        file.seek(start)
        return zlib.crc32(thread.buffer[: file.readinto(thread.buffer)])
