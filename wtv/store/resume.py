"""Start a dump or take up an unfinished one, and merge the shards of other workers into it."""

import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wtv.errors import WtvError
from wtv.messages import log
from wtv.problems.table import Problems
from wtv.store.create import Layout, create
from wtv.store.reader import Dump
from wtv.store.whole import blocks_of
from wtv.store.writer import Writer


def earlier_attributes(path: Path) -> dict:
    """The attributes of the dump that a run would resume, or none if there is none."""
    if not path.exists():
        return {}
    try:
        with Dump(path, partial=True) as dump:
            return dump.attrs
    except WtvError as error:
        raise WtvError(f"{error}\nChoose another --out, or replace it with --overwrite.") from error


def shard_folder(path: Path) -> Path:
    return path.with_name(path.name + ".shards")


def create_shard(path: Path, layout: Layout, problems: np.ndarray) -> Path:
    """A dump of its own for some of the problems. Its one column holds their positions."""
    shard = shard_folder(path) / f"{uuid.uuid4().hex}.h5"
    shard.parent.mkdir(exist_ok=True)
    positions = Problems(pd.DataFrame({"position": problems}), {})
    create(
        shard,
        replace(layout, problems=positions, tokens=layout.tokens.take(problems), vocabulary={}),
    )
    return shard


def merge_shards(
    writer: Writer, identity: Mapping[str, Any], shards: Iterable[Path] | None = None
) -> None:
    """Copy finished rows, checked, from these shards or from all that an earlier run left.

    A shard is deleted once its rows are on disk in the dump. What a bad one held stays undone.
    """
    folder = shard_folder(writer.path)
    for path in sorted(folder.glob("*.h5")) if shards is None else shards:
        for problems, rows in _finished_rows(path, identity, writer.done):
            writer.write(problems, rows)
        writer.commit()
        path.unlink(missing_ok=True)
    discard_shards(writer.path)


def _finished_rows(path: Path, identity: Mapping[str, Any], done: np.ndarray) -> Iterable:
    try:
        with Dump(path, partial=True) as shard:
            if shard.attrs["identity"] != identity:
                raise WtvError("it comes from another run")
            positions, arrays = shard.problems["position"].to_numpy(), shard.arrays()
            wanted = np.flatnonzero(shard.done & ~done[positions])
            for block in blocks_of(wanted, sum(array.nbytes for array in arrays)):
                yield positions[block], {array.spec.path: array.take(block) for array in arrays}
    except WtvError as error:
        log.warning("Cannot use the shard %s: %s", path.name, str(error).split(". ")[0])


def discard_shards(path: Path) -> None:
    folder = shard_folder(path)
    for shard in [*folder.glob("*.h5"), *folder.glob("*.h5.draft")]:
        shard.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
