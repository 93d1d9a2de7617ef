import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from fake_api import completion, read_rows, serving, write_rows
from scipy.stats import binomtest

import wtv
from wtv.analysis.accuracy.command import measure_accuracy
from wtv.analysis.accuracy.result import accuracy_figure
from wtv.analysis.samples import majority, pass_at
from wtv.figures.style import render
from wtv.intervals import share


def row(number, correct, **more):
    return {"problem": f"p{number}", "model_generation": "x", "correct": correct, **more}


def counts(table, by):
    part = table[table["by"] == by]
    return list(zip(part["group"], part["n"], part["correct"], strict=True))


@pytest.mark.parametrize(("hits", "n"), [(0, 7), (3, 10), (425, 500), (9, 9), (1, 1)])
def test_interval_is_wilsons(hits, n):
    expected = binomtest(hits, n).proportion_ci(method="wilson")
    assert share(np.arange(n) < hits, range(n)) == pytest.approx((hits / n, *expected, n))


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
    expected = {"n": 10, "correct": 4, "wrong": 2, "undecided": 1, "failed": 1, "cut_off": 2}
    expected |= {"accuracy": 4 / 9, "at_least": 0.4, "at_most": 0.8}
    assert {name: overall[name] for name in expected} == pytest.approx(expected)


@pytest.mark.slow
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


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_stopped_run_shows_its_missing_answers(cli, problems, tmp_path, suffix):
    answers, graded = tmp_path / "answers.jsonl", tmp_path / f"graded.{suffix}"
    with serving(lambda _: completion(r"\boxed{2}")) as server:
        wtv.solve(problems, model="m", base_url=server.url, out=answers, samples=2)
    write_rows(answers, read_rows(answers)[:5])
    assert wtv.grade(answers, out=graded)["missing"] == 19
    for source in (answers, graded):
        result = cli("accuracy", source, "--json")
        record = json.loads(result.stdout)[0]
        assert (record["n"], record["missing"], record["accuracy"]) == (5, 19, 0.4)
        assert (record["at_least"], record["at_most"]) == pytest.approx((2 / 24, 21 / 24))
        assert "between 8.3% and 87.5%, because 19 answers are missing" in result.stderr
    assert "missing" in cli("accuracy", graded).stdout


def test_answers_that_give_up_are_not_right():
    endings = [r"So it is \boxed{7}."] * 20 + ["I cannot solve this problem."] * 140
    rows = [{"problem": f"p{n}", "answer": 7, "response": text} for n, text in enumerate(endings)]
    assert wtv.accuracy(rows)["accuracy"][0] == 0.125


def test_undecided_answers_stay_in_the_denominator_and_in_every_draw():
    rows = [row(n, [True, None, None, None][k], sample=k) for n in range(10) for k in range(4)]
    table = wtv.accuracy(rows).set_index("group")
    expected = {"all": 0.25, "pass@1": 0.25, "pass@2": 0.5, "pass@4": 1}
    assert table["accuracy"][list(expected)].to_dict() == pytest.approx(expected)
    assert table.loc["all", ["at_least", "at_most", "families"]].tolist() == [0.25, 1, 10]


def test_the_finding_and_the_table_give_one_range_and_one_count():
    rows = [row(n, None, finish_reason="length") for n in range(141)]
    rows += [row(200 + n, None if n < 6 else False) for n in range(20)]
    found = measure_accuracy(rows)
    assert (
        found.findings[0]
        .split(". ")[0]
        .endswith(
            "between 0.0% and 91.3%, because 141 answers were cut off at the token limit and 6 "
            "answers have no verdict"
        )
    )
    shown = found.summary().iloc[0]
    assert shown[["could still be", "cut off", "undecided"]].tolist() == ["0.0-91.3%", 141, 6]


def test_variants_are_counted_apart_and_repeats_are_not_independent():
    originals = [row(n, n < 10, domain="a", original_question=f"p{n}") for n in range(20)]
    variants = [row(n + 100, False, domain="a", original_question=f"p{n}") for n in range(20)]
    table = wtv.accuracy(originals + variants)
    assert table[["by", "group", "n", "accuracy"]].to_numpy().tolist() == [
        ["overall", "originals", 20, 0.5],
        ["variants", "variant", 20, 0],
        ["domain", "a", 20, 0.5],
    ]
    repeated = [each | {"id": at} for at, each in enumerate(originals * 5)]
    ends = ["ci_low", "ci_high"]
    assert wtv.accuracy(repeated)[ends].iloc[0].tolist() == pytest.approx(table[ends].iloc[0])


def test_labels_group_by_any_column(cli, tmp_path):
    rows = [row(n, n < 10, sample=k, model="m") for n in range(30) for k in range(2)]
    flags = [{"problem": f"p{n}", "flagged": n < 12, "q": n / 40, "model": "o"} for n in range(30)]
    graded, labels = (
        write_rows(tmp_path / "g.jsonl", rows),
        write_rows(tmp_path / "l.jsonl", flags[::-1]),
    )
    result = cli("accuracy", graded, "--labels", labels, "--json")
    table = pd.DataFrame(json.loads(result.stdout))
    assert counts(table, "flagged") == [("False", 36, 0), ("True", 24, 20)]
    assert "q" not in set(table["by"]) and "come from o, but the answers of m" in result.stderr
    table = wtv.accuracy(graded, labels=labels, by="q", bands="0,0.1,1")
    assert counts(table, "q") == [("[0, 0.1]", 10, 10), ("(0.1, 1]", 50, 10)]
    by_id = pd.DataFrame({"id": range(30), "odd": [n % 2 for n in range(30)]})
    assert counts(wtv.accuracy(rows, labels=by_id), "odd") == [("0", 30, 10), ("1", 30, 10)]
    assert (
        "would write over"
        in cli("accuracy", graded, "--out", graded, "--overwrite", fails=True).stderr
    )


def test_a_plot_that_fails_leaves_nothing_to_block_the_rerun(tmp_path, monkeypatch):
    files = {"out": tmp_path / "table.csv", "plot": tmp_path / "plot.svg"}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("wtv.analysis.accuracy.result.accuracy_figure", lambda _: 1 / 0)
        wtv.accuracy([row(0, True)], **files)
    assert not list(tmp_path.iterdir())


def test_models_are_compared_problem_by_problem():
    small = [row(n, n < 40, id=n) for n in range(100)]
    # Other ids and another order, 10 problems gained, 2 lost, and 5 that the first has not seen.
    large = [row(n, 2 <= n < 50, id=500 - n) for n in reversed(range(105))]
    record = wtv.accuracy({"small": small, "large": large}).iloc[1]
    assert record[["model", "against", "paired_problems"]].tolist() == ["large", "small", 100]
    # Agresti and Min: half an observation more in each of the four cells.
    gained, lost, n = 10.5, 2.5, 102
    half = 1.96 * np.sqrt(gained + lost - (gained - lost) ** 2 / n) / n
    expected = [0.08, 8 / n - half, 8 / n + half]
    names = ["difference", "difference_low", "difference_high"]
    assert record[names].tolist() == pytest.approx(expected, abs=1e-4)
    assert record["difference_low"] > 0 and record["ci_low"] < 0.4  # pairing is what shows it


def test_checkpoints_of_one_model_are_not_pooled():
    rows = [
        row(n, n < right, model="m", settings={"weights": weights}, sample=sample)
        for weights, right in (("early", 2), ("late", 6))
        for n in range(8)
        for sample in range(2)
    ]
    table = wtv.accuracy(pd.DataFrame(rows))
    assert table.query("by == 'overall'")["accuracy"].tolist() == [0.25, 0.75]
    compared = table[table["against"].notna()]
    assert dict(zip(compared["group"], compared["difference"], strict=True)) == {
        "all": 0.5,
        "pass@1": 0.5,
        "pass@2": 0.5,
        "majority@2": pytest.approx(0.5),
    }


def test_the_function_writes_what_the_command_writes(cli, tmp_path):
    rows = [row(n, n % 3 == 0, domain=f"d{n % 2}", difficulty=n + 1) for n in range(9)]
    graded = write_rows(tmp_path / "graded.jsonl", rows)
    wtv.accuracy(graded, out=tmp_path / "function.csv")
    cli("accuracy", graded, "--out", tmp_path / "command.csv")
    assert (tmp_path / "function.csv").read_text() == (tmp_path / "command.csv").read_text()
