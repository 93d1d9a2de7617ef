"""The constants and checksums of the dump format. docs/format.md is the specification."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from wtv.problems.tokens import MARKS

FORMAT = "wtv-dump"
FORMAT_VERSION = 2
CHUNK_BYTES = 1 << 20

# How a value is held in memory without conversion. NumPy has no bfloat16, so that is its bits.
RAW: dict[str, np.dtype] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype("<u2"),
    "float64": np.dtype("<f8"),
    "uint8": np.dtype("u1"),
}


@dataclass(frozen=True)
class ArraySpec:
    """An array that grows as problems finish: `states/<pool>/<layer>` or `sinks/<layer>`."""

    path: str
    dtype: str
    width: int | None = None  # None: one value a row

    @property
    def pool(self) -> str:
        """The pool whose rows it has. Sinks have one row a token."""
        return "tokens" if self.path.startswith("sinks/") else self.path.split("/")[1]

    @property
    def row_bytes(self) -> int:
        return RAW[self.dtype].itemsize * (self.width or 1)

    def shape(self, rows: int) -> tuple[int, ...]:
        return (rows,) if self.width is None else (rows, self.width)

    @classmethod
    def of(cls, dataset: h5py.Dataset) -> "ArraySpec":
        dtype = "bfloat16" if dataset.id.get_type() == file_type("bfloat16") else dataset.dtype.name
        return cls(dataset.name[1:], dtype, dataset.shape[1] if dataset.ndim == 2 else None)


def version_for(pools: Iterable[str]) -> int:
    """The oldest version that holds these pools. A reader of version 1 knows no marked pool."""
    return 2 if MARKS.keys() & set(pools) else 1


def file_type(dtype: str) -> h5py.h5t.TypeID:
    if dtype != "bfloat16":
        return h5py.h5t.py_create(RAW[dtype])
    # A custom float, which any HDF5 reader converts exactly to float32.
    kind = h5py.h5t.IEEE_F32LE.copy()
    kind.set_fields(15, 7, 8, 0, 7)
    kind.set_precision(16)
    kind.set_size(2)
    kind.set_ebias(127)
    return kind


def to_float32(raw: np.ndarray) -> np.ndarray:
    """Raw rows as float32. uint16 is taken as the bits of bfloat16."""
    if raw.dtype == RAW["bfloat16"]:
        return np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
    return raw.astype(np.float32, copy=False)


def row_checksums(raw: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """CRC-32 of rows `bounds[i]:bounds[i + 1]` of a contiguous array, for each i."""
    edges = bounds.tolist()
    sums = [
        zlib.crc32(raw[a:b].data) if b > a else 0 for a, b in zip(edges, edges[1:], strict=False)
    ]
    return np.array(sums, dtype="<u4")


def checksum(values: np.ndarray) -> int:
    """CRC-32 of a whole array. Strings count as UTF-8, each followed by a zero byte."""
    if values.dtype != object:
        return zlib.crc32(np.ascontiguousarray(values).data)
    crc = 0
    for value in values:
        crc = zlib.crc32((value if isinstance(value, bytes) else value.encode()) + b"\0", crc)
    return crc


def attribute_checksum(attrs: Mapping[str, Any]) -> int:
    """CRC-32 of the root attributes, which are strings and integers."""
    plain = {key: value for key, value in attrs.items() if key != "crc32"}
    return zlib.crc32(json.dumps(plain, sort_keys=True, default=int).encode())


def runs(problems: np.ndarray) -> Iterator[tuple[int, int]]:
    """Index ranges within which `problems` counts up by one."""
    edges = [0, *(np.flatnonzero(np.diff(problems) != 1) + 1).tolist(), len(problems)]
    return zip(edges, edges[1:] if len(problems) else [], strict=False)
