import json
import re
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
import tiny
from fake_api import completion, error, read_rows, serving, write_rows

import wtv
from wtv.answers.layouts import read_responses
from wtv.answers.read import read_answers
from wtv.grading.judge import parse_report
from wtv.labels.joining import match_rows
from wtv.labels.verdicts import own_verdicts, read_labels

CASES = Path(__file__).parents[1] / "cases"


def report(verdict, answer="3"):
    return (
        f"## Student Final Answer\n{answer}\n\n## Equivalence Judgement\n{verdict}\n\n"
        "## Justification\nIt is TRUE that they were compared.\n\n=== report over ==="
    )


ROWS = [
    {"problem": "a", "answer": "3", "model_generation": r"\boxed{3}"},
    {"problem": "b", "answer": "3", "model_generation": r"\boxed{4}"},
    {"problem": "c", "answer": "3", "model_generation": "It makes 3 or so, out of 5 or 6."},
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
    assert "model_answer=fn_output" in cli("accuracy", hard, fails=True).stderr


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
    row = ROWS[0] | {"model_prompt": "a<think>\n", "model_generation": r"\boxed{3} if it is odd."}
    rows = [row, row | {"model_generation": r"</think>\boxed{3}", "problem": "b"}]
    assert wtv.accuracy(rows).loc[0, ["correct", "wrong"]].tolist() == [1, 1]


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
    path = Path(__file__).parents[1] / "cases" / name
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
    aqua = read_responses(Path(__file__).parents[1] / "cases" / "options_letter_in_correct.jsonl")
    assert own_verdicts(aqua.table.assign(response="x")) is None


def graded(source, tmp_path, **options):
    wtv.grade(source, out=tmp_path / "graded.jsonl", time_limit=30, overwrite=True, **options)
    return read_rows(tmp_path / "graded.jsonl")


def overall(source, **options):
    return wtv.accuracy(source, **options).to_dict("records")[0]


def wordings():
    for line in (CASES / "wordings.txt").read_text(encoding="utf-8").splitlines():
        line = line.replace("↵", "\n")
        if line.startswith("== "):
            kind, problem = line[3:], "Find it."
        elif line.startswith("? "):
            problem = line[2:]
        elif line and not line.startswith("#"):
            verdict, reference, response = line.split(" | ")
            text = re.sub(r"^\[(?!THINK)(.*)\]$", r"So $\\boxed{\1}$.", response)
            yield {
                "kind": kind,
                "problem": problem,
                "answer": reference,
                "model_generation": text.removesuffix("…"),
                "finish_reason": "length" if response.endswith("…") else "stop",
                "want": "yes" in verdict,
                "may_be_undecided": verdict.startswith("("),
            }


@pytest.mark.slow
def test_no_verdict_is_wrong_and_plain_cases_are_decided(tmp_path):
    cases = [*read_rows(CASES / "grading.jsonl"), *read_rows(CASES / "grading_answer_lines.jsonl")]
    cases += wordings()
    cases = [case | {"id": number} for number, case in enumerate(cases)]
    missed = [
        (row["answer"], row["model_generation"], row["correct"])
        for row in graded(cases, tmp_path)
        if row["correct"] != row["want"]
        and not (row["correct"] is None and row.get("may_be_undecided"))
    ]
    assert missed == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "options_index_answer",
        "reference_in_several_boxes",
        "reference_is_a_json_list",
        "worked_reference_ends_in_A",
    ],
)
def test_references(name, tmp_path):
    rows = graded(CASES / f"{name}.jsonl", tmp_path)
    assert [row["correct"] for row in rows] == [row["want"] for row in rows]


@pytest.mark.slow
def test_an_options_letter_and_its_value_are_both_right(tmp_path):
    responses = {
        "options_letter_in_correct": [("C", "40", "36"), ("B", "7", "A")],
        "passage_and_options": [("B", "50", "60"), ("B", "2(x+3)", "x+6")],
    }
    for name, guesses in responses.items():
        rows = [
            problem | {"response": rf"\boxed{{{guess}}}"}
            for problem, own in zip(read_rows(CASES / f"{name}.jsonl"), guesses, strict=True)
            for guess in own
        ]
        assert [row["correct"] for row in graded(rows, tmp_path)] == [True, True, False] * 2
        again = graded(graded(rows, tmp_path), tmp_path)
        assert [row["correct"] for row in again] == [True, True, False] * 2


@pytest.mark.parametrize(
    ("name", "problem", "verdicts"),
    [
        (
            "answer_is_the_response.jsonl",
            "Find the sum of the divisors of 12.",
            [True, False, False],
        ),
        ("solution_is_the_response.jsonl", "What is 13 times 3?", [False, True]),
        pytest.param(
            "completion_as_chat.jsonl",
            "What is 9*9?",
            [True, False, True, True, True, True],
            marks=pytest.mark.slow,
        ),
        ("list_of_generations.jsonl", "What is 15% of 80?", [True, False]),
        ("rollout_dump.jsonl", "What is 9*9?", [True, False]),
        ("nested_details.parquet", "Question: What is 9*9?\nAnswer:", [True, False]),
        ("keyed_predictions.json", "What is 9*9?", [True, False]),
        ("log_with_two_tables.json", "What is 9*9?", [True, False]),
        ("some_empty_generation_lists.jsonl", "What is 9*9?", [True, None, True]),
        ("empty_generation_lists.jsonl", "What is 9*9?", [None, None]),
    ],
)
def test_other_tools_files_are_read_with_no_option(name, problem, verdicts, tmp_path):
    rows = graded(CASES / name, tmp_path)
    assert (rows[0]["problem"], [row["correct"] for row in rows]) == (problem, verdicts)
    expected = [len(verdicts), verdicts.count(True), verdicts.count(None)]
    for source in (CASES / name, tmp_path / "graded.jsonl"):
        record = overall(source)
        assert [record["n"], record["correct"], record["failed"]] == expected


@pytest.mark.parametrize(
    ("name", "advice", "right"),
    [
        ("header_prompt_beside_the_list.json", "", [True, False]),
        ("verdict_named_result.jsonl", "", [True, False]),
        ("options_run_generated_text.json", "response=generated_text", [True, False]),
        ("options_run_model_outputs.json", "response=model_outputs", [True, False]),
        ("keyed_perplexity_predictions.json", "model_answer=prediction", [True, False]),
        ("reference_named_otherwise.jsonl", "answer=ground_truth_answer", [True, False]),
        ("matharena_one_problem.json", "response=messages", [False, True]),
        ("older_lighteval_details.parquet", "response=predictions problem=example", [True, False]),
        ("evalchemy_results.json", "response=model_outputs", [True, True, False, True]),
    ],
)
def test_a_refusal_names_the_options_that_work(name, advice, right, tmp_path):
    if advice:
        with pytest.raises(wtv.WtvError) as refusal:
            wtv.accuracy(CASES / name)
        assert re.findall(r"--column (\S+)", str(refusal.value)) == advice.split()
    rows = graded(CASES / name, tmp_path, column=advice.split())
    assert [row["correct"] for row in rows] == right


def test_a_column_of_verdicts_can_be_named():
    rows = [{"prompt": f"{n}?", "result": n > 0} for n in range(3)]
    assert overall(rows, column=["correct=result"])["correct"] == 2


def test_another_graders_final_answers_are_kept(tmp_path):
    rows = graded(CASES / "own_model_answer_column.jsonl", tmp_path)
    for row in (rows[1], graded(rows, tmp_path)[1]):
        assert (row["model_answer"], row["input_model_answer"]) == ("54", "theirs: 54")


def test_a_response_without_a_final_answer_is_wrong(tmp_path):
    rows = graded(CASES / "unmarked_reasoning_breaks_off.jsonl", tmp_path)
    assert [row["correct"] for row in rows] == [True, True, False, False]
    endings = ["I give up.", "I don't know how to go on.", "Sorry, this is too hard for me."]
    rows = [{"problem": e, "answer": "4", "response": f"We have 4 cats. {e}"} for e in endings]
    assert {(r["correct"], r["grade_reason"]) for r in graded(rows, tmp_path)} == {
        (False, "no final answer")
    }


def test_an_answer_that_a_server_has_put_under_reasoning(tmp_path):
    row = {"answer": "3", "model_generation": "", "model_reasoning": r"Add. It is \boxed{3}."}
    rows = [row | {"problem": end, "finish_reason": end} for end in ("stop", "length")]
    assert [row["correct"] for row in graded(rows, tmp_path)] == [True, False]


@pytest.mark.slow
def test_a_small_chat_models_answers_are_decided(shared, tmp_path):
    counts = wtv.grade(shared / "answers/smollm2-1.7b-gsm8k.jsonl", out=tmp_path / "g.jsonl")
    assert (counts["correct"], counts["cut_off"]) == (86, 45) and counts["undecided"] == 0


def test_naming_the_columns_of_a_known_layout_still_works(tmp_path):
    column = {"response": "answer", "answer": "gold_answer"}
    rows = graded(CASES / "answer_is_the_response.jsonl", tmp_path, column=column)
    assert [row["correct"] for row in rows] == [True, False, False]


def test_rows_without_a_reference_are_counted_apart():
    record = overall(CASES / "empty_reference.jsonl")
    assert (record["accuracy"], record["undecided"], record["no_reference"]) == (1, 0, 2)
    assert record["at_least"] == 1


def test_verdicts_without_generations(tmp_path):
    record = overall(CASES / "loglikelihood_samples.jsonl")
    assert (record["n"], record["correct"]) == (2, 2)
    with pytest.raises(wtv.WtvError, match="log-likelihood"):
        graded(CASES / "loglikelihood_samples.jsonl", tmp_path)


def lm_eval(replies, **scores):
    row = {"doc_id": 0, "doc": {"question": "What is 3 + 4?"}, "target": "7", "resps": [replies]}
    return [
        row
        | {"filtered_resps": ["7"], "filter": name, "metrics": ["exact_match"]}
        | {"exact_match": score}
        for name, score in scores.items()
    ]


def test_one_score_for_several_replies_is_not_each_replys(cli, tmp_path):
    path = tmp_path / "samples.jsonl"
    replies = [f"The answer is {n}." for n in (7, 8, 9, 9)]
    path.write_text("\n".join(map(json.dumps, lm_eval(replies, first=1.0, majority=0.0))))
    result = cli("accuracy", path, "--json")
    shares = {record["group"]: record["accuracy"] for record in json.loads(result.stdout)}
    assert (shares["pass@1"], shares["pass@4"], shares["majority@4"]) == (0.25, 1, 0)
    assert "exact_match under the filter first" in result.stderr


def test_the_first_filter_gives_the_verdicts():
    record = overall(lm_eval(["It is 7"], strict=0.0, flexible=1.0))
    assert (record["n"], record["wrong"]) == (1, 1)


def test_a_decimal_comma_in_a_semicolon_file(tmp_path):
    (tmp_path / "a.csv").write_text("problem;answer;response\nNeun Achtel?;1,125;\\boxed{1.125}\n")
    assert graded(tmp_path / "a.csv", tmp_path)[0]["correct"] in (True, None)


def test_further_layouts(tmp_path):
    right, wrong = r"\boxed{7}", r"\boxed{8}"
    user = {"role": "user", "content": "What is 3 + 4?"}
    shots = [{"role": "HUMAN", "prompt": "1 + 1?"}, {"role": "BOT", "prompt": "2"}]
    thought = [{"type": "reasoning", "reasoning": wrong}, {"type": "text", "text": "ANSWER: 7"}]

    def epoch(number, content):
        choice = {"message": {"role": "assistant", "content": content}, "stop_reason": "stop"}
        output = {"model": "m", "choices": [choice]}
        return {"id": 1, "epoch": number, "input": [user], "target": "7", "output": output}

    def episode(text):
        nodes = [{"message": user}, {"message": {"role": "assistant", "content": text}}]
        task = {"data": {"idx": 0, "prompt": user["content"], "answer": "7"}}
        return {"task": task, "traces": [{"nodes": nodes, "rewards": {"r": {"score": 0.3}}}]}

    def rollout(text, score):
        rendered = "system\nBe brief.\nuser\nWhat is 3 + 4?\nassistant\n"
        return {"input": rendered, "output": text, "gts": "7", "score": score, "step": 5}

    files = {
        "Inspect": [epoch(1, thought), epoch(2, wrong)],
        "verifiers": [episode(right), episode(wrong)],
        "verl, with a reward for the format": [rollout(right, 1.0), rollout(wrong, 0.1)],
        "verl": [
            {"prompt": [user], "reward_model": {"ground_truth": "7"}, "responses": [right, wrong]}
        ],
        "OpenCompass": [
            {
                "origin_prompt": [*shots, {"role": "HUMAN", "prompt": user["content"]}],
                "prediction": [right, wrong],
                "gold": "7",
            }
        ],
        "GSM8K": [
            {
                "question": user["content"],
                "ground_truth": "3 + 4 = 7\nA: 7",
                "6b_finetuning": {"is_correct": True, "solution": "Add.\nA: 7"},
                "175b_finetuning": {"is_correct": False, "solution": "Add.\nA: 8"},
            }
        ],
    }
    for tool, rows in files.items():
        found = [(row["problem"], row["correct"]) for row in graded(rows, tmp_path)]
        assert found == [(user["content"], True), (user["content"], False)], tool
        table = wtv.accuracy(rows).query("by == 'overall'")
        assert (table["correct"].sum(), table["wrong"].sum()) == (1, 1), tool


@pytest.mark.parametrize("reason", ["content_filter", "content_filter: RECITATION", "SAFETY"])
def test_a_filtered_reply_is_a_failed_request(reason):
    row = {"problem": "p", "answer": "1", "model_generation": "", "finish_reason": reason}
    record = overall([row, {"problem": "q", "answer": "1", "model_generation": "1"}])
    assert (record["failed"], record["wrong"], record["accuracy"]) == (1, 0, 1)


@pytest.mark.slow
def test_a_dump_of_another_tools_file_has_its_responses_and_verdicts(cli, tmp_path):
    model = tiny.save_model(tmp_path / "model", "llama", chat=tiny.CHAT)
    rows = [
        {"input": f"user\nDouble {n}.\nassistant\n", "output": f"It is {n + n % 2 * n}."}
        | {"gts": str(2 * n), "score": n % 2, "step": 1}
        for n in range(1, 41)
    ]
    source, dump = tmp_path / "1.jsonl", tmp_path / "dump.h5"
    source.write_text("\n".join(map(json.dumps, rows)))
    wtv.extract(source, model=model, out=dump, layers="final", device="cpu")
    for labels in ([], ["--labels", source]):
        result = cli("map", dump, "--colour", "verdict", "--json", *labels)
        assert [row["verdict"] for row in json.loads(result.stdout)] == ["correct", "wrong"] * 20
