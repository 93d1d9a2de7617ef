"""What makes two rows the same problem: its key, and its text."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from wtv.problems.fields import is_missing

KEY_COLUMN = "problem_key"  # holds the keys where the input has no column that can
POSITION_COLUMNS = (KEY_COLUMN, "problem_index")
MARK = "#"  # between a blank or shared id and its row


def text_key(value: Any) -> str:
    """A text without the spacing that editors and spreadsheets change."""
    return "" if is_missing(value) else " ".join(str(value).split())


def id_key(value: Any) -> str:
    """An id as text. pandas and spreadsheets hold the id 7 as 7.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if isinstance(value, int) else text_key(value)


def assign_keys(ids: Sequence[Any], texts: Sequence[Any]) -> list[str]:
    """A key for each row, equal only for the samples of one problem.

    It is the row's id. A blank id, or one that several problems share, gets the position of the
    problem's first row as well (`#3`, `7#12`), so that it never reads as another problem's id.
    """
    problems = list(zip(map(id_key, ids), map(str, texts), strict=True))
    first_rows: dict[tuple[str, str], int] = {}
    for row, problem in enumerate(problems):
        first_rows.setdefault(problem, row)
    uses = Counter(name for name, _ in first_rows)
    return [
        name if name and uses[name] == 1 else f"{name}{MARK}{first_rows[name, text]}"
        for name, text in problems
    ]
