"""Training files as streams of rows, in pieces that are read independently.

`wtv.io.formats` loads a table whole, and refuses a bad row. Training data is too large for both.
"""

import csv
import io
import json
import lzma
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from glob import glob
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from wtv.errors import WtvError, listing
from wtv.io.files import PathLike
from wtv.io.hub import dataset_files, is_dataset
from wtv.io.raw import MAX_ROW_CHARACTERS

CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}
TEXT, TABLES = (".txt", ".md", ".tex"), (".parquet", ".arrow")
FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *TEXT, *TABLES)
PIECE_BYTES, MOST_PIECES = 16 * 2**20, 256  # of one file
BATCH_ROWS = 256
# What a file that is cut short or corrupt raises.
BROKEN = (
    OSError,
    EOFError,
    ValueError,
    RecursionError,
    csv.Error,
    lzma.LZMAError,
    pa.ArrowException,
)

_DECODER = json.JSONDecoder(strict=False)
_BETWEEN_ROWS = re.compile(
    r'(?:\s*\{\s*"(?:data|instances|examples|rows|train)"\s*:\s*\[)?[\s\[\],}\ufeff]*'
)


class Piece(NamedTuple):
    """Whole rows of one file: a range of its bytes, or of a Parquet file's row groups."""

    path: str
    version: str  # the file's size and time, so that a changed file is searched again
    format: str  # the suffix that fits its content
    start: int = 0
    stop: int | None = None


class Row(NamedTuple):
    number: int  # in its piece, from 0. A line that is too long comes as several rows.
    value: Any  # parsed, or None for a blank line, or the error of a damaged row
    raw: bytes = b""
    before: bytes = b""  # what stands between it and the last row. With `raw`, that is the file.


def training_files(sources: Sequence[PathLike]) -> list[Path]:
    """The files that some files, folders, patterns and hub data sets stand for, each once."""
    found: list[Path] = []
    for source in map(os.path.expanduser, sources):
        path = Path(source)
        if path.is_dir():
            inside = (each for each in sorted(path.rglob("*")) if _suffix(each) in FORMATS)
            own = [each for each in inside if "/." not in f"/{each.relative_to(path)}"]
        elif path.exists():
            own = [path]
        elif _suffix(path) not in FORMATS and is_dataset(source):
            own = dataset_files(source)
        else:
            own = sorted(map(Path, glob(source, recursive=True)))
        if not (own := list(filter(Path.is_file, own))):
            raise WtvError(f"{source} {'holds no data' if path.exists() else 'does not exist'}.")
        found += own
    if unknown := [path for path in found if _suffix(path) not in FORMATS]:
        raise WtvError(
            f"Cannot tell the format of {unknown[0]}. End its name in {listing(FORMATS)}. "
            f"A text file's name may go on with {listing(CODECS)}."
        )
    return list({os.path.abspath(path): path for path in found}.values())


def short_names(files: Sequence[PathLike]) -> list[str]:
    """Each file's path below the folder that all of them share."""
    root = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in files] or ["."])
    return [os.path.relpath(path, root) for path in files]


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in CODECS else path).suffix.lower()


def pieces_of(path: Path) -> list[Piece]:
    status = path.stat()
    whole = Piece(str(path), f"{status.st_size} {status.st_mtime_ns}", _suffix(path))
    size = max(PIECE_BYTES, status.st_size // MOST_PIECES)
    try:
        if whole.format == ".parquet":
            groups = pq.read_metadata(path).num_row_groups
            starts = range(0, groups, max(groups * size // (3 * status.st_size), 1))
            return [whole._replace(start=n, stop=n + starts.step) for n in starts] or [whole]
        if whole.format == ".ndjson" or (whole.format == ".json" and _has_lines(path)):
            whole = whole._replace(format=".jsonl")
    except BROKEN:  # the search names the fault, and goes on with the other files
        return [whole]
    if whole.format not in (".jsonl", *TEXT) or path.suffix.lower() in CODECS:
        return [whole]
    return [whole._replace(start=n, stop=n + size) for n in range(0, status.st_size or 1, size)]


def _has_lines(path: Path) -> bool:
    with opened(path, "rb") as file:
        first, second = (file.readline(MAX_ROW_CHARACTERS).strip() for _ in range(2))
    return first.endswith(b"}") and first[:1] == second[:1] == b"{"


def opened(path: Path, mode: str) -> IO[bytes]:
    """The file's bytes, through the compression that its name says."""
    codec: Any = CODECS.get(path.suffix.lower())
    if codec in (None, "xz"):
        opener: Any = lzma.open if codec else partial(open, buffering=2**20)
        return opener(path, mode)
    if mode == "wb":
        return io.BufferedWriter(pa.output_stream(path, codec))
    return io.BufferedReader(pa.input_stream(path, codec), 2**16)


def rows_of(piece: Piece) -> Iterator[Row]:
    """It raises one of BROKEN where the rest of the piece cannot be read."""
    if piece.format in TABLES:
        records = (record for batch in batches_of(piece, True) for record in batch.to_pylist())
        yield from map(Row, count(), records)
        return
    with opened(Path(piece.path), "rb") as file:
        if piece.format in (".jsonl", *TEXT):
            yield from _lines(file, piece)
        else:
            text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
            yield from _elements(text) if piece.format == ".json" else _records(text, piece.format)


def batches_of(piece: Piece, only_text: bool = False) -> Iterator[pa.RecordBatch]:
    if piece.format == ".arrow":
        with pa.OSFile(piece.path) as file:
            yield from pa.ipc.open_stream(file)
        return
    with pq.ParquetFile(piece.path, buffer_size=2**20, pre_buffer=False) as table:
        names = [each.name for each in table.schema_arrow if not _is_bulk(each.type)]
        groups = list(range(table.num_row_groups)[piece.start : piece.stop])
        yield from table.iter_batches(BATCH_ROWS, groups, names if only_text else None, False)


def _is_bulk(kind: pa.DataType) -> bool:
    """Whether a column holds lists without text, such as token ids, which are slow to convert."""
    return pa.types.is_nested(kind) and "string" not in str(kind)


def _lines(file: IO[bytes], piece: Piece) -> Iterator[Row]:
    """The lines that begin in the piece."""
    lines, number, at = iter(partial(file.readline, MAX_ROW_CHARACTERS), b""), 0, 0
    if piece.start:
        file.seek(piece.start - 1)
        next((line for line in lines if line.endswith(b"\n")), None)
        at = file.tell()
    is_new, stop, is_json = True, piece.stop or float("inf"), piece.format == ".jsonl"
    for line in lines:
        if is_new and at >= stop:
            return
        value: Any = line.decode(errors="replace").removeprefix("\ufeff")
        if is_json:
            try:
                value = None if value.isspace() else _DECODER.decode(value)
            except (ValueError, RecursionError) as error:
                value = error
        yield Row(number, value, line)
        at, is_new = at + len(line), line.endswith(b"\n")
        number += is_new


def _elements(file: IO[str]) -> Iterator[Row]:
    """The rows of a JSON array, which may be larger than the memory."""
    buffer, at, number, has_ended = "", 0, 0, False
    while True:
        start = _BETWEEN_ROWS.match(buffer, at).end()  # type: ignore[union-attr]
        try:
            value, end = _DECODER.raw_decode(buffer, start)
        except json.JSONDecodeError as error:
            if has_ended and start == len(buffer):
                yield Row(number, None, before=_encoded(buffer[at:]))
                return
            if has_ended or len(buffer) - at > MAX_ROW_CHARACTERS:
                raise ValueError(f"not valid JSON: {error.msg}") from error
            more = file.read(2**20)
            buffer, at, has_ended = buffer[at:] + more, 0, not more
            continue
        yield Row(number, value, _encoded(buffer[start:end]), _encoded(buffer[at:start]))
        at, number = end, number + 1


def _records(file: IO[str], format: str) -> Iterator[Row]:
    """The rows of a CSV file. A first line that is too long for a header is a row."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for line in file:
            taken.append(line)
            yield line

    csv.field_size_limit(MAX_ROW_CHARACTERS)
    names: list[str] = []
    number, header = 0, b""
    for cells in csv.reader(lines(), delimiter="," if format == ".csv" else "\t"):
        raw = _encoded("".join(taken))
        taken.clear()
        if not names and not number and all(len(cell) < 30 and "?" not in cell for cell in cells):
            names, header = [cell.strip("\ufeff") for cell in cells], raw
            continue
        record = dict(zip(names, cells, strict=True)) if len(names) == len(cells) else cells
        yield Row(number, record or None, raw, header)
        number, header = number + 1, b""


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
