"""Files as people have them give the clean file's rows, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import json
import logging
import math
import random
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

import wtv
from wtv.errors import WtvError
from wtv.grading.notation import tidy
from wtv.io import formats
from wtv.io.export import write_table
from wtv.problems.fields import boxed_answer, difficulty_value, domain_labels
from wtv.problems.loading import read_raw, read_table
from wtv.problems.read import read_problems

HEADER = ["problem", "answer", "domain", "difficulty"]
ROWS = [
    ['Find $\\frac{1}{2}$, then say "done".', "007", "Algebra", 1.5],
    ["A café sells 1,200 buns; how many?\nGive a number.", "1/2", "Counting", 2.25],
    ["What is 2+2?", "None", "Geometry", 3.0],
    ["Which code means absent?", "NA", "Algebra", 7.75],
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)


def delimited(rows=(HEADER, *ROWS), **options):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def save(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    data = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return path


def rows_of(problems):
    return problems.table[[problems.roles[role] for role in HEADER]].to_numpy().tolist()


FORMS = {
    "plain.csv": delimited(),
    "capitals.CSV": delimited([[" PROBLEM", "Short Answer ", "Category", "Level"], *ROWS]),
    "bom.csv": "\ufeff" + delimited(),
    "crlf.csv": delimited().replace("\n", "\r\n"),
    "cr.csv": delimited().replace("\n", "\r"),
    "decimal-comma.csv": delimited(
        [HEADER, *([*row[:3], str(row[3]).replace(".", ",")] for row in ROWS)], delimiter=";"
    ),
    "sep-line.csv": "sep=;\n" + delimited(delimiter=";"),
    "tabs.csv": delimited(delimiter="\t"),
    "tabs.tsv": delimited(delimiter="\t"),
    "blank-rows.csv": delimited([[], HEADER, ROWS[0], [], [" "], *ROWS[1:], [""] * 4]),
    "title.csv": delimited([["Questions"], ["Exported", "today"], [], HEADER, *ROWS]),
    "padded-title.csv": delimited([["Contest 2024", "", "", ""], HEADER, *ROWS]),
    "totals.csv": delimited([HEADER, *ROWS, ["Total", "", "", 14.5]]),
    "spare-separator.csv": delimited([HEADER, *([*row, ""] for row in ROWS)]),
    "index.csv": pd.DataFrame(RECORDS).to_csv(),
    "label-case.csv": delimited([HEADER, *ROWS[:3], [*ROWS[3][:2], "ALGEBRA", 7.75]]),
    "zipped.csv.gz": delimited(),
    "plain.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "zipped.jsonl.gz": JSONL,
    "lines.json": JSONL,
    "array.jsonl": json.dumps(RECORDS),
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "problems": RECORDS}),
    "keyed.json": json.dumps({f"p{i}": record for i, record in enumerate(RECORDS)}),
    "pandas.json": pd.DataFrame(RECORDS).to_json(),
    "columns.json": json.dumps(pd.DataFrame(RECORDS).to_dict("list")),
    "nested.json": json.dumps([{"doc": record} for record in RECORDS]),
    "inside-text.json": json.dumps([{"row": json.dumps(record)} for record in RECORDS]),
    "plain.parquet": pd.DataFrame(RECORDS).to_parquet(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(tmp_path, name):
    assert rows_of(read_problems(save(tmp_path, name, FORMS[name]))) == ROWS


def test_python_sources():
    assert rows_of(read_problems(RECORDS)) == rows_of(read_problems(pd.DataFrame(RECORDS))) == ROWS
    problems = read_problems(["One?", "Two?", "Three?"], limit=2)
    assert (problems.texts, problems.ids) == (["One?", "Two?"], [0, 1])
    assert read_problems(problems, limit=1).texts == ["One?"]


DAMAGED = {
    "empty.csv": ("", "no rows"),
    "header.csv": ("problem,answer\n", "no rows"),
    "hole.csv": ("problem,answer\nOne?,1\n,2\n", "line 3: the problem is empty"),
    "hole.jsonl": ('{"problem": "One?"}\n\n{"answer": 2}\n', "line 3: the problem is empty"),
    "comma.csv": ("problem,answer\nOne?,1\nTwo, three?,2\n", "line 3 has 3 cells"),
    "hidden-shift.csv": ("problem,answer,note\nA?,1,\nB, C?,2,\nD?,3,\n", "line 3 has 4 cells"),
    "short.csv": ("problem,answer,domain\nOne?,1,x\nTwo?,Algebra\n", "line 3 has 2 cells"),
    "quote.csv": ('problem,answer\n"One?,1\n"Two?",2\n', "line 2: a quote"),
    "names.csv": ("Aufgabe,Lösung\nEins?,1\n", "Aufgabe, Lösung.*--column problem=Aufgabe"),
    "twice.csv": ("problem,answer,answer\nOne?,1,2\n", "two columns named answer"),
    "unnamed.tsv": ("7\tWhat is 1+1?\t2\n8\tWhat is 1+2?\t3\n", "no header.*problem=1"),
    "latin.csv": ("problem\ncafé\n".encode("latin-1"), "not UTF-8"),
    "cut.jsonl": (JSONL[:-9], "line 4, column .* not valid JSON"),
    "latex.jsonl": ('{"problem": "\\sqrt 2"}\n', "LaTeX"),
    "keys.jsonl": ('{"problem": "a", "problem": "b"}\n', "two values"),
    "cases.jsonl": ('{"problem": "a"}\n{"Problem": "b"}\n', "problem, Problem"),
    "number.json": ('[{"problem": "a"}, 5]', "record 2: expected a record"),
    "splits.json": (json.dumps({"train": RECORDS, "test": RECORDS}), "problem=train.problem"),
    "deep.jsonl": ('{"problem": "a", "x": ' + "[" * 40 + "]" * 40 + "}", "32 levels"),
    "deeper.json": ("[" * 100_000, "32 levels"),
    "wide.csv": ("problem" + ",x" * 3000 + "\n", "2,000 columns"),
    "long.txt": ("x" * (2**24 + 2), "line 1: over"),
    "fake.parquet": ("problem\n", "Cannot read the table"),
    "fake.xlsx": ("problem\n", "not a sound .xlsx"),
    "notes.docx": ("problem\n", "Cannot tell the format"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_is_named(tmp_path, name):
    content, message = DAMAGED[name]
    with pytest.raises(WtvError, match=message):
        read_problems(save(tmp_path, name, content))


def test_size_limit_counts_unzipped_text(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 1000)
    with pytest.raises(WtvError, match="Split it"):
        read_problems(save(tmp_path, "a.txt.gz", "One?\n" * 1000))


def test_the_order_of_names_decides_and_is_printed(caplog, tmp_path):
    caplog.set_level(logging.INFO)
    rows = [{"question": "Q?", "problem": "P?", "mine": "007"}]
    assert read_problems(save(tmp_path, "a.json", json.dumps(rows))).texts == ["P?"]
    assert "problem=problem (not question)" in caplog.text
    chosen = read_problems(rows, column=["problem=Question", "answer=mine"])
    assert (chosen.texts, chosen.column("answer").tolist()) == (["Q?"], ["007"])
    with pytest.raises(WtvError, match="no such column.*question, problem, mine"):
        read_problems(rows, column=["answer=yours"])
    with pytest.raises(WtvError, match="The roles are"):
        read_problems(rows, column=["colour=mine"])


def test_numbers_are_numbers_except_answers(tmp_path):
    path = save(tmp_path, "a.csv", "Problem,Question,Result,year,zip\n1,One?,1.50,1999,007\n")
    problems = read_problems(path, column={"answer": "result"})
    assert problems.table.iloc[0].tolist()[1:] == ["One?", "1.50", 1999, "007"]
    assert problems.texts == ["One?"]
    mixed = read_problems([{"problem": "a", "answer": 18}, {"problem": "b", "answer": 0.5}])
    assert list(map(str, mixed.column("answer"))) == ["18", "0.5"]


def test_no_header(tmp_path):
    path = save(tmp_path, "a.tsv", '"Two" plus 2 is what?\t4\nWhat is 3 + 3?\t06\n')
    assert read_problems(path).table.to_dict("list") == {
        "problem": ['"Two" plus 2 is what?', "What is 3 + 3?"],
        "answer": ["4", "06"],
    }
    path = save(tmp_path, "b.csv", "x,Name a prime,two\ny,Name a square,four\n")
    assert read_problems(path, column=["problem=2"]).texts == ["Name a prime", "Name a square"]


def test_a_table_without_roles(tmp_path):
    path = save(tmp_path, "a.csv", "My labels\n\nname,kind\nx,1\ny,solution\n")
    assert read_table(path).to_dict("list") == {"name": ["x", "y"], "kind": ["1", "solution"]}


def test_derived_roles_leave_the_input_alone_and_survive_export(tmp_path):
    rows = [{"question": "Q?", "answer": "So 9 * 2.\n#### 1,800"}]
    problems = read_problems(rows)
    assert problems.table.to_dict("records") == [rows[0] | {"final_answer": "1,800"}]
    write_table(problems.table, tmp_path / "a.jsonl")
    again = read_problems(tmp_path / "a.jsonl")
    assert again.roles == problems.roles and again.table.equals(problems.table)


def test_messages():
    turns = [{"role": r, "content": r[0]} for r in ("system", "user", "assistant")]
    problems = read_problems([{"messages": turns}])
    assert [problems.column(r)[0] for r in ("system", "problem", "response")] == ["s", "u", "a"]
    with pytest.raises(WtvError, match="one user turn"):
        read_problems([{"messages": turns + turns[1:2]}])


def test_an_id_names_one_problem():
    assert read_problems([{"id": 7, "problem": "a"}, {"id": 7, "problem": "a"}]).ids == [7, 7]
    assert read_problems([{"id": 7, "problem": "a"}, {"id": 7, "problem": "b"}]).keys == [
        "7#0",
        "7#1",
    ]


def test_workbook(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Notes on the questions"])
    sheet = book.create_sheet("data")
    for row in (["A title"], [], HEADER, *ROWS):
        sheet.append([None, *row])
    path = tmp_path / "a.xlsx"
    book.save(path)
    assert rows_of(read_problems(path)) == ROWS

    typed = [(7, "000"), (1 / 3, "# ?/?"), (0.07, "0%"), ("=x+1", "General")]
    for row, (value, style) in enumerate(typed, 4):
        sheet.cell(row, 3, value).number_format = style
    book.save(path)
    assert read_problems(path).column("answer").tolist() == ["007", "1/3", "7%", "=x+1"]

    sheet.cell(5, 3, datetime.date(2024, 1, 2)).number_format = "d-mmm"
    book.save(path)
    with pytest.raises(WtvError, match="row 5: the spreadsheet turned the answer into 2024-01-02"):
        read_problems(path)


def test_a_folder_like_math(tmp_path):
    for name, answer in (("geometry/1", "\\frac{1}{2}"), ("algebra/1", "\\{3")):
        record = {"problem": name, "level": "Level 5", "solution": f"$\\boxed{{{answer}}}$."}
        save(tmp_path, f"{name}.json", json.dumps(record, indent=4))
    problems = read_problems(tmp_path)
    assert problems.ids == ["algebra/1.json", "geometry/1.json"]
    assert problems.column("answer").tolist() == ["\\{3", "\\frac{1}{2}"]


@pytest.mark.slow
def test_a_hugging_face_data_set(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    save(tmp_path, "set/data/test-00000-of-00002.csv", delimited([HEADER, *ROWS[:2]]))
    save(tmp_path, "set/data/test-00001-of-00002.csv", delimited([HEADER, *ROWS[2:]]))
    assert rows_of(read_problems(tmp_path / "set")) == ROWS
    save(tmp_path, "set/data/train-00000-of-00001.csv", "problem\nOther?\n")
    assert rows_of(read_problems(f"{tmp_path}/set:test")) == ROWS
    assert read_problems(f"{tmp_path}/set:default:train").texts == ["Other?"]
    with pytest.raises(WtvError, match="needs a split, one of: train, test"):
        read_problems(tmp_path / "set")
    datasets.Dataset.from_list(RECORDS).save_to_disk(tmp_path / "saved")
    assert rows_of(read_problems(tmp_path / "saved")) == ROWS


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".json", ".parquet"])
def test_any_text_survives_export(tmp_path, suffix):
    rng = random.Random(0)
    texts = ["".join(rng.choices("=+-@'\",;\t\n \\x1é", k=rng.randint(1, 5))) for _ in range(600)]
    frame = pd.DataFrame({"problem": [text + "?" for text in texts], "answer": texts})
    write_table(frame, tmp_path / f"a{suffix}")
    assert read_problems(tmp_path / f"a{suffix}").table.to_dict("list") == frame.to_dict("list")


def test_exported_csv_holds_no_formula(tmp_path):
    path = tmp_path / "a.csv"
    write_table(pd.DataFrame({"=a": ["=1+1", "-5", "-x", "@b"]}), path)
    assert [c for (c,) in csv.reader(path.open())] == ["'=a", "'=1+1", "-5", "'-x", "'@b"]
    with pytest.raises(WtvError, match="--overwrite"):
        write_table(pd.DataFrame(), path)


def test_fields():
    paths = ["Mathematics -> Algebra -> Prealgebra", "Mathematics -> Algebra -> Other"]
    assert domain_labels(paths) == domain_labels(json.dumps(paths)) == ["Algebra"]
    assert domain_labels(paths[0], 2) == ["Algebra -> Prealgebra"]
    assert domain_labels(None) == domain_labels([]) == domain_labels(math.nan) == []
    assert [difficulty_value(v) for v in ("Level 5", 2, "4,5", "Hard")] == [5, 2, 4.5, 3]
    assert math.isnan(difficulty_value("Level ?"))
    assert boxed_answer(r"\boxed{1} or $\boxed 2$") == "1, 2"
    assert boxed_answer(r"\boxed{\frac{1}{2}") is None


@pytest.mark.parametrize(
    ("name", "count", "start", "answer"),
    [
        ("problems/omni-math-rule.jsonl", 2821, "Consider pairs", "115440"),
        ("problems/gsm8k-test.jsonl", 1319, "Janet", "18"),
        ("problems/math500.jsonl", 500, "Convert", r"\left( 3, \frac{\pi}{2} \right)"),
        ("problems/gsm-plus-mini.jsonl", 2400, "Four of", "4.33"),
        ("forms/aime_1983_2024.csv", 933, "Let $x$", "60"),
        ("forms/mgsm_zh.tsv", 250, "珍妮特", "18"),
        ("forms/svamp.json", 1000, "Each pack", "51.0"),
        ("forms/verl_math500.parquet", 500, "Convert", r"\left( 3, \frac{\pi}{2} \right)"),
        ("answers/omni-rule-graded.jsonl", 500, "Consider pairs", "115440"),
        ("answers/omni-judged-llama31-70b.jsonl", 100, "In a right", "AE + AP = PD"),
        ("answers/omni-generations-llama31-70b.jsonl", 100, "In a right", "AE + AP = PD"),
        ("answers/hardverify-half.jsonl", 125, "Find all", "$f(x)=2 x$"),
        ("answers/lm-eval-samples.jsonl", 10, "How many", "3"),
    ],
)
def test_public_files(shared, name, count, start, answer):
    problems = read_problems(shared / name)
    assert len(problems) == count and problems.texts[0].startswith(start)
    assert str(problems.column("answer")[0]) == answer


def test_the_catches_of_public_files(shared):
    omni = read_problems(shared / "problems/omni-math-rule.jsonl")
    assert sum(not domain_labels(value) for value in omni.column("domain")) == 1
    plus = read_problems(shared / "problems/gsm-plus-mini.jsonl")
    assert "None" in set(plus.column("answer")) and plus.roles["original"] == "seed_question"
    aime = read_problems(shared / "forms/aime_1983_2024.csv")
    assert any(answer.startswith("0") for answer in aime.column("answer"))
    assert "each pack. How much" in read_problems(shared / "forms/svamp.json").texts[0]
    assert read_problems(shared / "answers/omni-rule-graded.jsonl").roles["response"] == "code"
    assert len(read_table(shared / "answers/openai-batch-output.jsonl")) == 50
    damaged = shared / "forms/imo_answerbench_v2.csv"
    with pytest.raises(WtvError, match="line 150: a quote"):
        read_problems(damaged)
    assert read_problems(damaged, limit=35).roles["answer"] == "Short Answer"


def test_points_between_semicolons(tmp_path, caplog):
    path = save(tmp_path, "a.csv", "problem;cost\nOne?;1.200\nTwo?;3,5\n")
    assert read_table(path)["cost"].tolist() == [1200, 3.5]
    path = save(tmp_path, "a.csv", "problem;answer;difficulty\nOne?;2,3;1.250\nTwo?;4;2\n")
    assert read_problems(path).cells("difficulty") == [1.25, 2]
    path = save(tmp_path, "a.csv", "problem;loss\nOne?;1.200\nTwo?;3\n")
    assert read_table(path)["loss"].tolist() == [1.2, 3]
    assert "1.200 in the column loss is read with a decimal point" in caplog.text


def test_a_log_with_two_tables_gives_the_one_with_problems(tmp_path):
    log = {"eval": {"model": "m"}, "samples": RECORDS, "reductions": [{"scorer": "match"}]}
    raw = read_raw(save(tmp_path, "log.json", json.dumps(log)))
    assert list(raw.records()) == RECORDS


def test_a_column_s_path_chooses_among_tables(tmp_path):
    runs = {"results": {"a": {"examples": RECORDS[:1]}, "b": {"examples": RECORDS[1:]}}}
    path = save(tmp_path, "runs.json", json.dumps(runs))
    assert rows_of(read_problems(path, column=["problem=results.b.examples.problem"])) == ROWS[1:]


@pytest.mark.slow
def test_a_saved_data_set_reads_as_datasets_reads_it(tmp_path):
    datasets = pytest.importorskip("datasets")
    old = datasets.Dataset.from_dict({"problem": [f"{n}?" for n in range(10)]})
    old.save_to_disk(tmp_path / "set/test", num_shards=2)
    new = datasets.Dataset.from_dict({"problem": ["1?", "2?", "3?"], "answer": [1, 0, -1]})
    new = new.cast_column("answer", datasets.ClassLabel(names=["no", "yes"]))
    datasets.DatasetDict(test=new).save_to_disk(tmp_path / "set")
    new.to_parquet(tmp_path / "a.parquet")
    for source in ("set", "set:test", "set/test", "a.parquet"):
        assert read_problems(f"{tmp_path}/{source}").cells("answer") == ["yes", "no", None]


def test_a_negative_answer_survives_csv_by_any_route(tmp_path):
    rows = [{"problem": "Which?", "answer": r"-\frac{7}{16}"}]
    write_table(pd.DataFrame(rows), tmp_path / "a.csv")
    frame = pd.read_csv(tmp_path / "a.csv")
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    for name in ("a.csv", "a.xlsx"):
        assert read_problems(tmp_path / name).cells("answer") == [rows[0]["answer"]]
    assert tidy(frame["answer"][0]) == rows[0]["answer"]


def test_keys_are_assigned_before_a_limit_and_survive_export(tmp_path):
    subset = read_problems([f"{n}?" for n in range(30)], limit=4, shuffle=0)
    write_table(subset.table, tmp_path / "a.csv")
    again = read_problems(tmp_path / "a.csv")
    assert [f"{key}?" for key in again.keys] == again.texts == subset.texts
    assert again.name == "a.csv"
    with pytest.raises(WtvError, match="Give --limit too"):
        read_problems(["One?"], shuffle=0)


def test_generations_that_are_all_empty_are_still_the_response():
    assert "response" in read_problems([{"problem": "One?", "model_generation": ""}]).roles


def save_case(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def jsonl(path, rows):
    return save_case(path, "".join(json.dumps(row) + "\n" for row in rows))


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
    problems = save_case(
        tmp_path / "p.csv", "id,problem\n3.2,One?\n3.20,Two?\n3.3,Three?\n3.30,Four?\n"
    )
    labels = save_case(tmp_path / "l.csv", "id,score\n3.30,40\n3.20,20\n3.2,10\n")
    assert colours(dump_of(problems, 4), labels, "score")[0] == [10, 20, None, 40]


def test_a_blank_id_shifts_no_label(tmp_path, dump_of, colours):
    problems = save_case(
        tmp_path / "p.csv", "id,problem\n1,One?\n2,Two?\n,Three?\n4,Four?\n5,Five?\n"
    )
    labels = save_case(tmp_path / "l.csv", "id,score\n1,10\n2,20\n4,40\n")
    assert colours(dump_of(problems, 5), labels, "score")[0] == [10, 20, None, 40, None]


def test_an_id_of_two_problems_labels_neither(cli, tmp_path, dump_of):
    problems = save_case(tmp_path / "p.csv", "id,problem\n1,One?\n2,Two?\n1,Three?\n4,Four?\n")
    labels = save_case(tmp_path / "l.csv", "id,score\n1,10\n2,20\n4,40\n")
    refusal = cli("map", dump_of(problems, 4), "--labels", labels, "--colour", "score", fails=True)
    assert "the id 1 names several problems" in refusal.stderr


@pytest.mark.parametrize("name", ["code", "output"])
def test_a_problem_file_s_code_or_output_is_no_response(tmp_path, dump_of, name):
    problems = save_case(tmp_path / "p.csv", f"problem,{name}\nOne?,A1\nTwo?,\nThree?,C3\n")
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
    labels = save_case(tmp_path / "l.csv", f"id,score\n0,1.5\n1,{cell}\n2,2\n3,7\n4,9\n")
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


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_half_a_surrogate_pair_in_a_response(tmp_path, suffix):
    reply = [{"role": "assistant", "content": "It is \\boxed{1} \ud83d"}]
    source = jsonl(tmp_path / "a.jsonl", [{"problem": "One?", "answer": "1", "response": reply}])
    assert wtv.grade(source, out=tmp_path / f"g{suffix}")["correct"] == 1
    assert read_problems(tmp_path / f"g{suffix}").cells("response") == ["It is \\boxed{1} \ufffd"]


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
    problems = save_case(tmp_path / "p.txt", "One?\nTwo?\nThree?\n")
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
