"""--where takes the rows that a user means, and a damaged row can be left out."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest

import wtv
from wtv.cli.main import main
from wtv.errors import WtvError
from wtv.io.export import write_table
from wtv.problems.read import read_problems

ROWS = [
    {"Year": 2023, "subject": "Algebra", "level": "Level 1", "leaked": True, "part": "I"},
    {"Year": 2024, "subject": "Mathematics -> Geometry -> Plane", "level": "Level 5"},
    {"Year": 2024, "subject": "algebra", "level": "Level 5", "leaked": False, "part": "II"},
    {"Year": None, "subject": "Counting", "level": "Level 2", "leaked": True, "part": "I"},
]
ROWS = [{"problem": f"{n}?", "meta": {"split": "ab"[n % 2]}} | row for n, row in enumerate(ROWS)]
WHERE = [
    ("year=2024", [1, 2]),
    (" YEAR == 2024.0 ", [1, 2]),
    ({"Year": "2024"}, [1, 2]),
    ({"year": range(2023, 2025)}, [0, 1, 2]),
    (["year=2023", "Year=2024", "domain=ALGEBRA"], [0, 2]),
    ("subject=geometry", [1]),
    ("difficulty=5", [1, 2]),
    ({"level": "level 2"}, [3]),
    ("leaked=true", [0, 3]),
    ({"leaked": 0}, [2]),
    ("part=i", [0, 3]),
    ("part=", [1]),
    ("meta.split=b", [1, 3]),
    (["year!=2024", "year!=1999"], [0, 3]),
]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_rows_are_selected_and_keep_their_keys(tmp_path, suffix):
    write_table(pd.DataFrame(ROWS), tmp_path / f"a{suffix}")
    for where, rows in WHERE:
        found = read_problems(tmp_path / f"a{suffix}", where=where)
        assert (found.texts, found.ids) == ([f"{n}?" for n in rows], rows), where


def test_the_limit_comes_after():
    assert read_problems(iter(ROWS), where="year=2024", limit=1).texts == ["1?"]
    assert read_problems(read_problems(ROWS), where="part=I", limit=2, shuffle=0).ids == [0, 3]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (["year=2024", "year=2042"], "2023, 2024"),
        ("domain=Logic", "Algebra, Counting, Geometry"),
        ("month=1", "no such column.*Year"),
        ("year>=2024", "COLUMN=VALUE"),
        ("year", "COLUMN=VALUE"),
        (["year=2023", "part=II"], "No row"),
    ],
)
def test_a_selection_of_nothing_is_refused(where, message):
    with pytest.raises(WtvError, match=message):
        read_problems(ROWS, where=where)


def following_the_hints(path):
    where = []
    for _ in range(3):
        try:
            return read_problems(path, where=where)
        except WtvError as refusal:
            where += shlex.split(re.search("--where.*", str(refusal))[0])[1::2]
    raise AssertionError(f"{where} do not help")


DAMAGED = {
    "quote.csv": 'problem,answer\nOne?,1\n"Bad\n,"x",2\nTwo?,2\n',
    "cells.csv": "problem,answer\nOne?,1\nBad, bad?,2\nTwo?,2\nBad, too?,3\n",
    "holes.csv": "problem,answer\nOne?,1\n,2\n,3\nTwo?,2\n",
    "cut.jsonl": '{"problem": "One?"}\n\n{"problem": "\\sqrt"}\n{"problem": "Two?"}\n{"prob',
    "hole.json": '[{"problem": "One?"}, {"problem": null}, {"problem": "Two?"}]',
}


@pytest.mark.parametrize("name", DAMAGED)
def test_the_hint_at_a_damaged_row_reads_the_rest(tmp_path, name):
    (tmp_path / name).write_text(DAMAGED[name])
    assert following_the_hints(tmp_path / name).texts == ["One?", "Two?"]


def test_every_command_that_reads_problems_takes_it():
    options = {name: {o.name for o in each.params} for name, each in main.commands.items()}
    lacking = {name for name, own in options.items() if "column" in own and "where" not in own}
    assert not lacking


def test_dumps_hold_the_selected_problems(llama, out, tmp_path):
    wtv.extract(ROWS, model=llama, out=out, where="year=2024", layers="0")
    np.save(tmp_path / "a.npy", np.eye(2))
    imported = wtv.import_vectors(
        tmp_path / "a.npy", problems=ROWS, out=tmp_path / "a.h5", where="year=2024"
    )
    for path in (out, imported):
        with wtv.open(path) as dump:
            kept = dump.problems[["problem", "problem_key"]]
            assert kept.to_numpy().tolist() == [["1?", 1], ["2?", 2]]


def test_a_graded_selection_lacks_only_its_own_answers(tmp_path):
    plan = {"answer": "1", "model_generation": "1", "planned_problems": 4, "planned_samples": 2}
    rows = [
        row | plan | {"problem_index": index, "sample": sample}
        for index, row in enumerate(ROWS)
        for sample in range(2)
    ]
    stopped, graded = tmp_path / "stopped.jsonl", tmp_path / "graded.jsonl"
    write_table(pd.DataFrame(rows[:5] + rows[6:7]), stopped)
    with stopped.open("a") as file:
        file.write('{"prob\n{"problem": \n')
    where = ["line!=7", "line!=8", "year=2024"]
    counts = wtv.grade(stopped, out=graded, where=where)
    assert (counts["correct"], counts["missing"]) == (3, 1)
    for table in (wtv.accuracy(graded), wtv.accuracy(stopped, where=where)):
        assert table.loc[0, ["n", "missing"]].tolist() == [3, 1]


def test_real_files(shared):
    assert len(following_the_hints(shared / "forms/imo_answerbench_v2.csv")) == 399
    aime = read_problems(shared / "forms/aime_1983_2024.csv", where="year=2022")
    assert len(aime) == 30 and all(key.startswith("2022-") for key in aime.keys)
