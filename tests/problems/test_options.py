"""Multiple choice: which option an answer names, and shuffled options."""

import pytest

import wtv
from wtv.errors import WtvError
from wtv.io.export import write_table
from wtv.problems.read import read_problems

COLOURS = ["red", "green", "blue", "grey"]


def with_answers(answers, options=COLOURS, name="answer"):
    return [
        {"question": f"Colour {n}?", "choices": options, name: answer}
        for n, answer in enumerate(answers)
    ]


def right_option(row):
    return row["options"]["ABCDE".index(row["answer"])]


@pytest.mark.parametrize(
    ("answers", "letters"),
    [
        ([0, 3, 1], ["A", "D", "B"]),
        (["1", "4", "2"], ["A", "D", "B"]),
        (["b", "(C)", "grey"], ["B", "C", "D"]),
        (["CA", ["B", "D"], None], ["A, C", "B, D", None]),
    ],
)
def test_one_reading_serves_the_column(answers, letters):
    assert read_problems(with_answers(answers)).cells("answer") == letters


def test_a_limit_does_not_change_where_an_index_starts():
    assert read_problems(with_answers([1, 2, 4]), limit=1).cells("answer") == ["A"]
    rows = with_answers(["0", "5"], ["3", "1", "0", "5"])
    assert read_problems(rows, limit=1).cells("answer") == ["C"]


def test_a_position_that_is_also_an_option():
    digits = ["3", "1", "0", "5"]
    assert read_problems(with_answers([0], digits)).cells("answer") == ["A"]
    assert read_problems(with_answers(["0", "5"], digits)).cells("answer") == ["C", "D"]
    assert read_problems(with_answers(["0"], digits, "answer_index")).cells("answer") == ["A"]
    with pytest.raises(WtvError, match="position or its text"):
        read_problems(with_answers(["0"], digits))


def test_an_answer_that_names_no_option_stays_and_is_reported(caplog):
    assert read_problems(with_answers(["A", "pink"])).cells("answer") == ["A", "pink"]
    assert "position 1: the answer names none" in caplog.text


@pytest.mark.parametrize("cell", ["3; 4; 5", "['3' '4']"])
def test_unreadable_options_are_not_dropped(cell):
    rows = with_answers(["A"], cell)
    with pytest.raises(WtvError, match="--column options="):
        read_problems(rows)
    assert read_problems(rows, column=["options="]).texts == ["Colour 0?"]


@pytest.mark.parametrize(
    "cells",
    [
        {"a": 1, "b": 5, "c": 6, "answer": 2},
        {"options": {"temperature": 0, "seed": 1}},
        {"choices": [{"message": {"content": "4"}}, {"message": {"content": "5"}}]},
        {"choices": COLOURS, "model_prompt": "Which?"},
    ],
)
def test_nothing_is_added_to_other_problems(cells):
    assert read_problems([{"problem": "Which?"} | cells]).texts == ["Which?"]


def test_options_that_the_text_shows_are_not_repeated():
    text = r"What is 2+2? $\textbf{(A) }3 \qquad \textbf{(B)}\ 4$"
    assert read_problems([{"problem": text, "options": ["3", "4"], "answer": 1}]).texts == [text]


def test_gpqa_s_right_answer_gets_every_place(tmp_path):
    wrong = {f"Incorrect Answer {n}": text for n, text in enumerate(COLOURS[1:], 1)}
    rows = [{"Question": f"Colour {n}?", "Correct Answer": "red\n", **wrong} for n in range(40)]
    problems = read_problems(rows)
    assert set(problems.cells("answer")) == set("ABCD")
    for text, letter in zip(problems.texts, problems.cells("answer"), strict=True):
        assert f"\n{letter}. red" in text
    write_table(problems.table, tmp_path / "again.csv")
    assert read_problems(tmp_path / "again.csv").texts == problems.texts


def test_mmlu_s_own_files_have_no_header(tmp_path):
    (tmp_path / "a.csv").write_text("What is 2 + 2?,3,4,5,6,B\nWhat is 3 + 3?,6,7,8,9,A\n")
    problems = read_problems(tmp_path / "a.csv")
    assert problems.texts[0] == "What is 2 + 2?\n\nA. 3\nB. 4\nC. 5\nD. 6"
    assert problems.cells("answer") == ["B", "A"]


def test_shuffled_options_keep_the_right_one_under_another_letter(tmp_path):
    rows = with_answers([0, 1, 2, 3], [*COLOURS, "None of the above"])
    made = wtv.perturb(rows, kinds="options", variants=3, out=tmp_path / "v.jsonl")
    variants = made.table.query("perturbation_type == 'options'").to_dict("records")
    assert len(variants) == 12 and made.can_show_method == 0
    for row in variants:
        assert row["answer"] != row["original_answer"] and row["options"][-1].startswith("None")
        assert right_option(row) == COLOURS[int(row["original_id"])]
        assert f"\n{row['answer']}. {right_option(row)}\n" in row["problem"]
    assert wtv.perturb(tmp_path / "v.jsonl").table.equals(made.table)


@pytest.mark.parametrize("option", ["Both A and B", "A and C", "neither", "(a) or (b)", "red"])
def test_options_whose_order_matters_are_not_shuffled(option):
    made = wtv.perturb(with_answers([1], [*COLOURS, option]), kinds="options")
    assert made.counts.skipped.tolist() == [1]


def test_surface_edits_leave_the_options_alone():
    rows = [
        {"question": "Tom has 3 hats. Anna has 4. Who has more?", "choices": ["Tom", "Anna"]},
        {"question": "Tom has 3 hats. How many is that?", "choices": ["1 + 2", "2 + 2"]},
    ]
    table = wtv.perturb(rows, kinds="names,spacing,clause").table
    assert table.query("perturbation_type == 'names'").original_id.tolist() == ["1"]
    for row in table.itertuples():
        assert row.problem.endswith(f"\n\nA. {row.options[0]}\nB. {row.options[1]}")


def test_a_right_answer_beside_distractors_is_a_text_and_never_a_position():
    rows = [
        {"question": f"{n}?", "correct_answer": right, "distractor1": "0", "distractor2": "B"}
        for n, right in enumerate("12A1")
    ]
    problems = read_problems(rows)
    pairs = zip(problems.cells("options"), problems.cells("answer"), strict=True)
    assert [right_option({"options": o, "answer": a}) for o, a in pairs] == list("12A1")
