"""Answers and training rows are taken for what they are, and a hint works when it is followed."""

import json
import logging
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

import wtv
from wtv.answers.read import read_answers
from wtv.labels.joining import match_rows
from wtv.problems.read import read_problems

CASES = Path(__file__).parents[1] / "cases"
PROBLEMS = [f"What is {n} times 7, in the end?" for n in (2, 3, 4)]
REPLIES = [r"It is \boxed{14}.", r"It is \boxed{21}.", r"It is \boxed{5}."]


def rows(**columns):
    known = {"problem": PROBLEMS, "answer": ["14", "21", "28"]} | columns
    return pd.DataFrame({name: cells for name, cells in known.items() if cells}, dtype=object)


def hinted(message):
    return [shlex.split(hint)[0] for hint in re.findall(r"--column (\S+)", str(message))]


def right(source, **options):
    return wtv.accuracy(source, **options).loc[0, ["correct", "n"]].tolist()


@pytest.mark.parametrize("name", ["keyed_responses.json", "verdict_named_true_false.json"])
def test_a_file_s_own_verdicts_are_found(name):
    assert right(CASES / name) == [2, 3]


def test_replies_by_temperature_are_the_responses():
    file = read_answers(CASES / "keyed_responses.json")
    assert [answer.generation[-5:] for answer in file.answers] == ["{42}.", "{17}.", "{14}."]


PROMPTS = {
    "prompt": [rf"Put the result in \boxed{{}}. {text}" for text in PROBLEMS],
    "model_input": [f"{n} examples, each with its #### 1. {t}" for n, t in enumerate(PROBLEMS)],
    "generation_prompt": [f"Question: {text.upper()}\nThe answer is" for text in PROBLEMS],
    "rendered": [rf"{text} End in \boxed{{ANSWER}}, as we ask of everyone." for text in PROBLEMS],
    "messages": [[{"role": "user", "content": f"{text} Be brief."}] for text in PROBLEMS],
}


@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize(
    "replies",
    [
        {"said": REPLIES},
        {"runs": [{"first": {"words": reply}} for reply in REPLIES]},
        {"whole": [f"{text} {reply}" for text, reply in zip(PROBLEMS, REPLIES, strict=True)]},
        {},
    ],
)
def test_a_hint_never_names_a_prompt(prompt, replies):
    table = rows(**{prompt: PROMPTS[prompt]}, **replies)
    with pytest.raises(wtv.WtvError) as refusal:
        wtv.accuracy(table)
    if not replies:
        assert hinted(refusal.value)[0] == "response=NAME"
        return
    file = read_answers(table, hinted(refusal.value))
    pairs = zip(file.answers, REPLIES, strict=True)
    assert all(answer.generation.endswith(reply) for answer, reply in pairs)


def test_a_prompt_that_is_named_as_the_response_is_warned_of(caplog):
    read_answers(CASES / "keyed_responses.json", ["response=prompt"])
    assert "WARNING" in [record.levelname for record in caplog.records]


@pytest.mark.parametrize(
    "verdicts",
    [
        {"passed": [1, 1, 0], "is_hard": [True, False, False]},
        {"ok": ["True", "True", "False"]},
        {"metrics": [{"em_score": score} for score in (1.0, 1.0, 0.0)]},
    ],
)
def test_verdicts_of_an_unknown_name_get_a_hint_that_works(verdicts, caplog):
    table = rows(**verdicts)
    with pytest.raises(wtv.WtvError):
        wtv.accuracy(table)
    assert right(table, column=hinted(caplog.text)) == [2, 3]
    assert right(rows(isCorrect=[True, True, False])) == [2, 3]


def test_an_output_in_some_rows_is_no_run_with_failed_requests():
    path = CASES / "some_rows_have_output.jsonl"
    with pytest.raises(wtv.WtvError, match="blank in 2 of 3") as refusal:
        wtv.accuracy(path)
    assert read_answers(path, hinted(refusal.value)).answers[0].generation.endswith("42")
    run = [json.loads(line) | {"model": "m"} for line in path.read_text().splitlines()]
    assert [answer.has_failed for answer in read_answers(run).answers] == [False, True, True]


def test_a_training_row_s_reply_is_its_solution(tmp_path):
    given = pd.read_json(CASES / "training_rows.jsonl", lines=True)
    turns = [
        [{"role": "user", "content": query}, {"role": "assistant", "content": reply}]
        for query, reply in zip(given["query"], given["response"], strict=True)
    ]
    closed = given["response"] + "\nThe answer is: " + ["12", "20", "32"]
    for source in (
        CASES / "training_rows.jsonl",
        pd.DataFrame({"messages": turns}),
        given.assign(response=closed),
        given.set_axis(["instruction", "output"], axis=1),
    ):
        assert read_problems(source).cells("answer") == ["12", "20", "32"]
        assert wtv.perturb(source, kinds="numbers").counts["variants"].tolist() == [3]


def test_a_model_s_response_is_never_its_own_reference():
    given = pd.read_json(CASES / "training_rows.jsonl", lines=True)
    for source in (given.assign(model="m"), given.set_axis(["query", "model_output"], axis=1)):
        assert "answer" not in read_problems(source).roles
    with pytest.raises(wtv.WtvError, match="no column of reference answers"):
        wtv.accuracy(given)


def test_half_a_character_anywhere_in_a_table():
    table = pd.DataFrame(
        [['{"problem": "One \\ud83d?"}', 1]], columns=pd.Index(["row", "x\ud83d"], dtype=object)
    )
    assert wtv.perturb(table).originals.texts == ["One \ufffd?"]


def test_a_file_about_the_originals_is_counted_against_them(caplog):
    made = wtv.perturb(PROBLEMS, kinds="clause").problems
    caplog.set_level(logging.INFO)
    match_rows(made, rows(), "labels")
    assert len(made) == 6 and "3 of 3 original problems" in caplog.text
