"""Models by benchmarks, in `wtv table` and `wtv accuracy`, and what a leak is worth."""

import csv
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fake_api import write_rows
from markdown_it import MarkdownIt
from scipy.stats import binomtest

import wtv

RELEASED = Path(__file__).parents[1] / "released" / "v3"
RIGHT = {("small", "gsm8k"): 10, ("small", "math"): 5, ("big", "gsm8k"): 30, ("big", "math"): 7}


def answers(benchmark, right, count=40, **more):
    return [
        {"id": n, "problem": f"{benchmark}{n}", "correct": n < right, **more} for n in range(count)
    ]


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_rows(path, rows)


def audit(folder, model, benchmark, flagged, verdict="seen"):
    rows = [
        {"id": n, "problem": f"{benchmark}{n}", "model": model, "flagged": n < flagged}
        for n in range(40)
    ]
    save(folder / "scores.jsonl", rows)
    (folder / "audit.json").write_text(json.dumps({"verdict": verdict, "least_share": 0.259}))
    return folder


def overlap(benchmark, kinds):
    kinds = kinds + ["none"] * (40 - len(kinds))
    return pd.DataFrame({"problem": [f"{benchmark}{n}" for n in range(40)], "overlap": kinds})


@pytest.fixture
def four(tmp_path):
    return [
        save(tmp_path / f"{model}-{benchmark}.jsonl", answers(benchmark, right, model=model))
        for (model, benchmark), right in RIGHT.items()
    ]


def cells(table, column):
    return table.set_index(["model", "benchmark"])[column].dropna().to_dict()


@pytest.mark.parametrize(
    ("path", "has_model"),
    [
        ("{0}_{1}.jsonl", False),
        ("{1}/{0}/graded.jsonl", False),
        ("{0}/samples_{1}_2026-01-0{2}T10-00-00.1.jsonl", False),
        ("{1}/run{2}.jsonl", True),
    ],
)
def test_four_files_are_two_by_two(tmp_path, path, has_model):
    files = [
        save(
            tmp_path / path.format(*cell, at),
            answers(cell[1], right, **{"model": cell[0]} if has_model else {}),
        )
        for at, (cell, right) in enumerate(RIGHT.items())
    ]
    for table in (wtv.table(files).table, wtv.accuracy(files)):
        assert cells(table, "correct") == RIGHT
        assert cells(table, "difference") == {("big", "gsm8k"): 0.5, ("big", "math"): 0.05}
        expected = binomtest(30, 40).proportion_ci(method="wilson")
        assert cells(table, "ci_low")["big", "gsm8k"] == pytest.approx(expected.low)


def test_a_part_of_a_benchmark_joins_it_unless_one_model_has_both(tmp_path):
    whole = save(tmp_path / "whole.jsonl", answers("p", 20, model="a"))
    for model, benchmarks in (("b", 1), ("a", 2)):
        part = save(tmp_path / "part.jsonl", answers("p", 5, count=10, model=model))
        assert wtv.table([whole, part]).table["benchmark"].nunique() == benchmarks


def test_checkpoints_keep_their_names_and_the_first_model_stays_first(tmp_path):
    order = [("early", "x", 4), ("late", "y", 12), ("early", "y", 8), ("late", "x", 20)]
    files = [
        save(tmp_path / f"{at}_{on}.jsonl", answers(on, right, model="m", settings={"weights": at}))
        for at, on, right in order
    ]
    found = cells(wtv.table(files).table, "difference")
    assert found == pytest.approx({("m (late)", "x"): 0.4, ("m (late)", "y"): 0.1})


def test_audits_and_overlaps_land_in_their_cells(four, tmp_path):
    results = [
        audit(tmp_path / "one", "org/big", "gsm8k", 20),
        audit(tmp_path / "two", "third", "math", 0, "no evidence") / "audit.json",
        overlap("math", ["verbatim", "other numbers"]),
        *four,
    ]
    found = wtv.table(results, rename=["big=Big", "math=MATH"])
    assert cells(found.table, "verdict") == {
        ("Big", "gsm8k"): "seen",
        ("third", "MATH"): "no evidence",
    }
    assert cells(found.table, "unmarked_accuracy") == pytest.approx(
        {("Big", "gsm8k"): 10 / 20, ("Big", "MATH"): 5 / 38, ("small", "MATH"): 3 / 38}
    )
    shown = set(found.summary().to_numpy().flat)
    assert {"seen, at least 25%", "2 of 40", "75.0 (59.8, 85.8)"} <= shown
    with pytest.raises(wtv.WtvError, match="small, big"):
        wtv.table(four, rename={"bigg": "Big"})
    with pytest.raises(wtv.WtvError, match="both audit"):
        wtv.table([*results, audit(tmp_path / "again", "big", "gsm8k", 3)])


def test_released_folders(tmp_path):
    shutil.copytree(RELEASED / "study", tmp_path / "study")
    (row,) = wtv.table(tmp_path / "study").table.to_dict("records")
    assert (row["model"], row["n"], row["verdict"], row["tested"]) == ("model", 4, "cannot tell", 0)
    shutil.rmtree(tmp_path / "study/audit")
    (partial,) = wtv.table(tmp_path / "study").table.to_dict("records")
    assert partial["tested"] == row["tested"] and "verdict" not in partial
    (tmp_path / "study/places.jsonl").unlink()
    with pytest.raises(wtv.WtvError, match="no finished"):
        wtv.table(tmp_path / "study")
    assert wtv.table(RELEASED / "audit").table["verdict"].tolist() == ["cannot tell"]


def test_where_selects_the_answers(four):
    assert cells(wtv.table(four, where={"id": range(10)}).table, "n") == dict.fromkeys(RIGHT, 10)
    table = wtv.accuracy(four[0], labels=overlap("gsm8k", ["reworded"] * 4), where="overlap=none")
    assert table.loc[0, ["n", "correct"]].tolist() == [36, 6]


def test_a_user_s_text_stays_text(cli, tmp_path):
    name = "=[a](b) | *x_1_* <i> $5% & \\input{x} ~^# --\n`c` www.a.org"
    files = [
        save(tmp_path / f"{at}.jsonl", answers("p", 9, model=model))
        for at, model in enumerate([name, "other"])
    ]
    for suffix in ("tex", "md", "csv"):
        cli("table", *files, "--out", tmp_path / f"t.{suffix}")
    rows = list(csv.DictReader((tmp_path / "t.csv").open(newline="")))
    assert (rows[0]["model"], rows[1]["against"]) == ("'" + name, "'" + name)
    parsed = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    parts = [c for t in parsed.parse((tmp_path / "t.md").read_text()) for c in t.children or ()]
    assert {part.type for part in parts} == {"text"}
    assert name.replace("\n", " ") in [part.content for part in parts]
    expected = (
        r"={[}a{]}(b) \textbar{} {*}x\_1\_{*} \textless{}i\textgreater{} \$5\% \& "
        r"\textbackslash{}input\{x\} \textasciitilde{}\textasciicircum{}\# -{}- {`}c{`} www.a.org &"
    )
    assert expected in (tmp_path / "t.tex").read_text()
    assert ".tex" in cli("table", *files, "--out", tmp_path / "t.docx", fails=True).stderr


def test_a_greek_letter_in_a_name_is_typeset_as_mathematics():
    assert (
        r"zephyr-$\beta$ &" in wtv.table([pd.DataFrame(answers("p", 9, model="zephyr-β"))]).latex()
    )


def test_a_figure_that_open_answers_could_move_is_marked():
    rows = answers("p", 10, model="m")
    for count, is_marked in ((1, False), (10, True)):
        own = rows[:-count] + [row | {"correct": None} for row in rows[-count:]]
        assert ("†" in wtv.table(pd.DataFrame(own)).summary().iloc[0, 2]) == is_marked


def test_every_kind_of_label_gives_the_leak_s_worth(four, tmp_path):
    folder = audit(tmp_path / "audit", "big", "gsm8k", 20)
    mine = pd.DataFrame({"id": range(40), "Leaked": ["yes"] * 20 + ["no"] * 20})
    marked, clean = (binomtest(k, 20).proportion_ci(method="wilson") for k in (20, 10))
    newcombe = [
        0.5 - np.hypot(1 - marked.low, clean.high - 0.5),
        0.5 + np.hypot(marked.high - 1, 0.5 - clean.low),
    ]
    for options in (
        {"labels": folder},
        {"labels": folder / "scores.jsonl"},
        {"labels": overlap("gsm8k", ["verbatim", "reworded"] * 10)},
        {"labels": mine},
        {"labels": mine[:20]},
        {"labels": mine.set_axis(["id", "in SFT"], axis=1), "leak": "in_sft"},
    ):
        found = wtv.accuracy(four[2], **options)
        names = ["unmarked_accuracy", "leak_worth", "leak_worth_low", "leak_worth_high"]
        assert found.loc[0, names].tolist() == pytest.approx([0.5, 0.25, *np.divide(newcombe, 2)])
        assert all(figure in found.findings[0] for figure in ("75.0%", "50.0%", "25.0 points"))
        assert "may simply be easier" in found.findings[1]
    for leak in ("id", "absent"):
        with pytest.raises(wtv.WtvError, match=f"--leak {leak}"):
            wtv.accuracy(four[2], leak=leak)


def test_each_model_and_benchmark_takes_its_own_audit(four, tmp_path):
    flagged = {("small", "gsm8k"): 4, ("big", "gsm8k"): 20, ("big", "math"): 2}
    labels = [audit(tmp_path / "".join(cell), *cell, count) for cell, count in flagged.items()]
    found = wtv.accuracy(four, labels=labels, by="overall")
    assert cells(found, "marked") == flagged | {("small", "math"): 2}


def test_difficulty_says_whether_marked_problems_are_easier():
    for levels, easier in (((1, 4), True), ((4, 1), False)):
        rows = [
            row | {"seen": row["id"] < 10, "level": levels[row["id"] >= 10]}
            for row in answers("p", 12)
        ]
        finding = wtv.accuracy(rows).findings[1]
        assert ("may simply be easier" in finding) == easier and f"is {levels[0]}.0," in finding


def test_the_interval_of_a_worthless_leak_holds_zero():
    from wtv.analysis.accuracy.leak import leak_worth

    draw, misses = np.random.default_rng(0), 0
    rows = [{"flagged": n < 30} for n in range(150)]
    for _ in range(300):
        record, _ = leak_worth("m", rows, draw.integers(0, 2, 150), np.arange(150), None)
        misses += not record["leak_worth_low"] <= 0 <= record["leak_worth_high"]
    assert 5 <= misses <= 25


@pytest.mark.slow
def test_accuracy_is_a_data_frame_with_findings_and_a_figure(four):
    found = pickle.loads(pickle.dumps(wtv.accuracy(four)))
    assert isinstance(found, pd.DataFrame) and type(found[:1]) is pd.DataFrame
    assert "50.0 points" in found.findings[0]
    titles = [axes.get_title("left") for axes in found.figure().subfigs[0].axes]
    assert titles == ["gsm8k: overall", "math: overall"]
