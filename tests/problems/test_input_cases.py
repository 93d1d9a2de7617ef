"""Inputs that once lost a row, mislabelled one or crashed, through the commands alone."""

import gzip
import json
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

import wtv


def save(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def jsonl(path, rows):
    return save(path, "".join(json.dumps(row) + "\n" for row in rows))


def rows_in(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.fixture
def dump_of(cli, tmp_path):
    def run(problems, count):
        np.save(tmp_path / "v.npy", np.random.default_rng(0).standard_normal((count, 4)))
        cli("import", tmp_path / "v.npy", "--problems", problems, "--out", tmp_path / "d.h5")
        return tmp_path / "d.h5"

    return run


@pytest.fixture
def colours(cli):
    def run(dump, labels, column):
        result = cli("map", dump, "--labels", labels, "--colour", column, "--json")
        return [row[column] for row in json.loads(result.stdout)], result.stderr

    return run


@pytest.fixture
def originals(cli, tmp_path):
    """The problems of a file, as the product has read them."""

    def run(path, *options):
        out = tmp_path / "out.jsonl"
        cli("perturb", path, "--kinds", "numbers", "--out", out, "--overwrite", *options)
        return [row for row in rows_in(out) if row["perturbation_type"] == "original"]

    return run


def test_ids_are_text(tmp_path, dump_of, colours):
    problems = save(tmp_path / "p.csv", "id,problem\n3.2,One?\n3.20,Two?\n3.3,Three?\n3.30,Four?\n")
    labels = save(tmp_path / "l.csv", "id,score\n3.30,40\n3.20,20\n3.2,10\n")
    assert colours(dump_of(problems, 4), labels, "score")[0] == [10, 20, None, 40]


def test_a_blank_id_shifts_no_label(tmp_path, dump_of, colours):
    problems = save(tmp_path / "p.csv", "id,problem\n1,One?\n2,Two?\n,Three?\n4,Four?\n5,Five?\n")
    labels = save(tmp_path / "l.csv", "id,score\n1,10\n2,20\n4,40\n")
    assert colours(dump_of(problems, 5), labels, "score")[0] == [10, 20, None, 40, None]


def test_an_id_of_two_problems_labels_neither(cli, tmp_path, dump_of):
    problems = save(tmp_path / "p.csv", "id,problem\n1,One?\n2,Two?\n1,Three?\n4,Four?\n")
    labels = save(tmp_path / "l.csv", "id,score\n1,10\n2,20\n4,40\n")
    refusal = cli("map", dump_of(problems, 4), "--labels", labels, "--colour", "score", fails=True)
    assert "the id 1 names several problems" in refusal.stderr


@pytest.mark.parametrize("name", ["code", "output"])
def test_a_problem_file_s_code_or_output_is_no_response(tmp_path, dump_of, name):
    problems = save(tmp_path / "p.csv", f"problem,{name}\nOne?,A1\nTwo?,\nThree?,C3\n")
    with wtv.open(dump_of(problems, 3)) as dump:
        assert dump.attrs["column_roles"] == {"problem": "problem"}


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ('"1,200.5"', 1200.5),
        ("#DIV/0!", None),
        ("−3", -3),
        ("(3)", -3),
        ("$12", 12),
        ("50%", 0.5),
        ("l2", None),
    ],
)
def test_an_odd_cell_leaves_a_column_of_numbers(tmp_path, dump_of, colours, cell, value):
    problems = jsonl(tmp_path / "p.jsonl", [{"id": n, "problem": f"{n}?"} for n in range(5)])
    labels = save(tmp_path / "l.csv", f"id,score\n0,1.5\n1,{cell}\n2,2\n3,7\n4,9\n")
    scores, messages = colours(dump_of(problems, 5), labels, "score")
    assert scores == [1.5, value, 2, 7, 9]
    assert ("'l2'" in messages) == (cell == "l2")


def test_a_dump_of_another_grader_s_file_has_its_verdicts(cli, tmp_path, dump_of):
    rows = [
        {"question": f"{n}?", "gt": "1", "code": [f"{n}"], "pred": [f"{n}"], "score": [n == 1]}
        for n in range(4)
    ]
    dump = dump_of(jsonl(tmp_path / "graded.jsonl", rows), 4)
    places = json.loads(cli("map", dump, "--colour", "verdict", "--json").stdout)
    assert [row["verdict"] for row in places] == ["wrong", "correct", "wrong", "wrong"]


def test_shuffle_takes_a_seeded_subset_and_keeps_each_key(tmp_path, originals):
    path = jsonl(tmp_path / "p.jsonl", [{"problem": f"{n}?"} for n in range(100)])
    few, more = (originals(path, "--limit", n, "--shuffle", 1) for n in (5, 20))
    numbers = [int(row["problem"][:-1]) for row in more]
    assert [row["id"] for row in more] == list(map(str, numbers))
    assert numbers == sorted(numbers) and numbers[-1] > 20 and len(few) == 5
    assert all(row in more for row in few)
    assert few != originals(path, "--limit", 5, "--shuffle", 2)


def test_an_endless_line_is_refused_at_the_limit(cli, tmp_path):
    block = gzip.compress(b"x" * 2**23)
    path = tmp_path / "p.jsonl.gz"
    path.write_bytes(gzip.compress(b'{"problem": "') + block * 1024)  # 8 GiB
    refusal = cli("perturb", path, "--out", tmp_path / "out.jsonl", fails=True)
    assert "line 1: over 16,777,216 characters" in refusal.stderr


def test_half_a_surrogate_pair_goes_to_parquet(cli, tmp_path):
    rows = [{"problem": "One?", "answer": "so \ud83d", "domain": ["\ud83d"]}]
    out = tmp_path / "out.parquet"
    cli("perturb", jsonl(tmp_path / "p.jsonl", rows), "--kinds", "numbers", "--out", out)
    (row,) = pd.read_parquet(out).to_dict("records")
    assert (row["answer"], list(row["domain"])) == ("so \ufffd", ["\ufffd"])


def test_a_formatted_empty_cell_is_no_column(tmp_path, originals):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["problem", "answer"])
    book.active.append(["One?", 1])
    for far in ("XFD1", "XFD2"):
        book.active[far].number_format = "0.00"
    book.save(tmp_path / "p.xlsx")
    assert [(r["problem"], r["answer"]) for r in originals(tmp_path / "p.xlsx")] == [("One?", "1")]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_full_disk_names_the_file(tmp_path, name):
    program = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)); "
        "runpy.run_module('wtv', run_name='__main__')"
    )
    command = [
        sys.executable,
        "-B",
        "-c",
        program,
        "problems",
        "-n",
        "30",
        "--out",
        tmp_path / name,
    ]
    run = subprocess.run(command, capture_output=True, text=True)
    assert f"no room for {tmp_path / name}" in run.stderr and "Make room" in run.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_import_has_one_writer_and_a_killed_one_leaves_nothing_for_good(cli, tmp_path):
    np.save(tmp_path / "v.npy", np.eye(3))
    problems = save(tmp_path / "p.txt", "One?\nTwo?\nThree?\n")
    folder, started = tmp_path / "out", tmp_path / "started"
    arguments = ["import", tmp_path / "v.npy", "--problems", problems, "--out", folder / "d.h5"]
    # The first run stands still when it has begun to write.
    program = (
        "import os, pathlib, runpy, time; "
        f"os.fsync = lambda _: (pathlib.Path({str(started)!r}).touch(), time.sleep(600)); "
        "runpy.run_module('wtv', run_name='__main__')"
    )
    with subprocess.Popen([sys.executable, "-c", program, *arguments]) as first:
        try:
            while not started.exists():
                assert first.poll() is None
                time.sleep(0.05)
            assert "Another run is writing" in cli(*arguments, fails=True).stderr
        finally:
            first.kill()
    cli(*arguments)
    assert [path.name for path in folder.iterdir()] == ["d.h5"]


QUESTION, TEXTS = "Which of these is a prime?", ["21", "27", "29", "33"]
WHOLE = f"{QUESTION}\n\nA. 21\nB. 27\nC. 29\nD. 33"
PAIRS = [{"label": label, "text": text} for label, text in zip("ABCD", TEXTS, strict=True)]
OPTIONS = {
    "MMLU": {"choices": TEXTS, "answer": 2},
    "MMLU-Pro": {"options": TEXTS, "answer": "C", "answer_index": 2},
    "ARC": {"choices": {"text": TEXTS, "label": list("ABCD")}, "answerKey": "C"},
    "ARC with digits": {"choices": {"text": TEXTS, "label": list("1234")}, "answerKey": "3"},
    "ARC as released": {"question": {"stem": QUESTION, "choices": PAIRS}, "answerKey": "C"},
    "AQuA": {"options": ["A)21", "B)27", "C)29", "D)33"], "correct": "C"},
    "AGIEval": {"options": ["(A)21", "(B)27", "(C)29", "(D)33"], "label": "C", "answer": None},
    "MedQA": {"options": dict(zip("ABCD", TEXTS, strict=True)), "answer": "29"},
    "MathQA": {"options": "a ) 21 , b ) 27 , c ) 29 , d ) 33", "correct": "c"},
    "MedMCQA": {"opa": "21", "opb": "27", "opc": "29", "opd": "33", "cop": 2},
    "C-Eval": {"A": 21, "B": 27, "C": 29, "D": 33, "answer": "C"},
    "numbered": {f"choice{n}": text for n, text in enumerate(TEXTS, 1)} | {"answer": "(C)"},
    "by value": {"options": [21, 27, 29, 33], "answer": 29},
    "letter and value": {"options": TEXTS, "answer": "C. 29"},
    "Python's list": {"choices": str(TEXTS), "answer": "2"},
}


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize("layout", OPTIONS)
def test_options_join_their_question_once(cli, tmp_path, originals, layout, suffix):
    path = jsonl(tmp_path / "p.jsonl", [{"question": QUESTION} | OPTIONS[layout]])
    cli("perturb", path, "--kinds", "numbers", "--out", tmp_path / f"again{suffix}")
    for source in (path, tmp_path / f"again{suffix}"):
        (row,) = originals(source)
        assert (row["problem"], row["options"], row["answer"]) == (WHOLE, TEXTS, "C")


def test_a_passage_joins_its_question(tmp_path, originals):
    rows = [
        {"passage": passage, "question": QUESTION, "options": TEXTS, "label": "C"}
        for passage in ("A prime has two divisors.", "")
    ]
    texts = [row["problem"] for row in originals(jsonl(tmp_path / "p.jsonl", rows))]
    assert texts == [f"A prime has two divisors.\n\n{WHOLE}", WHOLE]


@pytest.mark.parametrize(
    ("cells", "answer"),
    [
        ({"solution": r"So $x=\boxed{2}$ or $x=\boxed{7}$."}, "2, 7"),
        ({"solution": r"It is \boxed{5}. Again, by counting: \boxed{ 5 }."}, "5"),
        ({"ground_truth": "5 * 6 = 30 pears.\nA: 30"}, "30"),
        ({"solution": [r"Count: \boxed{12}.", "Pair them."]}, "12"),
    ],
)
def test_a_reference_inside_a_solution(tmp_path, originals, cells, answer):
    (row,) = originals(jsonl(tmp_path / "p.jsonl", [{"problem": "Which?"} | cells]))
    assert row["answer"] == answer
