"""Outcomes counted problem by problem, and the shares and paired differences that they give.

A figure counts the answers that are known to be right among all that were given. Its interval is
the doubt of sampling. Its range is what the open answers could still make of it.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import nan

import numpy as np

from wtv.analysis.wording import counted, in_prose
from wtv.answers.answer import Answer, Outcome
from wtv.intervals import Interval, paired, share

_CODES = {outcome: code for code, outcome in enumerate(Outcome)}
ATTEMPTED = tuple(outcome for outcome in Outcome if outcome.is_attempt)
GRADABLE = tuple(outcome for outcome in Outcome if outcome is not Outcome.NO_REFERENCE)
RIGHT_OR_OPEN = (Outcome.RIGHT, *(outcome for outcome in Outcome if outcome.is_open))

MUCH_OPEN = 0.05  # from this width on, the main finding gives the range before the figure
# Why an answer is open, for one and for several, and what closes it.
OPEN = {
    Outcome.CUT_OFF: (
        "answer was cut off at the token limit",
        "answers were cut off at the token limit",
        "A higher --max-new-tokens lets cut-off answers finish.",
    ),
    Outcome.UNDECIDED: (
        "answer has no verdict",
        "answers have no verdict",
        "`wtv grade --judge` decides the answers that the rules could not read.",
    ),
    Outcome.FAILED: (
        "request has failed",
        "requests have failed",
        "The same `wtv solve` command repeats the failed requests.",
    ),
    Outcome.MISSING: (
        "answer is missing from a run that was stopped",
        "answers are missing from a run that was stopped",
        "The same `wtv solve` command adds the missing answers.",
    ),
}


def open_causes(answers: Sequence[Answer]) -> str:
    """Why some of these could still turn out right, as a clause. Empty if none could."""
    outcomes = Counter(answer.outcome for answer in answers)
    return in_prose([counted(outcomes[o], *words[:2]) for o, words in OPEN.items() if outcomes[o]])


def outcome_codes(answers: Iterable[Answer]) -> np.ndarray:
    return np.array([_CODES[answer.outcome] for answer in answers], dtype=int)


def is_among(codes: np.ndarray, outcomes: Sequence[Outcome]) -> np.ndarray:
    return np.isin(codes, [_CODES[outcome] for outcome in outcomes])


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float  # the 95% interval
    high: float
    families: int  # how many the value rests on
    count: int  # and how many problems or answers
    at_least: float  # the range: the figure, if all open answers turn out one way or the other
    at_most: float


@dataclass(frozen=True)
class Scores:
    """A figure for each problem or answer, NaN where it has none. Each array is (n,)."""

    value: np.ndarray
    at_least: np.ndarray  # if no open answer is right
    at_most: np.ndarray  # if all are

    def __sub__(self, other: "Scores") -> "Scores":
        return Scores(
            value=self.value - other.value,
            at_least=self.at_least - other.at_most,
            at_most=self.at_most - other.at_least,
        )

    def take(self, rows: Sequence[int]) -> "Scores":
        return Scores(**{name: side[list(rows)] for name, side in vars(self).items()})

    def share(self, families: np.ndarray) -> Estimate:
        """The mean of figures from 0 to 1."""
        return self._estimate(share(self.value, families), np.ones(len(self.value), bool))

    def difference(self, families: np.ndarray, largest: float = 1.0) -> Estimate:
        """The mean of paired differences, over the problems that both sides have attempted."""
        return self._estimate(paired(self.value, families, largest), np.isfinite(self.value))

    def _estimate(self, interval: Interval, among: np.ndarray) -> Estimate:
        count = int(np.isfinite(self.value).sum())
        return Estimate(*interval, count, mean(self.at_least[among]), mean(self.at_most[among]))


@dataclass(frozen=True)
class Tally:
    counts: np.ndarray  # (problems, outcomes)

    @classmethod
    def of(cls, problem: np.ndarray, codes: np.ndarray, problems: int) -> "Tally":
        """`problem` numbers each answer's problem from 0, and `codes` gives its outcome."""
        cells = np.bincount(problem * len(_CODES) + codes, minlength=problems * len(_CODES))
        return cls(cells.reshape(problems, len(_CODES)))

    def count(self, *outcomes: Outcome) -> np.ndarray:
        return self.counts[:, [_CODES[outcome] for outcome in outcomes]].sum(axis=1)

    def scores(self) -> Scores:
        """Each problem's share of right answers."""
        right = self.count(Outcome.RIGHT)
        return Scores(
            value=ratio(right, self.count(*ATTEMPTED)),
            at_least=ratio(right, self.count(*GRADABLE)),
            at_most=ratio(self.count(*RIGHT_OR_OPEN), self.count(*GRADABLE)),
        )


def accuracy_of(codes: np.ndarray, families: np.ndarray) -> Estimate:
    """The share of right answers, from each answer's outcome and family."""
    return Tally.of(np.arange(len(codes)), codes, len(codes)).scores().share(families)


def ratio(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    return np.divide(parts, wholes, out=np.full(len(parts), nan), where=wholes > 0)


def mean(values: np.ndarray) -> float:
    """Of those that are not NaN."""
    known = values[np.isfinite(values)]
    return float(known.mean()) if len(known) else nan
