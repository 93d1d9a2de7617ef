"""A source as a table: its header is found by the roles' names, and its numbers are numbers."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import pandas as pd

from wtv.io.formats import Source, load
from wtv.io.raw import Headings, RawTable, Spoiled, squeezed
from wtv.messages import log
from wtv.problems.names import ROLES, TEXT_ROLES, key, role_of

# Leading zeros and long runs of digits are codes, not quantities.
_INTEGER = re.compile(r"-?(?:0|[1-9]\d{0,14})", re.ASCII)
_DECIMAL = re.compile(_INTEGER.pattern + r"(?:\.\d+)?(?:[eE][-+]\d{1,2})?", re.ASCII)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(\.\d{3})+(,\d+)?")


def read_raw(
    source: Source, names: Iterable[str] = (), limit: int | None = None, skipped: Iterable[str] = ()
) -> RawTable:
    """The first `limit` rows, as typed. `names` are columns that the user has named."""
    given = {part for name in names for part in name.split("+") if part}
    numbers = frozenset(filter(str.isdigit, given))
    known = (given - numbers).union(*ROLES.values())
    main = frozenset(map(squeezed, ROLES["problem"]))
    headings = Headings(
        frozenset(map(squeezed, known)), main, numbers, frozenset(given), frozenset(skipped)
    )
    return load(source, headings, limit)


def read_table(source: Source) -> pd.DataFrame:
    """Every column of a source. No role is needed; problems and answers stay as typed."""
    return as_table(read_raw(source))


def as_table(raw: RawTable) -> pd.DataFrame:
    return as_frame(raw, texts=[name for name in raw.columns if role_of(name) in TEXT_ROLES])


def as_frame(raw: RawTable, texts: Collection[str], ids: Collection[str] = ()) -> pd.DataFrame:
    """A DataFrame with number columns as numbers, except those named in `texts`.

    Ids become numbers only where that loses nothing: `3.2` and `3.20` are two ids.
    """
    series = {}
    for name, cells in raw.columns.items():
        is_id = name in ids or role_of(name) == "id" or key(name).endswith("_id")
        if raw.decimal and name not in texts:
            cells = _numbers(raw, name, is_id)
        kinds = set(map(type, cells))
        if Spoiled in kinds:
            cells = [str(cell) if isinstance(cell, Spoiled) else cell for cell in cells]
        column = pd.Series(cells, dtype=object)
        if kinds in ({int}, {float}, {bool}):
            column = column.infer_objects()
        elif float in kinds and kinds <= {int, float, type(None)} and name not in texts:
            column = column.astype(float)
        series[name] = column
    return pd.DataFrame(series)


def _with_decimal_points(raw: RawTable, name: str, texts: list[str]) -> list[str]:
    """Between semicolons, a comma is the decimal mark. Only its column tells what a point is."""
    pointed = [text for text in texts if "." in text]
    if pointed and all(map(_GROUPED.fullmatch, pointed)):
        if any("," in text or text.count(".") > 1 for text in texts):
            texts = [text.replace(".", "") for text in texts]
        else:
            log.warning(
                f"{raw.source}: {pointed[0]} in the column {name} is read with a decimal point. "
                "If the point groups thousands, save the file without it."
            )
    return [text.replace(",", ".") for text in texts]


def _numbers(raw: RawTable, name: str, is_id: bool) -> list[Any]:
    """A column of text as numbers if every cell is one, and otherwise as it is."""
    cells = raw.columns[name]
    if not set(map(type, cells)) <= {str, type(None)}:
        return cells
    texts = [(cell or "").strip() for cell in cells]
    if is_id:
        texts = [text.removesuffix(".0") for text in texts]  # as pandas writes the id 12
    elif raw.decimal == ",":
        texts = _with_decimal_points(raw, name, texts)
    form = _INTEGER if is_id else _DECIMAL
    if not all(form.fullmatch(text) for text in texts if text):
        return cells
    return [_number(text) if text else None for text in texts]


def _number(text: str) -> float:
    return int(text) if _INTEGER.fullmatch(text) else float(text)
