"""A study's conclusion and its counts, from answers that are planted."""

import re

import numpy as np
import pandas as pd
import pytest

from wtv.analysis import places as p
from wtv.analysis.brittleness import measure_brittleness
from wtv.jobs.study.evidence import with_cut_problems
from wtv.jobs.study.page import where_recalled_lie
from wtv.jobs.study.problems import at_true_shares
from wtv.jobs.study.verdict import Conclusion, Verdict

TESTS = ["score", "n", "value", "p_value", "passed"]


def places(recalled=0, method=0, failing=0, brittle=0, untested=0, unsolved=0):
    """The places of problems that behave so, as `wtv brittleness` gives them."""
    rows = [
        *[(p.RECALLED, True, 0.0)] * recalled,
        *[(p.CHANGED, False, 1.0)] * method,
        *[(p.FAILS_CHANGED, False, 0.0)] * failing,
        *[(p.BRITTLE, False, 1.0)] * brittle,
        *[(p.SURFACE, None, np.nan)] * untested,
        *[(p.UNSOLVED, None, np.nan)] * unsolved,
    ]
    table = pd.DataFrame(rows, columns=["place", "recalled", "changed_accuracy"])
    return table.astype({"recalled": object}).assign(
        changed_variants=table.changed_accuracy.notna().astype(int),
        family=range(len(table)),
        mechanism=table.place.map(p.MECHANISMS).astype(object),
    )


def cut_test(passed):
    rows = [] if passed is None else [("cut_recalled", 40, 0.25, 0.001 if passed else 0.5, passed)]
    return pd.DataFrame(rows, columns=TESTS)


@pytest.mark.parametrize(
    ("behaviour", "cut", "expected"),
    [
        ({"recalled": 30, "failing": 5}, None, Conclusion.MOSTLY_RECALL),
        ({"recalled": 10}, None, Conclusion.MOSTLY_RECALL),
        ({"recalled": 14, "failing": 6}, None, Conclusion.SOME_RECALL),
        ({"recalled": 20, "method": 20}, False, Conclusion.BOTH),
        ({"method": 40}, True, Conclusion.BOTH),
        ({"method": 40, "recalled": 2}, False, Conclusion.MOSTLY_METHOD),
        ({"method": 15, "failing": 25}, None, Conclusion.SOME_METHOD),
        ({"method": 1, "failing": 39}, None, Conclusion.NEITHER),
        ({"recalled": 3, "method": 8, "failing": 9}, None, Conclusion.UNSETTLED),
        ({"recalled": 2, "unsolved": 50}, None, Conclusion.TOO_FEW),
        ({"unsolved": 5}, None, Conclusion.TOO_FEW),
        ({"untested": 40}, True, Conclusion.SOME_RECALL),
        ({"untested": 40}, False, Conclusion.NO_RECALL_FOUND),
    ],
)
def test_every_outcome_has_its_conclusion(behaviour, cut, expected):
    verdict = Verdict(places(**behaviour), cut_test(cut))
    assert verdict.conclusion is expected
    assert "nan" not in verdict.answer + verdict.how_sure


def test_a_lead_over_the_twins_is_recall_of_no_single_problem():
    """A model that recites its steps with the new numbers fails, but not with the old answer."""
    given = places(failing=30, unsolved=30)
    lead = pd.DataFrame([("twin_lead", 60, 0.5, 0.001, True)], columns=TESTS)
    verdict = Verdict(given, lead)
    assert verdict.conclusion is Conclusion.SOME_RECALL
    assert re.findall(r"\d+", verdict.answer) == ["30", "0", "0", "60", "50"]
    assert with_cut_problems(given, lead).equals(given)


def test_a_failed_renaming_does_not_lower_the_count_of_new_answers():
    rows = [
        {"problem": f"{'abcdefghij'[n % 10] * (1 + n // 10)} {kind}", "perturbation_type": kind}
        | {"original_question": f"{'abcdefghij'[n % 10] * (1 + n // 10)} original"}
        | {"answer": "8" if kind == "numbers" else "7", "correct": kind != "names" or n < 20}
        for n in range(40)
        for kind in ("original", "numbers", "names")
    ]
    verdict = Verdict(measure_brittleness([rows]).places, cut_test(None))
    assert verdict.counts == (40, 40, 0) and verdict.conclusion is Conclusion.MOSTLY_METHOD
    assert re.findall(r"\d+", verdict.answer) == ["40", "0", "40", "20"]


@pytest.mark.parametrize("passed", [True, False])
def test_a_cut_problem_shows_recall_only_where_its_test_has_passed(passed):
    given = places(method=1, untested=3, unsolved=1)
    hits = [True, True, False, None, True]
    found = with_cut_problems(given.assign(cut_recalled=hits), cut_test(passed))
    assert found.recalled.tolist() == [passed, passed, False, None, None]
    assert (found.place == p.RECALLED).tolist() == [passed, passed, False, False, False]
    assert (found.mechanism == "recall").sum() == 2 * passed


def test_the_page_says_on_which_side_the_recalled_problems_lie():
    table = places(recalled=8, failing=8)
    for values, side in ((range(16), "left"), (range(16, 0, -1), "right"), ([0, 1] * 8, "among")):
        assert side in where_recalled_lie(table.assign(exposure=list(values)), "exposure")


def test_a_cut_that_several_shares_have_is_drawn_once_at_its_own_share():
    tokens = {"one sentence": [0] * 10 + [20], "three": [0] * 4 + [7] * 4 + [15] * 2 + [20]}
    rows = [(key, 0, at / 10, n, -1.0) for key, own in tokens.items() for at, n in enumerate(own)]
    trace = pd.DataFrame(rows, columns=["id", "sample", "kept", "kept_tokens", "logp_own"])
    drawn = at_true_shares(trace).dropna().groupby("id").kept.agg(list).to_dict()
    assert drawn == {"one sentence": [0, 1], "three": [0, 0.4, 0.8, 1]}
