"""A JSONL file that grows a row at a time, and that a kill at any moment leaves readable."""

import json
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from wtv.errors import WtvError
from wtv.io.files import replacing
from wtv.io.identity import Identity


class Journal:
    """`rows` holds what the file had and what was added. The caller holds the file's lock.

    The file is first changed when a row arrives. So a run that is refused, or that stops on a
    bad key, destroys nothing, even with `overwrite`.
    """

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path = path
        self.rows: list[dict[str, Any]] = []
        self._sound = 0  # bytes up to the end of the last whole row
        self._ends_line = True
        self._lock = threading.Lock()
        if path.exists() and not overwrite:
            self._read()

    def _read(self) -> None:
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
                self.rows += rows
                self._sound += len(line)
                self._ends_line = line.endswith(b"\n")

    def append(self, row: dict[str, Any]) -> None:
        """Return once the row is on disk. Any thread may call it."""
        self.extend([row])

    def extend(self, rows: Iterable[dict[str, Any]]) -> None:
        """Append several rows, and wait for the disk only once."""
        rows = list(rows)
        if not rows:
            return
        lines = b"".join(map(_line, rows))
        with self._lock, self.path.open("ab") as file:
            if not self._ends_line:
                lines = b"\n" + lines
            file.truncate(self._sound)
            file.write(lines)
            file.flush()
            os.fsync(file.fileno())
            self._sound += len(lines)
            self._ends_line = True
            self.rows += rows

    def rewrite(self, rows: Iterable[dict[str, Any]]) -> None:
        """Replace the file in one step."""
        with self._lock:
            self.rows = list(rows)
            with replacing(self.path.resolve(), overwrite=True) as draft, draft.open("wb") as file:
                file.writelines(map(_line, self.rows))
                file.flush()
                os.fsync(file.fileno())
            self._sound, self._ends_line = self.path.stat().st_size, True


class KeyedJournal:
    """Results that took time or money, each kept under its item and the identity of its run.

    An item is anything that JSON can hold. Results of other runs stay in the file, unseen.
    """

    def __init__(self, path: Path, identity: Identity) -> None:
        self.path = path
        self._identity = identity
        self._journal = Journal(path)
        self._results = {row.get("key"): row.get("result") for row in self._journal.rows}

    def get(self, item: Any) -> Any:
        """The latest result for the item, or None."""
        return self._results.get(self._identity.key(item))

    def put(self, item: Any, result: Any) -> None:
        """Return once the result is on disk. Any thread may call it."""
        self.put_all([(item, result)])

    def put_all(self, results: Iterable[tuple[Any, Any]]) -> None:
        """Store several items with their results, and wait for the disk only once."""
        keyed = {self._identity.key(item): result for item, result in results}
        self._journal.extend({"key": key, "result": result} for key, result in keyed.items())
        self._results.update(keyed)


def _line(row: dict[str, Any]) -> bytes:
    # ASCII, since Omni-MATH's scripts open files in the system's own encoding.
    return json.dumps(row, default=str).encode() + b"\n"
