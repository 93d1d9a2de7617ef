"""One writer a dump, on file systems with locks, with local locks only, and with none."""

import fcntl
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
        self._file = self.path.open("a")
        try:
            if self._is_taken():
                raise WtvError(
                    f"Another run is writing {self.dump}. Wait for it, or choose another --out."
                )
            self.path.write_text(self._owner)
        except BaseException:
            self._file.close()
            raise
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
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

    def _is_ours(self) -> bool:
        return self._read().startswith(self._owner)

    def _is_taken(self) -> bool:
        seen = self._read()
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
            with suppress(OSError), self.path.open("r+") as file:
                file.write(f"{self._owner}{beat}")
