"""A table to a JSONL, CSV, TSV or Parquet file."""

import csv
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from wtv.errors import WtvError
from wtv.io.files import PathLike, check_writable, replacing

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")

# A spreadsheet would run such a cell as a formula. An apostrophe in front keeps it text.
FORMULA = re.compile(r"'*\s*(?:[=@]|[-+](?!\d*\.?\d+(?:[eE][-+]?\d+)?\Z))")
_PLAIN_TYPES = frozenset([str, int, bool, type(None)])
SURROGATE = re.compile("[\ud800-\udfff]")


def check_table_path(path: PathLike, overwrite: bool) -> Path:
    """Refuse a name that `write_table` would refuse. Call it before the work starts."""
    if Path(path).suffix.lower() not in SUFFIXES:
        raise WtvError(f"Cannot write a table to {path}. End the name in {', '.join(SUFFIXES)}.")
    return check_writable(path, overwrite)


def write_table(frame: pd.DataFrame, path: PathLike, overwrite: bool = False) -> None:
    """Write the columns of `frame`, without its index, in the format that the suffix names."""
    suffix = check_table_path(path, overwrite).suffix.lower()
    names = [str(name) for name in frame.columns]
    columns = [[plain(value) for value in column.tolist()] for _, column in frame.items()]
    with replacing(path, overwrite) as draft:
        if suffix == ".parquet":
            _write_parquet(names, columns, draft)
            return
        rows = zip(*columns, strict=True)
        # JSON reads a lone surrogate back from its backslash form.
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            lines = (_json(dict(zip(names, row, strict=True))) for row in rows)
            if suffix == ".jsonl":
                file.writelines(line + "\n" for line in lines)
            elif suffix == ".json":
                file.write("[\n" + ",\n".join(lines) + "\n]\n")
            else:
                separator = "," if suffix == ".csv" else "\t"
                writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
                writer.writerows(map(_csv_cell, row) for row in [names, *rows])


def plain(value: Any) -> Any:
    """NumPy values as Python's, and missing or infinite ones, which JSON lacks, as None."""
    if type(value) in _PLAIN_TYPES:
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        is_plain = _PLAIN_TYPES.issuperset(map(type, value))  # such as 30,000 token ids
        return list(value) if is_plain else list(map(plain, value))
    absent = value is pd.NA or value is pd.NaT
    return None if absent or (isinstance(value, float) and not math.isfinite(value)) else value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _csv_cell(value: Any) -> Any:
    value = valid_unicode(_json(value) if isinstance(value, list | dict) else value)
    return "'" + value if isinstance(value, str) and FORMULA.match(value) else value


def without_formula_guard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


def _write_parquet(names: list[str], columns: list[list[Any]], path: Path) -> None:
    import pyarrow.parquet as pq  # slow to import, and most results are text

    table = pa.Table.from_arrays(list(map(_arrow_column, columns)), valid_unicode(names))
    with path.open("wb") as file:
        pq.write_table(table, file)


def _arrow_column(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except UnicodeEncodeError:
        return _arrow_column(valid_unicode(values))
    except (pa.ArrowException, OverflowError):  # a Parquet column has one type: use text
        return _arrow_column([v if isinstance(v, str | None) else _json(v) for v in values])


def valid_unicode(value: Any) -> Any:
    """A generation can end in half of a surrogate pair, which UTF-8 cannot hold."""
    if isinstance(value, list):
        return list(map(valid_unicode, value))
    if isinstance(value, dict):
        return {valid_unicode(name): valid_unicode(item) for name, item in value.items()}
    return SURROGATE.sub("\ufffd", value) if isinstance(value, str) else value
