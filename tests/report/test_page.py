"""The report as a file. test_browser.py opens it."""

import re
import unicodedata
import warnings

import numpy as np
import pandas as pd
import pytest
from matplotlib import font_manager
from pages import data, titles
from planted import planted, records, save, write_jsonl

import wtv
from wtv.report import budget
from wtv.report.build import write_report
from wtv.report.page import Section
from wtv.report.tables import table_html


def column(page, name):
    (found,) = (each for each in page["columns"] if each["name"] == name)
    return [[found["classes"][code]["name"] for code in codes] for codes in found["codes"]]


@pytest.mark.slow
def test_the_coordinates_are_those_of_wtv_map_turned_to_match_the_first_layer(cli, tmp_path):
    rows, states = planted(45)
    dump = save(tmp_path / "d.h5", [row | {"x": n} for n, row in enumerate(rows)], states)
    command = ["report", dump, "--out", tmp_path / "r.html", "--coordinates", tmp_path / "c.csv"]
    cli(*command, "--show", "x")
    saved = pd.read_csv(tmp_path / "c.csv")
    assert list(saved["x_label"]) == 3 * list(range(45))
    for layer, own in saved.groupby("layer"):
        printed = pd.DataFrame(records(cli, "map", dump, "--layer", layer))
        assert list(own["id"]) == list(printed["id"])
        ours, theirs = (table[["x", "y"]].to_numpy() for table in (own, printed))
        turn = np.linalg.lstsq(theirs, ours)[0].round()
        np.testing.assert_allclose(ours, theirs @ turn, atol=1e-3)
        assert (turn @ turn.T == np.eye(2)).all() and (layer != 1 or turn.trace() == 2)
    expected = {"Clusters", "Probe: domain", "Probe: difficulty", "Provenance"}
    assert expected <= set(titles(tmp_path / "r.html"))
    assert "--overwrite" in cli(*command, fails=True).stderr


@pytest.mark.parametrize("count", [1, 2, 6])
@pytest.mark.slow
def test_a_few_problems_give_a_page_that_says_what_it_could_not_measure(cli, tmp_path, count):
    cli("report", save(tmp_path / "d.h5", *planted(count)), "--out", tmp_path / "r.html")
    assert "A probe needs two classes of domain" in (tmp_path / "r.html").read_text()
    assert (data(tmp_path / "r.html") is None) == (count == 1)


@pytest.mark.slow
def test_a_caller_adds_sections_and_labels_of_its_own(tmp_path):
    rows, states = planted(8)
    mine = Section("<b>Mine", "Read & see.", pd.DataFrame({"<i>": ["<u>"]}), findings=["<i>So."])
    with wtv.open(save(tmp_path / "d.h5", rows, {"0": states["0"]})) as dump:
        write_report(
            dump,
            tmp_path / "r.html",
            labels=pd.DataFrame({"id": ["p3"], "outcome": ["brittle"]}),
            colour="outcome",
            before=[mine],
            after=[Section("Late", "")],
        )
    found, html = titles(tmp_path / "r.html"), (tmp_path / "r.html").read_text()
    assert found[:2] == ["&lt;b&gt;Mine", "Map"] and found[-2:] == ["Late", "Provenance"]
    assert not re.search("<[iu]>|<b>Mine", html)
    assert "&lt;i&gt;So." in html.split("</header>")[0]
    assert column(data(tmp_path / "r.html"), "outcome")[2:4] == [[], ["brittle"]]


@pytest.mark.slow
def test_long_solutions_are_cut_in_the_middle_and_problems_never(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "TEXT_BUDGET", 3000)
    rows = [{"problem": f"{n} " + "p" * 5000, "solution": f"{'s' * 5000} is {n}"} for n in range(3)]
    cli("report", save(tmp_path / "d.h5", rows, {"0": np.eye(3)}), "--out", tmp_path / "r.html")
    page = data(tmp_path / "r.html")
    assert page["problems"] == [row["problem"] for row in rows]
    assert all(len(cell) < 1100 and " is " in cell for cell in page["texts"][0]["cells"])


@pytest.mark.slow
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
    first = [name for (name,) in column(page, page["colour"])[:5]]
    assert first == ["correct", "mixed", "wrong", "undecided", "wrong"]
    assert {"Accuracy", "Probe: correct"} <= set(titles(tmp_path / "r.html"))
    assert "does not say who answered" in (tmp_path / "r.html").read_text()


@pytest.mark.slow
def test_a_report_never_takes_the_place_of_its_dump(cli, tmp_path):
    dump = save(tmp_path / "d.h5", *planted(6))
    assert "write over" in cli("report", dump, "--out", dump, "--overwrite", fails=True).stderr
    assert ".html" in cli("report", dump, "--out", tmp_path / "r.h5", fails=True).stderr


@pytest.mark.slow
def test_a_columns_numbers_share_their_decimals():
    table = pd.DataFrame({"a": [0.5, -0.0001, None], "b": [1234.5, 2, 3], "c": [1e-5, 2e-4, 0]})
    cells = re.findall('<td class="number".*?>(.*?)</td>', table_html(table, False, ()))
    assert cells == ["0.500", "1,234", "1e-05", "0.000", "2", "0.0002", "–", "3", "0"]


@pytest.mark.slow
def test_answers_to_problems_outside_the_dump_are_not_called_missing(cli, tmp_path):
    rows, states = planted(30)
    run = {"model": "planted", "model_generation": "4", "correct": True, "sample": 0}
    plan = {"planned_problems": 30, "planned_samples": 1}
    graded = [row | run | plan | {"problem_index": n} for n, row in enumerate(rows)]
    dump = save(tmp_path / "d.h5", rows[:9], {"0": states["0"][:9]})
    labels = write_jsonl(tmp_path / "g.jsonl", graded)
    cli("report", dump, "--labels", labels, "--out", tmp_path / "r.html")
    findings = re.findall('class="finding">(.*?)</(?:p|ul)>', (tmp_path / "r.html").read_text())
    assert any("9 of 9" in each for each in findings)
    assert not any("missing" in each for each in findings)


@pytest.mark.slow
def test_a_link_opens_the_sample_that_was_chosen(browser, tmp_path):
    rows, states = planted(8)
    samples = [rows[n // 2] | {"sample": n % 2, "model_generation": f"Try{n}"} for n in range(8)]
    dump = save(tmp_path / "d.h5", samples, {"0": states["0"]}, pool="response_mean")
    write_report(dump, tmp_path / "r.html")
    browser.open(tmp_path / "r.html", "#search=try5")
    browser.click("#results button")
    browser.open(tmp_path / "r.html", "#" + browser.driver.current_url.split("#")[1])
    assert "Try5" in browser.text("#detail")


@pytest.mark.slow
def test_problems_without_an_answer_are_counted_on_the_first_screen(cli, tmp_path):
    rows, states = planted(9)
    labels = write_jsonl(tmp_path / "g.jsonl", [row | {"correct": True} for row in rows[:4]])
    dump = save(tmp_path / "d.h5", rows, {"0": states["0"]})
    cli("report", dump, "--labels", labels, "--out", tmp_path / "r.html")
    first_screen = (tmp_path / "r.html").read_text(encoding="utf-8").split("</header>")[0]
    assert "no graded answer for 5 of the 9 problems" in first_screen


@pytest.fixture
def private(tmp_path):
    """A dump whose input has e-mail addresses, and a graded file that carries more along."""
    rows, states = planted(9)
    rows = [row | {"answer": "7", "contact": f"{row['id']}@example.org"} for row in rows]
    answers = {"model": "planted", "model_generation": "So 7.", "correct": True}
    others = {"contact": "other@example.org", "reviewer": "reviewer@example.org"}
    graded = write_jsonl(tmp_path / "g.jsonl", [row | answers | others for row in rows])
    notes = [{"id": row["id"], "annotator_email": "someone@example.org"} for row in rows]
    tricks = write_jsonl(tmp_path / "t.jsonl", [note | {"trick": "telescoping"} for note in notes])
    dump = save(tmp_path / "d.h5", rows, {"0": states["0"]})
    outputs = ["--out", tmp_path / "r.html", "--coordinates", tmp_path / "c.csv"]
    return ["report", dump, "--labels", graded, "--labels", tricks, *outputs]


@pytest.mark.slow
def test_only_columns_with_a_role_or_asked_for_are_published(cli, private, tmp_path):
    told = cli(*private, "--show", "trick").stderr
    for name in ("r.html", "c.csv"):
        assert "@example.org" not in (tmp_path / name).read_text(encoding="utf-8")
    assert "contact" in told and "annotator_email" in told and "--show" in told
    published = {column["name"] for column in data(tmp_path / "r.html")["columns"]}
    assert {"answer", "domain", "difficulty", "verdict", "model_generation", "trick"} <= published
    assert "not by the model" not in (tmp_path / "r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "option", [("--show", "Contact"), ("--show", "all"), ("--colour", "contact")]
)
@pytest.mark.slow
def test_a_column_is_published_on_request(cli, private, tmp_path, option):
    cli(*private, *option)
    assert "p3@example.org" in set(pd.read_csv(tmp_path / "c.csv")["contact"])
    html = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "p3@example.org" in html
    assert ("reviewer@example.org" in html) == ("all" in option)


@pytest.mark.slow
def test_another_models_answers_are_named_as_such(cli, tmp_path):
    rows, states = planted(9)
    graded = [row | {"model": "org/other", "correct": True} for row in rows]
    dump = save(tmp_path / "d.h5", rows, {"0": states["0"]})
    labels = write_jsonl(tmp_path / "g.jsonl", graded)
    cli("report", dump, "--labels", labels, "--out", tmp_path / "r.html")
    first_screen = (tmp_path / "r.html").read_text(encoding="utf-8").split("</header>")[0]
    assert "by org/other, not by the model whose states are shown" in first_screen


@pytest.mark.slow
def test_a_first_layer_outside_the_layers_is_refused(cli, tmp_path):
    dump = save(tmp_path / "d.h5", *planted(9))
    options = ["--layers", "0,1", "--layer", "2", "--out", tmp_path / "r.html"]
    assert "--layer 2 is not among --layers" in cli("report", dump, *options, fails=True).stderr
    assert not (tmp_path / "r.html").exists()


@pytest.fixture
def cjk_dump(tmp_path):
    rows, states = planted(30)
    for n, row in enumerate(rows):
        row["domain"] = ("代数", "きかがく", "정수론")[n % 3]
    return save(tmp_path / "d.h5", rows, states)


@pytest.mark.slow
def test_cjk_labels_are_drawn_in_a_font_that_has_them(cli, cjk_dump, tmp_path):
    if not any("CJK" in path for path in font_manager.findSystemFonts()):
        pytest.skip("no CJK font is installed")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph .* missing")
        cli("map", cjk_dump, "--plot", tmp_path / "m.svg")
        cli("cluster", cjk_dump, "-k", 3, "--plot", tmp_path / "c.pdf")
    svg = (tmp_path / "m.svg").read_text(encoding="utf-8")
    assert "代数" in svg and "LastResort" not in svg


@pytest.mark.slow
def test_a_table_with_cjk_labels_is_aligned(cli, cjk_dump):
    clusters = cli("cluster", cjk_dump, "-k", 3).stdout.split("\n\n")[0].splitlines()
    assert any("代数" in line for line in clusters)

    def width(line):
        return sum(2 if unicodedata.east_asian_width(each) == "W" else 1 for each in line)

    assert len({width(line) for line in clusters}) == 1
