"""From what a model has scored and written to the tests, the verdict and each problem's row."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from wtv.analysis.audit import recall, recitation
from wtv.analysis.audit.control import FALSE_DISCOVERIES, Control, reply_scores
from wtv.analysis.audit.evidence import Evidence, Share, share_test
from wtv.analysis.audit.exposure import calibrate
from wtv.analysis.audit.twins import blind_gaps, lead_test, twin_gaps, twin_rows, twin_tests
from wtv.analysis.audit.verdict import SEEN, Decision
from wtv.labels.families import families
from wtv.labels.joining import match_texts
from wtv.problems.table import ORIGINAL, Problems, kinds_of
from wtv.store.origin import Origin

# These columns of the statistics serve the page, and are in no table.
FOR_THE_PAGE = ["marks", "chat_marks", "reference_marks", "reply", "reply_marks", "right_answer"]
RECALL = {"cut": recall.CUT, "blanked": recall.BLANKED}


@dataclass(frozen=True)
class Scored:
    """Problems, and a row of statistics for each."""

    problems: Problems
    statistics: pd.DataFrame

    def take(self, rows: "list[int] | np.ndarray") -> "Scored":
        return Scored(self.problems.take(rows), self.statistics.iloc[rows].reset_index(drop=True))

    def cells(self, name: str) -> list:
        """A column's values, with None for a missing one."""
        column = self.statistics.reindex(columns=[name])[name].astype(object)
        return column.where(column.notna(), None).tolist()


@dataclass(frozen=True)
class Measured:
    """All that a verdict rests on."""

    own: Scored
    unseen: Scored | None = None
    control: Control | None = None  # how `unseen` stands to `own`
    variants: Scored | None = None  # with the twins among them
    fresh: pd.DataFrame | None = None  # new problems' statistics, if the reference is a parent
    accuracies: tuple[np.ndarray, np.ndarray] | None = None  # on the problems and on their twins
    coverage: Mapping[str, float] = field(default_factory=dict)  # the share that can be cut


@dataclass(frozen=True)
class Conclusion:
    decision: Decision
    columns: pd.DataFrame  # a row for each problem
    which: str  # says which problems were seen
    notes: list[str]


def original_rows(problems: Problems) -> list[int]:
    """All rows but the variants of other rows."""
    sources = match_texts(problems.cells("original"), problems.texts)
    kinds = enumerate(kinds_of(problems))
    return [row for row, kind in kinds if kind == ORIGINAL or not sources[row]]


def conclude(measured: Measured, obstacles: Mapping[str, str]) -> Conclusion:
    control = measured.control
    tests, columns = _without_control(measured)
    if control is None or measured.unseen is None or control.objection:
        objection = control.objection if control else None
        decision = Decision(tests, obstacles, objection)
        notes = [objection] if objection and decision.verdict == SEEN else []
        return Conclusion(decision, columns, _which_by_heart(decision, columns), notes)
    both = pd.concat([measured.own.statistics, measured.unseen.statistics], ignore_index=True)
    scores = control.shared_scores(both)
    decision = Decision(control.tests(scores) + tests, obstacles)
    which = _which_by_heart(decision, columns)
    if scores.shape[1]:
        passed = scores.filter({test.signal.score for test in decision.passed})
        each = control.each_problem(passed if passed.shape[1] else scores)
        each["flagged"] = (each["q_value"] <= FALSE_DISCOVERIES + 1e-12) & bool(decision.passed)
        columns = each.join(columns)
        if passed.shape[1] or each["flagged"].any():
            which = _which_flagged(each["flagged"])
    return Conclusion(decision, columns, which, control.notes())


def _without_control(measured: Measured) -> tuple[list[Evidence], pd.DataFrame]:
    own = measured.own
    texts, statistics = own.problems.texts, own.statistics
    related, copies = families(own.problems), families(own.problems, wordings=False)
    shown = {}
    if "known_end" in statistics:
        shown[recitation.QUESTION] = recitation.recited_questions(texts, statistics, copies)
    if "reply_known" in statistics:
        solutions = [str(cell or "") for cell in own.problems.cells("solution")]
        known = statistics["reply_known"]
        shown[recitation.SOLUTION] = recitation.recited_solutions(texts, solutions, known, copies)
    if measured.fresh is not None:
        shown[recitation.PARENT] = recitation.collapsed(statistics, measured.fresh)
    tests = [test for signal, hits in shown.items() for test in share_test(signal, hits, related)]
    columns = pd.DataFrame({signal.score: hits for signal, hits in shown.items()}, statistics.index)
    for kind, signal in RECALL.items():
        if f"{kind}_answer" in statistics:
            answers = own.cells(f"{kind}_answer"), own.cells("right_answer")
            columns[signal.score] = recall.recalled(*answers)
            tests += recall.recall_test(signal, *answers, related, measured.coverage.get(kind))
    if measured.variants is not None and "loss" in statistics:
        twins, originals = twin_rows(measured.variants.problems, own.problems)
        if twins:
            scored = measured.variants.take(twins)
            gaps = twin_gaps(statistics.iloc[originals], scored.statistics)
            gaps["blind_twin_gap"] = blind_gaps(texts, originals, scored.problems.texts)
            # One wording may favour its numbers throughout, however many problems it has.
            tests += twin_tests(gaps, families(own.problems, wordings=True))
            columns = columns.join(gaps.filter(regex="^(chat_)?twin_gap").groupby(level=0).mean())
    if "twin_solved" in statistics:
        tests += lead_test(statistics["solved"], statistics["twin_solved"], related)
    if measured.accuracies is not None:
        tests += lead_test(*measured.accuracies, related)
        columns["accuracy"] = measured.accuracies[0]
    return tests, columns


def _which_flagged(flagged: pd.Series) -> str:
    if count := int(flagged.sum()):
        return (
            f"{count:,} of the {len(flagged):,} problems are flagged. On average, at most "
            f"{FALSE_DISCOVERIES:.0%} of the flagged ones are false alarms."
        )
    return (
        "The trace is clear over the whole set, but too faint in any single problem to flag it. A "
        "larger control would flag more."
    )


def _which_by_heart(decision: Decision, columns: pd.DataFrame) -> str:
    names = [test.signal.score for test in decision.passed if isinstance(test, Share)]
    hits = columns.filter(names).select_dtypes("boolean")
    if not hits.shape[1]:
        return "This evidence holds for the set as a whole, and names no single problem."
    return (
        f"{int(hits.any(axis=1).sum()):,} of the {len(columns):,} problems show such evidence, and "
        "come first in the table. A few of them may be chance, and others may have been seen too."
    )


def score_table(
    own: Scored, unseen: Scored | None, columns: pd.DataFrame, origin: Origin
) -> pd.DataFrame:
    """A row a problem: its id, a conclusion's `columns`, its exposures, statistics and text."""
    scores = own.statistics.drop(columns=FOR_THE_PAGE, errors="ignore")
    if "loss" in scores:
        scores = calibrate(scores, None if unseen is None else unseen.statistics)
    parts = [columns.reindex(scores.index), reply_scores(scores), scores]
    table = pd.concat(parts, axis=1)
    table.insert(0, "id", own.problems.ids)
    return table.assign(model=origin.model, weights=origin.weights, problem=own.problems.texts)
