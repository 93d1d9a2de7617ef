"""Result files: never replaced by accident, never seen half written."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wtv.errors import WtvError
from wtv.io.lock import check_locks

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike, overwrite: bool) -> Path:
    """Refuse an existing result and make its folder. Call it before the work starts."""
    path = Path(path)
    if path.is_dir():
        raise WtvError(f"{path} is a folder. Name a file.")
    if path.exists() and not overwrite:
        raise WtvError(f"{path} exists. Choose another name, or replace it with --overwrite.")
    with naming_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def naming_full_disk(path: PathLike) -> Iterator[None]:
    """The system's error for a full disk names no file. Name it, and the way out."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise WtvError(
            f"There is no room for {path} ({os.strerror(error.errno)}). Make room on its disk, or "
            "write to another one, and run the command again."
        ) from error


@contextmanager
def replacing(path: PathLike, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which becomes `path` if the block succeeds."""
    path = check_writable(path, overwrite)
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        with naming_full_disk(path):
            yield draft
            check_writable(path, overwrite)  # another run may have written it meanwhile
            check_locks()
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
