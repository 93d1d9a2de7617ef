import numpy as np
import pandas as pd
import pytest
from planted import save, write_jsonl

import wtv
from wtv.errors import WtvError
from wtv.labels.load import load_labels
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.store.whole import write_dump

ROWS = [
    {"problem": "One  and\ntwo?", "subject": ["Mathematics -> Algebra -> A", "Geometry -> B"]},
    {"problem": "Three?", "subject": ["Mathematics -> Algebra -> A", "Mathematics -> Algebra"]},
    {"problem": "Four?", "subject": []},
    {"problem": "Three?", "subject": ["Mathematics -> algebra"]},
]


@pytest.fixture
def load(tmp_path):
    def run(*sources, rows=ROWS):
        path = save(tmp_path / "d.h5", rows, {"0": np.eye(len(rows))}, overwrite=True)
        with wtv.open(path) as dump:
            return load_labels(dump, sources)

    return run


def cells(labels, name):
    return [None if value != value else value for value in labels.table[name].tolist()]


def test_a_problem_counts_once_in_each_of_its_domains(load):
    assert load().variable("domain").counts == {"Algebra": 3, "Geometry": 1}


def test_a_file_that_repeats_part_of_a_column_is_told_that_it_selects_nothing(load, caplog):
    rows = [{"problem": f"p{n}", "seen": n % 2 == 0} for n in range(4)]
    assert cells(load(pd.DataFrame(rows[:1]), rows=rows), "seen") == [True, False, True, False]
    assert "no 'seen' for 3 problems, which keep their own" in caplog.text
    caplog.clear()
    load(pd.DataFrame(rows), pd.DataFrame(rows[:1]).assign(loss=1.0), rows=rows)
    assert "keep their own" not in caplog.text


def test_level_5_is_5(load, caplog):
    levels = ["Level 5", "level 1", "Level ?", "3"]
    labels = load(rows=[row | {"level": level} for row, level in zip(ROWS, levels, strict=True)])
    assert cells(labels, "difficulty") == [5, 1, None, 3]
    assert "Level ?" in caplog.text


def test_omni_math_has_its_published_domains(load, shared):
    from wtv.problems.loading import read_table

    domains = load(rows=read_table(shared / "problems/omni-math-rule.jsonl")).table["domain"]
    assert (domains.map(len) == 1).sum() == 2217


def test_a_sheet_as_people_save_it_joins_by_text_in_any_order(load, tmp_path, caplog):
    path = tmp_path / "mine.csv"
    path.write_bytes(
        b"My labels\r\n\r\nProblem;Score\r\nFour? ;0,5\r\nFive?;1\r\n\r\nOne and two?;2\r\n"
    )
    assert cells(load(path), "Score") == [2, None, 0.5, None]
    assert "1 of 3 rows match no problem" in caplog.text and "Five?" in caplog.text


def test_a_spacing_variant_and_its_original_keep_their_own_labels(load):
    both = [{"problem": "Is 1+1 = 2? Why?"}, {"problem": "Is 1+1 = 2?\nWhy?"}]
    scores = pd.DataFrame(both).assign(n=[1, 0])
    assert cells(load(scores, rows=both[:1]), "n") == [1]
    assert cells(load(scores[:1], rows=both), "n") == [1, None]


def test_copies_of_a_problem_take_their_own_rows(load):
    assert cells(load(pd.DataFrame(ROWS).assign(n=[0, 1, 2, 3])), "n") == [0, 1, 2, 3]
    named = [row | {"id": f"p{n}"} for n, row in enumerate(ROWS)]
    backwards = pd.DataFrame(named).assign(n=[0, 1, 2, 3])[::-1]
    assert cells(load(backwards, rows=named), "n") == [0, 1, 2, 3]


def test_equal_ids_never_join_different_problems(load):
    other = pd.DataFrame({"id": [0, 1], "problem": ["Five?", "Six?"], "n": [1, 2]})
    with pytest.raises(WtvError, match="No row"):
        load(other)


def test_ids_are_positions_from_0_where_the_problems_have_none(load):
    assert cells(load(pd.DataFrame({"ID": [2.0, 0.0], "n": [7, 8]})), "n") == [8, None, 7, None]
    with pytest.raises(WtvError, match="count from 1"):
        load(pd.DataFrame({"id": [1, 2, 3, 4], "n": 0}))
    with pytest.raises(WtvError, match="needs a column `problem` or `id`"):
        load(pd.DataFrame({"n": [1, 2, 3, 4]}))


def test_a_column_of_the_dump_is_never_changed(load, caplog):
    rows = [row | {"n": 1} for row in ROWS]
    labels = load(pd.DataFrame({"id": [0], "n": [2]}), rows=rows)
    assert cells(labels, "n") == [1] * 4 and cells(labels, "n (labels)")[0] == 2
    assert "n (labels)" in caplog.text


def graded(path, verdicts, **more):
    rows = [{"problem": p, "correct": v, **more} for p, each in verdicts.items() for v in each]
    return write_jsonl(path, rows)


def test_an_undecided_sample_is_not_a_wrong_one(load, tmp_path):
    verdicts = {"One and two?": [True, None, False, True], "Four?": [None, None]}
    labels = load(graded(tmp_path / "g.jsonl", verdicts))
    assert cells(labels, "correct") == [pytest.approx(2 / 3), None, None, None]
    assert cells(labels, "verdict") == ["mixed", None, "undecided", None]


def test_verdicts_read_as_typed_and_others_are_refused(load, tmp_path):
    labels = load(graded(tmp_path / "g.jsonl", {"One and two?": ["FALSE"], "Four?": [[True]]}))
    assert cells(labels, "correct") == [False, None, True, None]
    with pytest.raises(WtvError, match="not perhaps"):
        load(graded(tmp_path / "g.jsonl", {"Four?": ["perhaps"]}))


def test_models_are_never_averaged(load):
    rows = pd.DataFrame({"problem": "Four?", "model": ["a", "b"], "correct": [True, False]})
    labels = load(rows)
    assert (cells(labels, "correct")[2], cells(labels, "correct (b)")[2]) == (True, False)
    assert list(labels.graded) == ["a", "b"]


def test_each_response_keeps_its_own_verdict(load):
    responses = [{"problem": "Four?", "problem_index": 7, "sample": n} for n in (0, 2)]
    rows = pd.DataFrame({"problem": "Four?", "problem_index": 7, "sample": [2, 1, 0]})
    labels = load(rows.assign(correct=[True, True, False]), rows=responses)
    assert cells(labels, "correct") == [False, True]


def test_samples_of_a_repeated_problem_go_by_their_index(load):
    rows = pd.DataFrame({"problem": "Three?", "problem_index": [1, 1, 3, 3], "sample": [0, 1] * 2})
    labels = load(rows.assign(correct=[True, True, False, False]))
    assert cells(labels, "verdict") == [None, "correct", None, "wrong"]


def test_a_dump_of_a_graded_file_needs_no_labels(load):
    labels = load(rows=[row | {"correct": None, "graded_by": None} for row in ROWS])
    assert cells(labels, "verdict") == ["undecided"] * 4 and len(labels.graded["d"]) == 4


def test_a_dump_of_several_models_names_each(load):
    models, right = ["a", "b", "b", "a"], [True, False, True, False]
    rows = pd.DataFrame(ROWS).assign(model=models, response="4", is_correct=right)
    labels = load(rows=rows)
    assert cells(labels, "correct") == right
    assert labels.graded["b"]["problem"].tolist() == ["Three?", "Four?"]


def test_bare_verdicts_get_the_domain_from_the_dump(load):
    (rows,) = load(pd.DataFrame({"id": [2, 0], "Correct": ["yes", "no"]})).graded.values()
    assert rows["domain"].tolist() == [[], ["Algebra", "Geometry"]]


@pytest.mark.parametrize(
    ("name", "right"), [("omni-rule-graded.jsonl", 425), ("omni-judged-llama31-70b.jsonl", 8)]
)
def test_other_graders_files_serve(load, shared, name, right):
    from wtv.answers.read import read_answers

    texts = [answer.problem for answer in read_answers(shared / "answers" / name).answers]
    assert (
        load(shared / "answers" / name, rows=texts).variable("verdict").counts["correct"] == right
    )


def test_a_graded_file_takes_the_name_correct_from_the_input(load):
    rows = [row | {"correct": "B"} for row in ROWS]
    labels = load(pd.DataFrame({"id": [0], "correct": [False]}), rows=rows)
    assert (cells(labels, "correct")[0], cells(labels, "input_correct")[0]) == (False, "B")


def old_dump(tmp_path, table, roles):
    """A dump with the table and roles that earlier versions gave such an input."""
    problems = Problems(pd.DataFrame(table), roles)
    write_dump(tmp_path / "old.h5", problems, {"mean": {"0": np.eye(len(problems))}}, model="m")
    return wtv.open(tmp_path / "old.h5")


def test_ids_that_a_dump_holds_as_floats_join_or_are_refused(tmp_path):
    table = {"id": [3.1, 3.2], "problem": ["One?", "Two?"]}
    with old_dump(tmp_path, table, {"problem": "problem", "id": "id"}) as dump:
        labels = load_labels(dump, pd.DataFrame({"id": ["3.20", "3.10"], "n": [2, 1]}))
        assert cells(labels, "n") == [1, 2]
        with pytest.raises(WtvError, match="3.2 and 3.20 cannot be told apart"):
            load_labels(dump, pd.DataFrame({"id": ["3.2", "3.20"], "n": [2, 1]}))


def test_a_dump_that_gave_up_its_ids_refuses_ids(tmp_path):
    table = {"id": [1, None, 3], "problem": ["One?", "Two?", "Three?"]}
    with old_dump(tmp_path, table, {"problem": "problem"}) as dump:
        with pytest.raises(WtvError, match="could be positions"):
            load_labels(dump, pd.DataFrame({"id": [1], "n": [1]}))
        assert cells(load_labels(dump, pd.DataFrame(table).assign(n=[1, 2, 3])), "n") == [1, 2, 3]


def test_a_random_subset_joins_by_its_positions_in_the_file(load):
    subset = read_problems([f"{n}?" for n in range(50)], limit=5, shuffle=0)
    labels = load(pd.DataFrame({"id": range(50), "n": range(50)}), rows=subset)
    assert [f"{n}?" for n in cells(labels, "n")] == subset.texts


def test_a_question_without_its_options_names_a_problem_if_it_is_the_only_one(load):
    rows = [{"question": q, "choices": [a, "9"]} for q, a in ("P1", "Q2", "Q3")]
    assert cells(load(pd.DataFrame({"question": ["P"], "n": [1]}), rows=rows), "n")[0] == 1
    with pytest.raises(WtvError, match="fits several problems"):
        load(pd.DataFrame({"question": ["Q"], "n": [1]}), rows=rows)


def test_decimal_commas_beside_thousands_and_an_error(load, tmp_path):
    path = tmp_path / "mine.csv"
    path.write_text("id;a;b\n0;0,5;0,5\n0;1,5;1,5\n1;#NUM!;1.200\n2;1.200,5;3\n3;4;4\n")
    labels = load(path)
    np.testing.assert_array_equal(labels.variable("a").numbers, [1, np.nan, 1200.5, 4])
    np.testing.assert_array_equal(labels.variable("b").numbers, [1, 1200, 3, 4])
