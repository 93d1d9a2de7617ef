"""A table as its file holds it, before any column has a role, and the limits on its size."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from wtv.errors import WtvError

MAX_FILE_BYTES = 16 * 2**30
MAX_DOCUMENT_BYTES = 2**30  # a workbook or a JSON document, which is parsed in one piece
MAX_ROW_CHARACTERS = 16 * 2**20
MAX_COLUMNS = 2_000
MAX_NESTING = 32


class Spoiled(str):
    """A date or an error value in a spreadsheet, which makes a date of the answer `1/2`."""


def squeezed(name: object) -> str:
    """A column's name without its case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


@dataclass(frozen=True)
class Headings:
    """The column names that a reader expects, squeezed. They tell a header from other rows."""

    known: frozenset[str] = frozenset()
    main: frozenset[str] = frozenset()  # one of these marks a header by itself
    numbers: frozenset[str] = frozenset()  # columns that the user gave by number

    def count(self, names: Iterable[str]) -> int:
        return len(self.known.intersection(map(squeezed, names)))

    def is_main(self, name: str) -> bool:
        return squeezed(name) in self.main


@dataclass(frozen=True)
class RawTable:
    """Columns of Python values, with each row's place in the source for messages."""

    source: str
    columns: dict[str, list[Any]]
    places: Sequence[Any]
    unit: str = "row"  # what `places` counts
    decimal: str | None = None  # the decimal mark where all cells are text, as in CSV
    headerless: bool = False  # the columns are named 1, 2, ...
    header: Mapping[str, Any] = field(default_factory=dict)  # what a JSON file has beside its rows

    def __len__(self) -> int:
        return len(self.places)

    def place(self, row: int) -> str:
        return f"{self.unit} {self.places[row]}"

    def records(self) -> Iterator[dict[str, Any]]:
        for cells in zip(*self.columns.values(), strict=True):
            yield dict(zip(self.columns, cells, strict=True))


def from_records(source: str, records: Iterable[tuple[Any, Any]], unit: str) -> RawTable:
    """A table from (place, record) pairs. A record is a mapping, or a problem's text."""
    places, rows = [], []
    names: dict[str, None] = {}
    for place, record in records:
        where = f"{source}, {unit} {place}"
        record = {"problem": record} if isinstance(record, str) else record
        if not isinstance(record, dict):
            raise WtvError(
                f'{where}: expected a record such as {{"problem": "..."}}, not {record!r:.60}.'
            )
        _check_nesting(record, where)
        names |= dict.fromkeys(record)
        check_width(len(names), where)
        places.append(place)
        rows.append(record)
    return RawTable(source, {name: [row.get(name) for row in rows] for name in names}, places, unit)


def check_width(columns: int, where: str) -> None:
    if columns > MAX_COLUMNS:
        raise WtvError(f"{where}: over {MAX_COLUMNS:,} columns. Give each problem its own row.")


def too_deep(where: str) -> WtvError:
    return WtvError(f"{where}: nested over {MAX_NESTING} levels deep. Flatten or drop the field.")


def _check_nesting(value: list | dict, where: str, depth: int = 1) -> None:
    if depth > MAX_NESTING:
        raise too_deep(where)
    items = value.values() if isinstance(value, dict) else value
    # Token ids make lists of many thousands. Their types are looked at without a Python loop.
    if not {list, dict}.isdisjoint(map(type, items)):
        for item in items:
            if isinstance(item, list | dict):
                _check_nesting(item, where, depth + 1)
