import json
from itertools import combinations

import numpy as np
import pytest
from fake_api import write_rows
from scipy.stats import binomtest

import wtv
from wtv.figures.accuracy import accuracy_figure
from wtv.figures.style import render
from wtv.grading.statistics import majority, pass_at, proportion


def row(number, correct, **more):
    return {"problem": f"p{number}", "model_generation": "x", "correct": correct, **more}


def counts(table, by):
    part = table[table["by"] == by]
    return list(zip(part["group"], part["n"], part["correct"], strict=True))


@pytest.mark.parametrize(("hits", "n"), [(0, 7), (3, 10), (425, 500), (9, 9), (1, 1)])
def test_interval_is_wilsons(hits, n):
    expected = binomtest(hits, n).proportion_ci(method="wilson")
    assert proportion(np.arange(n) < hits, np.ones(n)) == pytest.approx((hits / n, *expected))


def test_interval_covers_the_truth_when_samples_are_correlated():
    draw = np.random.default_rng(0)
    trials = draw.binomial(16, draw.beta(0.3, 0.7, (1000, 40)))

    def coverage(intervals):
        return np.mean([low <= 0.3 <= high for _, low, high in intervals])

    assert 0.93 <= coverage(proportion(hits, np.full(40, 16)) for hits in trials) <= 0.975
    assert coverage(proportion(np.arange(640) < hits.sum(), np.ones(640)) for hits in trials) < 0.6


def test_pass_at_k_counts_subsets():
    for right in range(7):
        for k in range(1, 7):
            expected = np.mean([min(subset) < right for subset in combinations(range(6), k)])
            assert pass_at(k, 6, right) == pytest.approx(expected)


def test_majority():
    assert majority(["a", "b", "c", None, None, None], [True, True, *[False] * 4]) == 1
    assert majority(["a", "b", "b"], [True, False, False]) == 0
    assert majority(["a", "b", "c"], [True, False, False]) == pytest.approx(1 / 3)
    assert majority([None], [False]) == 0


def test_open_rows_are_counted_with_their_range():
    rows = [
        *(row(n, True) for n in range(3)),
        row(3, True, finish_reason="length"),
        *(row(n, False) for n in (4, 5)),
        row(6, False, finish_reason="length"),
        row(7, None),
        row(8, None, finish_reason="length"),
        row(9, False, model_generation=None, error="HTTP 500"),
    ]
    (overall,) = wtv.accuracy(rows).to_dict("records")
    expected = {"n": 10, "correct": 4, "wrong": 3, "undecided": 2, "failed": 1, "cut_off": 3}
    expected |= {"accuracy": 4 / 8, "at_least": 0.4, "at_most": 0.8}
    assert {name: overall[name] for name in expected} == pytest.approx(expected)


def test_domains_and_bands():
    algebra, plane = "Mathematics -> Algebra -> Groups", "Mathematics -> Geometry -> Plane"
    domains = [[algebra, "Mathematics -> Algebra -> Rings"], [algebra, plane], [], "algebra"] * 3
    levels = [1, 3, 3.25, 5, 5.5, 8, 8.5, 10, 10, 9, 2, None]
    rows = [
        row(n, n % 2 == 0, domain=domain, difficulty=level, reasoning_tokens=100 * n)
        for n, (domain, level) in enumerate(zip(domains, levels, strict=True))
    ]
    table = wtv.accuracy(rows, by="all")
    assert counts(table, "domain") == [("Algebra", 9, 3), ("Geometry", 3, 0), ("(none)", 3, 3)]
    assert counts(table, "difficulty") == [
        *[("[1, 3]", 3, 2), ("(3, 5]", 2, 1), ("(5, 8]", 2, 1), ("(8, 10]", 4, 2)],
        ("(none)", 1, 0),
    ]
    assert ("Algebra × (5, 8]", 2, 1) in counts(table, "domain_difficulty")
    assert sum(n for _, n, _ in counts(table, "reasoning_tokens")) == 12
    assert counts(wtv.accuracy(rows, depth=2), "domain")[0] == ("Algebra -> Groups", 6, 3)
    assert counts(wtv.accuracy(rows, bands=2), "difficulty")[:2] == [
        ("[1, 5.5]", 6, 4),
        ("(5.5, 10]", 5, 2),
    ]
    edges = counts(wtv.accuracy(rows, bands="2,9"), "difficulty")
    assert edges[:3] == [("below 2", 1, 1), ("[2, 9]", 8, 4), ("above 9", 2, 1)]
    for bad in ({"bands": "5,3"}, {"by": "colour"}, {"by": "samples"}):
        with pytest.raises(wtv.WtvError):
            wtv.accuracy(rows, **bad)


@pytest.mark.slow
def test_samples_from_answers_to_votes(tmp_path):
    guesses = [["7", "7", "1", "2"], ["7", "1/2", "0.5", r"\frac12"], ["7", "3", None, None]]
    rows = [
        {"problem": f"p{n}", "answer": 7, "model_generation": guess and rf"\boxed{{{guess}}}"}
        for n, samples in enumerate(guesses)
        for guess in samples
    ]
    wtv.grade(rows, out=tmp_path / "graded.jsonl")
    table = wtv.accuracy(tmp_path / "graded.jsonl").set_index("group")
    expected = {
        "all": 0.4,
        "pass@1": (1 / 2 + 1 / 4 + 1 / 2) / 3,
        "pass@2": (5 / 6 + 1 / 2 + 1) / 3,
        "pass@4": 1,
        "majority@4": (1 + 0 + 1 / 2) / 3,
    }
    assert table["accuracy"].to_dict() == pytest.approx(expected)
    assert table.loc["pass@4", "problems"] == 2
    assert table.loc["majority@4", "at_most"] == pytest.approx(2 / 3)


@pytest.mark.slow
def test_models_side_by_side(cli, tmp_path):
    def run(name, right):
        rows = [row(n, n < right, model="m", domain="$x$ ^_", difficulty=n + 1) for n in range(8)]
        return write_rows(tmp_path / name, rows)

    files = [run("a.jsonl", 2), run("b.jsonl", 5)]
    records = json.loads(cli("accuracy", *files, "--json", "--plot", tmp_path / "p.png").stdout)
    assert [(r["by"], r["n"], r["correct"], r["undecided"]) for r in records[:2]] == [
        ("overall", 8, 2, 0),
        ("overall", 8, 5, 0),
    ]
    assert records[0]["model"] != records[1]["model"]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert "62.5%" in cli("accuracy", *files).stdout
    assert b"$x$ ^_" in render(accuracy_figure(wtv.accuracy(files[0])), "svg")
    write_rows(files[0], [row(0, "maybe")])
    assert "true, false or empty" in cli("accuracy", files[0], fails=True).stderr
