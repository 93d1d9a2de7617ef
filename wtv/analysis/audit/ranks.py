"""Exact and rank statistics of one score, on problems and on a control. Higher is more familiar.

Every test here counts the control's own sampling error, which all problems share.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import stats

LEVEL = 0.05  # of a verdict, over all its tests
POWER = 0.8
FEWEST = 20  # unrelated problems; with fewer in a control, no p-value could fall below 5%
TOP = 0.05  # a problem stands out if at most this share of the control scores as high


@dataclass(frozen=True)
class Ranks:
    """One value for each independent problem."""

    problems: np.ndarray
    control: np.ndarray

    @property
    def reversed(self) -> "Ranks":
        return Ranks(self.control, self.problems)

    @cached_property
    def auroc(self) -> float:
        """How often a problem scores above a problem of the control."""
        m, n = len(self.problems), len(self.control)
        ranks = stats.rankdata(np.concatenate([self.problems, self.control]))
        return float((ranks[:m].sum() - m * (m + 1) / 2) / (m * n))

    def auroc_interval(self) -> tuple[float, float]:
        """Newcombe's 95% score interval, which keeps a width at a perfect split."""
        m, n = len(self.problems), len(self.control)
        true = np.linspace(0, 1, 10_001)
        ties = ((m + n) / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))
        spread = np.sqrt(true * (1 - true) * (1 + ties) / (m * n))
        inside = true[np.abs(self.auroc - true) <= stats.norm.isf(0.025) * spread]
        return float(inside.min()), float(inside.max())

    def p_of_auroc(self, allowed: float) -> float:
        """Mann and Whitney's one-sided test, against an AUROC of `allowed`."""
        m, n = len(self.problems), len(self.control)
        return float(stats.norm.sf((self.auroc - allowed) / np.sqrt((m + n + 1) / (12 * m * n))))

    def excess(self, top: float = TOP) -> float:
        """The share of the problems that are in the control's `top`, beyond those of chance."""
        expected = len(self.problems) * self._rank(top) / (len(self.control) + 1)
        return float(1 - self._below(top) / expected)

    def p_of_excess(self, allowed: float) -> float:
        """The exact test that more than the share `allowed` is unlike the control."""
        return self._chance(self._below(TOP), self._rest(allowed), TOP)

    def least_excess(self, level: float, top: float) -> float:
        """A share that is unlike the control, with confidence 1 - `level`."""
        below = self._below(top)
        most_alike = self._last(lambda alike: self._chance(below, alike, top) > level)
        return 1 - most_alike / len(self.problems)

    def smallest_found(self, allowed: float, level: float) -> float | None:
        """The share that `p_of_excess` finds with `POWER`, if those problems all stand out."""
        rejected = self._last(lambda below: self._chance(below, self._rest(allowed), TOP) <= level)
        if rejected < 0:
            return None
        most_alike = self._last(lambda alike: self._chance(rejected, alike, TOP) >= POWER)
        return 1 - most_alike / len(self.problems)

    def _last(self, holds: Callable[[int], bool]) -> int:
        """The largest number of problems up to which a condition holds, or -1."""
        return bisect_left(range(len(self.problems) + 1), True, key=lambda k: not holds(k)) - 1

    def _rest(self, share: float) -> int:
        return round(len(self.problems) * (1 - share))

    def _rank(self, top: float) -> int:
        """From the lowest, and from 1, of the control's score at which its `top` begins."""
        n = len(self.control)
        return n + 1 - max(1, int(top * (n + 1)))

    def _below(self, top: float) -> int:
        return int((self.problems <= np.sort(self.control)[self._rank(top) - 1]).sum())

    def _chance(self, below: int, alike: int, top: float) -> float:
        """That of `alike` problems like the control's, at most `below` fall under its `top`.

        The mass under an order statistic has a beta distribution, whatever the scores' own.
        """
        rank = self._rank(top)
        return float(stats.betabinom.cdf(below, alike, rank, len(self.control) + 1 - rank))


def usual_excess(auroc: float, top: float = TOP) -> float:
    """The excess of normal scores that are shifted to this AUROC."""
    shift = np.sqrt(2) * stats.norm.ppf(auroc)
    return float(1 - stats.norm.cdf(stats.norm.isf(top) - shift) / (1 - top))


def conformal_p(values: np.ndarray, control: np.ndarray) -> np.ndarray:
    """For each value, how often a problem of the control scores at least as high."""
    above = len(control) - np.searchsorted(np.sort(control), values, side="left")
    return np.where(np.isnan(values), np.nan, (above + 1) / (len(control) + 1))
