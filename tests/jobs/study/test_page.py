"""A study's problem, opened in a browser."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from planted import planted, save

import wtv
from wtv.report.dossiers import Curves, Dossier, Reply, Version
from wtv.report.page import Section

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="window.ran=1">'


def dossier(key):
    right = Reply(r"So it is $\boxed{4}$.", "right", "4", reasoning="Two and two.")
    lines = {"original": [-1.0, -0.5, -0.1], MARKUP: [-8.0, np.nan, -2.0]}
    return Dossier(
        key,
        [
            Version("original", f"Add $2+2$ in {key}.", "4", [right]),
            Version("numbers", "Add $2+3$.", "5", [Reply(MARKUP, "wrong", "4")]),
        ],
        [Curves("Forced answer", "Higher is surer.", "kept", "logp", ["0%", "50%", "100%"], lines)],
        {"place": "recalled", "exposure": np.float32(0.25), "unknown": np.nan},
    )


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    rows, states = planted(60)
    table = pd.DataFrame(rows)[["id", "problem"]]
    section = Section("Each problem", "", table, dossiers=[dossier(key) for key in table["id"]])
    dump = save(folder / "d.h5", rows, {"0": states["0"]})
    wtv.write_report(dump, folder / "r.html", title=MARKUP, targets="domain", before=[section])
    return folder / "r.html"


def test_a_problem_opens_from_the_table_with_variants_answers_and_curves(browser, study):
    browser.open(study)
    assert browser.text("h1") == MARKUP
    assert len(browser.all("#s0 tbody tr:not([hidden])")) == 20
    browser.click("#s0 button", "Show more")
    assert len(browser.all("#s0 tbody tr:not([hidden])")) == 60
    browser.type("#s0 input", "p57")
    assert len(browser.all("#s0 tbody tr:not([hidden])")) == 1
    browser.click("#s0 td button", "p57")
    assert browser.texts("#dossier h3") == ["original", "Forced answer", "numbers"]
    assert browser.texts("#dossier-body > .facts dd") == ["recalled", "0.25"]
    assert browser.texts("#dossier summary") == ["right 4", "wrong 4"]
    browser.click("#dossier summary", "wrong")
    browser.until(lambda: browser.texts("#dossier .reply") == [MARKUP])
    svg = ElementTree.fromstring(browser.download("#dossier button", "Save SVG"))
    words = "".join(svg.itertext())
    assert all(part in words for part in ("100%", "logp", MARKUP, "p57. Higher is surer."))
    lines = [path.get("d") for path in svg.iter("{http://www.w3.org/2000/svg}path")]
    assert [line.count("M") for line in lines] == [1, 2]  # a missing value leaves a gap


def test_a_problem_opens_from_the_map_or_a_link_and_back_closes_it(browser, study):
    browser.open(study, "#problem=p3")
    browser.click("#detail button")
    assert "in p3." in browser.text("#dossier")
    browser.driver.back()
    browser.until(lambda: not browser.find("#dossier").is_displayed())
    assert browser.text("#detail h3") == "Problem p3"
    browser.open(study, "#open=p9")
    assert browser.text("#dossier-title") == "Problem p9"
    browser.click("#dossier-close")
    browser.until(lambda: "open=" not in browser.driver.current_url)
