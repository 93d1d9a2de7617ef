"""Rows of cells (CSV, TSV, xlsx) to a table: the separator, the header and damaged rows."""

import csv
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from wtv.errors import WtvError, listing, require
from wtv.problems.export import FORMULA
from wtv.problems.names import role_of, same
from wtv.problems.raw import MAX_ROW_CHARACTERS, RawTable, check_width

log = logging.getLogger(__name__)

Row = tuple[int, list[str]]  # the line on which it starts, and its cells
Lines = Callable[[], Iterator[str]]

HEAD_ROWS = 30  # the header is among the first rows that are not blank
_NUMBER = re.compile(r"[-+]?\d[\d.,/]*")


def read_delimited(
    source: str, lines: Lines, usual: str, names: Sequence[str], limit: int | None
) -> RawTable:
    """Read CSV or TSV. `usual` is the separator that the suffix suggests."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    separator = max(
        dict.fromkeys([usual, ",", ";", "\t", "|"]),
        key=lambda candidate: _fit(lines(), candidate, names),
    )
    quoted = separator != "\t" or not _has_bare_quotes(lines)
    rows = _csv_rows(source, lines(), separator, quoted)
    return _table(source, rows, "line", "," if separator == ";" else ".", names, limit)


def _fit(lines: Iterator[str], separator: str, names: Sequence[str]) -> tuple[int, float]:
    """How well a separator suits: known names in the best row, then rows of equal width."""
    try:
        reader = csv.reader(lines, delimiter=separator)
        rows = list(islice((row for row in reader if any(row)), HEAD_ROWS))
    except csv.Error:
        return 0, 0.0
    widths = [len(row) for row in rows if len(row) > 1]
    even = max(map(widths.count, widths), default=0) / max(len(rows), 1)
    return max((_known(row, names) for row in rows), default=0), even if even > 0.5 else 0.0


def _has_bare_quotes(lines: Lines) -> bool:
    """Whether a TSV file is the kind without quoting, in which a quote is ordinary text."""
    widths: set[int] = set()
    bare = False
    for line in lines():
        cells = line.rstrip("\r\n").split("\t")
        if len(cells) > 1 or (widths and line.strip()):
            widths.add(len(cells))
        bare = bare or any(c.startswith('"') and not c.endswith('"') for c in cells)
    return bare and len(widths) == 1


def _csv_rows(source: str, lines: Iterator[str], separator: str, quoted: bool) -> Iterator[Row]:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True
    )
    start = 1
    try:
        for cells in reader:
            yield start, [c[1:] if c[:1] == "'" and FORMULA.match(c) else c for c in cells]
            start = reader.line_num + 1
    except csv.Error as error:
        raise WtvError(
            f"{source}, line {start}: a quote in the row that starts here is misplaced or never "
            f"closed (line {reader.line_num}: {error}), so its cells would shift. Close the quoted "
            'cell, and write a quote inside it as "". --limit N reads only the rows before it.'
        ) from error


def read_workbook(path: Path, names: Sequence[str], limit: int | None) -> RawTable:
    """Read the one sheet of an .xlsx file that holds the table."""
    book = require("openpyxl", "files").load_workbook(path, read_only=True, data_only=True)
    try:
        sheet = _choose_sheet(path, book, names)
        return _table(str(path), _sheet_rows(sheet), "row", ".", names, limit)
    finally:
        book.close()


def _choose_sheet(path: Path, book: Any, names: Sequence[str]) -> Any:
    heads = {
        sheet: head
        for sheet in book.worksheets
        if sheet.sheet_state == "visible" and (head := _head(_sheet_rows(sheet)))
    }
    named = [s for s, head in heads.items() if any(_known(cells, names) > 1 for _, cells in head)]
    sheets = named or list(heads) or book.worksheets[:1]
    if len(sheets) > 1:
        raise WtvError(
            f"{path} has several sheets with a table: {listing(s.title for s in sheets)}. "
            "Save the one to read as a file of its own."
        )
    return sheets[0]


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some writers state a wrong size, which would cut the table
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, ["" if value is None else str(value) for value in values]


def _head(rows: Iterable[Row]) -> list[Row]:
    return list(islice((row for row in rows if _filled(row[1])), HEAD_ROWS))


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _known(cells: list[str], names: Sequence[str]) -> int:
    """How many cells are column names that have a role or that the user gave."""
    short = {cell for cell in cells if len(cell) < 100}
    return sum(1 for cell in short if role_of(cell) or any(same(cell, name) for name in names))


def _find_header(head: list[Row], names: Sequence[str]) -> tuple[int, bool]:
    """The position in `head` of the table's first row, and whether that row is a header."""
    rows = [cells for _, cells in head]
    widest = max(map(_filled, rows))
    first = next(i for i, cells in enumerate(rows) if _filled(cells) >= min(widest, 2))
    known = [_known(cells, [name for name in names if not name.isdigit()]) for cells in rows]
    best = max(range(len(rows)), key=lambda i: (known[i], _filled(rows[i]) * bool(known[i]), -i))
    if known[best] > 1 or any(role_of(cell) == "problem" for cell in rows[best]):
        return best, True
    cells = [cell.strip() for cell in rows[first]]
    if known[first]:
        return first, True
    if any(name.isdigit() and name not in cells for name in names):
        return first, False
    has_number = any(_NUMBER.fullmatch(cell) for cell in cells)
    has_sentence = any(re.search(r"[\d?=]", c) and not _NUMBER.fullmatch(c) for c in cells)
    return first, not (has_number and has_sentence or max(map(len, cells)) > 60)


def _table(
    source: str,
    rows: Iterator[Row],
    unit: str,
    decimal: str,
    names: Sequence[str],
    limit: int | None,
) -> RawTable:
    head = _head(rows)
    if not head:
        return RawTable(source, {}, [], unit)
    first, has_header = _find_header(head, names)
    start, header = head[first]
    if first:
        log.info(f"{source}: the table starts at {unit} {start}; what is above is its title.")
    check_width(len(header), f"{source}, {unit} {start}")
    header = [cell.strip() for cell in header] if has_header else [""] * len(header)
    body = (row for row in chain(head[first + has_header :], rows) if _filled(row[1]))
    places, table = [], []
    for place, cells in islice(body, limit):
        places.append(place)
        table.append(_fit_row(cells, header, f"{source}, {unit} {place}", ragged=unit == "row"))
    columns = _name_columns(source, header, table)
    return RawTable(source, columns, places, unit, decimal, headerless=not has_header)


def _fit_row(cells: list[str], header: list[str], where: str, ragged: bool) -> list[str]:
    """Pad or trim a row to the header's width, where that cannot hide shifted cells."""
    if len(cells) == len(header):
        return cells
    lost = header[len(cells) :]
    if _filled(cells[len(header) :]) or (
        not ragged and any(role_of(name) in ("problem", "answer") for name in lost)
    ):
        raise WtvError(
            f"{where} has {len(cells)} cells, but the table has {len(header)} columns. "
            "Put quotes around a cell that holds the separator or a line break, or remove the row."
        )
    return cells[: len(header)] + [""] * len(lost)


def _name_columns(source: str, header: list[str], table: list[list[str]]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    for position, name in enumerate(header):
        values = [cells[position] or None for cells in table]
        if not name and not any(values):
            continue
        if name in columns and role_of(name):
            raise WtvError(f"{source} has two columns named {name}. Rename one of them.")
        name = f"{name} {position + 1}" if name in columns else name
        columns[name or str(position + 1)] = values
    return columns
