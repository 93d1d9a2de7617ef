"""The 95% intervals of shares, means and differences, over families of related problems.

`share`, `paired` and `average` take a value for each row, NaN for none, and each row's family
(labels/families.py). Each row counts once in the figure, and each family once in its doubt.
"""

from math import hypot, nan, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

Z = 1.959963984540054  # of a 95% interval


class Interval(NamedTuple):
    value: float
    low: float
    high: float
    families: int  # how many it rests on


_NOTHING = Interval(nan, nan, nan, 0)


def share(values: ArrayLike, families: ArrayLike) -> Interval:
    """The mean of values from 0 to 1, such as verdicts.

    The interval is Wilson's at the effective size that the spread between families implies (Korn
    and Graubard 1998). That lies between the size if relatives always agreed and the rows.
    """
    sums, sizes = _by_family(values, families)
    if not len(sizes):
        return _NOTHING
    rows = sizes.sum()
    mean, size = sums.sum() / rows, rows**2 / (sizes**2).sum()
    if 0 < mean < 1 and 1 < len(sizes) < rows:
        variance = (_margin(sums, sizes) / Z) ** 2
        size = np.clip(mean * (1 - mean) / max(variance, 1e-300), size, rows)
    return Interval(float(mean), *wilson(float(mean), float(size)), len(sizes))


def paired(differences: ArrayLike, families: ArrayLike, largest: float = 1.0) -> Interval:
    """The mean of paired differences of shares, which lie within ±`largest`.

    The interval is Agresti and Min's, over families: it adds two families' worth of differences,
    so that it has a width where all are equal.
    """
    sums, sizes = _by_family(differences, families)
    if not len(sizes):
        return _NOTHING
    usual = (sizes**2).sum() / sizes.sum()  # the size of a row's family
    mean, rows = sums.sum() / sizes.sum(), sizes.sum() + 2 * usual
    centre = sums.sum() / rows
    squares = ((sums - centre * sizes) ** 2).sum() + usual**2 * (1 + 2 * centre**2)
    half = Z * sqrt(squares) / rows
    low, high = np.clip([min(centre - half, mean), max(centre + half, mean)], -largest, largest)
    return Interval(float(mean), float(low), float(high), len(sizes))


def average(values: ArrayLike, families: ArrayLike) -> Interval:
    """The mean of any numbers, such as losses or their differences. One family gives no ends."""
    sums, sizes = _by_family(values, families)
    if not len(sizes):
        return _NOTHING
    mean, half = float(sums.sum() / sizes.sum()), _margin(sums, sizes) if len(sizes) > 1 else nan
    return Interval(mean, mean - half, mean + half, len(sizes))


def gap(one: Interval, other: Interval) -> Interval:
    """`one` less `other`, where they rest on different families (Newcombe 1998)."""
    value = one.value - other.value
    down = hypot(one.value - one.low, other.high - other.value)
    up = hypot(one.high - one.value, other.value - other.low)
    return Interval(value, value - down, value + up, one.families + other.families)


def _by_family(values: ArrayLike, families: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """(families,) each: the sum and the number of their values."""
    numbers = np.asarray(values, float)
    is_known = ~np.isnan(numbers)
    codes = np.unique(np.asarray(families)[is_known], return_inverse=True)[1]
    return np.bincount(codes, numbers[is_known]), np.bincount(codes).astype(float)


def _margin(sums: np.ndarray, sizes: np.ndarray) -> float:
    """Half of a mean's interval, from the spread between two families or more.

    A large family pulls the mean to itself, so its residual is scaled up, and it leaves fewer
    degrees of freedom (Bell and McCaffrey 2002). Equal families give Student's interval.
    """
    from scipy.special import stdtrit  # takes 0.13 s, which most shares do without

    weights = sizes / sizes.sum()
    residuals = sums / sizes.sum() - weights * sums.sum() / sizes.sum()
    freedom = max(1 / (weights**2).sum() - 1, 1)
    return float(stdtrit(freedom, 0.975)) * sqrt((residuals**2 / (1 - weights)).sum())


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
