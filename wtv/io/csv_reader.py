"""The CSV reader. Rows of cells become a table: the separator, the header and damaged rows."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, zip_longest
from statistics import mode
from typing import Any, NamedTuple

from wtv.errors import WtvError
from wtv.io.export import without_formula_guard
from wtv.io.raw import MAX_ROW_CHARACTERS, DamagedRow, Headings, RawTable, check_width
from wtv.messages import log

HEAD_ROWS = 30  # the header is among the first rows that are not blank
LONGEST_NAME = 60
_TOTAL = re.compile(r"(grand )?(totals?|sum|average)\s*:?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d[\d.,/]*")


class SheetRow(NamedTuple):
    number: int  # of the line on which it starts
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]


class _QuoteError(DamagedRow):
    pass


def read_delimited(
    source: str,
    lines: Callable[[], Iterator[str]],
    usual: str,
    headings: Headings,
    limit: int | None,
) -> RawTable:
    """Read CSV or TSV. `usual` is the separator that the suffix suggests."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    separator = max([usual, ",", ";", "\t", "|"], key=lambda mark: _fit(lines(), mark, headings))
    decimal = "," if separator == ";" else "."
    try:
        rows = _csv_rows(source, lines(), separator, csv.QUOTE_MINIMAL, headings.skipped)
        return build_table(source, rows, "line", decimal, headings, limit)
    except _QuoteError:
        if separator != "\t":
            raise
    # TSV also exists without quoting, where a quote is ordinary text.
    rows = _csv_rows(source, lines(), separator, csv.QUOTE_NONE, headings.skipped)
    return build_table(source, rows, "line", decimal, headings, limit)


def _fit(lines: Iterator[str], separator: str, headings: Headings) -> tuple[int, int]:
    """How well a separator suits: known names in the best row, then rows of equal width."""
    rows = list(islice(filter(any, csv.reader(lines, delimiter=separator)), HEAD_ROWS))
    widths = [len(row) for row in rows if len(row) > 1]
    equal = max(map(widths.count, widths), default=0)
    return max(map(headings.count, rows), default=0), equal if 2 * equal > len(rows) else 0


def _csv_rows(
    source: str, lines: Iterator[str], separator: str, quoting: Any, skipped: frozenset[str]
) -> Iterator[SheetRow]:
    reader = csv.reader(
        lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True
    )
    while True:
        start = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if str(start) in skipped:  # the reader goes on at the next line
                log.warning(f"{source}: lines {start} to {reader.line_num} are left out.")
                continue
            raise _QuoteError(
                f"{source}, line {start}: a quote in the row that starts here is misplaced or "
                f"never closed (line {reader.line_num}: {error}), so its cells would shift. Close "
                'the quoted cell, and write a quote inside it as "".',
                start,
            ) from error
        if str(start) not in skipped:
            yield SheetRow(start, list(map(without_formula_guard, cells)))


def first_rows(rows: Iterable[SheetRow]) -> Iterator[SheetRow]:
    return islice((row for row in rows if row.filled), HEAD_ROWS)


def _find_header(head: list[SheetRow], headings: Headings) -> tuple[SheetRow, bool]:
    """The table's first row, below any title, and whether that row is a header."""
    named = [row for row in head if headings.count(row.cells)]
    best = max(named, key=lambda row: (headings.count(row.cells), len(row.filled)), default=None)
    if best and (headings.count(best.cells) > 1 or any(map(headings.is_main, best.cells))):
        return best, True
    first = next((row for row in head if len(row.filled) > 1), head[0])
    if first in named:
        return first, True
    if not headings.numbers <= set(first.filled):
        return first, False
    words = [cell for cell in first.filled if not _NUMBER.fullmatch(cell)]
    has_number = len(words) < len(first.filled)
    has_question = any(re.search(r"[\d?=]", cell) for cell in words)
    is_data = (has_number and has_question) or max(map(len, first.filled)) > LONGEST_NAME
    return first, not is_data


def build_table(
    source: str,
    rows: Iterator[SheetRow],
    unit: str,
    decimal: str,
    headings: Headings,
    limit: int | None,
) -> RawTable:
    """Find the header, and keep up to `limit` rows below it. `unit` is line (CSV) or row."""
    head = list(first_rows(rows))
    if not head:
        return RawTable(source, {}, [], unit)
    first, is_header = _find_header(head, headings)
    if first != head[0]:
        log.info(f"{source}: the table starts at {unit} {first.number}, below a title.")
    check_width(len(first.cells), f"{source}, {unit} {first.number}")
    header = [cell.strip() if is_header else "" for cell in first.cells]
    below = head[head.index(first) + 1 :] if is_header else head[head.index(first) :]
    body = list(islice((row for row in chain(below, rows) if row.filled), limit))
    if body and len(body) != limit and _is_total(body[-1]):
        log.info(f"{source}: {unit} {body.pop().number} holds totals, and is left out.")
    if body and unit == "line":
        _check_widths(source, header, body)
    columns = _columns(source, header, body, headings)
    return RawTable(source, columns, [row.number for row in body], unit, decimal, not is_header)


def _is_total(row: SheetRow) -> bool:
    label, *rest = row.filled
    return bool(_TOTAL.fullmatch(label)) and all(map(_NUMBER.fullmatch, rest))


def _check_widths(source: str, header: list[str], body: list[SheetRow]) -> None:
    """Refuse a row with a cell too many or too few: its other cells may have shifted."""
    named = max((place for place, name in enumerate(header, 1) if name), default=len(header))
    # The header, or every row, may end in a spare separator that the other lacks.
    width = mode([len(row.cells) for row in body if len(row.cells) >= named] or [named])
    for number, cells in body:
        if len(cells) != width or "".join(cells[len(header) :]).strip():
            raise DamagedRow(
                f"{source}, line {number} has {len(cells)} cells, but the table has {len(header)} "
                "columns. Put quotes around a cell that holds the separator or a line break, "
                "and keep the separators of empty cells.",
                number,
            )


def _columns(
    source: str, header: list[str], body: list[SheetRow], headings: Headings
) -> dict[str, list[Any]]:
    check_width(max((len(row.cells) for row in body), default=0), source)
    columns: dict[str, list[Any]] = {}
    by_column = zip_longest(header, *(row.cells for row in body), fillvalue="")
    for place, (name, *cells) in enumerate(by_column, 1):
        if name in columns and headings.count([name]):
            raise WtvError(f"{source} has two columns named {name}. Rename one of them.")
        if name in columns:
            name = f"{name} {place}"
        if name or any(cells):
            columns[name or str(place)] = [cell or None for cell in cells]
    return columns
