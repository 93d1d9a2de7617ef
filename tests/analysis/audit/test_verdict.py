"""The audit's tests and its verdict, on simulated scores."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from wtv.analysis.audit import recall, recitation
from wtv.analysis.audit.blind import likeness
from wtv.analysis.audit.control import Control
from wtv.analysis.audit.evidence import Share
from wtv.analysis.audit.twins import twin_tests
from wtv.analysis.audit.verdict import Decision


def random_words(count, seed=0):
    return np.random.default_rng(seed).choice(list("abcdefghijklmnop"), (count, 8)).tolist()


def compared(own, unseen, families=None, marked=(), score="exposure"):
    """Texts of random words. The `marked` rows are in a style of their own."""
    count = len(own) + len(unseen)
    texts = random_words(count)
    for row in marked:
        texts[row] = [word.upper() for word in texts[row]]
    is_input = np.arange(count) < len(own)
    related = np.arange(count) if families is None else families
    control = Control(is_input, related, likeness(texts, is_input, related))
    scores = pd.DataFrame({score: np.append(own, unseen)})
    tests = [] if control.objection else control.tests(scores)
    return Decision(tests, {}, control.objection)


def test_a_slight_difference_of_large_sets_accuses_no_model():
    rng = np.random.default_rng(0)
    own, unseen = rng.normal(0.13, 1, 1500), rng.normal(size=1500)
    assert stats.mannwhitneyu(own, unseen).pvalue < 0.01
    assert compared(own, unseen).verdict == "no evidence"


def test_being_surer_of_easier_problems_accuses_no_model():
    rng = np.random.default_rng(0)
    own, unseen = rng.normal(0.6, 1, 800), rng.normal(size=800)
    assert compared(own, unseen).verdict == "seen"
    assert compared(own, unseen, score="confidence").verdict == "no evidence"


def test_what_the_text_alone_shows_is_no_evidence():
    rng = np.random.default_rng(0)
    own, unseen = rng.normal(size=(2, 200))
    own[:40] += 6
    assert compared(own, unseen).verdict == "seen"
    assert compared(own, unseen, marked=range(40)).verdict == "no evidence"
    assert compared(own, unseen, marked=range(200)).verdict == "cannot tell"


def test_one_token_that_marks_a_set_is_found_and_named():
    texts = [words * 20 + ["\n"] * (row >= 30) for row, words in enumerate(random_words(60))]
    found = likeness(texts, np.arange(60) < 30, np.arange(60))
    assert found.ranks.auroc == 1 and found.difference.startswith("'\\n' is in 0% of the problems")


def test_repeated_rows_do_not_change_what_the_text_shows():
    texts, is_input, rows = random_words(80), np.arange(80) < 40, np.arange(80)
    again = np.repeat(rows, 8)
    once = likeness(texts, is_input, rows)
    repeated = likeness([texts[row] for row in again], is_input[again], again)
    assert repeated.ranks.auroc == once.ranks.auroc < 0.65


def test_a_control_that_was_seen_gives_no_acquittal():
    rng = np.random.default_rng(0)
    assert compared(rng.normal(size=60), rng.normal(3, 1, 60)).verdict == "cannot tell"


def test_near_copies_count_once():
    rng = np.random.default_rng(0)
    own, unseen = np.append(np.full(40, 5.0), rng.normal(size=60)), rng.normal(size=100)
    assert compared(own, unseen).verdict == "seen"
    assert compared(own, unseen, np.maximum(np.arange(200), 39)).verdict == "no evidence"


@pytest.mark.parametrize("seen", [20, 90])
def test_false_discoveries_stay_under_the_rate(seen):
    rng, wrong, found = np.random.default_rng(0), [], []
    control = Control(np.arange(400) < 100, np.arange(400))
    for _ in range(100):
        scores = pd.DataFrame(rng.normal(size=(400, 2)), columns=["exposure", "chat_exposure"])
        scores.loc[: seen - 1, "chat_exposure"] += 5
        flagged = control.each_problem(scores).q_value <= 0.1
        wrong.append(flagged[seen:].sum() / max(flagged.sum(), 1))
        found.append(flagged[:seen].mean())
    assert 0.02 < np.mean(wrong) < 0.1 and np.mean(found) > 0.9


def test_copies_of_one_problem_are_one_discovery():
    scores = pd.DataFrame({"exposure": np.random.default_rng(0).normal(size=176)})
    scores[:16] = 9
    control = Control(np.arange(176) < 76, np.maximum(np.arange(176), 15))
    assert control.each_problem(scores).q_value.min() > 0.1


def test_a_set_above_its_whole_control_is_flagged_whole():
    scores = pd.DataFrame({"exposure": np.r_[np.arange(24) + 30.0, np.arange(20)]})
    assert Control(np.arange(44) < 24, np.arange(44)).each_problem(scores).q_value.max() < 0.1


def test_a_problem_like_the_control_is_not_flagged_among_seen_ones():
    scores = pd.DataFrame({"exposure": np.r_[9.5, np.arange(99) + 30.0, np.arange(20)]})
    q = Control(np.arange(120) < 100, np.arange(120)).each_problem(scores).q_value
    assert q[0] > 0.1 > q[1:].max()


def test_a_share_is_tested_and_bounded_as_scipy_does():
    share = Share(recall.CUT, 12, 40, coverage=0.5, chance=0.01)
    theirs = stats.binomtest(12, 40, 0.06, alternative="greater")
    assert share.p == pytest.approx(theirs.pvalue)
    low = theirs.proportion_ci(0.99).low
    assert share.least_share(0.01) == pytest.approx(0.5 * (low - 0.06) / 0.94)


def test_a_share_finds_its_smallest_leak_as_often_as_promised():
    rng, smallest = np.random.default_rng(0), Share(recall.CUT, 0, 60, 1).smallest_found(0.01)
    powers = [
        np.mean([Share(recall.CUT, hits, 60, 1).p <= 0.01 for hits in rng.binomial(60, share, 300)])
        for share in (smallest - 0.04, smallest)
    ]
    assert powers[0] < 0.75 < powers[1]


@pytest.mark.parametrize(("hits", "verdict"), [(1, "no evidence"), (6, "cannot tell"), (9, "seen")])
def test_one_correction_covers_all_tests(hits, verdict):
    tests = [Share(recall.CUT, hits, 40, 1), *[Share(recitation.QUESTION, 0, 40, 1)] * 9]
    decision = Decision(tests, {})
    assert decision.verdict == verdict
    assert decision.table.p_value[0] == min(1, 10 * tests[0].p)


def preferring(share, count=200):
    return np.where(np.arange(count) < share * count, 1.0, -1.0)


@pytest.mark.parametrize(
    ("share", "count", "reference", "verdict"),
    [
        (0.92, 60, None, "seen"),
        (0.7, 2000, None, "no evidence"),  # a sign test would give p = 1e-70
        (1.0, 9, None, "cannot tell"),
        (0.88, 200, 0.6, "seen"),
        (0.88, 200, 0.87, "no evidence"),  # careless twins
    ],
)
def test_twins_must_pass_what_clean_models_do(share, count, reference, verdict):
    gaps = pd.DataFrame({"twin_gap": preferring(share, count)})
    if reference:
        gaps["reference_twin_gap"] = preferring(reference, count)
    assert Decision(twin_tests(gaps, np.arange(count)), {}).verdict == verdict


@pytest.mark.parametrize(
    ("given", "right", "is_same"),
    [
        ("1,250", "1250", True),
        ("\\$18.00", "18", True),
        ("\\dfrac{3}{4}", "0.75", True),
        ("45^\\circ", "45", True),
        ("x = 12", "12", True),
        ("36 \\text{ miles}", "36", True),
        ("2\\sqrt{3}", "2 \\sqrt{3}", True),
        ("12.5", "12", False),
        ("-12", "12", False),
    ],
)
def test_an_answer_is_recalled_in_any_spelling(given, right, is_same):
    assert recall.recalled([given], [right])[0] == is_same


@pytest.mark.parametrize(
    ("answer", "is_hard"),
    [("72", True), ("\\frac{3}{7}", True), ("4", False), ("48", False), ("yes", False)],
)
def test_an_answer_that_habit_or_copying_gives_is_not_asked_for(answer, is_hard):
    assert recall.is_hard_to_guess(answer, "Ann sold 48 clips, and then") == is_hard


def test_a_favourite_guess_is_chance():
    right = ["100"] * 12 + [str(number) for number in range(200, 228)]
    (test,) = recall.recall_test(recall.CUT, ["100"] * 40, right, np.arange(40))
    assert test.measured.value == pytest.approx(0.3) == test.chance and test.p > 0.5


def test_stock_phrases_and_copied_words_are_no_recitation():
    stock = "where m and n are relatively prime positive integers. Find m + n."
    questions = [
        f"A fair coin is tossed 9 times. The chance of no two heads together is m/n, {stock}",
        f"A point is chosen within a square of side 5. Its expected height is then m/n, {stock}",
        "Red foxes chase grey hares over green hills. Do red foxes chase grey hares?",
        "Ann sold 48 clips to her friends in April, then gave Tom 7 blue marbles on Sunday.",
    ]
    assert recitation.telling_questions(questions, np.arange(4)).tolist() == [0, 0, 0, 1]
    assert recitation.telling_questions(questions[3:] * 2, np.zeros(2)).all()


def test_a_checkpoint_that_is_better_at_everything_has_not_learnt_the_problems():
    statistics = pd.DataFrame({"loss": [1.2, 0.3], "reference_loss": [3.0, 3.0]})
    fresh = pd.DataFrame({"loss": [2.9], "reference_loss": [3.0]})
    assert recitation.collapsed(statistics, fresh).tolist() == [True, True]
    assert recitation.collapsed(statistics, fresh.assign(loss=1.3)).tolist() == [False, True]
