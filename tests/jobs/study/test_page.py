"""A study's page, with recalled, brittle and cut-off problems and several samples."""

import json
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from browsers import DESKTOP, PHONE
from planted import words

import wtv
from wtv.jobs.study.evidence import Evidence
from wtv.jobs.study.page import write_study_page
from wtv.jobs.study.problems import dossiers
from wtv.jobs.study.result import Study
from wtv.problems.loading import read_table

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="window.ran=1">'
SVG = "{http://www.w3.org/2000/svg}"
KINDS = ["recalled"] * 4 + ["brittle"] * 2 + ["cut off"] * 8 + ["method"] * 46
CUE = {"before": "So: ", "after": "."}


def pairs():
    """Published pairs: each original has a variant with another number, and one with a name."""
    random = np.random.default_rng(0)
    for n in range(len(KINDS)):
        original = f"{words(random, 4)} Tom adds {n} and $x=1$."
        of = {"original_question": original, "original_answer": n + 1, "original_id": f"p{n}"}
        yield of | {"id": f"p{n}", "problem": original, "answer": n + 1, "kind": "original"}
        twin = original.replace(f" {n} ", f" {n + 100} ")
        yield of | {"id": f"p{n}/n", "problem": twin, "answer": n + 101, "kind": "numbers"}
        renamed = original.replace("Tom", "Ben")
        yield of | {"id": f"p{n}/s", "problem": renamed, "answer": n + 1, "kind": "names"}


def answered(row):
    """What a model of this problem's kind would write."""
    kind, answer = KINDS[int(row["original_id"][1:])], row["answer"]
    if kind == "cut off":
        return row | {"model_generation": "Let me see", "finish_reason": "length"}
    if (kind, row["perturbation_type"]) == ("recalled", "numbers"):
        answer = row["original_answer"]
    if (kind, row["perturbation_type"]) == ("brittle", "names"):
        answer = -1
    text = rf"{MARKUP} So \boxed{{{answer}}}."
    if row["id"] == "p59":  # a small model copies the empty box from its instruction
        text = rf"59+1={answer}. The answer is \boxed{{}}."
    return row | {"model_generation": text, "finish_reason": "stop"}


def rewrite(path, table):
    table.to_json(path, orient="records", lines=True)


@pytest.fixture(scope="module")
def study(llama, tmp_path_factory):
    """A tiny model's study, whose answers and forced answers are then planted."""
    rows = [row | {"perturbation_type": row.pop("kind")} for row in pairs()]
    model, folder = wtv.load_model(llama, device="cpu"), tmp_path_factory.mktemp("study")
    options = {"samples": 2, "max_new_tokens": 2, "instruction": "", "layers": "0"}
    wtv.study(rows, model=model, out=folder, skip="audit,inside", **options)
    answers = read_table(folder / "answers.jsonl").drop(columns="model_token_ids")
    rewrite(folder / "answers.jsonl", pd.DataFrame(map(answered, answers.to_dict("records"))))
    (folder / "graded.jsonl").unlink()
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("wtv.jobs.study.run.write_study_page", lambda *_: None)
        wtv.study(rows, model=model, out=folder, parts="problem", **options)
    cue = json.loads((folder / "cue.json").read_text())
    cue |= {"cue": cue["cue"] | CUE, "tested": 20, "brought_back": 20}
    (folder / "cue.json").write_text(json.dumps(cue))
    trace, depths, lens = (read_table(folder / f"{n}.jsonl") for n in ("trace", "depths", "lens"))
    is_recalled = trace["id"].isin(["p0", "p1", "p2", "p3"])
    trace["rank_reference"] = np.where(is_recalled | (trace["kept"] > 0.5), 1, 9)
    trace["settled"] = np.where(is_recalled, 0, 0.6 + 0.2 * trace["sample"])
    rewrite(folder / "trace.jsonl", trace.assign(kept_tokens=(10 * trace["kept"]).round()))
    depths.loc[depths["id"] == "p0", ["settled_layer", "settled_depth", "answer_rank"]] = (
        "0",
        0.5,
        1,
    )
    rewrite(folder / "depths.jsonl", depths)
    rewrite(
        folder / "lens.jsonl", lens.assign(logp=lens["logp"].mask(lens["layer"] == "embed", -9e3))
    )
    write_study_page(Evidence(folder), "cpu")
    return folder / "report.html"


@pytest.fixture(params=[DESKTOP, PHONE], ids=["laptop", "phone"])
def sized(browser, study, request):
    return lambda address="": browser.open(study, address, size=request.param) or browser


def box(page, element):
    return page.run("return arguments[0].getBoundingClientRect().toJSON()", element)


def test_the_first_screen_fits(sized):
    page = sized()
    last = ".headlines" if page.run("return innerWidth") == DESKTOP[0] else ".headlines dd"
    assert box(page, page.find(last))["bottom"] < page.run("return innerHeight")


def test_the_findings_have_the_counts_the_limits_and_the_next_step(study):
    answer, *rows = Study.open(study.parent).findings
    rows = dict(row.split(": ", 1) for row in rows)
    assert re.findall(r"\d+", answer) == ["52", "4", "48", "2"]
    assert "3% to 18%" in rows["How sure"] and "86.7%" in rows["Accuracy"]
    assert "48 of 360" in rows["Limits"] and "--max-new-tokens" in rows["Next step"]
    assert "'So: {answer}.'" in rows["Without reasoning"] and " 7% " in rows["Without reasoning"]


def test_an_empty_box_is_not_the_final_answer(study):
    (dossier,) = (own for own in dossiers(Evidence(study.parent)) if own.id == "p59")
    assert {(own.outcome, own.final) for own in dossier.passages[0].replies} == {("right", "60")}


def test_the_inside_is_read_only_where_the_page_uses_it(study):
    def kinds(ids):
        return pd.Series(ids).drop_duplicates().str.partition("/")[2].value_counts().to_dict()

    assert kinds(read_table(study.with_name("trace.jsonl")).id) == {"": 60, "n": 60}
    assert kinds(read_table(study.with_name("lens.jsonl")).id) == {"": 60, "n": 52}
    with wtv.open(study.with_name("variants.h5")) as dump:
        assert kinds(dump.problems.id) == {"": 52, "n": 52, "s": 52}


def test_the_table_tells_cut_off_from_wrong_and_shows_its_text(sized):
    page = sized()
    assert len(page.all("#s1 tbody tr:not([hidden])")) == 20
    assert page.texts("#s1 tbody tr:first-child td")[1] == "recalled"
    assert re.fullmatch(r"2 repeats \d", page.texts("#s1 tbody tr:first-child td")[-2])
    page.type("#s1 input", "p7 cut")
    (row,) = page.all("#s1 tbody tr:not([hidden])")
    assert row.text.count("2 cut off") == 3 and "wrong" not in row.text
    text = box(page, page.find("#s1 tbody tr:not([hidden]) .math"))
    assert text["left"] >= 0 and text["right"] <= page.run("return innerWidth")
    page.click("#s1 td button", "p7")
    assert page.text("#dossier .lead").startswith("Cut off.")
    assert page.texts("#dossier summary")[0] == "cut off at the token limit"


def test_an_opened_problem_marks_its_variants_and_then_says_when_and_where(sized):
    page = sized("#open=p0")
    assert page.text("#dossier .lead").startswith("Recalled.")
    assert page.texts("#dossier h3") == [
        *("original", "numbers", "names"),
        *("Along the reasoning", "Through the layers"),
    ]
    assert page.texts("#dossier mark") == ["100", "Ben"] and "0 → 100" in page.text("#dossier")
    assert page.texts("#dossier summary") == ["right 1"] * 2 + ["repeats 1"] * 2 + ["right 1"] * 2
    told = page.text("#dossier-body")
    assert "already gives the right answer" in told and "from layer 0 on, after 50%" in told
    page.click("#dossier summary", "repeats")
    page.until(lambda: page.texts("#dossier .reply")[:1] and MARKUP in page.text("#dossier .reply"))
    assert page.run(
        "const d = arguments[0]; return d.scrollWidth <= d.clientWidth", page.find("dialog")
    )
    page = sized("#open=p20")
    told = page.text("#dossier-body")
    assert "after 60% to 80% of its reasoning, in 2 of 2 samples" in told and "no layer" in told


def test_charts_share_their_axes_and_colours_and_leave_out_the_embeddings(browser, study):
    def sized(address):
        return browser.open(study, address) or browser

    script = """return [...document.querySelectorAll('.curves svg')].map(chart => ({
        ticks: [...chart.querySelectorAll('text[text-anchor=end]')].map(each => each.textContent),
        inks: [...chart.querySelectorAll('.legend circle')].map(
            dot => [dot.nextSibling.textContent, dot.getAttribute('fill')])}))"""
    one, other = (sized(f"#open={key}").run(script) for key in ("p0", "p20"))
    assert [chart["ticks"] for chart in one] == [chart["ticks"] for chart in other]
    assert not [tick for tick in one[1]["ticks"] if "k" in tick or "," in tick]
    inks = {tuple(pair) for chart in one + other for pair in chart["inks"]}
    assert len(inks) == len(dict(inks)) == len({ink for _, ink in inks}) > 2
    svg = ElementTree.fromstring(sized("#open=p0").download("#dossier button", "Save SVG"))
    assert "The cue is 'So: {answer}.'" in "".join(svg.itertext())


def test_a_problem_opens_from_the_map_and_back_closes_it(sized):
    page = sized("#problem=p3")
    page.click("#detail .opener button")
    assert page.text("#dossier-title") == "Problem p3"
    page.driver.back()
    page.until(lambda: not page.find("#dossier").is_displayed())
    assert page.text("#detail h3") == "Problem p3"
    page = sized("#open=p9")
    page.click("#dossier-close")
    page.until(lambda: "open=" not in page.driver.current_url)


def test_a_cue_that_does_not_fit_gives_no_conclusion(study, tmp_path):
    folder = shutil.copytree(study.parent, tmp_path / "study")
    cue = json.loads((folder / "cue.json").read_text())
    (folder / "cue.json").write_text(json.dumps(cue | {"brought_back": 2}))
    write_study_page(Evidence(folder), "cpu")
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "No cue fits this model" in page.split("</header>")[0]
    for conclusion in ("Made to answer", "ranks the reference first", "Along the reasoning"):
        assert conclusion not in page and conclusion in study.read_text(encoding="utf-8")
    assert "settled_depth" not in Evidence(folder).places
