"""The audit against a control: problems like the input that the model cannot have seen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from wtv.jobs.audit.blind import blind_scores
from wtv.jobs.audit.ranks import LEVEL, POWER, TOP, USUAL_AUROC, Ranks, conformal_p, usual_excess
from wtv.jobs.audit.verdict import (
    CANNOT_TELL,
    FEWEST,
    FORMS,
    HAS_NO_EVIDENCE,
    IS_SEEN,
    NO_EVIDENCE,
    SEEN,
    Conclusion,
    Row,
    at_least,
    p_text,
)

# A language model tells styles apart better than the blind classifier does. Past this AUROC,
# allowing for what the classifier sees is no longer enough.
UNLIKE_AUROC = 0.7
FALSE_DISCOVERIES = 0.1
BLIND, SHIFT, STAND_OUT = "text alone", "above the control", "standing out"
BOUND_TOPS = (TOP, 0.5)  # the first suits strong traces, and the second faint ones
BETTER_CONTROL = (
    "A sound control comes from the same source and process as the problems, such as a split "
    "that was never published, or a later year's contest. Without --unseen, the audit compares "
    "each problem with a twin instead."
)


@dataclass(frozen=True)
class Pool:
    """The problems and then the control. Each array is (rows,)."""

    texts: Sequence[str]
    scores: pd.DataFrame  # a column for each score that is tested, with no value missing
    is_input: np.ndarray
    families: np.ndarray

    def ranks(self, values: "np.ndarray | pd.Series") -> Ranks:
        """Near copies rise and fall together, so each family counts once, by its mean."""
        sides = (self.is_input, ~self.is_input)
        values = pd.Series(np.asarray(values, float))
        means = [values[side].groupby(self.families[side]).mean() for side in sides]
        return Ranks(*(side.to_numpy() for side in means))


def against_control(pool: Pool) -> Conclusion:
    m, n = (len(set(pool.families[side])) for side in (pool.is_input, ~pool.is_input))
    if min(m, n) < FEWEST:
        return _cannot_tell(
            f"With near copies counted once, there are {m:,} problems and {n:,} in the control. "
            f"A test needs {FEWEST} of each, and a few hundred are better."
        )
    blind = pool.ranks(blind_scores(pool.texts, pool.is_input, pool.families))
    first = Row(BLIND, "text", m, blind.auroc, *blind.auroc_interval(), UNLIKE_AUROC, n)
    if blind.auroc >= UNLIKE_AUROC:
        reason = (
            "The control differs too much from the problems. A classifier that sees only the text "
            f"tells them apart with an AUROC of {blind.auroc:.2f}, where chance is 0.5, so a "
            "difference in exposure could be one of style."
        )
        return replace(_cannot_tell(reason, BETTER_CONTROL), rows=[first])
    scores = {str(name): pool.ranks(values) for name, values in pool.scores.items()}
    tests = _tests(scores, blind)
    found = _verdict(scores, blind, tests)
    if found.verdict == CANNOT_TELL:
        return replace(found, rows=[first, *tests])
    columns = _each_problem(pool)
    findings = [*found.findings, _flagged(columns, n), _likeness(first), *_overlap(pool)]
    return replace(found, findings=findings, rows=[first, *tests], columns=columns)


def _cannot_tell(reason: str, *advice: str) -> Conclusion:
    return Conclusion(CANNOT_TELL, [f"Cannot tell. {reason}", *advice])


def _allowed_excess(blind: Ranks, top: float = TOP) -> float:
    return max(usual_excess(top), blind.excess(top))


def _tests(scores: dict[str, Ranks], blind: Ranks) -> list[Row]:
    """Two a score: for a faint trace in many problems, and for a clear one in a few.

    Each must beat what the text alone gives. Bonferroni's correction covers them all.
    """
    auroc, excess = max(USUAL_AUROC, blind.auroc), _allowed_excess(blind)
    rows = []
    for name, ranks in scores.items():
        shift = Row(SHIFT, name, len(ranks.problems), ranks.auroc, *ranks.auroc_interval(), auroc)
        top = Row(STAND_OUT, name, shift.n, max(0.0, ranks.excess()), threshold=excess)
        for row, p in ((shift, ranks.p_of_auroc(auroc)), (top, ranks.p_of_excess(excess))):
            p = min(1.0, p * 2 * len(scores))
            rows.append(replace(row, control_n=len(ranks.control), p_value=p, passed=p <= LEVEL))
    return rows


def _size(row: Row) -> str:
    start = f"A problem{FORMS[row.score]} looks more familiar to the model than"
    if row.test == SHIFT:
        return (
            f"{start} one of the control in {row.value:.0%} of pairs (95% interval {row.low:.0%} "
            f"to {row.high:.0%}), where chance is 50%"
        )
    return f"{start} {1 - TOP:.0%} of the control in {row.value:.0%} of cases beyond chance"


def _verdict(scores: dict[str, Ranks], blind: Ranks, tests: list[Row]) -> Conclusion:
    # Of the tests that decide, the one that is simplest to tell.
    best = max(tests, key=lambda row: (row.passed, row.test == SHIFT, row.value))
    if best.passed:
        return _seen(scores, blind, best)
    level, allowed = LEVEL / len(tests), max(USUAL_AUROC, blind.auroc)
    if any(ranks.reversed.p_of_auroc(allowed) <= level for ranks in scores.values()):
        return _cannot_tell(
            "The control looks more familiar to the model than the problems do, so the model may "
            "have seen the control, and that would hide any trace of the problems.",
            BETTER_CONTROL,
        )
    smallest = scores[best.score].smallest_found(_allowed_excess(blind), level)
    if smallest is None:
        return _cannot_tell("So few problems could not have shown any exposure. Give more.")
    findings = [
        f"{HAS_NO_EVIDENCE} {_size(best)}.",
        f"If {smallest:.0%} of them or more had been seen, clearly enough to score above "
        f"{1 - TOP:.0%} of the control, the test would find that {POWER:.0%} of the time. "
        "Paraphrases and later training leave fainter traces, which it can miss.",
    ]
    if "exposure" not in scores:
        findings.append(
            "This rests on the text alone, which misses more paraphrases. To use the answers too, "
            "both sets need reference answers."
        )
    return Conclusion(NO_EVIDENCE, findings, score=best.score, smallest_found=smallest)


def _seen(scores: dict[str, Ranks], blind: Ranks, best: Row) -> Conclusion:
    level = LEVEL / (len(scores) * len(BOUND_TOPS))
    bounds = [
        ranks.least_excess(level, top) - _allowed_excess(blind, top)
        for ranks in scores.values()
        for top in BOUND_TOPS
    ]
    least = max(0.0, *bounds)
    findings = [
        f"{IS_SEEN} {_size(best)} ({p_text(best.p_value)}).",
        f"With 95% confidence, at least {at_least(least)} of the problems were seen."
        if least >= 0.01
        else "The trace is too faint to put a lower bound on the share that was seen.",
    ]
    return Conclusion(SEEN, findings, score=best.score, least_share=least)


def _each_problem(pool: Pool) -> pd.DataFrame:
    """Conformal p-values, of whichever score is highest for a problem.

    Each score is scaled by its lower values in both sets together. Seen problems hardly move
    those, and an unseen one stays exchangeable with the control. Benjamini and Hochberg's procedure
    holds for such p-values, although they share one control.
    """
    low, high = pool.scores.quantile(0.05), pool.scores.quantile(0.4)
    highest = ((pool.scores - high) / (high - low).replace(0, 1)).max(axis=1)
    values = highest.to_numpy()
    p = conformal_p(values[pool.is_input], values[~pool.is_input])
    q = false_discovery_control(p)
    columns = {"p_value": p, "q_value": q, "flagged": q <= FALSE_DISCOVERIES + 1e-12}
    return pd.DataFrame(columns, highest.index[pool.is_input])


def _flagged(columns: pd.DataFrame, control: int) -> str:
    if count := int(columns["flagged"].sum()):
        return (
            f"{count:,} of the {len(columns):,} problems are flagged (q_value of at most "
            f"{FALSE_DISCOVERIES}). On average, at most {FALSE_DISCOVERIES:.0%} of the flagged "
            "ones are false alarms."
        )
    needed = int(np.ceil(len(columns) / (control + 1) / FALSE_DISCOVERIES))
    limit = f" With a control of {control:,}, that takes {needed:,} which stand out at once."
    return "No single problem is flagged." + (limit if needed > 1 else "")


def _likeness(blind: Row) -> str:
    measured = f"(AUROC {blind.value:.2f}, where chance is 0.5)"
    if blind.low <= 0.5:
        return (
            f"A classifier that sees only the text cannot tell the two sets apart {measured}. The "
            "audit rests on the control being alike in all but exposure."
        )
    return (
        f"A classifier that sees only the text can partly tell the two sets apart {measured}. The "
        "verdict allows for that, but the p-values of single problems may be too small. A clean "
        "--reference-model takes some of the difference out."
    )


def _overlap(pool: Pool) -> list[str]:
    related = np.isin(pool.families[~pool.is_input], pool.families[pool.is_input])
    if related.mean() < 0.1:
        return []
    return [
        f"{related.sum():,} problems of the control share their wording with the input. The model "
        "may know that wording from the input, so little but a memory of the numbers can show."
    ]
