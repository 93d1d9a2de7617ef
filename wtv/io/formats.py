"""Any source of a table, by its suffix: JSONL, JSON, CSV, TSV, Parquet, xlsx, text, folders."""

import gzip
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa

from wtv.errors import WtvError, listing
from wtv.io.csv_reader import read_delimited
from wtv.io.export import plain
from wtv.io.files import PathLike
from wtv.io.hub import dataset_files, is_dataset, with_class_names
from wtv.io.raw import (
    MAX_DOCUMENT_BYTES,
    MAX_FILE_BYTES,
    MAX_ROW_CHARACTERS,
    DamagedRow,
    Headings,
    RawTable,
    from_records,
    too_deep,
)
from wtv.io.workbook import read_workbook
from wtv.io.written import written_in

Source: TypeAlias = PathLike | pd.DataFrame | Iterable[str | Mapping[str, Any]]

TABLE_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
SUFFIXES = (*TABLE_SUFFIXES, ".json", ".txt")
NO_HEADINGS = Headings()


def load(source: Source, headings: Headings = NO_HEADINGS, limit: int | None = None) -> RawTable:
    """The first `limit` rows of a file, a folder, a data set or a table in memory."""
    if isinstance(source, str | os.PathLike):
        raw = _load_path(Path(source).expanduser(), headings, limit)
    else:
        rows = source.to_dict("records") if isinstance(source, pd.DataFrame) else source
        if isinstance(rows, Mapping):
            rows, _ = _json_rows("the input", plain(rows), headings)
        raw = from_records("the input", enumerate(map(plain, islice(rows, limit))), "position")
    if headings.skipped:
        raw = raw.take([n for n, at in enumerate(raw.places) if str(at) not in headings.skipped])
    if not len(raw):
        raise WtvError(f"There are no rows in {raw.source}.")
    return raw


def _load_path(path: Path, headings: Headings, limit: int | None) -> RawTable:
    source = str(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_dir() and _holds_records(path, headings):
        return from_records(source, islice(_folder_records(path), limit), "file")
    if path.is_dir() or (not path.exists() and suffix not in SUFFIXES and is_dataset(source)):
        return _load_dataset(source, headings, limit)
    if not path.exists():
        raise WtvError(f"{path} does not exist.")
    if suffix in (".parquet", ".arrow"):
        return from_records(source, enumerate(islice(_arrow_rows(path), limit), 1), "row")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise _too_large(path, MAX_FILE_BYTES)
    if suffix in (".csv", ".tsv"):
        usual = "," if suffix == ".csv" else "\t"
        return read_delimited(source, partial(text_lines, path), usual, headings, limit)
    if suffix == ".xlsx":
        return read_workbook(path, headings, limit)
    if suffix == ".txt":
        return from_records(source, islice(_filled_lines(path), limit), "line")
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _load_json(path, headings, limit)
    raise WtvError(f"Cannot tell the format of {path}. End its name in {listing(SUFFIXES)}.")


def _load_dataset(source: str, headings: Headings, limit: int | None) -> RawTable:
    of_shards = replace(headings, skipped=frozenset())  # a line's number does not name its shard
    parts = (_load_path(path, of_shards, limit) for path in _dataset_files(source))
    try:
        first = next(parts, None) or RawTable(source, {}, [])
        rows = (row for part in chain([first], parts) for row in part.records())
        whole = from_records(source, enumerate(islice(rows, limit), 1), "row")
    except DamagedRow as error:
        raise WtvError(str(error)) from error
    return replace(whole, decimal=first.decimal, headerless=first.headerless)


def _dataset_files(source: str) -> list[Path]:
    """`datasets` would take wtv's results in a local folder for shards, so it is shown the rest."""
    name, colon, parts = (source, "", "") if Path(source).is_dir() else source.partition(":")
    if not any(written_in(Path(inner)) for inner, _, _ in os.walk(name)):
        return dataset_files(source)
    with TemporaryDirectory() as temporary:
        view = Path(temporary).resolve() / "view"
        shutil.copytree(
            Path(name).resolve(),
            view,
            ignore=lambda inner, _: written_in(Path(inner)),
            copy_function=os.symlink,
        )
        try:
            return [path.resolve() for path in dataset_files(f"{view}{colon}{parts}")]
        except WtvError as error:
            raise WtvError(str(error).replace(str(view), name)) from error


def _too_large(path: Path, most: int) -> WtvError:
    return WtvError(f"{path} holds over {most >> 30} GiB of text. Split it.")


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
                size += len(line)
                if size > MAX_FILE_BYTES:
                    raise _too_large(path, MAX_FILE_BYTES)
                yield line
    except UnicodeDecodeError as error:
        raise WtvError(f'{path} is not UTF-8. Save it as UTF-8 (Excel: "CSV UTF-8").') from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise WtvError(f"{path} is not a whole gzip file ({error}). Copy it again.") from error


def _filled_lines(path: Path, longest: int = MAX_ROW_CHARACTERS) -> Iterator[tuple[int, str]]:
    lines = enumerate(map(str.strip, text_lines(path, longest)), 1)
    return ((number, line) for number, line in lines if line)


def _load_json(path: Path, headings: Headings, limit: int | None) -> RawTable:
    """The content tells JSONL from JSON, as suffixes often lie."""
    is_named_json = path.name.lower().endswith((".json", ".json.gz"))
    longest = MAX_DOCUMENT_BYTES if is_named_json else MAX_ROW_CHARACTERS
    ends = [line[0] + line[-1] for _, line in islice(_filled_lines(path, longest), 2)]
    if not ends or (len(ends) == 2 and ends[0] in ("{}", '""')):
        return from_records(str(path), islice(_line_records(path, headings), limit), "line")
    rows, inside = _json_rows(str(path), _document(path), headings)
    return replace(from_records(str(path), enumerate(rows[:limit], 1), "record"), path=inside)


def _line_records(path: Path, headings: Headings) -> Iterator[tuple[int, Any]]:
    for number, line in _filled_lines(path):
        if str(number) not in headings.skipped:
            try:
                yield number, _parse(line, path, number)
            except WtvError as error:
                raise DamagedRow(str(error), number) from error


def _document(path: Path) -> Any:
    lines, size = [], 0
    for line in text_lines(path, MAX_DOCUMENT_BYTES):
        lines.append(line)
        size += len(line)
        if size > MAX_DOCUMENT_BYTES:
            raise _too_large(path, MAX_DOCUMENT_BYTES)
    return _parse("".join(lines), path)


def _parse(text: str, path: Path, line: int = 1) -> Any:
    """Parse JSON that starts on the given line of a file."""
    try:
        return json.loads(text, object_pairs_hook=_unique_keys)
    except RecursionError:
        raise too_deep(f"{path}, line {line}") from None
    except json.JSONDecodeError as error:
        advice = r"In JSON, LaTeX's \ is written \\." if "escape" in error.msg else "Mend it."
        found = text[error.pos : error.pos + 20]
        raise WtvError(
            f"{path}, line {line + error.lineno - 1}, column {error.colno}: "
            f"not valid JSON ({error.msg}: {found!r}). {advice}"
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


def _json_rows(source: str, document: Any, headings: Headings) -> tuple[list[Any], str]:
    """The rows of a JSON document, and the path at which they lie."""
    if not isinstance(document, dict):
        return (document if isinstance(document, list) else [document]), ""
    main = [value for name, value in document.items() if headings.is_main(name)]
    is_a_row = any(isinstance(value, str) for value in main)
    if tables := _tables_of_rows(document, headings, is_a_row):
        path, rows = next(iter(tables.items()))
        if len(tables) > 1:
            name = next(filter(headings.is_main, rows[0]), "NAME")
            raise WtvError(
                f"{source} holds several tables: {listing(tables)}. "
                f"Choose one, as in --column problem={path}.{name}."
            )
        return rows, path
    if is_a_row:
        return [document], ""
    kinds = set(map(type, document.values()))
    is_columns = kinds == {list} and len(set(map(len, document.values()))) == 1
    if (is_columns and not any(map(_has_records, main))) or (kinds == {dict} and main):
        return plain(pd.DataFrame(document, dtype=object).to_dict("records")), ""
    if kinds == {dict}:
        return [{"id": name, **row} for name, row in document.items()], ""
    return [document], ""


def _tables_of_rows(document: dict, headings: Headings, is_a_row: bool) -> dict[str, list[Any]]:
    """The lists of records that may be the document's rows, by their paths."""
    tables = dict(_tables(document))
    if named := [p for p in tables if any(name.startswith(f"{p}.") for name in headings.given)]:
        return {named[0]: tables[named[0]]}
    known = {path: headings.count(rows[0]) for path, rows in tables.items()}
    of_problems = [path for path, rows in tables.items() if any(map(headings.is_main, rows[0]))]
    if is_a_row:  # or a header, whose prompt stands beside the list of problems
        paths = [path for path in of_problems if known[path] > max(headings.count(document), 1)]
    else:
        # Deeper lists may be those of records that are keyed by their ids, such as their options.
        is_keyed = any(
            isinstance(v, dict) and any(map(headings.is_main, v)) for v in document.values()
        )
        deep = [] if is_keyed else [path for path in of_problems if known[path] > 1]
        own = [path for path in tables if path in document]
        paths = [path for path in own if known[path]] or deep or own
    return {path: tables[path] for path in paths}


def _tables(document: dict, depth: int = 3) -> Iterator[tuple[str, list[Any]]]:
    for name, value in document.items():
        if _is_table(value):
            yield name, value
        elif isinstance(value, dict) and depth > 1:
            yield from ((f"{name}.{path}", rows) for path, rows in _tables(value, depth - 1))


def _has_records(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {dict}


def _is_table(value: Any) -> bool:
    """Whether a value is a list of records, and not the messages of one conversation."""
    return _has_records(value) and not value[0].keys() & {"role", "from"}


def _arrow_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of a Parquet file, or of the Arrow stream that `Dataset.save_to_disk` writes."""
    import pyarrow.parquet as pq  # slow to import, and most inputs are text

    try:
        with pa.memory_map(str(path)) as file:
            is_parquet = ".parquet" in path.name.lower()
            batches = (
                pq.ParquetFile(file).iter_batches(4096) if is_parquet else pa.ipc.open_stream(file)
            )
            for batch in batches:
                yield from with_class_names(batch).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise WtvError(f"Cannot read the table in {path} ({error}). Copy it again.") from error


def _data_files(folder: Path) -> list[Path]:
    """A folder's files by their paths in it, without the hidden ones and wtv's own results."""
    paths = []
    for inner, _, names in os.walk(folder):
        written, place = written_in(Path(inner)), Path(inner).relative_to(folder)
        paths += [place / name for name in names if name not in written]
    return sorted(path for path in paths if not any(part[0] == "." for part in path.parts))


def _holds_records(folder: Path, headings: Headings) -> bool:
    """Whether a folder has MATH's layout, one JSON file a problem, and not a data set's."""
    paths = _data_files(folder)
    files = [path for path in paths if path.suffix == ".json"]
    if not files or any(suffix in TABLE_SUFFIXES for path in paths for suffix in path.suffixes):
        return False
    return len(_load_json(folder / files[0], headings, limit=2)) == 1


def _folder_records(folder: Path) -> Iterator[tuple[str, Any]]:
    """Each file's record. Its path is its id, as the path holds the split and the subject."""
    for name in (path for path in _data_files(folder) if path.suffix == ".json"):
        record = _document(folder / name)
        yield str(name), {"id": name.as_posix(), **record} if isinstance(record, dict) else record
