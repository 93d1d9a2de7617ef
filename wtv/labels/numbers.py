"""The numbers in a column, as people and spreadsheets write them."""

import math
import re
import unicodedata
from typing import Any

from wtv.problems.fields import is_missing

_NO_NUMBER = re.compile(
    r"n/?a|nan|none|null|<na>|[-–—?]+|#(div/0!|n/a|name\?|null!|num!|ref!|value!|spill!|calc!)",
    re.IGNORECASE,
)
_CURRENCY = re.compile(r"[$€£¥] ?| [$€£¥]")
_NEGATIVE = re.compile(r"[−–](.+)|\((.+)\)|(.+)-")  # as typographers and accountants write it
# The groups of thousands, by the decimal mark.
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([, '’]\d{3})+(\.\d+)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([. '’]\d{3})+(,\d+)?"),
}
FEW = 0.1  # the share of odd cells up to which a column still holds numbers


def read_numbers(cells: list[Any], booleans: bool = False) -> list[float | None]:
    """Each cell as a number. An empty cell or an error value is NaN, and anything else None.

    One decimal mark serves the whole column: the one that reads more of it.
    """
    with_point = [_number(cell, ".", booleans) for cell in cells]
    if None not in with_point:
        return with_point
    with_comma = [_number(cell, ",", booleans) for cell in cells]
    return with_comma if with_comma.count(None) < with_point.count(None) else with_point


def is_mostly_numbers(numbers: list[float | None]) -> bool:
    """Whether the cells that are no number look like slips, and not like classes."""
    values = [number for number in numbers if number is not None and not math.isnan(number)]
    odd = numbers.count(None)
    return len(set(values)) > 2 and odd <= max(1, FEW * len(values))


def _number(cell: Any, decimal: str, booleans: bool) -> float | None:
    if is_missing(cell):
        return math.nan
    if isinstance(cell, bool) and not booleans:
        return None
    scale = 1
    if isinstance(cell, str):
        cell = unicodedata.normalize("NFKC", cell).strip()
        if _NO_NUMBER.fullmatch(cell):
            return math.nan
        scale = 100 if cell.endswith("%") else 1
        cell = _CURRENCY.sub("", cell).removesuffix("%").strip()
        if negative := _NEGATIVE.fullmatch(cell):
            cell = "-" + "".join(negative.groups(""))
        if _GROUPED[decimal].fullmatch(cell):
            cell = re.sub(rf"[^-+\d{decimal}]", "", cell)
        if "_" in cell:  # Python alone reads 1_2 as a number
            return None
        cell = cell.replace(decimal, ".")
    try:
        number = float(cell) / scale
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else math.nan
