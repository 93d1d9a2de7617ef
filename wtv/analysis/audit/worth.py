"""What having seen a problem is worth: accuracy on flagged problems, others, control and twins."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from wtv.analysis.runs import Run, read_runs
from wtv.answers.answer import Outcome
from wtv.errors import WtvError, listing
from wtv.intervals import Interval, gap, paired, share
from wtv.io.formats import Source
from wtv.labels.families import joint_families
from wtv.labels.joining import match_texts
from wtv.problems.table import Problems
from wtv.problems.variants import KIND, NUMBERS
from wtv.store.origin import Origin

ALL, FLAGGED, REST = "all problems", "flagged problems", "other problems"
CONTROL, TWINS = "control", "twins"


@dataclass(frozen=True)
class Worth:
    table: pd.DataFrame  # a row for each group's accuracy, and then for each difference
    findings: list[str]


def read_run(answers: Source, problems: Problems) -> Run:
    """One model's graded answers. Call it before scoring, so that a wrong file costs nothing."""
    run, *others = read_runs(answers, ())
    if others:
        names = listing(dict.fromkeys(each.name for each in (run, *others)))
        raise WtvError(f"{run.source} holds several runs ({names}). --answers takes one.")
    if not any(match_texts(problems.texts, [answer.problem for answer in run.answers])):
        raise WtvError(f"{run.source} has no answer to any of these problems.")
    return run


def accuracies(run: Run, problems: Problems, twins: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """(problems,) each: the share of right answers to a problem, and to its twins, or NaN.

    `twins` has the columns `problem` and `original_question`. The answers may name more.
    """
    answers = [answer for answer in run.answers if answer.outcome.is_attempt]
    right = np.array([answer.outcome is Outcome.RIGHT for answer in answers], float)
    sources = _sources(pd.DataFrame([answer.record for answer in answers]), twins)
    own, on_twins = (
        np.array([right[at].mean() if at else np.nan for at in match_texts(problems.texts, texts)])
        for texts in ([answer.problem for answer in answers], sources)
    )
    return own, on_twins


def worth(
    run: Run,
    origin: Origin,
    problems: Problems,
    flagged: np.ndarray,
    control: Problems | None,
    twins: pd.DataFrame,
) -> Worth:
    answers = [answer for answer in run.answers if answer.outcome.is_attempt]
    records = pd.DataFrame([answer.record for answer in answers])
    sets = [problems] if control is None else [problems, control]
    families, *others = joint_families(sets)
    own, on_twins = accuracies(run, problems, twins)
    parts = {ALL: np.ones(len(own), bool)}
    if flagged.any() and not flagged.all():
        parts |= {FLAGGED: flagged, REST: ~flagged}
    groups = {name: share(own[rows], families[rows]) for name, rows in parts.items()}
    if control is not None:
        groups[CONTROL] = share(accuracies(run, control, twins)[0], others[0])
    groups[TWINS] = share(on_twins, families)
    groups = {name: found for name, found in groups.items() if found.families}

    pairs = [(FLAGGED, REST), (FLAGGED, CONTROL), (ALL, CONTROL)]
    gaps = {(a, b): gap(groups[a], groups[b]) for a, b in pairs if a in groups and b in groups}
    for name, rows in parts.items():
        if name != REST and (drop := paired((own - on_twins)[rows], families[rows])).families:
            gaps[name, TWINS] = drop
    findings = _findings(groups, gaps)
    if unsettled := sum(answer.outcome.is_open for answer in answers):
        findings.append(
            f"{unsettled:,} of the {len(answers):,} answers are cut off or have no verdict, and "
            "count as not right. `wtv accuracy` gives the range that they leave."
        )
    for theirs in Origin.of_rows(records, f"the answers in {run.source}"):
        findings += theirs.note(origin)
    named = groups | {f"{a} less {b}": found for (a, b), found in gaps.items()}
    lines = [(name, found.families, *found[:3]) for name, found in named.items()]
    table = pd.DataFrame(lines, columns=["group", "n", "accuracy", "low", "high"])
    return Worth(table, findings)


def _sources(records: pd.DataFrame, twins: pd.DataFrame) -> list:
    """For each answer to a twin, the text of its original. None for any other answer."""
    recorded = records.reindex(columns=["problem", KIND, "original_question"])
    known = pd.concat([twins, recorded[recorded[KIND] == NUMBERS]])
    sources = known["original_question"].tolist()
    matches = match_texts(recorded["problem"], known["problem"])
    return [sources[rows[0]] if rows else None for rows in matches]


def _findings(groups: dict[str, Interval], gaps: dict[tuple[str, str], Interval]) -> list[str]:
    if ALL not in groups:
        return ["No answer to these problems could be graded."]
    own = groups[ALL]
    findings = [
        f"The model solves {own.value:.0%} of the problems (95% interval {own.low:.0%} to "
        f"{own.high:.0%})."
    ]
    for (one, other), found in gaps.items():
        way = "higher" if found.value >= 0 else "lower"
        sure = "more than chance gives" if found.low > 0 or found.high < 0 else "within chance"
        findings.append(
            f"Accuracy on {one if one == ALL else 'the ' + one} is {abs(100 * found.value):.0f} "
            f"points {way} than on {'their' if other == TWINS else 'the'} {other}, which is "
            f"{sure} (95% interval {100 * found.low:+z.0f} to {100 * found.high:+z.0f})."
        )
    findings[:2] = [" ".join(findings[:2])]  # a headline needs its comparison
    if (FLAGGED, REST) in gaps:
        findings.append(
            "Flagged problems may also be easier, since plain wording scores high. Twins are the "
            "fairer comparison."
        )
    if TWINS not in groups:
        findings.append(
            "The answers hold no twins. To see what new numbers take away, solve the file of "
            "`wtv perturb --kinds numbers`."
        )
    return findings
