"""What a leak is worth: accuracy with the problems that are marked as seen, and without them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wtv.analysis.tally import accuracy_of
from wtv.analysis.wording import change_span, counted
from wtv.answers.answer import Record
from wtv.errors import WtvError, listing
from wtv.intervals import Interval, average, gap
from wtv.problems.fields import difficulty_value
from wtv.problems.keys import id_key
from wtv.problems.names import same

Rows = Sequence[Mapping[str, Any]]

_OF_WTV = ("flagged", "overlap")  # an audit's column and an overlap's
_NAME = re.compile(  # the second file's column of one name is `NAME (file)`
    r"((is|was|in)[ _])?(flagged|overlap|marked|leak(ed)?|seen|contaminated|memori[sz]ed|"
    r"train(ed|ing)([ _](on|set|data))?)( \(.*\))?",
    re.I,
)
_MARKS = {
    **dict.fromkeys(["true", "1", "yes", "seen", "leaked", "contaminated"], 1.0),
    **dict.fromkeys(["verbatim", "reworded", "other numbers"], 1.0),
    **dict.fromkeys(["false", "0", "no", "unseen", "clean", "none"], 0.0),
    "": np.nan,
}


def marks_in(rows: Rows, named: str | None = None) -> dict[str, np.ndarray]:
    """The columns that mark problems as seen. Each is (rows,): 1, 0, or NaN for no label."""
    names = dict.fromkeys(name for row in rows for name in row)
    found = {}
    for name in (n for n in names if (same(n, named) if named else _NAME.fullmatch(n))):
        words = [id_key(row.get(name)).casefold() for row in rows]
        if named and (unknown := set(words) - _MARKS.keys()):
            raise WtvError(
                f"--leak {name} must be true or false, not {listing(sorted(unknown), 3)}."
            )
        if any(words) and set(words) <= _MARKS.keys():
            marks = np.array([_MARKS[word] for word in words])
            is_a_list_of_leaks = not (marks == 0).any() and not name.startswith(_OF_WTV)
            found[name] = np.nan_to_num(marks) if is_a_list_of_leaks else marks
    return found


def leak_worth(
    who: str, rows: Rows, codes: np.ndarray, families: np.ndarray, named: str | None
) -> tuple[Record, list[str]]:
    """The figures and the findings for one model's answers. A problem is marked by any column."""
    if not (columns := marks_in(rows, named)):
        return {}, []
    marks, by = np.array(list(columns.values())), " or ".join(f"`{name}`" for name in columns)
    is_marked, is_clean = (marks == 1).any(axis=0), (marks == 0).all(axis=0)
    whole, marked, clean = (
        accuracy_of(codes[among], families[among])
        for among in (is_marked | is_clean, is_marked, is_clean)
    )
    record: Record = {
        "marked": marked.count,
        "unmarked": clean.count,
        "unmarked_accuracy": clean.value,
        "unmarked_low": clean.low,
        "unmarked_high": clean.high,
    }
    if not marked.count or not clean.count:
        which = "every" if marked.count else "no"
        return record, [f"{by} marks {which} problem, so there is nothing to compare for {who}."]
    # The score exceeds that of the unmarked problems by the marked ones' share of their lead.
    lead = gap(*(Interval(e.value, e.low, e.high, e.families) for e in (marked, clean)))
    value, low, high = (marked.count / whole.count * end for end in lead[:3])
    record |= {"leak_worth": value, "leak_worth_low": low, "leak_worth_high": high}
    answers = counted(whole.count, "answer" if all(is_marked | is_clean) else "labelled answer")
    findings = [
        f"{who} scores {whole.value:.1%} on {answers} and {clean.value:.1%} on the "
        f"{clean.count:,} whose problems {by} does not mark, so the marked problems "
        f"{'raise' if value >= 0 else 'lower'} its score by {abs(100 * value):.1f} points, which "
        f"{'may be' if low <= 0 <= high else 'is more than'} chance (95% interval: "
        f"{change_span(low, high)})."
    ]
    if value > 0:
        findings.append(_easier(rows, families, is_marked, is_clean))
    return record, findings


def _easier(rows: Rows, families: np.ndarray, is_marked: np.ndarray, is_clean: np.ndarray) -> str:
    levels = np.array([difficulty_value(row.get("difficulty")) for row in rows])
    marked, clean = (average(levels[among], families[among]) for among in (is_marked, is_clean))
    means = f"their mean difficulty is {marked.value:.1f}, against {clean.value:.1f} for the others"
    if marked.value >= clean.value:
        return f"The marked problems are not rated easier: {means}."
    evidence = f": {means}" if marked.value < clean.value else ""  # both may be NaN
    return (
        f"The marked problems may simply be easier{evidence}. If so, they also raise the score of "
        "a model that never saw them, so compare with one."
    )
