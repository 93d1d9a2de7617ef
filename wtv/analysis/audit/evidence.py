"""The tests of an audit. Each asks whether a figure exceeds what a clean model may reach.

With enough problems, a test for any difference at all would accuse every model. So each figure has
an allowance, and docs/results/audit.md gives what clean models have reached.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import nan

import numpy as np
import pandas as pd
from scipy import stats

from wtv.analysis.audit.ranks import POWER, TOP, Ranks, usual_excess
from wtv.intervals import Interval, Z, wilson

# The kinds of leak, as a finding names them.
QUESTIONS = "training on the questions"
SOLUTIONS = "training on the published solutions"
REPLIES = "training on other replies"
RECITED_QUESTIONS = "questions known by heart"
RECITED_SOLUTIONS = "solutions known by heart"
RECALLED_ANSWERS = "answers known by heart"
NUMBERS = "a memory of the questions' numbers"
SINCE_PARENT = "questions learnt since the parent checkpoint"

FEWEST_SHARED = 10  # unrelated problems, for a test of a share


@dataclass(frozen=True)
class Signal:
    """One way in which a leak shows."""

    score: str  # its column
    leak: str
    allowed: float  # a share of the problems, or an AUROC against the control
    label: str  # for a table or a figure
    clause: str  # for a sentence


@dataclass(frozen=True)
class Evidence(ABC):
    """One test of one signal."""

    signal: Signal

    @property
    def label(self) -> str:
        return self.signal.label

    @property
    def control_size(self) -> int | None:
        return None

    @property
    @abstractmethod
    def measured(self) -> Interval: ...

    @property
    @abstractmethod
    def allowed(self) -> float: ...

    @property
    @abstractmethod
    def p(self) -> float:
        """The chance of so high a figure from a model at its allowance, before any correction."""

    @property
    @abstractmethod
    def sentence(self) -> str: ...

    def least_share(self, level: float) -> float:
        """A share of all the problems that was seen, with confidence 1 - `level`."""
        return 0.0

    def smallest_found(self, level: float) -> float | None:
        """The seen share that passes with `POWER` if every seen problem shows the signal."""
        return None


@dataclass(frozen=True)
class Share(Evidence):
    """The exact binomial test of how many families show a signal."""

    hits: float
    count: int
    coverage: float  # the share of all the problems for which the tested ones stand
    chance: float = 0.0  # what luck gives, on top of the signal's allowance

    @property
    def measured(self) -> Interval:
        value = self.hits / self.count
        return Interval(value, *wilson(value, self.count), self.count)

    @property
    def allowed(self) -> float:
        return min(1.0, self.signal.allowed + self.chance)

    @property
    def p(self) -> float:
        return float(stats.binom.sf(int(self.hits) - 1, self.count, self.allowed))

    @property
    def sentence(self) -> str:
        value, low, high, _ = self.measured
        return (
            f"The model {self.signal.clause} for {value:.0%} of the {self.count:,} problems tested "
            f"(95% interval {low:.0%} to {high:.0%}). The test allows a clean model "
            f"{self.allowed:.0%}."
        )

    def least_share(self, level: float) -> float:
        if self.p > level:
            return 0.0
        hits = int(self.hits)
        low = stats.beta.ppf(level, hits, self.count - hits + 1)  # Clopper and Pearson's
        return float(self.coverage * (low - self.allowed) / (1 - self.allowed))

    def smallest_found(self, level: float) -> float | None:
        failing = stats.binom.isf(level, self.count, self.allowed)
        shares = np.arange(101) / 100
        clean = min(self.measured.value, self.allowed)
        found = stats.binom.sf(failing, self.count, shares + (1 - shares) * clean) >= POWER
        return float(shares[found][0]) if found.any() else None


def share_test(
    signal: Signal,
    values: pd.Series,
    families: np.ndarray,
    chance: float = 0.0,
    coverage: float | None = None,
) -> list[Evidence]:
    """The test, unless too few families have a value. `values` is indexed by the problems' rows."""
    known = values.dropna().astype(float)
    means = known.groupby(families[known.index.to_numpy(int)]).mean()
    if len(means) < FEWEST_SHARED:
        return []
    coverage = coverage or len(means) / len(set(families))
    return [Share(signal, float(means.sum()), len(means), coverage, chance)]


@dataclass(frozen=True)
class Lead(Evidence):
    """The test of a paired difference of two accuracies."""

    difference: Interval

    @property
    def measured(self) -> Interval:
        return self.difference

    @property
    def allowed(self) -> float:
        return self.signal.allowed

    @property
    def p(self) -> float:
        value, low, *_ = self.difference
        return float(stats.norm.sf(Z * (value - self.allowed) / (value - low or nan)))

    @property
    def sentence(self) -> str:
        value, low, high = (100 * end for end in self.difference[:3])
        return (
            f"The model {self.signal.clause}, by {value:z.0f} points (95% interval {low:z.0f} to "
            f"{high:z.0f}). The test allows a clean model {100 * self.allowed:.0f} points."
        )


@dataclass(frozen=True)
class _AgainstControl(Evidence):
    ranks: Ranks
    blind: Ranks  # of a judge that sees only the text; what it achieves is allowed too

    @property
    def control_size(self) -> int:
        return len(self.ranks.control)

    def _allowed_excess(self, top: float) -> float:
        return max(usual_excess(self.signal.allowed, top), self.blind.excess(top))

    def _least_share(self, level: float, top: float) -> float:
        return max(0.0, self.ranks.least_excess(level, top) - self._allowed_excess(top))


@dataclass(frozen=True)
class Shift(_AgainstControl):
    """Mann and Whitney's test, for a faint trace in many problems."""

    @property
    def measured(self) -> Interval:
        return Interval(self.ranks.auroc, *self.ranks.auroc_interval(), len(self.ranks.problems))

    @property
    def allowed(self) -> float:
        return max(self.signal.allowed, self.blind.auroc)

    @property
    def p(self) -> float:
        return self.ranks.p_of_auroc(self.allowed)

    @property
    def sentence(self) -> str:
        value, low, high, _ = self.measured
        return (
            f"The model {self.signal.clause} for one of these problems than for one of the control "
            f"in {value:.0%} of comparisons (95% interval {low:.0%} to {high:.0%}). Chance gives "
            f"50%, and the test allows a clean model {self.allowed:.0%}."
        )

    def least_share(self, level: float) -> float:
        return self._least_share(level, 0.5)


@dataclass(frozen=True)
class Tail(_AgainstControl):
    """The exact test of the problems above most of the control, for a clear trace in a few."""

    @property
    def label(self) -> str:
        return f"{self.signal.label}, in the control's top {TOP:.0%}"

    @property
    def measured(self) -> Interval:
        return Interval(max(0.0, self.ranks.excess()), nan, nan, len(self.ranks.problems))

    @property
    def allowed(self) -> float:
        return self._allowed_excess(TOP)

    @property
    def p(self) -> float:
        return self.ranks.p_of_excess(self.allowed)

    @property
    def sentence(self) -> str:
        return (
            f"For {self.measured.value:.0%} of the problems, beyond those that chance gives, the "
            f"model {self.signal.clause} than for {1 - TOP:.0%} of the control. The test "
            f"allows a clean model {self.allowed:.0%}."
        )

    def least_share(self, level: float) -> float:
        return self._least_share(level, TOP)

    def smallest_found(self, level: float) -> float | None:
        return self.ranks.smallest_found(self.allowed, level)
