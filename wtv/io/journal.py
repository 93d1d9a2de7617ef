"""A JSONL file that grows a row at a time, and that a kill at any moment leaves readable."""

import json
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

from wtv.errors import WtvError
from wtv.io.files import naming_full_disk, replacing
from wtv.io.lock import check_locks

Row = dict[str, Any]

_KEYED_START = b'{"key": "' + b"0" * 64 + b'"'  # with any hexadecimal digits


class Journal:
    """It holds no row in memory: a row is found again by its offset. The caller holds the lock.

    The file is first changed when a row arrives. So a run that is refused, or that stops on a
    bad key, destroys nothing. That first row replaces all that `read` has not yielded.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._size = self._size_on_disk()  # as this run last saw it
        self._sound = 0  # bytes up to the end of the last whole row
        self._ends_line = True
        self._lock = threading.Lock()

    def read(self) -> Iterator[tuple[int, Row]]:
        """Each stored row's offset, and the row. A run that resumes reads them all first."""
        if not self._size:
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    rows = [json.loads(line)] if line.strip() else []
                except ValueError:
                    # A crash of the machine can leave zeros in place of the last row.
                    if not line.endswith(b"\n") and line[:1] in (b"{", b"\0"):
                        return
                    rows = [None]
                if not all(isinstance(row, dict) for row in rows):
                    raise WtvError(
                        f"{self.path}, line {number}: not a JSON record. Remove the line to "
                        "resume, or choose another --out."
                    )
                yield from ((self._sound, row) for row in rows)
                self._sound += len(line)
                self._ends_line = line.endswith(b"\n")

    def at(self, offsets: Iterable[int]) -> Iterator[Row]:
        with self.path.open("rb") as file:
            for offset in offsets:
                file.seek(offset)
                yield json.loads(file.readline())

    def extend(self, rows: Iterable[Row]) -> list[int]:
        """Append rows, and return their offsets once they are on disk. Any thread may call it."""
        lines = list(map(_line, rows))
        if not lines:
            return []
        with self._lock, naming_full_disk(self.path):
            self._require_sole_writer()
            gap = b"" if self._ends_line else b"\n"
            try:
                with self.path.open("ab") as file:
                    if self._size != self._sound:
                        file.truncate(self._sound)
                    file.write(gap + b"".join(lines))
                    file.flush()
                    os.fsync(file.fileno())
            finally:
                self._size = self._size_on_disk()
            *offsets, self._sound = accumulate(map(len, lines), initial=self._sound + len(gap))
            self._ends_line = True
        return offsets

    def rewrite(self, rows: Iterable[Row]) -> list[int]:
        """Replace the file in one step. Returns the rows' offsets."""
        with self._lock:
            with replacing(self.path.resolve(), overwrite=True) as draft, draft.open("wb") as file:
                *offsets, size = accumulate((file.write(_line(row)) for row in rows), initial=0)
                file.flush()
                os.fsync(file.fileno())
                self._require_sole_writer()
            self._size, self._sound, self._ends_line = size, size, True
        return offsets

    def _require_sole_writer(self) -> None:
        check_locks()
        if self._size_on_disk() != self._size:
            raise WtvError(
                f"Something else has changed {self.path} during this run, so this one stops."
            )

    def _size_on_disk(self) -> int:
        try:
            with self.path.open("rb") as file:  # on NFS, only opening it asks the server
                return os.fstat(file.fileno()).st_size
        except FileNotFoundError:
            return 0


class KeyedJournal:
    """Results that took time or money, each under a key from `Identity.key`.

    Without a `path` they are only held in memory. The caller holds the lock.
    """

    def __init__(self, path: Path | None) -> None:
        self.results: dict[str, Any] = {}
        self._journal = Journal(path) if path else None
        if path and self._journal:
            _require_keyed(path, _begins_as_keyed(path))
            for _, row in self._journal.read():
                _require_keyed(path, row.keys() == {"key", "result"})
                self.results[row["key"]] = row["result"]

    def put_all(self, results: Mapping[str, Any]) -> None:
        """Return once the results are on disk. Any thread may call it."""
        # They are held as a resumed run will read them.
        plain = json.loads(json.dumps(results, default=lambda array: array.tolist()))
        if self._journal:
            self._journal.extend({"key": key, "result": result} for key, result in plain.items())
        self.results.update(plain)

    def discard(self) -> None:
        self.results = {}
        if self._journal:
            check_locks()
            self._journal.path.unlink(missing_ok=True)
            self._journal = Journal(self._journal.path)


def _begins_as_keyed(path: Path) -> bool:
    """A kill may have left any part of the first row, and a crash of the machine zeros."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_KEYED_START)).rstrip(b"\0")
    except FileNotFoundError:
        return True
    return _KEYED_START.startswith(start[:9] + re.sub(rb"[0-9a-f]", b"0", start[9:]))


def _require_keyed(path: Path, is_keyed: bool) -> None:
    if not is_keyed:
        raise WtvError(
            f"wtv keeps its unfinished work in {path}, and did not write the file of that name. "
            "Move it, or choose another --out."
        )


def _line(row: Row) -> bytes:
    # ASCII, since Omni-MATH's scripts open files in the system's own encoding.
    return json.dumps(row, default=str).encode() + b"\n"
