"""The audit's statistics, against simulation and SciPy."""

import numpy as np
import pytest
from scipy import stats

from wtv.analysis.audit.ranks import TOP, Ranks, usual_excess


def test_the_auroc_and_its_test_are_mann_and_whitneys():
    rng = np.random.default_rng(0)
    ranks = Ranks(rng.normal(0.3, 1, 70), rng.normal(size=90))
    theirs = stats.mannwhitneyu(ranks.problems, ranks.control, False, "greater")
    assert ranks.auroc == pytest.approx(theirs.statistic / (70 * 90))
    assert ranks.p_of_auroc(0.5) == pytest.approx(theirs.pvalue)


def test_standing_out_allows_for_the_shared_control():
    """A binomial test, which takes the control's threshold as known, rejects 30% of these."""
    rng = np.random.default_rng(0)
    draws = [Ranks(rng.normal(size=400), rng.normal(size=40)) for _ in range(300)]
    assert 0.02 < np.mean([ranks.p_of_excess(0) <= 0.05 for ranks in draws]) < 0.08
    counts = [400 - ranks._below(TOP) for ranks in draws]
    assert np.mean(stats.binom.sf(np.array(counts) - 1, 400, 2 / 41) <= 0.05) > 0.15


def mixture(rng, seen, unseen, control=100, shift=9):
    return Ranks(
        np.append(rng.normal(shift, 1, seen), rng.normal(size=unseen)), rng.normal(size=control)
    )


@pytest.mark.slow
def test_the_lower_bound_holds_and_is_not_empty():
    rng = np.random.default_rng(0)
    bounds = np.array([mixture(rng, 30, 70).least_excess(0.05, TOP) for _ in range(200)])
    assert np.mean(bounds <= 0.3 + 1e-9) >= 0.93 and np.median(bounds) > 0.2


def test_the_smallest_share_is_found_as_often_as_promised():
    rng = np.random.default_rng(0)
    seen = round(100 * mixture(rng, 0, 100).smallest_found(0.02, 0.025))
    powers = [
        np.mean([mixture(rng, k, 100 - k).p_of_excess(0.02) <= 0.025 for _ in range(200)])
        for k in (seen - 3, seen)
    ]
    assert powers[0] < 0.75 < powers[1]


def test_the_usual_excess_is_that_of_the_usual_auroc():
    rng = np.random.default_rng(0)
    ranks = Ranks(rng.normal(0.1777, 1, 200_000), rng.normal(size=200_000))
    assert (ranks.auroc, ranks.excess()) == pytest.approx((0.55, usual_excess(0.55)), abs=0.003)
