"""One writer a result, on file systems with locks, with local locks only, and with none."""

import fcntl
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path

from wtv.errors import WtvError

BEAT_SECONDS = 0.5
WATCHED_BEATS = 8

_held: set["Lock"] = set()
os.register_at_fork(after_in_child=_held.clear)


def check_locks() -> None:
    """Refuse to go on if this process has lost a lock. Whatever changes a result calls it first."""
    for lock in list(_held):
        lock.check()


class Lock:
    """`<dump>.lock` under flock, holding "<host> <owner> <beat>" with a beat that counts up.

    flock answers for this host at once. Across hosts it may be absent, or outlive a dead
    node, so there the beat decides: a file that stands still belongs to nobody.
    """

    def __init__(self, dump: Path) -> None:
        self.dump = dump
        self.path = dump.with_name(dump.name + ".lock")
        self._host = socket.gethostname() + " "
        self._owner = f"{self._host}{uuid.uuid4().hex} "
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> "Lock":
        self._file = os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0)
        try:
            if self._is_taken():
                raise WtvError(
                    f"Another run is writing {self.dump}. Wait for it, or choose another --out."
                )
            self.path.touch()  # a run that has just ended may have removed it
            self._write(self._owner)
        except BaseException:
            self._file.close()
            raise
        _held.add(self)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        _held.discard(self)
        self._stop.set()
        self._thread.join()
        if self._is_ours():
            self.path.unlink(missing_ok=True)
        self._file.close()

    def check(self) -> None:
        """Refuse to go on if this run stood still for so long that another took over."""
        if not self._is_ours():
            raise WtvError(f"Another run has taken over {self.dump}, so this one stops.")

    def _read(self) -> str:
        try:
            return self.path.read_text()
        except FileNotFoundError:
            return ""
        except PermissionError:  # SMB lets only the descriptor that holds a lock at its file
            return os.pread(self._file.fileno(), 4096, 0).decode()

    def _write(self, text: str) -> None:
        """Through a new descriptor where it can: NFS shows a change once that is closed."""
        try:
            with self.path.open("r+") as file:
                file.write(text)
                file.truncate()
        except PermissionError:
            self._file.truncate(os.pwrite(self._file.fileno(), text.encode(), 0))

    def _is_ours(self) -> bool:
        return self._read().startswith(self._owner)

    def _is_taken(self) -> bool:
        try:
            seen = self._read()
        except PermissionError:  # another run holds it, on SMB
            return True
        local = not seen or seen.startswith(self._host)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if local:
                return False
        except BlockingIOError:
            if local:
                return True
        except OSError:  # this file system has no locks
            if not seen:
                return False
        for _ in range(WATCHED_BEATS):
            time.sleep(BEAT_SECONDS)
            if self._read() != seen:
                return True
        return False

    def _beat(self) -> None:
        for beat in count():
            if self._stop.wait(BEAT_SECONDS) or not self._is_ours():
                return
            with suppress(OSError):
                self._write(f"{self._owner}{beat}")
