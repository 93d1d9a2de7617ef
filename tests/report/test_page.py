"""The report as a file. test_browser.py opens it."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from planted import planted, records, save, write_jsonl

from wtv.report import explorer
from wtv.report.build import write_report
from wtv.report.page import Section


def titles(path):
    return re.findall("<h2>(.*?)</h2>", path.read_text())


def data(path):
    return json.loads(re.search('type="application/json">(.*?)</script>', path.read_text())[1])


def test_the_coordinates_are_those_of_wtv_map(cli, tmp_path):
    dump = save(tmp_path / "d.h5", *planted(45))
    command = ["report", dump, "--out", tmp_path / "r.html", "--coordinates", tmp_path / "c.csv"]
    cli(*command)
    saved = pd.read_csv(tmp_path / "c.csv")
    printed = pd.DataFrame(records(cli, "map", dump, "--layer", 2))
    assert len(saved) == 3 * 45 and list(saved["id"][90:]) == list(printed["id"])
    np.testing.assert_allclose(saved[["x", "y"]][90:], printed[["x", "y"]])
    assert {"Clusters", "Probe: domain", "Probe: difficulty", "Provenance"} <= set(
        titles(tmp_path / "r.html")
    )
    assert "--overwrite" in cli(*command, fails=True).stderr


@pytest.mark.parametrize("count", [1, 2, 6])
def test_a_few_problems_give_a_page_that_says_what_it_could_not_measure(cli, tmp_path, count):
    cli("report", save(tmp_path / "d.h5", *planted(count)), "--out", tmp_path / "r.html")
    assert "A probe needs two classes of domain" in (tmp_path / "r.html").read_text()
    assert (data(tmp_path / "r.html") is None) == (count == 1)


def test_a_caller_adds_sections_and_labels_of_its_own(tmp_path):
    rows, states = planted(8)
    mine = Section("<b>Mine</b>", "Read & see.", pd.DataFrame({"<i>": ["<u>"]}))
    write_report(
        save(tmp_path / "d.h5", rows, {"0": states["0"]}),
        tmp_path / "r.html",
        labels=[pd.DataFrame({"id": ["p3"], "outcome": ["brittle"]})],
        colour="outcome",
        before=[mine],
        after=[Section("Late", "")],
    )
    found, page = titles(tmp_path / "r.html"), data(tmp_path / "r.html")
    assert found[:2] == ["&lt;b&gt;Mine&lt;/b&gt;", "Map"] and found[-2:] == ["Late", "Provenance"]
    assert not re.search("<[biu]>", (tmp_path / "r.html").read_text())
    (outcome,) = (column for column in page["columns"] if column["name"] == page["colour"])
    assert outcome["classes"] == ["brittle"] and outcome["codes"][2:4] == [[], [0]]


def test_long_solutions_are_cut_in_the_middle_and_problems_never(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(explorer, "TEXT_BUDGET", 3000)
    rows = [{"problem": f"{n} " + "p" * 5000, "solution": f"{'s' * 5000} is {n}"} for n in range(3)]
    cli("report", save(tmp_path / "d.h5", rows, {"0": np.eye(3)}), "--out", tmp_path / "r.html")
    page = data(tmp_path / "r.html")
    assert page["problems"] == [row["problem"] for row in rows]
    assert all(len(cell) < 1100 and " is " in cell for cell in page["texts"][0]["cells"])


def test_a_graded_file_adds_accuracy_and_colours_by_correctness(cli, tmp_path):
    rows, states = planted(30)
    verdicts = [(True, True), (True, False), (False, None), (None, None), (False, False)] * 6
    graded = [
        row | {"model_generation": "It is 4.", "correct": verdict}
        for row, samples in zip(rows, verdicts, strict=True)
        for verdict in samples
    ]
    labels = write_jsonl(tmp_path / "g.jsonl", [*graded, {"problem": "Other", "correct": True}])
    dump = save(tmp_path / "d.h5", rows, {"0": states["0"]}, pool="response_mean")
    cli("report", dump, "--labels", labels, "--out", tmp_path / "r.html")
    page = data(tmp_path / "r.html")
    (shown,) = (column for column in page["columns"] if column["name"] == page["colour"])
    first = [shown["classes"][code] for (code,) in shown["codes"][:5]]
    assert first == ["correct", "mixed", "wrong", "undecided", "wrong"]
    assert {"Accuracy", "Probe: correct"} <= set(titles(tmp_path / "r.html"))
    assert "18 of 60 answers correct, 18 undecided" in (tmp_path / "r.html").read_text()


def test_a_report_never_takes_the_place_of_its_dump(cli, tmp_path):
    dump = save(tmp_path / "d.h5", *planted(6))
    assert ".html" in cli("report", dump, "--out", dump, "--overwrite", fails=True).stderr
