"""A table as its file holds it, before any column has a role, and the limits on its size."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from wtv.errors import WtvError

MAX_FILE_BYTES = 16 * 2**30
MAX_WORKBOOK_BYTES = 2**30
MAX_ROW_CHARACTERS = 16 * 2**20
MAX_COLUMNS = 2_000
MAX_NESTING = 32

# Leading zeros and long runs of digits are codes, not quantities.
_INTEGER = re.compile(r"-?(?:0|[1-9]\d{0,14})", re.ASCII)
_DECIMAL = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:\.\d+)?(?:[eE][-+]\d{1,2})?", re.ASCII)


class Spoiled(str):
    """A date or an error value in a spreadsheet, which makes a date of the answer `1/2`."""


@dataclass(frozen=True)
class RawTable:
    """Columns of Python values, with each row's place in the source for messages."""

    source: str
    columns: dict[str, list[Any]]
    places: Sequence[Any]
    unit: str = "row"  # what `places` counts
    decimal: str | None = None  # the decimal mark where all cells are text, as in CSV
    headerless: bool = False  # the columns are named 1, 2, ...

    def __len__(self) -> int:
        return len(self.places)

    def place(self, row: int) -> str:
        return f"{self.unit} {self.places[row]}"

    def frame(self, as_typed: Collection[str]) -> pd.DataFrame:
        """A DataFrame with number columns as numbers, except those named in `as_typed`."""
        series = {}
        for name, values in self.columns.items():
            if self.decimal and name not in as_typed:
                values = _numbers(values, self.decimal)
            kinds = set(map(type, values))
            if Spoiled in kinds:
                values = [str(value) if isinstance(value, Spoiled) else value for value in values]
            column = pd.Series(values, dtype=object)
            if kinds in ({int}, {float}, {bool}):
                column = column.infer_objects()
            elif float in kinds and kinds <= {int, float, type(None)} and name not in as_typed:
                column = column.astype(float)
            series[name] = column
        return pd.DataFrame(series)


def _numbers(cells: list[Any], decimal: str) -> list[Any]:
    """The cells as numbers if every one of them is a number, and otherwise as they are."""
    numbers: list[Any] = []
    for cell in cells:
        text = "" if cell is None else cell.strip().replace(decimal, ".")
        if text and not _DECIMAL.fullmatch(text):
            return cells
        numbers.append((int if _INTEGER.fullmatch(text) else float)(text) if text else None)
    return numbers


def from_records(source: str, records: Iterable[tuple[Any, Any]], unit: str) -> RawTable:
    """A table from (place, record) pairs. A record is a mapping, or a problem's text."""
    places: list[Any] = []
    columns: dict[str, list[Any]] = {}
    for place, record in records:
        where = f"{source}, {unit} {place}"
        record = {"problem": record} if isinstance(record, str) else record
        if not isinstance(record, Mapping):
            raise WtvError(
                f'{where}: expected a record such as {{"problem": "..."}}, not {record!r:.60}.'
            )
        check_nesting(record, where)
        for name, value in record.items():
            column = columns.setdefault(str(name), [])
            column.extend([None] * (len(places) - len(column)))
            column.append(value)
        check_width(len(columns), where)
        places.append(place)
    for column in columns.values():
        column.extend([None] * (len(places) - len(column)))
    return RawTable(source, columns, places, unit)


def check_width(columns: int, where: str) -> None:
    if columns > MAX_COLUMNS:
        raise WtvError(f"{where}: over {MAX_COLUMNS:,} columns. Give each problem its own row.")


def too_deep(where: str) -> WtvError:
    return WtvError(f"{where}: nested over {MAX_NESTING} levels deep. Flatten or drop the field.")


def check_nesting(record: Any, where: str) -> None:
    level = [record]
    for _ in range(MAX_NESTING):
        level = [
            item
            for value in level
            for item in (value if isinstance(value, list) else value.values())
            if isinstance(item, list | dict)
        ]
        if not level:
            return
    raise too_deep(where)
