"""The folder of `--out`, in which a command replaces or deletes only what wtv has written."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from wtv.errors import WtvError, listing
from wtv.io.files import PathLike
from wtv.io.guard import require_distinct
from wtv.io.written import save_record, written_in


class OutputFolder:
    """A folder in which a command may write the files `names`.

    It is refused, whatever --overwrite says, if one of those is a file of the user's or one of
    the command's `inputs`. A subfolder is an `OutputFolder` of its own.
    """

    def __init__(self, out: PathLike, names: Iterable[str], inputs: Sequence[Any] = ()) -> None:
        self.path, self.names = Path(out), tuple(names)
        if self.path.exists() and not self.path.is_dir():
            raise WtvError(f"{self.path} is a file. --out names a folder.")
        for name in self.names:
            require_distinct(self / name, inputs, "--out")
        self._checked_record(self.names)
        self.path.mkdir(parents=True, exist_ok=True)

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @contextmanager
    def writing(self, *names: str) -> Iterator[None]:
        """Record the files that the block writes under these names, by default under all.

        The names are recorded first, so a killed run leaves no file unrecorded. The caller holds
        the folder's lock.
        """
        names = names or self.names
        record = self._checked_record(names)
        edited = self._edited(names, record)
        save_record(self.path, record | {name: None for name in names if name not in edited})
        try:
            yield
        finally:
            record = written_in(self.path)
            for name in names:
                if not (self / name).exists():
                    record.pop(name, None)
                elif (size := (self / name).stat().st_size) != edited.get(name):
                    record[name] = size
            save_record(self.path, record)

    def remove(self, names: Sequence[str], overwrite: bool = False) -> None:
        """Delete results that are out of date. One that the user has edited needs `overwrite`."""
        record = self._checked_record(names)
        if not overwrite and (edited := self._edited(names, record)):
            raise WtvError(
                f"{self.path} holds {listing(edited)}, which has changed since wtv wrote it, and "
                "is now to be made again. Move it elsewhere, and run the command again."
            )
        for name in names:
            (self / name).unlink(missing_ok=True)

    def _checked_record(self, names: Iterable[str]) -> dict[str, int | None]:
        present = [name for name in names if os.path.lexists(self / name)]
        record = written_in(self.path)
        if others := [name for name in present if name not in record]:
            raise WtvError(
                f"{self.path} holds {listing(others)}, which this command did not write and will "
                "not replace. Move that elsewhere, or choose another --out."
            )
        return record

    def _edited(self, names: Iterable[str], record: dict[str, int | None]) -> dict[str, int]:
        """The present sizes of the files that are not as wtv left them."""
        sizes = {name: (self / name).stat().st_size for name in names if (self / name).exists()}
        return {name: size for name, size in sizes.items() if record[name] not in (None, size)}
