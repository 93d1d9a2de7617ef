"""A table as its file holds it, before any column has a role, and the limits on its size."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from wtv.errors import WtvError, listing
from wtv.io.export import SURROGATE, valid_unicode
from wtv.messages import log

MAX_FILE_BYTES = 16 * 2**30
MAX_DOCUMENT_BYTES = 2**30  # a workbook or a JSON document, which is parsed in one piece
MAX_ROW_CHARACTERS = 16 * 2**20
MAX_COLUMNS = 2_000
MAX_NESTING = 32


class Spoiled(str):
    """A date or an error value in a spreadsheet, which makes a date of the answer `1/2`."""


class DamagedRow(WtvError):
    """Some rows cannot be used, and the rest of their table can."""

    def __init__(self, message: str, *places: Any) -> None:
        super().__init__(message)
        self.places = places


def squeezed(name: object) -> str:
    """A column's name without its case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


@dataclass(frozen=True)
class Headings:
    """What a reader is told about a table. The names, squeezed, tell a header from other rows."""

    known: frozenset[str] = frozenset()
    main: frozenset[str] = frozenset()  # one of these marks a header by itself
    numbers: frozenset[str] = frozenset()  # columns that the user gave by number
    given: frozenset[str] = frozenset()  # all that the user has named, as typed
    skipped: frozenset[str] = frozenset()  # the places of rows that the user leaves out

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
    path: str = ""  # where the rows are in a JSON document, as in `results.aime.examples`

    def __len__(self) -> int:
        return len(self.places)

    def place(self, row: int) -> str:
        return f"{self.unit} {self.places[row]}"

    def take(self, rows: Sequence[int]) -> "RawTable":
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, places=[self.places[row] for row in rows])

    def records(self) -> Iterator[dict[str, Any]]:
        for cells in zip(*self.columns.values(), strict=True):
            yield dict(zip(self.columns, cells, strict=True))


def from_records(source: str, records: Iterable[tuple[Any, Any]], unit: str) -> RawTable:
    """A table from (place, record) pairs. A record is a mapping, or a problem's text."""
    places, rows, broken = [], [], []
    names: dict[str, None] = {}
    for place, record in records:
        where = f"{source}, {unit} {place}"
        record = {"problem": record} if isinstance(record, str) else record
        if not isinstance(record, dict):
            raise WtvError(
                f'{where}: expected a record such as {{"problem": "..."}}, not {record!r:.60}.'
            )
        if _has_broken_text(record, where):
            record = valid_unicode(record)
            broken.append(place)
        names |= dict.fromkeys(record)
        check_width(len(names), where)
        places.append(place)
        rows.append(record)
    if broken:  # no tokenizer or table takes it
        log.warning(f"{source}, {unit} {listing(broken, 3)}: half a character is read as U+FFFD.")
    return RawTable(source, {name: [row.get(name) for row in rows] for name in names}, places, unit)


def check_width(columns: int, where: str) -> None:
    if columns > MAX_COLUMNS:
        raise WtvError(f"{where}: over {MAX_COLUMNS:,} columns. Give each problem its own row.")


def too_deep(where: str) -> WtvError:
    return WtvError(f"{where}: nested over {MAX_NESTING} levels deep. Flatten or drop the field.")


def _has_broken_text(value: list | dict, where: str, depth: int = 1) -> bool:
    """Whether a text holds half of a surrogate pair. Too deep a value is refused on the way."""
    if depth > MAX_NESTING:
        raise too_deep(where)
    items = [*value, *value.values()] if isinstance(value, dict) else value
    # Token ids make lists of many thousands. Their types are looked at without a Python loop.
    if {list, dict, str}.isdisjoint(map(type, items)):
        return False
    inner = [_has_broken_text(i, where, depth + 1) for i in items if isinstance(i, list | dict)]
    texts = (item for item in items if isinstance(item, str) and not item.isascii())
    return any(inner) or any(map(SURROGATE.search, texts))
