"""The verdicts that a file already holds, whichever grader gave them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wtv.answers import columns
from wtv.errors import WtvError, listing
from wtv.grading.judge import parse_report
from wtv.problems.derive import unwrapped
from wtv.problems.fields import is_missing
from wtv.problems.names import same

# The names of verdicts in files of no known layout.
SCORES = ("correctness", "is_correct", "score", "exact_match", "true_false")
_RIGHT = ("true", "1", "1.0", "yes")
_WRONG = ("false", "0", "0.0", "no")
_UNDECIDED = ("", "null", "none", "na", "n/a", "nan", "undecided")


@dataclass(frozen=True)
class Stored:
    column: str
    verdicts: list[bool | None]


def stored_verdicts(records: Sequence[Mapping[str, Any]], source: str) -> Stored | None:
    """Those of `correct`, else of a judge's reports, else of a score that is only ever 0 or 1."""
    if columns.CORRECT in records[0]:
        cells = [record[columns.CORRECT] for record in records]
        if any(isinstance(unwrapped(cell), list) for cell in cells):
            return None  # those of several responses, which have not been found
        return Stored(columns.CORRECT, checked_verdicts(cells, source))
    if any(isinstance(record.get(columns.REPORT), str) for record in records):
        return Stored(columns.REPORT, list(map(report_verdict, records)))
    if columns.PROMPT in records[0]:  # `wtv solve` wrote it, so a score came with its input
        return None
    for name in (own for known in SCORES for own in records[0] if same(own, known)):
        cells = [record.get(name) for record in records]
        if are_verdicts(cells):
            return Stored(name, list(map(as_verdict, cells)))
    return None


def checked_verdicts(cells: Sequence[Any], source: str) -> list[bool | None]:
    if unknown := _other_words(cells):
        raise WtvError(
            f"{source}: `correct` must be true, false or empty, not "
            f"{listing(sorted(unknown), 3)}. Mend those rows, or rename the column."
        )
    return list(map(as_verdict, cells))


def are_verdicts(cells: Sequence[Any]) -> bool:
    """Whether some cell is true or false, and all the others are so or empty."""
    return not _other_words(cells) and any(as_verdict(cell) is not None for cell in cells)


def as_verdict(cell: Any) -> bool | None:
    word = _word(cell)
    return word in _RIGHT if word in (*_RIGHT, *_WRONG) else None


def report_verdict(record: Mapping[str, Any]) -> bool | None:
    report, generation = record.get(columns.REPORT), record.get(columns.GENERATION)
    if not isinstance(report, str):
        return None
    return parse_report(report, generation if isinstance(generation, str) else "")


def _other_words(cells: Sequence[Any]) -> set[str]:
    return set(map(_word, cells)) - {*_RIGHT, *_WRONG, *_UNDECIDED}


def _word(cell: Any) -> str:
    cell = unwrapped(cell)
    return "" if is_missing(cell) else str(cell).strip().lower()
