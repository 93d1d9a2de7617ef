"""A list of problems: its filter, its saved table, and each problem's marked texts."""

import io
import re

import pandas as pd
import pytest

from wtv.figures.narrow import PHONE_WIDTH, narrowed
from wtv.figures.style import new_figure
from wtv.report.changes import changes
from wtv.report.dossiers import Dossier, Passage, dossier_data
from wtv.report.page import Section, write_page
from wtv.report.tables import table_html

TEXT = r"😀 Ann has 12 pens and $\frac{34}{x^2} + 56$, so $\sqrt{7}$."
TABLE = pd.DataFrame(
    {
        "id": [f"p{n}" for n in range(30)],
        "flagged": [n % 10 == 0 for n in range(30)],
        "q_value": [1 / (n + 3) for n in range(30)],
        "problem": [f'Is "{n}",\nflagged? ' + "long " * 100 + f"end{n}" for n in range(30)],
    }
)


def span(part):
    return TEXT.index(part), TEXT.index(part) + len(part)


def test_marks_are_merged_and_counted_as_javascript_counts():
    passage = Passage("text", "😀 abcdef", marks=[(6, 7), (2, 4), (3, 5), (8, 8)])
    (dossier,) = dossier_data([Dossier("p", [passage])])["dossiers"]
    assert dossier["passages"][0]["marks"] == [[3, 6], [7, 8]]


def test_a_change_of_white_space_is_marked_and_named():
    assert changes("😀 One. Two.", "😀 One.\nTwo.") == ([(6, 7)], "1 space → 1 line break")
    assert changes("Tom has 3.", "Ben has 3. Hi.") == ([(0, 3), (10, 14)], "Tom → Ben")


def test_a_problem_and_its_match_are_marked_where_they_differ():
    pairs = pd.DataFrame({"problem": ["Tom has 3.", "Alone."], "match": ["Tom has 45.", None]})
    marks = re.findall('data-marks="(.*?)"', table_html(pairs, False, ()))
    assert marks == ["[[8, 9]]", "[[8, 10]]", "[]", "[]"]


def test_a_narrowed_figure_has_its_panels_below_each_other():
    figure, _ = new_figure(2, 2)
    narrow = narrowed(figure)
    assert [axes.get_subplotspec().get_geometry() for axes in narrow.axes] == [
        (4, 1, row, row) for row in range(4)
    ]
    assert narrow.get_figwidth() == PHONE_WIDTH < figure.get_figwidth()


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    path = tmp_path_factory.mktemp("listed") / "page.html"
    passages = [Passage("question", TEXT, [span("12 pens"), span("34"), span(r"$\sqrt{7}$")])]
    section = Section("Which?", "", TABLE, dossiers=[Dossier("p10", passages)])
    write_page(path, "Model A on B", [section])
    return path


@pytest.mark.slow
def test_a_filter_finds_flags_survives_a_reload_and_saves_whole_values(browser, listed):
    browser.open(listed)
    browser.type("input", "flagged")
    browser.open(listed, "#" + browser.driver.current_url.split("#")[1])
    saved = pd.read_csv(io.BytesIO(browser.download("button", "Save CSV")))
    pd.testing.assert_frame_equal(saved, TABLE[TABLE["flagged"]].reset_index(drop=True))
    assert browser.saved == "model-a-on-b_which-flagged.csv"
    browser.open(listed, "#filter0=not+flagged+end1")
    shown = browser.texts("tbody tr:not([hidden]) td:first-child")
    assert shown == ["p1", *(f"p{n}" for n in range(11, 20))]


@pytest.mark.slow
def test_a_row_opens_with_its_marks_also_inside_a_formula(browser, listed):
    browser.open(listed, "#filter0=p10")
    browser.click("tbody tr:not([hidden]) .flag")
    assert browser.texts("#dossier .katex-html .marked") == ["3", "4"]
    assert browser.texts("#dossier mark")[0] == "12 pens"
    assert browser.texts("#dossier mark annotation") == [r"\sqrt{7}"]
