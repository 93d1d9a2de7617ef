import json
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from fake_api import completion, error, read_rows, serving, write_rows

import wtv
from wtv.answers.layouts import read_responses
from wtv.answers.read import read_answers
from wtv.grading.judge import parse_report
from wtv.labels.joining import match_rows
from wtv.labels.verdicts import own_verdicts, read_labels


def report(verdict, answer="3"):
    return (
        f"## Student Final Answer\n{answer}\n\n## Equivalence Judgement\n{verdict}\n\n"
        "## Justification\nIt is TRUE that they were compared.\n\n=== report over ==="
    )


ROWS = [
    {"problem": "a", "answer": "3", "model_generation": r"\boxed{3}"},
    {"problem": "b", "answer": "3", "model_generation": r"\boxed{4}"},
    {"problem": "c", "answer": "3", "model_generation": "It makes three."},
    {"problem": "d", "answer": "3", "model_generation": "Garbled."},
    {"problem": "e", "answer": "3", "model_generation": "Flaky."},
    {"problem": "f", "answer": "3", "model_generation": ""},
    {"problem": "g", "answer": "3", "model_generation": None, "error": "HTTP 500"},
]


def test_an_endpoint_judges_and_no_report_is_bought_twice(cli, tmp_path):
    answers, out = write_rows(tmp_path / "answers.jsonl", ROWS), tmp_path / "graded.jsonl"

    def judge(request):
        if "Flaky" in request.text and request.attempt == 0:
            return error(500, "oops")
        return completion("Hm." if "Garbled" in request.text else report("TRUE"))

    def marks():
        return [(row["correct"], row["graded_by"]) for row in read_rows(out)]

    with serving(judge) as server:
        options = ["--judge", "j", "--base-url", server.url, "--retries", 0, "--overwrite"]
        cli("grade", answers, "--out", out, *options, fails=True)
        assert marks() == [
            *[(True, "rules"), (False, "rules"), (True, "judge"), (None, None), (None, None)],
            *[(False, "rules"), (None, None)],
        ]
        assert read_rows(out)[3]["grade_reason"] == "unreadable report"
        assert len(server.requests) == 3
        result = cli("grade", answers, "--out", out, *options, "--judge-all", "--json")
        assert [mark for mark, _ in marks()] == [True, True, True, None, True, False, None]
        assert "row 2: rules False, judge True" in result.stderr
        assert json.loads(result.stdout)[0]["disagree"] == 1
        cli("grade", out, "--out", tmp_path / "again.jsonl", *options, "--judge-all")
    assert read_rows(tmp_path / "again.jsonl") == read_rows(out)
    assert len(server.requests) == 6
    assert "--overwrite" in cli("grade", answers, "--out", out, fails=True).stderr


@pytest.mark.slow
def test_omni_rule_graded(shared, tmp_path):
    path = shared / "answers/omni-rule-graded.jsonl"
    assert wtv.accuracy(path)["correct"][0] == 425
    wtv.grade(path, out=tmp_path / "graded.jsonl")
    rows = read_rows(tmp_path / "graded.jsonl")
    agree = [row["correct"] == row["score"][0] for row in rows if row["correct"] is not None]
    assert len(rows) == 500 and len(agree) >= 484 and len(agree) - sum(agree) <= 9


def test_omni_reports(shared):
    path = shared / "answers/omni-judged-llama31-70b.jsonl"
    assert Counter(parse_report(row["gen"]) for row in read_rows(path)) == {True: 8, False: 92}
    table = wtv.accuracy(path)
    assert table.loc[0, ["n", "correct", "wrong"]].tolist() == [100, 8, 92]
    assert "completion_tokens" not in set(table["by"])  # those are the judge's


def test_other_tools_files(cli, shared, tmp_path):
    out = tmp_path / "graded.jsonl"
    wtv.grade(shared / "answers/lm-eval-samples.jsonl", out=out)
    rows = read_rows(out)
    assert len(rows) == 10
    assert all(row["model_generation"] == row["resps"][0][0] for row in rows)
    assert all(
        (row["problem"], row["answer"]) == (row["doc"]["problem"], row["target"]) for row in rows
    )
    hard = shared / "answers/hardverify-half.jsonl"
    assert "model_answer=NAME" in cli("accuracy", hard, fails=True).stderr


@pytest.mark.parametrize("name", ["omni_judge", "omni-judge"])
def test_stored_reports(tmp_path, name):
    rows = [
        ROWS[1] | {name: report("TRUE")},
        ROWS[2] | {name: report("TRUE")},
        ROWS[3] | {name: "?"},
    ]
    assert wtv.accuracy(rows).loc[0, ["correct", "undecided"]].tolist() == [2, 1]
    wtv.grade(rows, out=tmp_path / "graded.jsonl")
    assert [row["correct"] for row in read_rows(tmp_path / "graded.jsonl")] == [False, True, None]


def test_tables_as_people_save_them(cli, tmp_path):
    (tmp_path / "a.csv").write_text(
        "Results\nGround Truth;Guess\n025;25\n\n7;8\n", encoding="utf-8"
    )
    cli("grade", tmp_path / "a.csv", "--out", tmp_path / "g.csv", "--column", "model_answer=guess")
    assert pd.read_csv(tmp_path / "g.csv")["correct"].tolist() == [True, False]
    assert wtv.accuracy(tmp_path / "g.csv").loc[0, ["n", "correct", "wrong"]].tolist() == [2, 1, 1]
    listed = [
        {"question": "q", "answer": "Add.\n#### 7", "code": ["7", "8"], "score": [False, True]}
    ]
    assert wtv.grade(listed, out=tmp_path / "g.jsonl")["disagree_with_file"] == 2
    assert [(r["sample"], r["correct"]) for r in read_rows(tmp_path / "g.jsonl")] == [
        (0, True),
        (1, False),
    ]


def test_an_unfinished_file_counts_each_answer_once(tmp_path, caplog):
    def row(index, text):
        return {
            "problem": f"p{index}",
            "answer": 1,
            "problem_index": index,
            "sample": 0,
            "model_generation": text,
        }

    rows = [row(3, None), row(0, None), row(3, "1"), row(0, None), row(1, "2")]
    wtv.grade(write_rows(tmp_path / "a.jsonl", rows), out=tmp_path / "g.jsonl")
    graded = read_rows(tmp_path / "g.jsonl")
    assert [(r["problem_index"], r["correct"]) for r in graded] == [
        (0, None),
        (1, False),
        (3, True),
    ]
    assert "lacks 1 answers" in caplog.text


def test_a_box_inside_unfinished_reasoning_is_no_answer():
    row = ROWS[0] | {"model_prompt": "a<think>\n"}
    rows = [row, row | {"model_generation": r"</think>\boxed{3}", "problem": "b"}]
    assert wtv.accuracy(rows).loc[0, ["correct", "undecided"]].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("name", "verdicts"),
    [
        ("answer_is_the_response.jsonl", [True, False, False]),
        ("completion_as_chat.jsonl", [True, False, True, True, True, True]),
        ("list_of_generations.jsonl", [True, False]),
        ("rollout_dump.jsonl", [True, False]),
        ("nested_details.parquet", [True, False]),
        ("log_with_two_tables.json", [True, False]),
    ],
)
def test_other_tools_files_give_problems_with_responses_and_labels(name, verdicts):
    path = Path(__file__).parent / "cases" / name
    problems, answers = read_responses(path), read_answers(path).answers
    assert problems.texts == [answer.problem for answer in answers]
    assert problems.cells("response") == [answer.generation for answer in answers]
    assert own_verdicts(problems.table).tolist() == verdicts
    labels = read_labels(path, name)
    matches = match_rows(problems, labels, name)
    assert [labels["correct"][row] for (row,) in matches] == verdicts
    alone = read_responses(path, column=["response="])
    assert "response" not in alone.roles and alone.texts == list(dict.fromkeys(problems.texts))


def test_a_file_of_problems_is_no_run():
    rows = [
        {"question": "Add 1 and 1.", "answer": "It is 2.", "gold_answer": "2", "correct_": "x"},
        {"question": "Add 1 and 2.", "answer": "It is 3.", "gold_answer": "3", "correct_": "y"},
    ]
    problems = read_responses(rows)
    assert "response" not in problems.roles and own_verdicts(problems.table) is None
    aqua = read_responses(Path(__file__).parent / "cases" / "options_letter_in_correct.jsonl")
    assert own_verdicts(aqua.table.assign(response="x")) is None
