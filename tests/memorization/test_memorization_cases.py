"""Faults that `wtv memorization`, `wtv recall` and `wtv study` once had, through the commands."""

import json

import numpy as np
import pandas as pd
import pytest

import wtv


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_of_several_solutions_the_first_is_scored(cli, llama, tmp_path):
    rows = [{"problem": "Add 2 and 3.", "answer": "5", "solution": ["It is 5.", "Count on: 5."]}]
    command = ["memorization", write_rows(tmp_path / "in.jsonl", rows), "--model", llama]
    (row,) = json.loads(cli(*command, "--out", tmp_path / "s.jsonl", "--json").stdout)
    assert row["solution_tokens"] == len("It is 5.")


def test_a_reference_model_alone_gives_no_false_positive_rate(cli, llama, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"problem": f"Halve {n}."} for n in range(24)])
    command = ["memorization", source, "--model", llama, "--reference-model", llama, "--json"]
    result = cli(*command, "--out", tmp_path / "s.jsonl", "--completion-tokens", 0)
    assert "false_positive_rate" not in json.loads(result.stdout)[0]


@pytest.mark.slow
def test_recall_claims_only_what_it_compared(cli, tmp_path):
    rng = np.random.default_rng(0)
    brittle = np.arange(80) % 2 == 0
    words = rng.choice(list("abcdefghijklmnop"), (80, 6))
    rows = pd.DataFrame({"problem": [" ".join(own) for own in words], "brittle": brittle})
    rows.to_json(tmp_path / "in.jsonl", orient="records", lines=True)
    np.save(tmp_path / "v.npy", rng.normal(size=(80, 4)) + 9 * brittle[:, None])
    cli(
        "import",
        tmp_path / "v.npy",
        "--problems",
        tmp_path / "in.jsonl",
        "--out",
        tmp_path / "d.h5",
    )
    with wtv.open(tmp_path / "d.h5") as dump:
        command = ["recall", dump.path, "--target", "brittle", "--pool", dump.pools[0]]
    said = cli(*command).stderr
    assert "than the text" in said and "likelihood" not in said
    rows.assign(loss=rng.normal(size=80)).drop(columns="brittle").to_csv(tmp_path / "scores.csv")
    assert "its likelihood" in cli(*command, "--labels", tmp_path / "scores.csv").stderr


@pytest.mark.parametrize(
    "mistake",
    [
        ["--model", "{folder}/modle"],
        ["--reference-model", "{folder}/modle"],
        ["--judge", "{folder}/modle"],
        ["--layers", "99"],
        ["--samples", "2", "--temperature", "0"],
    ],
    ids=lambda mistake: mistake[0],
)
def test_a_study_that_cannot_start_deletes_nothing(cli, llama, tmp_path, mistake):
    source = write_rows(tmp_path / "in.jsonl", [{"problem": "Add 2 and 3.", "answer": "5"}])
    folder = tmp_path / "study"
    folder.mkdir()
    old = dict.fromkeys(["study.json", "answers.jsonl", "report.html"], "{}")
    for name, text in old.items():
        (folder / name).write_text(text)
    command = ["study", source, "--model", llama, "--out", folder, "--overwrite"]
    cli(*command, *(word.format(folder=tmp_path) for word in mistake), fails=True)
    assert {path.name: path.read_text() for path in folder.iterdir()} == old
