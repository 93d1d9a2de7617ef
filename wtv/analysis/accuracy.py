"""Graded answers to accuracy, overall and by group, with intervals and what is left open."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wtv.answers.marks import mark_by_rules
from wtv.answers.read import Answers, Row, is_cut_off, problem_keys, read_answers
from wtv.errors import WtvError, listing
from wtv.grading.final import final_answer
from wtv.grading.notation import squeeze, tidy
from wtv.grading.rules import LONGEST_ANSWER
from wtv.grading.statistics import majority, pass_at, proportion
from wtv.labels.groups import NONE, Groups, difficulty_groups, label_groups, token_groups
from wtv.problems.fields import is_missing
from wtv.problems.names import key, same

log = logging.getLogger(__name__)

GRID = "domain_difficulty"
STANDARD = ("domain", "difficulty", "tokens", "samples")


@dataclass(frozen=True)
class _Run:
    """One model's rows. Each array is (rows,)."""

    name: str
    rows: list[Row]
    problem: np.ndarray  # numbers the problems from 0
    outcome: np.ndarray  # "correct", "wrong", "undecided" or "failed"
    cut_off: np.ndarray

    @property
    def open(self) -> np.ndarray:
        """Rows that could still turn out right."""
        return (self.outcome != "correct") & ((self.outcome != "wrong") | self.cut_off)


def accuracy(
    graded: Any,
    *,
    by: str | Sequence[str] = (),
    depth: int = 1,
    bands: str | int = "auto",
    column: Sequence[str] | Mapping[str, str] = (),
) -> pd.DataFrame:
    """One row a model and group. Each model's overall row comes first.

    `graded` is a file or a DataFrame, a list of those, or a mapping from a name to each. `by`
    takes domain, difficulty, domain_difficulty, tokens, samples or any column; by default all
    that the files allow, but for domain_difficulty. "all" stands for those and that one too.
    """
    if depth < 1:
        raise WtvError("--depth must be 1 or more.")
    runs = _runs(graded, column)
    rows = [row for run in runs for row in run.rows]
    records = [_record(run, "overall", "all", np.arange(len(run.rows))) for run in runs]
    asked = [n.strip() for item in ([by] if isinstance(by, str) else by) for n in item.split(",")]
    names = [
        n for name in asked or STANDARD for n in ((*STANDARD, GRID) if name == "all" else [name])
    ]
    for name in dict.fromkeys(names):
        before = len(records)
        if key(name) == "samples":
            records += [record for run in runs for record in _sample_records(run)]
        elif groups := _groups(rows, name, depth, bands):
            records += _group_records(runs, groups)
        if name in asked and len(records) == before and key(name) != "overall":
            raise WtvError(
                f"--by {name}: the rows have nothing to group by. Their columns are "
                f"{listing(dict.fromkeys(c for row in rows for c in row), 40)}."
            )
    return pd.DataFrame(records)


def _group_records(runs: list[_Run], groups: Groups) -> Iterator[Row]:
    """The groups number the rows of all runs end to end, so that every model has the same bands."""
    starts = np.cumsum([0, *(len(run.rows) for run in runs)])
    for label, members in groups.members.items():
        cell = {"domain": label[0], "difficulty": label[1]} if groups.name == GRID else {}
        for run, start, stop in zip(runs, starts, starts[1:], strict=False):
            if own := [at - start for at in members if start <= at < stop]:
                name = " × ".join(cell.values()) or label
                yield _record(run, groups.name, name, np.array(own)) | cell


def _groups(rows: list[Row], name: str, depth: int, bands: str | int) -> Groups | None:
    kind = key(name)
    if kind == "difficulty":
        return difficulty_groups(rows, bands)
    if kind in ("tokens", "reasoning_tokens", "completion_tokens"):
        return token_groups(
            rows, ["reasoning_tokens", "completion_tokens"] if kind == "tokens" else [kind]
        )
    if kind != GRID:
        found = next((c for row in rows for c in row if c == name or same(c, name)), name)
        return label_groups(rows, found, depth)
    domains, levels = label_groups(rows, "domain", depth), difficulty_groups(rows, bands)
    if not domains or not levels:
        return None
    cells: dict[Any, list[int]] = {
        (domain, level): sorted(set(ours) & set(theirs))
        for domain, ours in domains.members.items()
        for level, theirs in levels.members.items()
        if NONE not in (domain, level)
    }
    return Groups(GRID, cells)


def _runs(graded: Any, column: Sequence[str] | Mapping[str, str]) -> list[_Run]:
    single = isinstance(graded, str | os.PathLike | pd.DataFrame)
    if single or (isinstance(graded, Sequence) and graded and isinstance(graded[0], Mapping)):
        graded = [graded]
    named = graded.items() if isinstance(graded, Mapping) else ((None, item) for item in graded)
    parts = []
    for given, source in named:
        answers = read_answers(source, column)
        models = defaultdict(list)
        for row in _with_verdicts(answers):
            models["" if is_missing(row.get("model")) else str(row["model"])].append(row)
        for model, rows in models.items():
            name = given if given and len(models) == 1 else model or Path(answers.source).stem
            parts.append((str(name), answers.source, rows))
    if not parts:
        raise WtvError("Give at least one graded file.")
    names = [name for name, _, _ in parts]
    names = [f"{n} ({source})" if names.count(n) > 1 else n for n, source, _ in parts]
    names = [
        f"{n} {names[: at + 1].count(n)}" if names.count(n) > 1 else n for at, n in enumerate(names)
    ]
    if len({frozenset(str(row.get("problem")) for row in rows) for _, _, rows in parts}) > 1:
        log.warning("The models have not answered the same problems: compare with care.")
    return [_run(name, rows) for name, (_, _, rows) in zip(names, parts, strict=True)]


def _with_verdicts(answers: Answers) -> list[Row]:
    stored = answers.verdicts()
    if stored is None:
        answers.require_gradable()
        log.info(f"{answers.source} is not graded, so the rules grade it now.")
        return mark_by_rules(answers)
    if stored[0] != "correct":
        log.info(f"{answers.source}: the verdicts are those in `{stored[0]}`.")
    rows = []
    for row, verdict in zip(answers.rows, stored[1], strict=True):
        absent = answers.has_generations and row["model_generation"] is None
        # A table that was saved as CSV cannot tell an empty generation from a missing one.
        if row["model_generation"] is None and (row.get("error") or (absent and verdict is None)):
            rows.append(row | {"correct": None, "grade_reason": "failed request"})
        else:
            rows.append(row | {"correct": verdict})
    return rows


def _run(name: str, rows: list[Row]) -> _Run:
    numbers: dict[tuple, int] = {}
    problem = [numbers.setdefault(problem, len(numbers)) for problem in problem_keys(rows)]
    words = {True: "correct", False: "wrong", None: "undecided"}
    outcome = [
        "failed" if row.get("grade_reason") == "failed request" else words[row["correct"]]
        for row in rows
    ]
    return _Run(
        name, rows, np.array(problem), np.array(outcome), np.array(list(map(is_cut_off, rows)))
    )


def _record(run: _Run, by: str, group: str, members: np.ndarray) -> Row:
    outcome, problem = run.outcome[members], run.problem[members]
    right = outcome == "correct"
    share, low, high = proportion(
        np.bincount(problem, right), np.bincount(problem, outcome != "failed")
    )
    return {
        "model": run.name,
        "by": by,
        "group": group,
        "n": len(members),
        "problems": len(set(problem.tolist())),
        **{
            kind: int((outcome == kind).sum())
            for kind in ("correct", "wrong", "undecided", "failed")
        },
        "cut_off": int(run.cut_off[members].sum()),
        "accuracy": share,
        "ci_low": low,
        "ci_high": high,
        "at_least": right.mean(),
        "at_most": (right | run.open[members]).mean(),
    }


def _sample_records(run: _Run) -> Iterator[Row]:
    """pass@k for powers of two and for all samples, and the majority's accuracy."""
    order = np.argsort(run.problem, kind="stable")
    problems = np.split(order, np.cumsum(np.bincount(run.problem))[:-1])
    # A few repeated problems are not samples.
    most = int(np.median([len(rows) for rows in problems]))
    if most < 2:
        return
    right, hopeful = run.outcome == "correct", (run.outcome == "correct") | run.open
    answered = run.outcome != "failed"
    for k in sorted({*(2**power for power in range(most.bit_length())), most}):
        enough = [rows for rows in problems if len(rows) >= k]
        scores = [
            [
                pass_at(k, n, right[rows].sum()) if (n := answered[rows].sum()) >= k else np.nan,
                pass_at(k, len(rows), right[rows].sum()),
                pass_at(k, len(rows), hopeful[rows].sum()),
            ]
            for rows in enough
        ]
        yield _problem_record(run, f"pass@{k}", enough, np.array(scores))
    votes = [_vote(row) for row in run.rows]
    scores = []
    for rows in problems:
        cast = [votes[row] for row in rows]
        score = majority(cast, right[rows].tolist())
        scores.append(
            [
                score if answered[rows].any() else np.nan,
                score,
                majority(cast, hopeful[rows].tolist()),
            ]
        )
    yield _problem_record(run, f"majority@{most}", problems, np.array(scores))


def _problem_record(run: _Run, group: str, problems: list[np.ndarray], scores: np.ndarray) -> Row:
    """`scores` is (problems, 3): the figure, or NaN where failures prevent it, and its range."""
    known = np.isfinite(scores[:, 0])
    share, low, high = proportion(scores[known, 0], np.ones(known.sum()))
    least, most = scores[:, 1:].mean(axis=0)
    figures = {
        "accuracy": share,
        "ci_low": low,
        "ci_high": high,
        "at_least": least,
        "at_most": most,
    }
    return (
        _record(run, "samples", group, np.concatenate(problems))
        | figures
        | {"problems": int(known.sum())}
    )


def _vote(row: Row) -> str | None:
    """`wtv grade` stores votes by value. Other graders' files are counted by their spelling."""
    if "vote" in row:
        return None if is_missing(row["vote"]) else str(row["vote"])
    final = final_answer(row["model_generation"] or "", is_cut_off(row))
    return squeeze(tidy(final[:LONGEST_ANSWER])) if final else None
