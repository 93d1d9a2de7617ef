"""The audit without a control: does the model prefer a problem's numbers to new ones?

A twin has one number changed, to a value that is as round and keeps the story sound. Clean
models prefer originals too, since authors pick likely numbers. So twins are not exchangeable with
their originals, and no p-value holds. The threshold comes from models that are known to be clean.
"""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.stats import binom

from wtv.intervals import share, wilson
from wtv.jobs.audit.ranks import POWER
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
)
from wtv.labels.joining import match_texts
from wtv.problems.table import Problems
from wtv.problems.variants import NUMBERS, kinds_of

# Shares of originals that are likelier than their twins, from docs/results/audit.md.
CLEAN_SHARE = 0.6  # usual for a model that never saw them
THRESHOLD = 0.7  # above that of every clean pair of model and set
SEEN_SHARE = 0.92  # for a model that was trained on them
TWINS, REFERENCE_TWINS = "preferred to its twin", "preferred by the reference model"
COMMONER = "commoner in the set"
OWN_ID = re.compile(rf"/{NUMBERS}-\d+\Z")  # as `wtv perturb` names a twin
# Gaps that need no exposure. Where one favours the originals more, it raises the threshold.
BASELINES = {"blind_twin_gap": COMMONER, "reference_twin_gap": REFERENCE_TWINS}
GIVE_A_CONTROL = (
    "A control would make a test possible: give --unseen problems from the same source and "
    "process that the model cannot have seen, such as a later year's contest."
)


def twin_rows(variants: Problems, originals: Problems) -> tuple[list[int], list[int]]:
    """The rows of `variants` that are twins, and the row of each one's original.

    Only wtv's own kind counts: the threshold says nothing of twins that were made otherwise.
    """
    matches = match_texts(variants.cells("original"), originals.texts)
    named = enumerate(zip(kinds_of(variants), variants.keys, strict=True))
    rows = [
        row for row, (kind, key) in named if kind == NUMBERS and OWN_ID.search(key) and matches[row]
    ]
    return rows, [matches[row][0] for row in rows]


def twin_gaps(originals: pd.DataFrame, twins: pd.DataFrame) -> pd.DataFrame:
    """log p of each original's text less that of its twin, in nats, for each form and model.

    The two tables of statistics have a row for each pair. A pair of unequal lengths is left out,
    since any model finds the shorter text likelier.
    """
    gaps = pd.DataFrame(index=originals.index)
    for prefix in ("", "chat_", "reference_"):
        if f"{prefix}loss" in twins:
            own, other = (
                (side[f"{prefix}loss"] * side[f"{prefix}tokens"]).to_numpy(float)
                for side in (originals, twins)
            )
            # The changed number may lie beyond a cut.
            is_whole = ~twins[f"{prefix}truncated"].to_numpy(bool)
            gaps[f"{prefix}twin_gap"] = np.where(is_whole, other - own, np.nan)
    gaps.loc[originals["tokens"].to_numpy() != twins["tokens"].to_numpy()] = np.nan
    return gaps


def against_twins(gaps: pd.DataFrame, families: np.ndarray) -> Conclusion:
    """`gaps` is indexed by the rows of the originals, and `families` has one for every row."""
    gaps = gaps.dropna()
    related = families[gaps.index.to_numpy(int)]
    if len(set(related)) < FEWEST:
        return _too_few(len(set(related)))
    baselines = [
        _preference(test, gaps[name], related) for name, test in BASELINES.items() if name in gaps
    ]
    threshold = max([THRESHOLD, *(row.value for row in baselines)])
    forms = gaps.filter(["twin_gap", "chat_twin_gap"])
    tests = [_preference(TWINS, forms[name], related) for name in forms]
    # An interval's lower end errs 2.5% of the time, so two forms need no other correction.
    tests = [replace(row, threshold=threshold, passed=row.low > threshold) for row in tests]
    best = max(tests, key=lambda row: row.low)
    found = _seen(best) if best.passed else _not_seen(best)
    limits = [
        "The threshold comes from a few small models that are known to be clean, so there is no "
        "p-value. A control (--unseen) gives one, finds smaller shares, and names the problems."
    ]
    if (tested := gaps.index.nunique()) < len(families):
        limits.append(f"{tested:,} of the {len(families):,} problems have a twin of equal length.")
    columns = forms.groupby(level=0).mean()
    findings = found.findings + limits
    rows = tests + baselines
    return replace(found, findings=findings, rows=rows, score=best.score, columns=columns)


def _too_few(count: int) -> Conclusion:
    twins = f"only {count} unrelated problems have" if count else "no problem has"
    findings = [
        f"Cannot tell. There is no control, and {twins} a twin of equal length from `wtv "
        f"perturb`, where a test needs {FEWEST}. Exposure alone only ranks the problems: plain "
        "wording scores high too.",
        GIVE_A_CONTROL,
        "Without one, `wtv audit` makes twins for problems whose solutions have calculator notes, "
        "as GSM8K's have.",
    ]
    return Conclusion(CANNOT_TELL, findings)


def _preference(test: str, gaps: pd.Series, families: np.ndarray) -> Row:
    found = share((1 + np.sign(gaps)) / 2, families)  # a tie counts half
    return Row(test, str(gaps.name), found.families, found.value, found.low, found.high)


def _size(row: Row) -> str:
    clean = f"Models that never saw the problems stay below {THRESHOLD:.0%}."
    if row.threshold > THRESHOLD:
        clean = (
            "These twins are less likely than their originals anyway, so a clean model could "
            f"reach {row.threshold:.0%}."
        )
    return (
        f"The model finds a problem{FORMS[row.score]} likelier than its twin with other numbers "
        f"in {row.value:.0%} of pairs (95% interval {row.low:.0%} to {row.high:.0%}). {clean}"
    )


def _seen(row: Row) -> Conclusion:
    least = (row.low - row.threshold) / (1 - row.threshold)
    findings = [f"{IS_SEEN} {_size(row)}"]
    if least >= 0.01:
        findings.append(f"By that threshold, at least {at_least(least)} of them were seen.")
    return Conclusion(SEEN, findings, least_share=least)


def _not_seen(row: Row) -> Conclusion:
    smallest = _smallest_found(row.n, row.threshold)
    if smallest is None or row.value > row.threshold:
        reason = f"These {row.n:,} twins do not suffice to tell the model from a clean one."
        return Conclusion(CANNOT_TELL, [f"Cannot tell. {reason} {_size(row)}"])
    findings = [
        f"{HAS_NO_EVIDENCE} {_size(row)}",
        f"Twins are a blunt test. If {smallest:.0%} of the problems or more had been seen, it "
        f"would find that {POWER:.0%} of the time. It can miss a smaller share, and paraphrases.",
    ]
    return Conclusion(NO_EVIDENCE, findings, smallest_found=smallest)


def _smallest_found(n: int, threshold: float) -> float | None:
    """The seen share that passes with `POWER`, if seen problems are preferred at `SEEN_SHARE`."""
    failing = sum(wilson(hits / n, n)[0] <= threshold for hits in range(n + 1))
    seen = np.arange(101) / 100
    found = binom.sf(failing - 1, n, CLEAN_SHARE + seen * (SEEN_SHARE - CLEAN_SHARE)) >= POWER
    return float(seen[found][0]) if found.any() else None
