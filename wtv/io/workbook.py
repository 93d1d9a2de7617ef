"""An .xlsx file to a table, with each cell as the user typed it."""

import datetime
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from wtv.errors import WtvError, listing, require
from wtv.io.csv_reader import SheetRow, build_table, first_rows
from wtv.io.export import without_formula_guard
from wtv.io.raw import MAX_DOCUMENT_BYTES, Headings, RawTable, Spoiled


def read_workbook(path: Path, headings: Headings, limit: int | None) -> RawTable:
    """Read the one sheet that holds the table."""
    openpyxl = require("openpyxl", "files")
    try:
        with ZipFile(path) as archive:
            if sum(item.file_size for item in archive.infolist()) > MAX_DOCUMENT_BYTES:
                raise WtvError(f"{path} unpacks to over 1 GiB. Save it as CSV.")
        with path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheet = _choose_sheet(path, book, headings)
            formulas = openpyxl.load_workbook(file, read_only=True)[sheet.title]
            rows = _sheet_rows(sheet, formulas)
            return build_table(str(path), rows, "row", ".", headings, limit)
    except (BadZipFile, KeyError, SyntaxError) as error:
        raise WtvError(f"{path} is not a sound .xlsx file ({error}). Save it again.") from error


def _choose_sheet(path: Path, book: Any, headings: Headings) -> Any:
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    heads = {sheet: list(first_rows(_sheet_rows(sheet, sheet))) for sheet in visible}
    filled = [sheet for sheet in visible if heads[sheet]]
    named = [sheet for sheet in filled if any(headings.count(r.cells) > 1 for r in heads[sheet])]
    sheets = named or filled or book.worksheets[:1]
    if len(sheets) > 1:
        raise WtvError(
            f"{path} has several sheets with a table: {listing(s.title for s in sheets)}. "
            "Save the one to read as a file of its own."
        )
    return sheets[0]


def _sheet_rows(values: Any, formulas: Any) -> Iterator[SheetRow]:
    """The rows of a sheet that was opened twice: for its values and for its formulas."""
    values.reset_dimensions()  # some writers state a wrong size, which would cut the table
    formulas.reset_dimensions()
    for number, (row, written) in enumerate(zip(values.rows, formulas.values, strict=True), 1):
        cells = list(map(_typed, row, written))
        while cells and not cells[-1]:  # formatting alone makes cells, as far out as column XFD
            cells.pop()
        yield SheetRow(number, cells)


def _typed(cell: Any, formula: Any) -> str:
    value = cell.value
    if value is None:  # a formula that no spreadsheet has computed is text that starts with =
        return formula if isinstance(formula, str) else ""
    if cell.data_type == "e" or isinstance(
        value, datetime.date | datetime.time | datetime.timedelta
    ):
        return Spoiled(str(value).removesuffix(" 00:00:00"))
    if cell.data_type != "n":  # a spreadsheet keeps the apostrophe of a CSV file that it opens
        return without_formula_guard(str(value))
    style = cell.number_format
    if re.fullmatch("00+", style) and value == int(value):
        return str(int(value)).zfill(len(style))
    if style.endswith("%"):
        return f"{value * 100:.15g}%"
    if "?/" in style:
        fraction = Fraction(value).limit_denominator(9999)
        if abs(fraction - value) < 1e-12:
            return str(fraction)
    return f"{value:.15g}" if isinstance(value, float) else str(value)
