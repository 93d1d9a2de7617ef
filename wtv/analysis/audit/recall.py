"""Answers that a model gives without a number that they depend on (see problems/cut.py)."""

import re
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import pandas as pd

from wtv.analysis.audit.evidence import RECALLED_ANSWERS, Evidence, Signal, share_test
from wtv.grading.notation import squeeze, tidy
from wtv.problems.quantities import stated

LARGEST_GUESS = 10  # a model falls back on small whole numbers
# Degrees, a percent sign, a currency, a unit in words and `x =` leave an answer as it is.
ORNAMENT = re.compile(r"^(?:[a-zA-Z] ?= ?|\\?\$)|(?:°|\\?%|(?<=\d) [a-zA-Z ]{3,})$")

# Some problems can be answered all the same, and a blank leaves more of a problem than a cut does.
CUT = Signal(
    "cut_recalled",
    RECALLED_ANSWERS,
    0.05,
    "answers a cut problem",
    "gives the whole problem's answer from its beginning alone",
)
BLANKED = Signal(
    "blanked_recalled",
    RECALLED_ANSWERS,
    0.1,
    "answers with a number blanked",
    "gives the right answer although a needed number is blanked",
)


def answer_key(answer: str) -> Fraction | str:
    """The form in which two spellings of an answer are equal.

    Recall repeats an answer, so no algebra is needed, and none is installed by default.
    """
    text = squeeze(ORNAMENT.sub("", tidy(answer).rstrip(".")))
    plain = re.sub(r"\\frac\{?(\d+)\}?\{?(\d+)\}?", r"\1/\2", re.sub(r",(?=\d{3}\b)", "", text))
    is_number = re.fullmatch(r"-?(?:\d{1,99}(?:\.\d*|/0*[1-9]\d*)?|\.\d+)", plain)
    return Fraction(plain) if is_number else text


def is_hard_to_guess(answer: str | None, shown: str) -> bool:
    """Whether neither habit nor copying from the `shown` text would give the answer."""
    key = answer_key(answer or "")
    if isinstance(key, str):
        return re.search(r"\d", key) is not None and key not in squeeze(tidy(shown))
    is_small = key.denominator == 1 and abs(key) <= LARGEST_GUESS
    return not is_small and abs(key) not in {number.value for number in stated(shown)}


def recalled(given: Sequence[str | None], right: Sequence[str | None]) -> pd.Series:
    """Whether each answer that was `given` is the `right` one. NA where none was given."""
    pairs = zip(given, right, strict=True)
    hits = [answer_key(own) == answer_key(key) if own and key else None for own, key in pairs]
    return pd.Series(hits, dtype="boolean")


def chance(given: Sequence[str | None], right: Sequence[str | None], families: np.ndarray) -> float:
    """How often the answer that was given to one problem is the right one of an unrelated one."""
    rows = [row for row, own in enumerate(given) if own and right[row]]
    rows = list({families[row]: row for row in rows}.values())
    guesses, keys = ([answer_key(side[row] or "") for row in rows] for side in (given, right))
    counts = Counter(guesses)
    others = sum(counts[key] - (key == guess) for guess, key in zip(guesses, keys, strict=True))
    return others / max(1, len(rows) * (len(rows) - 1))


def recall_test(
    signal: Signal,
    given: Sequence[str | None],
    right: Sequence[str | None],
    families: np.ndarray,
    coverage: float | None = None,
) -> list[Evidence]:
    hits = recalled(given, right)
    return share_test(signal, hits, families, chance(given, right, families), coverage)
