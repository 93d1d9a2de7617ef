"""The audit's statistics, against simulation and SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from wtv.jobs.audit import control, twins
from wtv.jobs.audit.control import Pool, against_control
from wtv.jobs.audit.ranks import TOP, Ranks, usual_excess
from wtv.jobs.audit.twins import against_twins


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
    assert (ranks.auroc, ranks.excess()) == pytest.approx((0.55, usual_excess()), abs=0.003)


def pool(own, unseen, families=None, marked=()):
    """Texts of random words. The `marked` rows are in a style of their own."""
    rng, count = np.random.default_rng(0), len(own) + len(unseen)
    texts = [" ".join(words) for words in rng.choice(list("abcdefghijklmnop"), (count, 8))]
    for row in marked:
        texts[row] = texts[row].upper()
    scores = pd.DataFrame({"exposure": np.append(own, unseen)})
    related = np.arange(count) if families is None else families
    return Pool(texts, scores, np.arange(count) < len(own), related)


def test_a_slight_difference_of_large_sets_accuses_no_model():
    rng = np.random.default_rng(0)
    own, unseen = rng.normal(0.13, 1, 1500), rng.normal(size=1500)
    assert stats.mannwhitneyu(own, unseen).pvalue < 0.01
    assert against_control(pool(own, unseen)).verdict == "no evidence"


def test_what_the_text_alone_shows_is_no_evidence():
    rng = np.random.default_rng(0)
    own, unseen = rng.normal(size=(2, 200))
    own[:40] += 6
    assert against_control(pool(own, unseen)).verdict == "seen"
    assert against_control(pool(own, unseen, marked=range(40))).verdict == "no evidence"
    unlike = against_control(pool(own, unseen, marked=range(200)))
    assert unlike.verdict == "cannot tell" and unlike.columns.empty


def test_a_control_that_was_seen_gives_no_acquittal():
    rng = np.random.default_rng(0)
    found = against_control(pool(rng.normal(size=60), rng.normal(3, 1, 60)))
    assert found.verdict == "cannot tell" and "seen the control" in found.findings[0]


def test_near_copies_count_once():
    rng = np.random.default_rng(0)
    own, unseen = np.append(np.full(40, 5.0), rng.normal(size=60)), rng.normal(size=100)
    families = np.maximum(np.arange(200), 39)
    assert against_control(pool(own, unseen)).verdict == "seen"
    assert against_control(pool(own, unseen, families)).verdict == "no evidence"


@pytest.mark.slow
def test_false_discoveries_stay_under_the_rate():
    rng, wrong, found = np.random.default_rng(0), [], []
    for _ in range(100):
        scores = pd.DataFrame(rng.normal(size=(400, 2)), columns=["exposure", "chat_exposure"])
        scores.loc[:19, "chat_exposure"] += 5
        rows = np.arange(400)
        flagged = control._each_problem(Pool([], scores, rows < 100, rows)).flagged
        wrong.append(flagged[20:].sum() / max(flagged.sum(), 1))
        found.append(flagged[:20].mean())
    assert 0.04 < np.mean(wrong) < 0.1 and np.mean(found) > 0.9


def preferring(share, count=200):
    return np.where(np.arange(count) < share * count, 1.0, -1.0)


@pytest.mark.parametrize(
    ("share", "count", "reference", "verdict"),
    [
        (0.92, 60, None, "seen"),
        (0.62, 2000, None, "no evidence"),  # a sign test would give p = 1e-27
        (0.74, 100, None, "cannot tell"),
        (1.0, 19, None, "cannot tell"),
        (0.88, 200, 0.6, "seen"),
        (0.88, 200, 0.85, "cannot tell"),  # careless twins
    ],
)
def test_twins_must_pass_what_clean_models_do(share, count, reference, verdict):
    gaps = pd.DataFrame({"twin_gap": preferring(share, count)})
    if reference:
        gaps["reference_twin_gap"] = preferring(reference, count)
    found = against_twins(gaps, np.arange(count))
    assert found.verdict == verdict and found.table.p_value.isna().all()


def test_twins_find_their_smallest_share():
    rng, smallest = np.random.default_rng(0), twins._smallest_found(100, twins.THRESHOLD)
    share = smallest * twins.SEEN_SHARE + (1 - smallest) * twins.CLEAN_SHARE
    draws = [pd.DataFrame({"twin_gap": share - rng.random(100)}) for _ in range(100)]
    verdicts = [against_twins(gaps, np.arange(100)).verdict for gaps in draws]
    assert 70 <= verdicts.count("seen") <= 92
