"""The cases of the report that need no browser."""

import unicodedata
import warnings

import pandas as pd
import pytest
from matplotlib import font_manager
from pages import data
from planted import planted, save, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture
def private(tmp_path):
    """A dump whose input has e-mail addresses, and a graded file that carries more along."""
    rows, states = planted(9)
    rows = [row | {"answer": "7", "contact": f"{row['id']}@example.org"} for row in rows]
    answers = {"model": "planted", "model_generation": "So 7.", "correct": True}
    others = {"contact": "other@example.org", "reviewer": "reviewer@example.org"}
    graded = write_jsonl(tmp_path / "g.jsonl", [row | answers | others for row in rows])
    tricks = write_jsonl(tmp_path / "t.jsonl", [{"id": "p1", "trick": "telescoping"}])
    dump = save(tmp_path / "d.h5", rows, {"0": states["0"]})
    outputs = ["--out", tmp_path / "r.html", "--coordinates", tmp_path / "c.csv"]
    return ["report", dump, "--labels", graded, "--labels", tricks, *outputs]


def test_only_columns_with_a_role_or_asked_for_are_published(cli, private, tmp_path):
    told = cli(*private).stderr
    for name in ("r.html", "c.csv"):
        assert "@example.org" not in (tmp_path / name).read_text(encoding="utf-8")
    assert "contact" in told and "--show" in told
    published = {column["name"] for column in data(tmp_path / "r.html")["columns"]}
    assert {"answer", "domain", "difficulty", "verdict", "model_generation", "trick"} <= published
    assert "not by the model" not in (tmp_path / "r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "option", [("--show", "Contact"), ("--show", "all"), ("--colour", "contact")]
)
def test_a_column_is_published_on_request(cli, private, tmp_path, option):
    cli(*private, *option)
    assert "p3@example.org" in set(pd.read_csv(tmp_path / "c.csv")["contact"])
    html = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "p3@example.org" in html
    assert ("reviewer@example.org" in html) == ("all" in option)


def test_another_models_answers_are_named_as_such(cli, tmp_path):
    rows, states = planted(9)
    graded = [row | {"model": "org/other", "correct": True} for row in rows]
    dump = save(tmp_path / "d.h5", rows, {"0": states["0"]})
    labels = write_jsonl(tmp_path / "g.jsonl", graded)
    cli("report", dump, "--labels", labels, "--out", tmp_path / "r.html")
    first_screen = (tmp_path / "r.html").read_text(encoding="utf-8").split("</header>")[0]
    assert "by org/other, not by the model whose states are shown" in first_screen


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


def test_cjk_labels_are_drawn_in_a_font_that_has_them(cli, cjk_dump, tmp_path):
    if not any("CJK" in path for path in font_manager.findSystemFonts()):
        pytest.skip("no CJK font is installed")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph .* missing")
        cli("map", cjk_dump, "--plot", tmp_path / "m.svg")
        cli("cluster", cjk_dump, "-k", 3, "--plot", tmp_path / "c.pdf")
    svg = (tmp_path / "m.svg").read_text(encoding="utf-8")
    assert "代数" in svg and "LastResort" not in svg


def test_a_table_with_cjk_labels_is_aligned(cli, cjk_dump):
    clusters = cli("cluster", cjk_dump, "-k", 3).stdout.split("\n\n")[0].splitlines()
    assert any("代数" in line for line in clusters)

    def width(line):
        return sum(2 if unicodedata.east_asian_width(each) == "W" else 1 for each in line)

    assert len({width(line) for line in clusters}) == 1
