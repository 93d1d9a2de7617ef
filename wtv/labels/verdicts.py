"""Graded files as labels: one verdict a problem from any number of samples."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from wtv.answers.read import REPORT, SCORES, Answers, read_answers
from wtv.io.formats import Source, read_table
from wtv.labels.joining import id_key
from wtv.problems.names import role_of, same

# They describe a request, not a problem.
BOOKKEEPING = ("problem_index", "sample", "settings", "model_prompt", "model_messages")


def read_labels(source: Source, name: str) -> pd.DataFrame:
    """A table of labels. If it holds any grader's verdicts, `correct` is True, False or None."""
    rows = read_table(source)
    rows = rows.rename(columns={c: "correct" for c in rows.columns if same(c, "correct")})
    if "correct" in rows:
        return rows.assign(correct=as_verdicts(rows["correct"].tolist(), name))
    judged = any(same(c, REPORT) or c == "original_json" for c in rows.columns)
    scored = set(SCORES) & set(rows.columns) and "response" in map(role_of, rows.columns)
    if judged or scored:
        answers = read_answers(source)
        if stored := answers.verdicts():
            return pd.DataFrame(answers.rows).assign(correct=pd.Series(stored[1], dtype=object))
    return rows


def as_verdicts(cells: list[Any], name: str) -> pd.Series:
    stored = Answers(name, [{"correct": cell} for cell in cells], [], (), False).verdicts()
    return pd.Series(stored and stored[1], dtype=object)


def runs(rows: pd.DataFrame, stem: str) -> Iterator[tuple[str, pd.DataFrame]]:
    """A graded file model by model: an average over different models would mean nothing."""
    if not {"correct", "model"} <= set(rows.columns):
        yield stem, rows
        return
    for model, part in rows.groupby(rows["model"].map(id_key), sort=False):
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
