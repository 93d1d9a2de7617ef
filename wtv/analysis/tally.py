"""Outcomes counted problem by problem, and the shares and paired differences that they give.

An undecided answer is never counted as wrong. A figure is taken over the other answers, and its
interval is wide enough to hold however the undecided ones turn out.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import nan

import numpy as np

from wtv.answers.answer import Answer, Outcome
from wtv.grading.statistics import paired_interval, proportion

_CODES = {outcome: code for code, outcome in enumerate(Outcome)}
SCORED = (Outcome.RIGHT, Outcome.WRONG, Outcome.CUT_OFF)
ATTEMPTED = tuple(outcome for outcome in Outcome if outcome.is_attempt)
GRADABLE = tuple(outcome for outcome in Outcome if outcome is not Outcome.NO_REFERENCE)
RIGHT_OR_OPEN = (Outcome.RIGHT, *(outcome for outcome in Outcome if outcome.is_open))


def outcome_codes(answers: Iterable[Answer]) -> np.ndarray:
    return np.array([_CODES[answer.outcome] for answer in answers], dtype=int)


def is_among(codes: np.ndarray, outcomes: Sequence[Outcome]) -> np.ndarray:
    return np.isin(codes, [_CODES[outcome] for outcome in outcomes])


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float  # the 95% interval
    high: float
    at_least: float  # the figure itself, if all open answers turn out one way or the other
    at_most: float
    problems: int  # how many the value rests on


@dataclass(frozen=True)
class Scores:
    """A figure for each problem, NaN where it has none. Each array is (problems,)."""

    value: np.ndarray
    low: np.ndarray  # if no undecided answer is right
    high: np.ndarray  # if all are
    at_least: np.ndarray  # the same for all open answers: also those cut off, failed or missing
    at_most: np.ndarray

    def __sub__(self, other: "Scores") -> "Scores":
        return Scores(
            value=self.value - other.value,
            low=self.low - other.high,
            high=self.high - other.low,
            at_least=self.at_least - other.at_most,
            at_most=self.at_most - other.at_least,
        )

    def take(self, problems: Sequence[int]) -> "Scores":
        return Scores(**{name: side[list(problems)] for name, side in vars(self).items()})

    def share(self) -> Estimate:
        """The mean of figures from 0 to 1, with Wilson's interval over problems."""
        ends = [_known(side) for side in (self.low, self.high)]
        low, high = (proportion(side, np.ones(len(side))) for side in ends)
        return self._estimate(low[1], high[2], np.ones(len(self.value), bool))

    def difference(self, largest: float = 1.0) -> Estimate:
        """The mean of paired differences, over the problems that both sides have attempted."""
        paired = np.isfinite(self.low)
        low = paired_interval(self.low[paired], largest)[0]
        high = paired_interval(self.high[paired], largest)[1]
        return self._estimate(low, high, paired)

    def _estimate(self, low: float, high: float, among: np.ndarray) -> Estimate:
        value = mean(self.value)
        return Estimate(
            value=value,
            low=np.fmin(low, value),
            high=np.fmax(high, value),
            at_least=mean(self.at_least[among]),
            at_most=mean(self.at_most[among]),
            problems=len(_known(self.value)),
        )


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
            value=ratio(right, self.count(*SCORED)),
            low=ratio(right, self.count(*ATTEMPTED)),
            high=ratio(right + self.count(Outcome.UNDECIDED), self.count(*ATTEMPTED)),
            at_least=ratio(right, self.count(*GRADABLE)),
            at_most=ratio(self.count(*RIGHT_OR_OPEN), self.count(*GRADABLE)),
        )

    def accuracy(self) -> Estimate:
        """The share of right answers among all, where each answer counts once."""
        right, attempted = self.count(Outcome.RIGHT), self.count(*ATTEMPTED)
        overall = Tally(self.counts.sum(axis=0, keepdims=True)).scores()
        return Estimate(
            value=overall.value[0],
            low=proportion(right, attempted)[1],
            high=proportion(right + self.count(Outcome.UNDECIDED), attempted)[2],
            at_least=overall.at_least[0],
            at_most=overall.at_most[0],
            problems=int(np.count_nonzero(self.count(*SCORED))),
        )


def ratio(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    return np.divide(parts, wholes, out=np.full(len(parts), nan), where=wholes > 0)


def mean(values: np.ndarray) -> float:
    """Of those that are not NaN."""
    known = _known(values)
    return float(known.mean()) if len(known) else nan


def _known(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)]
