"""The report in headless Chromium, offline."""

import os
import shutil

import pandas as pd
import pytest
from planted import planted, save

HOSTILE = '</script><img src=x onerror="window.ran=1"><!--'
TEXTS = [
    rf"{HOSTILE} Find $\frac{{1}}{{x^2}}$ and $\href{{javascript:window.ran=1}}{{y}}$.",
    "Pens cost $5 and books cost $10. Ink is \\$2. What is $3+4$?",
    r"Broken $\frac{1$ but \[ \sqrt{2} \] is fine.",
]


@pytest.fixture(scope="module")
def browser():
    path = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def report(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    rows, states = planted(60)
    for row, text in zip(rows, TEXTS, strict=False):
        row["problem"] = text
    rows[1]["id"] = "=1+1"
    for n, row in enumerate(rows):
        row[HOSTILE] = HOSTILE if n % 2 else "plain"
    states["1"][0] = states["1"][3::3].mean(axis=0)  # so that a table of typical problems has it
    states["2"][0, 0] = 100  # far right on this layer's map
    dump = save(folder / "d.h5", rows, states)
    outputs = ["--out", folder / "r.html", "--coordinates", folder / "c.csv"]
    cli("report", dump, *outputs, "--title", HOSTILE, "--target", HOSTILE)
    return folder / "r.html"


@pytest.fixture
def page(browser, report):
    """An open report. Any console error, script error or request fails the test."""
    faults = []
    with browser.new_context(offline=True, viewport={"width": 1280, "height": 1000}) as context:
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", faults.append)
        page.goto(report.as_uri())
        page.on("request", lambda request: faults.append(request.url))
        yield page
        assert page.evaluate("window.ran") is None
    assert not faults


def picture(page):
    return page.evaluate("document.getElementById('map').toDataURL()")


def test_the_slider_and_the_colours_redraw_the_map(page):
    first = picture(page)
    assert page.inner_text("#layer-name") == "1" and "Algebra (20)" in page.inner_text("#legend")
    page.press("#layer", "ArrowLeft")
    assert page.inner_text("#caption").startswith("Layer 0") and picture(page) != first
    page.press("#layer", "ArrowRight")
    assert picture(page) == first
    page.select_option("#colour", label="difficulty")
    assert page.inner_text("#legend").split() == ["1", "5"] and picture(page) != first
    page.select_option("#colour", label=HOSTILE)
    assert f"{HOSTILE} (30)" in page.inner_text("#legend")


def test_search_and_the_legend_narrow_the_map(page):
    first = picture(page)
    page.fill("#search", "BOOKS pens")
    assert page.inner_text("#found") == "1 of 60 problems" and picture(page) != first
    page.click("#results button")
    assert "cost $5 and books cost $10. Ink is $2." in page.inner_text("#detail > .math")
    assert page.locator("#detail > .math annotation").all_text_contents() == ["3+4"]
    page.fill("#search", "broken")
    page.click("#results button")
    assert r"$\frac{1$" in page.inner_text("#detail > .math")
    assert page.locator("#detail .katex-display").count() == 1
    page.fill("#search", "")
    page.click("#legend button:has-text('Geometry')")
    assert page.inner_text("#found") == "20 of 60 problems"


def test_a_click_shows_the_problem_typeset_and_its_markup_as_text(page):
    page.press("#layer", "End")
    x, y = page.evaluate("state.places[0]")
    assert not 20 < x < page.locator("#map").bounding_box()["width"] - 20
    page.click("#map", position={"x": x, "y": y})
    assert page.inner_text("#detail h3") == "Problem p0"
    assert page.inner_text("#detail > .math").startswith(HOSTILE)
    assert page.locator("#detail .katex .mfrac").count() == 1
    assert page.evaluate("document.fonts.load('1em KaTeX_Main').then(fonts => fonts.length)") == 1
    assert page.inner_text("h1") == HOSTILE
    assert page.locator("td.math", has_text=HOSTILE).count() == 1
    assert page.locator("img:not([src^='data:']), main a[href]").count() == 0
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")


def test_the_page_saves_the_same_coordinates_as_the_command(page, report):
    with page.expect_download() as download:
        page.click("#save")
    ours, theirs = pd.read_csv(download.value.path()), pd.read_csv(report.with_name("c.csv"))
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-5)
    assert ours["id"][1] == "'=1+1"
