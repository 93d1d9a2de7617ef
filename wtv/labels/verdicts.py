"""Graded files as labels: one verdict a problem from any number of samples."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from wtv.answers import columns
from wtv.answers.layouts import in_own_spelling, is_another_tools
from wtv.answers.read import AnswerFile, answers_in
from wtv.answers.records import as_columns
from wtv.answers.stored import SCORES, are_verdicts, checked_verdicts, stored_verdicts
from wtv.io.export import plain
from wtv.io.formats import Source
from wtv.io.raw import RawTable
from wtv.problems.keys import id_key
from wtv.problems.loading import as_table, read_raw
from wtv.problems.names import role_of, same

BOOKKEEPING = columns.BOOKKEEPING
# The rows that match a dump may be any part of their run, so its plan says nothing about them.
_PLAN = [columns.PLANNED_PROBLEMS, columns.PLANNED_SAMPLES]


def read_labels(source: Source, name: str) -> pd.DataFrame:
    """A table of labels. If it holds any grader's verdicts, `correct` is True, False or None."""
    raw = read_raw(source)
    known = in_own_spelling(raw).columns
    has_responses = "response" in map(role_of, known)
    is_graded = not known.keys().isdisjoint({columns.CORRECT, columns.REPORT, *SCORES})
    is_others = is_another_tools(raw)
    if is_others or (is_graded and has_responses):
        file = answers_in(raw, {}, is_file=False)
        if is_others or file.verdicts_from:
            return _as_labels(file, raw)
    rows = as_table(raw)
    rows = rows.rename(columns={c: columns.CORRECT for c in rows if same(c, columns.CORRECT)})
    if columns.CORRECT in rows:
        verdicts = checked_verdicts(rows[columns.CORRECT].tolist(), name)
        rows[columns.CORRECT] = pd.Series(verdicts, dtype=object)
    return rows


def _as_labels(file: AnswerFile, raw: RawTable) -> pd.DataFrame:
    cells = as_columns([dict(answer.record) for answer in file.answers])
    rows = as_table(replace(raw, columns=cells, places=range(len(file.answers))))
    if file.verdicts_from:
        verdicts = [a.verdict if a.outcome.is_attempt else None for a in file.answers]
        rows[columns.CORRECT] = pd.Series(verdicts, dtype=object)
    return rows.drop(columns=_PLAN, errors="ignore")


def own_verdicts(table: pd.DataFrame) -> pd.Series | None:
    """The verdicts in a dump's own table, if it was extracted from any grader's file."""
    is_ours = columns.GRADED_BY in table
    if not is_ours and "response" not in map(role_of, table.columns):
        return None
    wanted = (columns.CORRECT, columns.REPORT, columns.GENERATION, columns.PROMPT, *SCORES)
    cells = {ours: table[name] for ours in wanted for name in table if same(name, ours)}
    if columns.CORRECT in cells and not is_ours and not are_verdicts(plain(cells[columns.CORRECT])):
        del cells[columns.CORRECT]  # it may name the right option
    stored = stored_verdicts(plain(pd.DataFrame(cells).to_dict("records")) or [{}], "The dump")
    return pd.Series(stored.verdicts, dtype=object) if stored else None


def runs(rows: pd.DataFrame, stem: str) -> Iterator[tuple[str, pd.DataFrame]]:
    """Verdicts or places model by model, each under the name of the model that answered.

    An average over different models would mean nothing.
    """
    if columns.MODEL not in rows or not {columns.CORRECT, "place"} & set(rows.columns):
        yield stem, rows
        return
    for model, part in rows.groupby(rows[columns.MODEL].map(id_key), sort=False):
        yield str(model) or stem, part.reset_index(drop=True)


def correctness(verdicts: list[bool | None], matches: list[list[int]]) -> dict[str, list[Any]]:
    """`correct` is true or false, or the share of the decided samples if some problem has both."""
    decided = [[verdicts[row] for row in rows if verdicts[row] is not None] for rows in matches]
    shares = [samples.count(True) / len(samples) if samples else None for samples in decided]
    names = {1.0: "correct", 0.0: "wrong", None: "undecided"}
    words = [
        names.get(share, "mixed") if rows else None
        for share, rows in zip(shares, matches, strict=True)
    ]
    if "mixed" in words:
        return {"correct": shares, "verdict": words}
    return {"correct": [None if s is None else bool(s) for s in shares], "verdict": words}
