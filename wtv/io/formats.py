"""Any source of a table, by its suffix: JSONL, JSON, CSV, TSV, Parquet, xlsx, text, folders."""

import gzip
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from wtv.errors import WtvError, listing
from wtv.io import sheets
from wtv.io.export import plain
from wtv.io.files import PathLike
from wtv.io.hub import dataset_files, is_dataset
from wtv.io.raw import (
    MAX_FILE_BYTES,
    MAX_ROW_CHARACTERS,
    RawTable,
    from_records,
    too_deep,
)
from wtv.io.workbook import read_workbook
from wtv.problems.derive import is_chat
from wtv.problems.names import TEXT_ROLES, role_of

Source: TypeAlias = PathLike | pd.DataFrame | Iterable[str | Mapping[str, Any]]

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".txt")


def read_table(source: Source) -> pd.DataFrame:
    """Every column of a source. No role is needed; problems and answers stay as typed."""
    raw = load(source)
    return raw.frame([name for name in raw.columns if role_of(name) in TEXT_ROLES])


def load(source: Source, names: Sequence[str] = (), limit: int | None = None) -> RawTable:
    """The first `limit` rows. `names` are columns that the user named: they mark the header."""
    if isinstance(source, str | os.PathLike):
        raw = _load_path(Path(source).expanduser(), names, limit)
    else:
        rows = source.to_dict("records") if isinstance(source, pd.DataFrame) else source
        rows = _json_rows("the input", rows) if isinstance(rows, Mapping) else rows
        raw = from_records("the input", enumerate(map(plain, islice(rows, limit))), "position")
    if not len(raw):
        raise WtvError(f"There are no rows in {raw.source}.")
    return raw


def _load_path(path: Path, names: Sequence[str], limit: int | None) -> RawTable:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_dir() and _holds_records(path):
        return from_records(str(path), islice(_folder_records(path), limit), "file")
    if path.is_dir() or (not path.exists() and suffix not in SUFFIXES and is_dataset(str(path))):
        return _load_dataset(str(path), names, limit)
    if not path.exists():
        raise WtvError(f"{path} does not exist.")
    if suffix not in SUFFIXES:
        raise WtvError(f"Cannot tell the format of {path}. End its name in {listing(SUFFIXES)}.")
    if suffix not in (".parquet", ".arrow") and path.stat().st_size > MAX_FILE_BYTES:
        raise _too_large(path)
    if suffix in (".csv", ".tsv"):
        usual = "," if suffix == ".csv" else "\t"
        return sheets.read_delimited(str(path), partial(text_lines, path), usual, names, limit)
    if suffix == ".xlsx":
        return read_workbook(path, names, limit)
    if suffix in (".parquet", ".arrow"):
        return from_records(str(path), enumerate(islice(_arrow_rows(path), limit), 1), "row")
    if suffix == ".txt":
        lines = ((n, line.strip()) for n, line in enumerate(text_lines(path), 1) if line.strip())
        return from_records(str(path), islice(lines, limit), "line")
    unit, records = _json_records(path)
    return from_records(str(path), islice(records, limit), unit)


def _load_dataset(source: str, names: Sequence[str], limit: int | None) -> RawTable:
    parts = (_load_path(path, names, limit) for path in dataset_files(source))
    first = next(parts, None) or RawTable(source, {}, [])
    rows = (
        dict(zip(part.columns, row, strict=True))
        for part in chain([first], parts)
        for row in zip(*part.columns.values(), strict=True)
    )
    whole = from_records(source, enumerate(islice(rows, limit), 1), "row")
    return replace(whole, decimal=first.decimal, headerless=first.headerless)


def _too_large(path: Path) -> WtvError:
    return WtvError(f"{path} holds over {MAX_FILE_BYTES >> 30} GiB of text. Split it.")


def text_lines(path: Path, longest: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
    """The lines of a UTF-8 file, gzipped or not, each ending in a plain line feed."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    size = 0
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(partial(file.readline, longest + 1), ""), 1):
                if len(line) > longest:
                    raise WtvError(
                        f"{path}, line {number}: over {longest:,} characters. "
                        "Give each problem its own line."
                    )
                if (size := size + len(line)) > MAX_FILE_BYTES:
                    raise _too_large(path)
                yield line
    except UnicodeDecodeError as error:
        raise WtvError(f'{path} is not UTF-8. Save it as UTF-8 (Excel: "CSV UTF-8").') from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise WtvError(f"{path} is not a whole gzip file ({error}). Copy it again.") from error


def _parse(text: str, path: Path, line: int = 1) -> Any:
    """Parse JSON that starts on the given line of a file."""
    try:
        return json.loads(text, object_pairs_hook=_unique_keys)
    except RecursionError:
        raise too_deep(f"{path}, line {line}") from None
    except json.JSONDecodeError as error:
        hint = r" In JSON, LaTeX's \ is written \\." if "escape" in error.msg else ""
        found = text[error.pos : error.pos + 20]
        raise WtvError(
            f"{path}, line {line + error.lineno - 1}, column {error.colno}: "
            f"not valid JSON ({error.msg}: {found!r}).{hint or ' Mend or remove it.'}"
        ) from error
    except ValueError as error:
        raise WtvError(f"{path}, from line {line}: {error}") from error


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        for name, value in pairs:
            if record[name] != value:
                raise ValueError(f'a record has two values for "{name}". Remove one.')
    return record


def _json_records(path: Path) -> tuple[str, Iterable[tuple[int, Any]]]:
    """Records with their places. The content tells JSONL from JSON, as suffixes often lie."""
    filled = (line.strip() for line in text_lines(path, MAX_FILE_BYTES) if line.strip())
    head = list(islice(filled, 2))
    if not head or (len(head) == 2 and head[0][0] + head[0][-1] in ("{}", '""')):
        lines = enumerate(text_lines(path), 1)
        return "line", ((n, _parse(line.rstrip(), path, n)) for n, line in lines if line.strip())
    document = _parse("".join(text_lines(path, MAX_FILE_BYTES)), path)
    return "record", enumerate(_json_rows(str(path), document), 1)


def _json_rows(source: str, document: Any) -> list[Any]:
    """The rows of a list, a wrapped list, a mapping of columns or of rows, or a lone record."""
    if not isinstance(document, Mapping):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    problems = [value for name, value in document.items() if role_of(name) == "problem"]
    if any(isinstance(value, str) or is_chat(value) for value in problems):
        return [document]
    tables = [
        name
        for name, value in document.items()
        if isinstance(value, list) and value and all(isinstance(row, dict) for row in value)
    ]
    if len(tables) > 1:
        raise WtvError(f"{source} holds several tables: {listing(tables)}. Save one on its own.")
    if tables:
        return document[tables[0]]
    if all(isinstance(value, list) for value in values) and len(set(map(len, values))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(value, dict) for value in values):
        if problems:  # pandas' default: {column: {row: value}}
            rows = dict.fromkeys(row for column in values for row in column)
            return [{name: column.get(row) for name, column in document.items()} for row in rows]
        return [{"id": name, **row} for name, row in document.items()]
    return [document]


def _arrow_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of a Parquet file, or of the Arrow stream that `Dataset.save_to_disk` writes."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    parquet = ".parquet" in path.name.lower()
    try:
        with pa.memory_map(str(path)) as file:
            for batch in (
                pq.ParquetFile(file).iter_batches(4096) if parquet else pa.ipc.open_stream(file)
            ):
                yield from batch.to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise WtvError(f"Cannot read the table in {path} ({error}). Copy it again.") from error


def _json_files(folder: Path) -> list[Path]:
    paths = sorted(path.relative_to(folder) for path in folder.rglob("*.json"))
    return [path for path in paths if not any(part.startswith(".") for part in path.parts)]


def _holds_records(folder: Path) -> bool:
    """Whether a folder has MATH's layout, one JSON file a problem, and not a data set's."""
    files = _json_files(folder)
    tables = [suffix for suffix in SUFFIXES if suffix not in (".json", ".txt")]
    if not files or any(next(folder.rglob(f"*{suffix}*"), None) for suffix in tables):
        return False
    return len(list(islice(_json_records(folder / files[0])[1], 2))) == 1


def _folder_records(folder: Path) -> Iterator[tuple[str, Any]]:
    """Each file's record. Its path is its id, as the path holds the split and the subject."""
    for name in _json_files(folder):
        record = _parse("".join(text_lines(folder / name)), folder / name)
        yield str(name), {"id": name.as_posix(), **record} if isinstance(record, dict) else record
