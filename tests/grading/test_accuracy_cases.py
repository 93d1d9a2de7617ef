"""Accuracy on runs that are unfinished or undecided, and between models."""

import json

import numpy as np
import pandas as pd
import pytest
from fake_api import completion, read_rows, serving, write_rows

import wtv


def row(number, correct, **more):
    return {"problem": f"p{number}", "model_generation": "x", "correct": correct, **more}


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
        assert "19 of its 24 answers are missing" in result.stderr
    assert "missing" in cli("accuracy", graded).stdout


def test_undecided_answers_are_never_wrong(cli, tmp_path):
    (record,) = wtv.accuracy([row(n, None) for n in range(30)]).to_dict("records")
    assert np.isnan(record["accuracy"])
    assert [record[name] for name in ("at_least", "at_most", "ci_low", "ci_high")] == [0, 1, 0, 1]
    rows = [row(n, True if n < 10 else None) for n in range(40)]
    result = cli("accuracy", write_rows(tmp_path / "graded.jsonl", rows), "--json")
    assert json.loads(result.stdout)[0]["ci_low"] < 0.25
    assert "between 25.0% and 100.0%" in result.stderr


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
