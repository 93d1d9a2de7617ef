"""Intervals, pass@k and majority vote: counts in, numbers out."""

from collections import Counter
from collections.abc import Hashable, Sequence
from math import comb, nan, sqrt

import numpy as np

Z = 1.959963984540054  # of a 95% interval


def wilson(share: float, n: float) -> tuple[float, float]:
    """Wilson's score interval."""
    centre, scale = share + Z**2 / (2 * n), 1 + Z**2 / n
    half = Z * sqrt(share * (1 - share) / n + Z**2 / (4 * n**2))
    low, high = (centre - half) / scale, (centre + half) / scale
    if share == 0:  # rounding would leave an end just short
        low = 0.0
    if share == 1:
        high = 1.0
    return low, high


def proportion(hits: np.ndarray, sizes: np.ndarray) -> tuple[float, float, float]:
    """The share of hits and its interval, from each problem's hits and samples: (problems,).

    A problem's samples are not independent. So the interval is Wilson's at the effective size
    that the spread between problems implies, which lies between the problems and the samples.
    """
    hits, sizes = hits[sizes > 0], sizes[sizes > 0]
    problems, total = len(sizes), float(sizes.sum())
    if not problems:
        return nan, nan, nan
    share, size = float(hits.sum() / total), float(problems)
    if 0 < share < 1 and 1 < problems < total:
        variance = ((hits - share * sizes) ** 2).sum() / total**2 * problems / (problems - 1)
        size = float(np.clip(share * (1 - share) / max(variance, 1e-300), problems, total))
    return share, *wilson(share, size)


def paired_interval(differences: np.ndarray, largest: float = 1.0) -> tuple[float, float]:
    """Agresti and Min's 95% interval for the mean of paired differences within ±`largest`.

    It adds two problems' worth of differences, so that it has a width where all are equal.
    """
    if not len(differences):
        return nan, nan
    count = len(differences) + 2
    centre = differences.sum() / count
    variance = ((differences**2).sum() + 1) / count - centre**2
    half = Z * sqrt(variance / count)
    return max(-largest, centre - half), min(largest, centre + half)


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - comb(samples - right, k) / comb(samples, k)


def majority(votes: Sequence[Hashable | None], right: Sequence[bool]) -> float:
    """1 if the commonest answer is right. A tie counts as its chance; None is no vote.

    Right answers all equal the reference, so they vote together however they are written.
    """
    hits = sum(right)
    others = Counter(v for v, ok in zip(votes, right, strict=True) if not ok and v is not None)
    top = max(others.values(), default=0)
    if not hits or hits < top:
        return 0.0
    return 1 / (1 + sum(count == hits for count in others.values()))
