"""Files as people have them give the clean file's rows, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import json
import logging
import math
import random

import pandas as pd
import pytest

from wtv.errors import WtvError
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
    "names.csv": ("Aufgabe,Lösung\nEins?,1\n", "Aufgabe, Lösung.*--column problem=NAME"),
    "twice.csv": ("problem,answer,answer\nOne?,1,2\n", "two columns named answer"),
    "unnamed.tsv": ("7\tWhat is 1+1?\t2\n8\tWhat is 1+2?\t3\n", "no header.*problem=1"),
    "latin.csv": ("problem\ncafé\n".encode("latin-1"), "not UTF-8"),
    "cut.jsonl": (JSONL[:-9], "line 4, column .* not valid JSON"),
    "latex.jsonl": ('{"problem": "\\sqrt 2"}\n', "LaTeX"),
    "keys.jsonl": ('{"problem": "a", "problem": "b"}\n', "two values"),
    "cases.jsonl": ('{"problem": "a"}\n{"Problem": "b"}\n', "problem, Problem"),
    "surrogate.jsonl": ('{"problem": "a\\ud800"}\n', "not valid Unicode"),
    "number.json": ('[{"problem": "a"}, 5]', "record 2: expected a record"),
    "splits.json": (json.dumps({"train": RECORDS, "test": RECORDS}), "several tables"),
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
    with pytest.raises(WtvError, match="line 150: a quote.*--limit 35"):
        read_problems(damaged)
    assert read_problems(damaged, limit=35).roles["answer"] == "Short Answer"


def test_points_between_semicolons(tmp_path, caplog):
    path = save(tmp_path, "a.csv", "problem;share;tokens\nOne?;0,5;1.200\nTwo?;1;35\n")
    assert read_table(path)["tokens"].tolist() == [1200, 35]
    path = save(tmp_path, "a.csv", "problem;loss\nOne?;1.200\nTwo?;3\n")
    assert read_table(path)["loss"].tolist() == [1.2, 3]
    assert "1.200 in the column loss is read with a decimal point" in caplog.text


def test_a_log_with_two_tables_gives_the_one_with_problems(tmp_path):
    log = {"eval": {"model": "m"}, "samples": RECORDS, "reductions": [{"scorer": "match"}]}
    raw = read_raw(save(tmp_path, "log.json", json.dumps(log)))
    assert list(raw.records()) == RECORDS and raw.header["eval"] == {"model": "m"}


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
