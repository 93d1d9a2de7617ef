"""The whole study."""

import json

import pytest
import tiny

import wtv
from wtv.answers.sheet import AnswerSheet
from wtv.io.formats import read_table

PROBLEMS = "problem,answer\nTom has 7 hats. How many?,7\nWhat is 1 + 1?,2\nFind $x$ if $x+1=3$.,2\n"


@pytest.fixture
def command(tmp_path):
    model = tiny.save_model(tmp_path / "model", "llama", chat=tiny.CHAT)
    (tmp_path / "in.csv").write_text(PROBLEMS)
    options = ["--max-new-tokens", 3, "--completion-tokens", 2, "--out", tmp_path / "study"]
    return ["study", tmp_path / "in.csv", "--model", model, *options]


def test_a_stopped_study_resumes_with_one_prompt(cli, command, tmp_path, monkeypatch):
    folder, add, added = tmp_path / "study", AnswerSheet.add, []

    def stop_at_the_fourth(sheet, slot, reply):
        added.append(slot)
        if len(added) == 4:
            raise KeyboardInterrupt
        add(sheet, slot, reply)

    monkeypatch.setattr(AnswerSheet, "add", stop_at_the_fourth)
    assert "resumes" in cli(*command, fails=True).stderr
    assert "differs in: samples" in cli(*command, "-n", 2, fails=True).stderr
    result = cli(*command, "--completion-tokens", 1, "--json")  # that stage has not begun
    answers = read_table(folder / "answers.jsonl")
    assert len(added) == len(answers) + 1 == len(read_table(folder / "variants.jsonl")) + 1

    tokenizer = tiny.tokenizer()
    with wtv.open(folder / "variants.h5") as dump:
        seen = [tokenizer.decode(dump.token_ids(row)) for row in range(len(dump))]
    assert seen == answers.model_prompt.tolist() and "boxed" in seen[0]
    assert json.loads(result.stdout)[0] | {"median_exposure": 0} == {
        "place": "unsolved",
        "problems": 3,
        "median_exposure": 0,
    }
    assert read_table(folder / "places.jsonl").exposure.notna().all()
    page = (folder / "report.html").read_text()
    assert "too few to conclude anything" in page and "cut off at the token limit" in page


def test_a_study_spares_other_files(cli, command, tmp_path):
    folder = tmp_path / "study"
    folder.mkdir()
    (folder / "answers.jsonl").write_text('{"problem": "Mine?", "answer": 1}\n')
    assert "but no study" in cli(*command, fails=True).stderr
    own = ["study", folder / "answers.jsonl", *command[2:], "--overwrite"]
    assert "would write over" in cli(*own, fails=True).stderr
    assert "needs reference answers" in cli(*command, "--column", "answer=", fails=True).stderr
    assert [path.name for path in folder.iterdir()] == ["answers.jsonl"]


def test_published_pairs_and_problems_without_variants(cli, command, tmp_path):
    source = tmp_path / "in.csv"
    source.write_text(
        "question,answer,seed_question,seed_answer,seed_solution\n"
        "Two and 3?,5,One and 3?,4,Add.\nSix and 3?,9,One and 3?,4,Add.\n"
    )
    cli(*command, "-n", 2)
    (row,) = read_table(tmp_path / "study" / "places.jsonl").to_dict("records")
    assert (row["problem"], row["samples"], row["changed_variants"]) == ("One and 3?", 2, 2)
    assert row["solution_tokens"] == 4
    source.write_text("problem,answer\n一加一？,2\n")
    cli(*command, "--overwrite")
    assert read_table(tmp_path / "study" / "places.jsonl").surface_variants.tolist() == [0]
