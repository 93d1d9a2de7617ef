"""Rows of cells to a table: the separator, the header and damaged rows."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from wtv.errors import WtvError
from wtv.io.export import FORMULA
from wtv.io.raw import MAX_ROW_CHARACTERS, RawTable, check_width
from wtv.problems.names import role_of, same

log = logging.getLogger(__name__)

Row = tuple[int, list[str]]  # the line on which it starts, and its cells
Lines = Callable[[], Iterator[str]]

HEAD_ROWS = 30  # the header is among the first rows that are not blank
_TOTAL = re.compile(r"(grand )?(totals?|sum|average)\s*:?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d[\d.,/]*")


class _QuoteError(WtvError):
    pass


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
    return build_table(source, rows, "line", "," if separator == ";" else ".", names, limit)


def _fit(lines: Iterator[str], separator: str, names: Sequence[str]) -> tuple[int, float]:
    """How well a separator suits: known names in the best row, then rows of equal width."""
    try:
        reader = csv.reader(lines, delimiter=separator)
        rows = list(islice((row for row in reader if any(row)), HEAD_ROWS))
    except csv.Error:
        return 0, 0.0
    widths = [len(row) for row in rows if len(row) > 1]
    even = max(map(widths.count, widths), default=0) / max(len(rows), 1)
    return max((known_names(row, names) for row in rows), default=0), even if even > 0.5 else 0.0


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
        raise _QuoteError(
            f"{source}, line {start}: a quote in the row that starts here is misplaced or never "
            f"closed (line {reader.line_num}: {error}), so its cells would shift. Close the quoted "
            'cell, and write a quote inside it as "".'
        ) from error


def first_rows(rows: Iterable[Row]) -> list[Row]:
    return list(islice((row for row in rows if _filled(row[1])), HEAD_ROWS))


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def known_names(cells: list[str], names: Sequence[str]) -> int:
    """How many cells are column names that have a role or that the user gave."""
    short = {cell for cell in cells if len(cell) < 100}
    return sum(1 for cell in short if role_of(cell) or any(same(cell, name) for name in names))


def _find_header(head: list[Row], names: Sequence[str]) -> tuple[int, bool]:
    """The position in `head` of the table's first row, and whether that row is a header."""
    rows = [cells for _, cells in head]
    widest = max(map(_filled, rows))
    first = next(i for i, cells in enumerate(rows) if _filled(cells) >= min(widest, 2))
    known = [known_names(cells, [name for name in names if not name.isdigit()]) for cells in rows]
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


def build_table(
    source: str,
    rows: Iterator[Row],
    unit: str,
    decimal: str,
    names: Sequence[str],
    limit: int | None,
) -> RawTable:
    """Find the header, and keep up to `limit` rows below it. `unit` is line (CSV) or row."""
    head = first_rows(rows)
    if not head:
        return RawTable(source, {}, [], unit)
    first, has_header = _find_header(head, names)
    start, header = head[first]
    if first:
        log.info(f"{source}: the table starts at {unit} {start}; what is above is its title.")
    check_width(len(header), f"{source}, {unit} {start}")
    header = [cell.strip() for cell in header] if has_header else [""] * len(header)
    body = (row for row in chain(head[first + has_header :], rows) if _filled(row[1]))
    kept: list[Row] = []
    try:
        kept.extend(islice(body, limit))
    except _QuoteError as error:
        raise WtvError(f"{error} --limit {len(kept)} reads the rows before it.") from error
    if kept and len(kept) != limit and _is_total(kept[-1][1]):
        log.info(f"{source}: {unit} {kept.pop()[0]} holds totals, and is left out.")
    if unit == "line":
        _check_widths(source, header, kept)
    width = max([len(header), *(len(cells) for _, cells in kept)])
    check_width(width, source)
    table = [cells + [""] * (width - len(cells)) for _, cells in kept]
    columns = _name_columns(source, header + [""] * (width - len(header)), table)
    return RawTable(source, columns, [row[0] for row in kept], unit, decimal, not has_header)


def _is_total(cells: list[str]) -> bool:
    label, *rest = [cell.strip() for cell in cells if cell.strip()]
    return bool(_TOTAL.fullmatch(label)) and all(_NUMBER.fullmatch(cell) for cell in rest)


def _check_widths(source: str, header: list[str], rows: list[Row]) -> None:
    """Refuse a row with a cell too many or too few: its other cells may have shifted."""
    named = max((i + 1 for i, name in enumerate(header) if name), default=len(header))
    widths = Counter(len(cells) for _, cells in rows if len(cells) >= named)
    # Every row may end in a spare separator that the header lacks.
    width = max(widths, key=lambda w: (widths[w], w == len(header)), default=len(header))
    for line, cells in rows:
        if len(cells) != width or _filled(cells[len(header) :]):
            raise WtvError(
                f"{source}, line {line} has {len(cells)} cells, but the table has {len(header)} "
                "columns. Put quotes around a cell that holds the separator or a line break, "
                "and keep the separators of empty cells."
            )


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
