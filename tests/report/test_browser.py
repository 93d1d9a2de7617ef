"""The report as a new user meets it, in Chromium and in Firefox."""

import base64
import io
import re
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from browsers import DESKTOP, PHONE
from PIL import Image
from planted import planted, records, save, write_jsonl
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.action_builder import ActionBuilder

pytestmark = pytest.mark.slow

COUNT = 450
SVG = "{http://www.w3.org/2000/svg}"
MARKUP = '</script><img src=x onerror="window.ran=1"><!--'
TEXTS = [
    rf"{MARKUP} Find $\frac{{1}}{{x^2}}$ and $\href{{javascript:window.ran=1}}{{y}}$.",
    "Pens cost $5 and books cost $10. Ink is \\$2. What is $3+4$?",
    r"Broken $\frac{1$ but \[ \sqrt{2} \] is fine.",
    r"If $ab cd = 1$ and so $x$ is odd, \textbf{(A) $y$}, $5% of z$, $1 \mbox{ if } n$ and "
    r"\begin{eqnarray*} a &=& b \\ c &=& d \end{eqnarray*}",
    "A long one. " + "first\n" * 200,
    "A long one. " + "second\n" * 200,
    "A [i]box $x$[/i] has a[i] and [list=1]\n[*] [b]one[/b]\n[/list] of $[ABC]$.\n\n[i]",
]
ANSWERS = ["2^10", "Yes, when n = 2^k", r"\frac{1}{2}", "3.20"]


@pytest.fixture(scope="module")
def report(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    rows, states = planted(COUNT)
    for n, row in enumerate(rows):
        row["problem"] = TEXTS[n] if n < len(TEXTS) else f"Find {row['problem']}"
        row["answer"] = ANSWERS[n] if n < len(ANSWERS) else str(n)
        row[MARKUP] = MARKUP if n % 2 else "代数"
        row["tags"] = [["even"], ["even", "odd"], ["odd"]][n % 3]
    rows[1]["id"] = "=1+1"
    states["2"][0, 0] = 100  # far out on this layer's map
    states["3"] = -states["2"]
    dump = save(folder / "d.h5", rows, states, attrs={"input_name": "olympiad.jsonl"})
    verdicts = [{"model": "org/other", "correct": n % 3 == 0} for n in range(COUNT)]
    graded = write_jsonl(folder / "g.jsonl", [a | b for a, b in zip(rows, verdicts, strict=True)])
    options = ["--labels", graded, "--colour", "domain", "--show", MARKUP, "--layer", 1, "-k", 15]
    options += ["--show", "tags"]
    cli("report", dump, "--out", folder / "r.html", "--coordinates", folder / "c.csv", *options)
    return folder / "r.html"


@pytest.fixture
def page(browser, report):
    browser.open(report)
    return browser


def picture(page):
    """The map's pixels, (height, width, 3)."""
    address = page.run("return document.getElementById('map').toDataURL()")
    return np.array(Image.open(io.BytesIO(base64.b64decode(address.split(",")[1]))))[..., :3]


def hex_colours(pixels):
    packed = np.unique(pixels.astype(int) @ [1 << 16, 1 << 8, 1])
    return {f"#{colour:06X}" for colour in packed}


def legend_colours(page):
    script = """return [...document.querySelectorAll('#legend button')].map(
        entry => [entry.title, entry.querySelector('i').style.backgroundColor])"""
    parts = {name: map(int, re.findall(r"\d+", rgb)) for name, rgb in page.run(script)}
    return {name: "#{:02X}{:02X}{:02X}".format(*rgb) for name, rgb in parts.items()}


def box(page, selector):
    return page.run("return arguments[0].getBoundingClientRect().toJSON()", page.find(selector))


def on_screen(page, x, y):
    """Where the coordinates (x, y) lie in the window, as the axes' own ticks tell."""
    script = """return [...document.querySelectorAll('#axes line + text')].map(label => [
        label.getAttribute('text-anchor'), label.textContent,
        label.previousSibling.x1.baseVal.value, label.previousSibling.y1.baseVal.value])"""
    ticks = pd.DataFrame(page.run(script), columns=["anchor", "value", "left", "top"])
    ticks["value"] = ticks["value"].str.replace("−", "-").astype(float)
    across, down = ticks[ticks["anchor"] == "middle"], ticks[ticks["anchor"] == "end"]
    corner = box(page, "#axes")
    left = corner["left"] + np.polyval(np.polyfit(across["value"], across["left"], 1), x)
    top = corner["top"] + np.polyval(np.polyfit(down["value"], down["top"], 1), y)
    return left, top


def ring_is_on_the_map(page):
    ring, area = box(page, "#axes .ring"), box(page, "#map")
    x, y = ring["left"] + ring["width"] / 2, ring["top"] + ring["height"] / 2
    return area["left"] < x < area["right"] and area["top"] < y < area["bottom"]


def texts_of(svg, group):
    (found,) = (g for g in svg.iter(f"{SVG}g") if g.get("class") == group)
    return "".join(found.itertext())


def test_the_first_screen_names_model_data_and_findings(page):
    assert box(page, "body > header")["bottom"] < DESKTOP[1]
    header = page.text("body > header")
    assert "planted" in header and "olympiad.jsonl, 450 problems" in header
    headlines = dict(zip(page.texts(".headlines dt"), page.texts(".headlines dd"), strict=True))
    assert {"Accuracy", "Probe: domain", "Clusters", "Effective dimension"} <= set(headlines)
    assert "org/other" in headlines["Accuracy"] and "org/other" in headlines["Probe: correct"]
    assert page.texts("section > h2 + :not(.finding)") == []
    assert len(page.all("section .reading")) == len(page.all("section"))


def test_a_probes_best_layer_is_a_sentence_with_its_interval(page, report, cli):
    table = pd.DataFrame(records(cli, "probe", report.with_name("d.h5"), "--target", "domain"))
    best = table.loc[table["score"].idxmax()]
    headlines = dict(zip(page.texts(".headlines dt"), page.texts(".headlines dd"), strict=True))
    assert f"layer {best['layer']}" in headlines["Probe: domain"].lower()
    assert re.search(rf"{best['low']:.2f}\d* to {best['high']:.2f}", headlines["Probe: domain"])
    page.run("document.querySelectorAll('details').forEach(each => each.open = true)")
    hidden = (
        "return [...document.querySelectorAll('.table')].some(t => t.scrollHeight > t.clientHeight)"
    )
    assert not page.run(hidden)


def test_the_saved_coordinates_are_the_drawn_ones_in_every_layer(page, report):
    saved = pd.read_csv(io.BytesIO(page.download("#save")))
    pd.testing.assert_frame_equal(saved, pd.read_csv(report.with_name("c.csv")), check_dtype=False)
    assert {"domain", "difficulty", "verdict", "cluster at layer 1"} <= set(saved)
    assert saved["id"][1] == "'=1+1" and saved["layer"].nunique() == 4
    inks = legend_colours(page)
    page.type("#layer", Keys.HOME)
    for layer, rows in saved.groupby("layer"):
        assert page.text("#layer-name") == str(layer)
        pixels, area = picture(page), box(page, "#map")
        left, top = on_screen(page, rows["x"], rows["y"])
        places = np.c_[top - area["top"], left - area["left"]]
        gaps = np.linalg.norm(places[:, None] - places, axis=2) + 99 * np.eye(COUNT)
        is_uncovered = gaps.min(axis=1) > 8
        assert is_uncovered.sum() > 5
        for (down, across), domain in zip(
            places[is_uncovered].astype(int), rows["domain"][is_uncovered], strict=True
        ):
            assert hex_colours(pixels[down, across]) == {inks[domain]}
        page.type("#layer", Keys.RIGHT)


def test_the_map_saves_as_shown_with_axes_legend_and_caption(page):
    page.type("#layer", Keys.LEFT)
    page.click("#legend button", "Geometry")
    saved = pd.read_csv(io.BytesIO(page.download("#save")))
    assert saved["domain"].value_counts().to_dict() == {"Geometry": 4 * 150}
    ink = legend_colours(page)["Geometry"]
    svg = ElementTree.fromstring(page.download(".explorer button", "Save SVG"))
    assert svg.get("width") == "504pt" and svg.get("font-size") == "8"
    assert "Geometry (150)" in texts_of(svg, "legend") and "Algebra" not in texts_of(svg, "legend")
    assert re.match("Layer 0.*planted on olympiad.jsonl", texts_of(svg, "caption"))
    assert set(page.texts("#axes text")[-2:]) <= {text.text for text in svg.iter(f"{SVG}text")}
    assert sum(dot.get("fill") == ink for dot in svg.iter(f"{SVG}circle")) == 150 + 1
    png = Image.open(io.BytesIO(page.download(".explorer button", "Save PNG")))
    assert png.width == 7 * 300 and ink in hex_colours(np.array(png)[..., :3])


def test_every_chart_saves_with_its_caption(page):
    charts = page.all(".chart")
    assert len(charts) == len(page.all("section")) - 2  # all but the map and the provenance
    for section in range(1, len(charts) + 1):
        svg = ElementTree.fromstring(page.download(f"#s{section} button", "Save SVG"))
        assert texts_of(svg, "caption").startswith(page.text(f"#s{section} h2"))
        assert float(svg.get("width").removesuffix("pt")) <= 7 * 72
        assert any(group.get("id") == "xtick_1" for group in svg.iter(f"{SVG}g"))
    png = Image.open(io.BytesIO(page.download("#s2 button", "Save PNG")))
    assert png.width == 7 * 300 and "#0072B2" in hex_colours(np.array(png)[..., :3])


def test_the_view_lives_in_the_address(page, report):
    def shown():
        page.settle()
        values = [
            page.find(name).get_property("value") for name in ("#layer", "#colour", "#search")
        ]
        return values, page.text("#caption"), page.text("#detail"), picture(page).tobytes()

    first = shown()
    page.type("#layer", Keys.END)
    page.choose("#colour", "verdict")
    page.click("#legend button", "wrong")
    page.type("#search", "find")
    page.click("#results button")
    page.click("#zoom-in")
    page.click("nav a", "Clusters")
    chosen, address = shown(), "#" + page.driver.current_url.split("#")[1]
    assert chosen[0] == ["3", "verdict", "find"] and chosen[3] != first[3]
    page.driver.get("about:blank")
    page.driver.back()
    assert shown() == chosen
    page.open(report, address)
    assert shown() == chosen
    page.open(report, "#layer=77&colour=none&only=x&problem=y&zoom=a_b")
    assert shown() == first


def test_a_class_has_one_colour_everywhere_and_can_be_shown_alone(page, report, cli, tmp_path):
    cli("map", report.with_name("d.h5"), "--colour", "domain", "--plot", tmp_path / "m.svg")
    for name, ink in legend_colours(page).items():
        legend = (tmp_path / "m.svg").read_text().split('id="legend_1"')[1]
        assert re.findall("fill: (#......)", legend.split(f"<!-- {name} (")[0])[-1] == ink.lower()
    page.choose("#colour", "cluster at layer 1")
    inks = legend_colours(page)
    assert len(set(inks.values())) == 15
    source = page.find("img[alt=Clusters]").get_property("src")
    legend = base64.b64decode(source.split(",")[1]).decode().split('id="legend_1"')[1]
    for name, ink in inks.items():
        marker = legend.split(f"<!-- {name} (")[0].rsplit("<use ", 1)[1]
        assert ink == "#000000" or f"fill: {ink.lower()}" in marker  # black is SVG's default
    page.click("#legend button", "14 (")
    assert hex_colours(picture(page)) & set(inks.values()) == {inks["14"]}
    page.choose("#colour", "answer")
    page.choose("#legend select", "99 (1)")
    assert page.text("#found") == "1 of 450 problems" and page.text("#results").startswith("p99:")


def test_mathematics_is_typeset_rightly_or_left_as_typed(page):
    def open_problem(key):
        page.run("location.hash = new URLSearchParams({problem: arguments[0]})", key)
        page.until(lambda: page.texts("#detail h3") == [f"Problem {key}"])
        facts = dict(zip(page.texts("#detail dt"), page.texts("#detail dd"), strict=True))
        formulas = page.texts("#detail > .math annotation")
        return page.text("#detail > .math"), formulas, facts["answer"]

    text, _, answer = open_problem("p0")
    assert text.startswith(MARKUP) and answer == "2^10"
    assert len(page.all("#detail .mfrac")) == 1 and not page.all("#detail a, #detail img")
    assert page.run("return document.fonts.load('1em KaTeX_Main').then(fonts => fonts.length)") == 1
    text, formulas, answer = open_problem("=1+1")
    assert "cost $5 and books cost $10. Ink is $2." in text
    assert formulas == ["3+4"] and answer == "Yes, when n = 2^k"
    text, formulas, _ = open_problem("p2")
    assert r"$\frac{1$" in text and len(formulas) == 1 and page.all("#detail dd .mfrac")
    text, formulas, answer = open_problem("p3")
    assert formulas[:4] == ["ab cd = 1", "x", "y", r"5\% of z"] and len(formulas) == 6
    assert page.text("#detail b").startswith("(A)") and answer == "3.20"
    assert not re.search(r"\$|mbox|textbf|eqnarray", text)


def test_a_zoomed_view_follows_the_layer_and_the_search(page):
    page.type("#layer", Keys.LEFT)
    for _ in range(4):
        page.click("#zoom-in")
    inks = set(legend_colours(page).values())
    for _ in range(3):
        page.type("#layer", Keys.RIGHT)
        assert hex_colours(picture(page)) & inks
    page.type("#search", "p0")
    page.click("#results button")
    assert ring_is_on_the_map(page)
    page.type("#layer", Keys.LEFT)
    assert ring_is_on_the_map(page) and "zoom=16" in page.driver.current_url


def test_the_mouse_zooms_moves_and_opens_a_problem(page, report):
    page.type("#layer", Keys.END)
    far = pd.read_csv(report.with_name("c.csv")).query("layer == 3 and id == 'p0'").iloc[0]
    area = page.reach("#map")
    actions = ActionBuilder(page.driver, duration=0)
    actions.pointer_action.move_to_location(*map(int, on_screen(page, far["x"], far["y"]))).click()
    actions.perform()
    assert page.text("#detail h3") == "Problem p0"
    ActionChains(page.driver, duration=0).double_click(area).perform()
    page.until(lambda: "zoom=2_" in page.driver.current_url)
    page.settle()
    before = on_screen(page, 0, 0)
    ActionChains(page.driver, duration=0).drag_and_drop_by_offset(area, 60, 30).perform()
    page.settle()
    assert np.subtract(on_screen(page, 0, 0), before) == pytest.approx([60, 30], abs=1)


def test_a_search_lists_all_results_and_a_problem_opens_at_its_top(page):
    page.type("#search", "FIND")
    assert page.text("#found") == "444 of 450 problems"

    def listed_after_scrolling():
        page.run("arguments[0].scrollTop = 1e6", page.find("#results"))
        return len(page.texts("#results button"))

    page.until(lambda: listed_after_scrolling() == 444)
    page.type("#search", Keys.BACKSPACE * 4, "one long")
    page.click("#results button", "p4")
    assert page.run(
        "arguments[0].scrollTop = 900; return arguments[0].scrollTop", page.find("#detail")
    )
    page.click("#results button", "p5")
    assert page.text("#detail h3") == "Problem p5"
    assert page.find("#detail").get_property("scrollTop") == 0


def touch(page, *strokes):
    """Each stroke is one finger's way across the map, between two offsets from its centre."""
    area, actions = page.reach("#map"), ActionBuilder(page.driver)
    for number, (start, end) in enumerate(strokes):
        finger = actions.add_pointer_input("touch", f"finger {number}")
        finger.create_pointer_move(0, *start, origin=area)
        finger.create_pointer_down(button=0)
        for x, y in np.linspace(start, end, 5).astype(int).tolist()[1:]:
            finger.create_pointer_move(20, x, y, origin=area)
        finger.create_pointer_up(0)
    actions.perform()
    page.settle()


def test_a_phone_scrolls_with_one_finger_and_zooms_with_two(browser, report):
    browser.open(report, size=PHONE)
    assert browser.run("return document.documentElement.scrollWidth") <= PHONE[0]
    sizes = "return [...document.images].map(each => [each.x, each.width, each.naturalWidth])"
    left, width, drawn = np.transpose(browser.run(sizes))
    assert (left + width <= PHONE[0]).all() and (width > 0.8 * drawn).all()  # whole, and legible
    touch(browser, ((-20, 0), (-80, 0)), ((20, 0), (80, 0)))
    browser.until(lambda: "zoom=" in browser.driver.current_url)
    assert float(re.search(r"zoom=([\d.]+)", browser.driver.current_url)[1]) > 2
    zoomed, scrolled = picture(browser), browser.run("return scrollY")
    touch(browser, ((0, 60), (0, -60)))
    assert (picture(browser) == zoomed).all()
    if browser.name == "chromium":  # Firefox does not scroll for simulated touches
        assert browser.run("return scrollY") > scrolled


def test_markup_in_a_column_stays_text(page):
    page.choose("#colour", MARKUP)
    assert page.texts("#legend button") == [f"{MARKUP[:39]}… (225)", "代数 (225)"]
    svg = ElementTree.fromstring(page.download(".explorer button", "Save SVG"))
    assert MARKUP in texts_of(svg, "caption")
    assert not page.all("img:not([src^='data:'])")
    assert page.run("return [...document.images].every(image => image.naturalWidth > 0)")


@pytest.fixture(params=[DESKTOP, PHONE], ids=["laptop", "phone"])
def sized(browser, report, request):
    """Opens the report at an address, in each size of window."""
    return lambda address="": browser.open(report, address, size=request.param) or browser


def is_on_screen(page, selector):
    found = box(page, selector)
    return found["top"] >= 0 and found["top"] + 20 < page.run("return innerHeight")


def press(page, *keys):
    ActionChains(page.driver, duration=0).send_keys(*keys).perform()
    page.settle()
    return page.driver.switch_to.active_element


def test_a_saved_map_counts_as_the_page_does_and_is_ready_for_a_paper(sized):
    page = sized("#colour=tags&only=even&problem=p3")
    assert page.texts("#legend button") == ["even (300)", "odd (300)"] and page.all("#axes .ring")
    svg = ElementTree.fromstring(page.download(".explorer button", "Save SVG"))
    assert "even (300)odd (150 of 300)" in texts_of(svg, "legend")
    assert not [each for each in svg.iter() if each.get("class") == "ring"]
    png = Image.open(io.BytesIO(page.download(".explorer button", "Save PNG")))
    assert png.info["dpi"] == pytest.approx((300, 300), abs=0.01)
    assert page.saved == "planted-on-olympiad-jsonl_map-of-layer-1-by-tags-even.png"
    png.verify()


def test_a_double_click_picks_no_problem_and_a_picked_one_closes(sized, report):
    page = sized("#layer=3")
    far = pd.read_csv(report.with_name("c.csv")).query("layer == 3 and id == 'p0'").iloc[0]

    def on_the_dot():
        page.reach("#map")
        actions = ActionBuilder(page.driver, duration=0)
        actions.pointer_action.move_to_location(*map(int, on_screen(page, far["x"], far["y"])))
        return actions

    actions = on_the_dot()
    actions.pointer_action.double_click()
    actions.perform()
    page.until(lambda: "zoom=2_" in page.driver.current_url)
    assert not page.find("#detail").is_displayed() and "problem=" not in page.driver.current_url
    page.click("#reset")
    actions = on_the_dot()
    actions.pointer_action.click()
    actions.perform()
    page.until(lambda: page.find("#detail").is_displayed() and is_on_screen(page, "#detail"))
    page.click("#detail button", "Close")
    assert not page.find("#detail").is_displayed() and not page.all("#axes .ring")


def test_the_keyboard_goes_from_a_search_to_a_problem_and_back(sized):
    page = sized()
    page.type("#search", "find")
    assert is_on_screen(page, "#results")
    page.run("document.querySelector('#results button').focus()")
    second = press(page, Keys.DOWN)
    key = second.text.split(":")[0]
    assert press(page, Keys.ENTER).get_attribute("id") == "detail"
    assert is_on_screen(page, "#detail") and page.text("#detail h3") == f"Problem {key}"
    assert press(page, Keys.TAB).text == "Close"
    assert press(page, Keys.ESCAPE) == second and not page.find("#detail").is_displayed()
    assert len(page.all("#results button:not([tabindex='-1'])")) == 1
    page.click("nav a", "Clusters")
    section = page.run("return arguments[0].closest('section').innerText", press(page, Keys.TAB))
    assert section.startswith("Clusters")


def test_back_undoes_one_choice_at_a_time(sized):
    page = sized()
    page.choose("#colour", "verdict")
    page.type("#search", "one long")
    page.click("#results button", "p4")
    for undone in ("problem=p4", "search=", "colour=verdict"):
        assert undone in unquote(page.driver.current_url)
        page.driver.back()
        page.until(lambda undone=undone: undone not in page.driver.current_url)
    page.until(lambda: page.find("#colour").get_property("value") == "domain")
    assert not page.find("#detail").is_displayed()


def test_forum_tags_become_what_they_mean(sized):
    page = sized("#problem=p6&search=p6")
    assert page.text("#detail > .math i").startswith("box") and page.text("#detail b") == "one"
    assert page.texts("#detail > .math annotation") == ["x", "[ABC]"]
    for shown in (page.text("#detail > .math"), page.text("#results button")):
        assert "has a[i] and" in shown and "• " in shown
        assert not re.search(r"\[/|\[list|\[b]|\s\[i]", shown)


def test_a_map_does_not_flip_and_a_probes_chart_draws_the_band_that_decides(sized):
    assert (picture(sized("#layer=2")) == picture(sized("#layer=3"))).mean() > 0.999  # 3 is -2
    source = sized().find("img[alt='Probe: domain']").get_property("src")
    assert "the 95% band lies above 0" in base64.b64decode(source.split(",")[1]).decode()


def test_the_clusters_legend_stays_clear_of_the_other_panels_and_the_colour_bar(sized):
    page = sized()
    source = page.reach("img[alt='Clusters']").get_property("src")
    # An image's parts cannot be measured, so the same drawing takes its place.
    script = """
        const image = document.querySelector("img[alt='Clusters']");
        const svg = new DOMParser().parseFromString(arguments[0], "image/svg+xml").documentElement;
        svg.style.cssText = `width: ${image.width}px; height: ${image.height}px`;
        image.replaceWith(svg);
        const parts = [svg, ...svg.querySelectorAll("#legend_1, [id^=axes_]:not(#axes_1)")];
        return parts.map(each => each.getBoundingClientRect().toJSON());"""
    whole, legend, *others = page.run(script, base64.b64decode(source.split(",")[1]).decode())
    assert len(others) >= 2 and legend["height"] > 0
    assert whole["top"] <= legend["top"] and legend["right"] <= whole["right"]
    assert legend["bottom"] < min(other["top"] for other in others)


@pytest.fixture(scope="module")
def templates(cli, tmp_path_factory):
    """A report whose clusters are just its three wordings."""
    folder = tmp_path_factory.mktemp("templates")
    _, states = planted(60)
    wordings = [
        "Add the number {} to seven.",
        "Ann has {} pens in a box.",
        "Halve {} and round it.",
    ]
    rows = [{"problem": wordings[n % 3].format(n)} for n in range(60)]
    cli("report", save(folder / "d.h5", rows, {"1": states["1"]}), "--out", folder / "r.html")
    return folder / "r.html"


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["laptop", "phone"])
def test_clusters_that_are_only_wordings_are_no_headline(browser, templates, size):
    browser.open(templates, size=size)
    assert "Clusters" in browser.texts("nav a") and "Clusters" not in browser.texts(".headlines dt")
    assert "only repeat the problems' wordings" in browser.text("main")
