"""Lay out a new dump. Every shape is fixed here, so HDF5's own structures never change again."""

import errno
import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from rich.filesize import decimal

from wtv.errors import WtvError
from wtv.problems.table import Problems
from wtv.problems.tokens import MARKS, REASONING, Tokens
from wtv.store import schema
from wtv.store.schema import ArraySpec
from wtv.store.tables import put, put_table, strings


@dataclass(frozen=True)
class Layout:
    """The tables and array shapes of a dump, which are known before a model runs."""

    problems: Problems
    tokens: Tokens
    arrays: Sequence[ArraySpec]
    identity: Mapping[str, Any]  # `Identity.parts`; the fingerprint is its hash
    attrs: Mapping[str, Any] = field(default_factory=dict)  # other than str or int: stored as JSON
    vocabulary: Mapping[int, str] = field(default_factory=dict)

    @cached_property
    def offsets(self) -> dict[str, np.ndarray]:
        """By pool, the first row of each problem, and then the number of rows."""
        pools = dict.fromkeys(array.pool for array in self.arrays)
        return {pool: self.tokens.row_offsets(pool) for pool in pools}

    def rows(self, array: ArraySpec) -> int:
        return int(self.offsets[array.pool][-1])

    @property
    def problem_bytes(self) -> np.ndarray:
        """(problems,): the size of each problem's states."""
        return np.sum([a.row_bytes * np.diff(self.offsets[a.pool]) for a in self.arrays], axis=0)

    @property
    def nbytes(self) -> int:
        """The size of the states and their checksums, which is nearly all of the file."""
        return sum(self.rows(a) * a.row_bytes + 4 * len(self.problems) for a in self.arrays)


def create(path: Path, layout: Layout) -> None:
    """Write an empty dump with its space reserved. `path` appears whole or not at all."""
    with drafted(path, layout):
        pass


@contextmanager
def drafted(path: Path, layout: Layout) -> Iterator[Path]:
    """Yield an empty dump under another name. It becomes `path` if the block succeeds.

    The caller holds the lock on `path`, so the draft of a killed run is simply written over.
    """
    draft = path.with_name(path.name + ".draft")
    draft.unlink(missing_ok=True)
    if layout.nbytes > shutil.disk_usage(path.parent).free:
        raise _no_room(path, layout)
    try:
        # With its chunk cache on, h5py crashes after a failed write. The newer file
        # formats mark a file as open, which would outlive a killed run.
        with h5py.File(draft, "w", libver="earliest", locking=False, rdcc_nbytes=0) as file:
            _describe(file, layout)
            _allocate(file, layout)
        _reserve(draft)
        yield draft
        draft.replace(path)
    except (OSError, RuntimeError) as error:
        if is_full_disk(error):
            raise _no_room(path, layout) from error
        raise
    finally:
        draft.unlink(missing_ok=True)


def is_full_disk(error: Exception) -> bool:
    """HDF5 reports some failed writes as a RuntimeError, with the number only in its message."""
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return any(
        getattr(error, "errno", 0) == code or f"errno = {code}," in str(error) for code in codes
    )


def _no_room(path: Path, layout: Layout) -> WtvError:
    return WtvError(
        f"There is no room for {path}: it needs {decimal(layout.nbytes)}, more than the disk's "
        f"free space ({decimal(shutil.disk_usage(path.parent).free)}) or your quota allows. "
        "Make room, or ask for fewer --layers, another --pool or a --limit."
    )


def _versions() -> dict[str, str]:
    found = {}
    for name in ("wtv", "torch", "transformers", "tokenizers", "accelerate", "h5py", "numpy"):
        try:
            found[name] = version(name)
        except PackageNotFoundError:  # wtv run from a checkout without installing it
            continue
    return found


def _describe(file: h5py.File, layout: Layout) -> None:
    identity = json.dumps(layout.identity, sort_keys=True)
    states = [a.path.split("/") for a in layout.arrays if a.path.startswith("states/")]
    attrs = {
        "format": schema.FORMAT,
        "format_version": schema.version_for(layout.offsets),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": _versions(),
        "identity": identity,
        "fingerprint": hashlib.sha256(identity.encode()).hexdigest(),
        "pools": list(dict.fromkeys(pool for _, pool, _ in states)),
        "layers": list(dict.fromkeys(layer for _, _, layer in states)),
        "column_roles": layout.problems.roles,
        "input_name": layout.problems.name,
        **layout.attrs,
    }
    attrs = {k: v if type(v) in (str, int) else json.dumps(v) for k, v in attrs.items()}
    file.attrs.update(attrs, crc32=schema.attribute_checksum(attrs))
    put_table(file.create_group("problems"), layout.problems.table)
    file.create_group("scores")
    tokens = file.create_group("tokens")
    put(tokens, "ids", layout.tokens.ids)
    put(tokens, "offsets", layout.tokens.offsets)
    put(tokens, "role", layout.tokens.role)
    vocabulary = [""] * (max(layout.vocabulary, default=-1) + 1)
    for token, text in layout.vocabulary.items():
        vocabulary[token] = text.replace("\0", "\ufffd")
    put(tokens, "vocabulary", strings(vocabulary))
    if len(reasoning := layout.tokens.marked(REASONING)):
        flags = np.zeros(len(layout.tokens.ids), np.uint8)
        flags[reasoning] = 1
        put(tokens, "reasoning", flags)
    for pool in MARKS.keys() & layout.offsets.keys():
        _put_places(file.create_group(f"places/{pool}"), layout.tokens, MARKS[pool])


def _put_places(group: h5py.Group, tokens: Tokens, mark: int) -> None:
    marked = tokens.marked(mark)
    problems = np.searchsorted(tokens.offsets, marked, side="right") - 1
    put(group, "problem", problems)
    put(group, "position", marked - tokens.offsets[problems])


def _allocate(file: h5py.File, layout: Layout) -> None:
    count = len(layout.problems)
    file.create_dataset("done", data=np.zeros(count, np.uint8))
    for array in layout.arrays:
        file.create_dataset(f"checksums/{array.path}", data=np.zeros(count, "<u4"))
    for array in layout.arrays:
        rows = layout.rows(array)
        plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        if rows:  # of equal size, so that the last chunk wastes next to nothing
            chunks = math.ceil(rows * array.row_bytes / schema.CHUNK_BYTES)
            plist.set_chunk(array.shape(math.ceil(rows / chunks)))
        plist.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        plist.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        group, name = array.path.rsplit("/", 1)
        h5py.h5d.create(
            file.require_group(group).id,
            name.encode(),
            schema.file_type(array.dtype),
            h5py.h5s.create_simple(array.shape(rows)),
            dcpl=plist,
        )


def _reserve(path: Path) -> None:
    """Turn the sparse file's holes into real blocks, where the file system can."""
    with path.open("r+b") as file:
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL):
                raise
        os.fsync(file.fileno())
