"""Does the model prefer a problem to its twin, which has one number changed?

The new number is as round as the old one, and keeps the story sound. Clean models prefer originals
too, since authors pick likely numbers. So the allowance lies above what clean models have reached.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from wtv.analysis.audit.evidence import (
    FEWEST_SHARED,
    NUMBERS,
    RECALLED_ANSWERS,
    Evidence,
    Lead,
    Signal,
    share_test,
)
from wtv.intervals import paired
from wtv.labels.joining import match_texts
from wtv.problems import variants
from wtv.problems.table import Problems, kinds_of

OWN_ID = re.compile(rf"/{variants.NUMBERS}-\d+\Z")  # as `wtv perturb` names a twin
NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
SIGNALS = [
    Signal(
        f"{form}twin_gap",
        NUMBERS,
        0.75,
        f"prefers it to its twin{how}",
        f"finds the question{how} likelier than its twin with another number",
    )
    for form, how in (("", ""), ("chat_", " in a chat"))
]
# Clean models lose some points on problems with new numbers.
LEAD = Signal(
    "twin_lead",
    RECALLED_ANSWERS,
    0.1,
    "solves it more often than its twin",
    "solves the problems more often than their twins with another number",
)


def twin_rows(rows: Problems, originals: Problems) -> tuple[list[int], list[int]]:
    """Those of the `rows` that are twins, and the row of each one's original.

    Only wtv's own kind counts: the allowance says nothing of twins that were made otherwise.
    """
    matches = match_texts(rows.cells("original"), originals.texts)
    named = enumerate(zip(kinds_of(rows), rows.keys, strict=True))
    twins = [
        row
        for row, (kind, key) in named
        if kind == variants.NUMBERS and OWN_ID.search(key) and matches[row]
    ]
    return twins, [matches[row][0] for row in twins]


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


def blind_gaps(texts: Sequence[str], originals: Sequence[int], twins: Sequence[str]) -> np.ndarray:
    """(twins,): how much commoner each original's numbers are than its twin's, in the other texts.

    Authors favour some numbers, and any model knows that. `originals` are rows of `texts`.
    """
    numbers = [set(NUMBER.findall(text)) for text in texts]
    uses = Counter(number for own in numbers for number in own)
    gaps = []
    for row, twin in zip(originals, twins, strict=True):
        new = set(NUMBER.findall(twin))
        own = sum(math.log(uses[number]) for number in numbers[row] - new)  # itself stands for 1
        gaps.append(own - sum(math.log(1 + uses[number]) for number in new - numbers[row]))
    return np.array(gaps, float)


def twin_tests(gaps: pd.DataFrame, families: np.ndarray) -> list[Evidence]:
    """`gaps` is indexed by the rows of the originals, and `families` has one for every row.

    Where a judge that needs no training favours the originals more, that raises the allowance.
    """
    preferred = (1 + np.sign(gaps.dropna())) / 2  # a tie counts half
    baselines = preferred.filter(["blind_twin_gap", "reference_twin_gap"]).mean()
    return [
        test
        for signal in SIGNALS
        if signal.score in preferred and len(preferred)
        for test in share_test(
            replace(signal, allowed=max([signal.allowed, *baselines])),
            preferred[signal.score],
            families,
        )
    ]


def lead_test(own: ArrayLike, on_twins: ArrayLike, families: np.ndarray) -> list[Evidence]:
    """From each problem's accuracy and that of its twins."""
    lead = paired(pd.Series(own).astype(float) - pd.Series(on_twins).astype(float), families)
    return [Lead(LEAD, lead)] if lead.families >= FEWEST_SHARED else []
