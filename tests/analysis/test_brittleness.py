"""Brittleness on tables whose answers are worked out by hand or planted."""

import json

import numpy as np
import pandas as pd
import pytest

import wtv
from wtv.analysis import places as b
from wtv.analysis.brittleness import measure_brittleness as brittleness
from wtv.errors import WtvError
from wtv.io.export import write_table


def graded(name, original, **variants):
    """Rows of one problem. Each argument lists verdicts; `numbers` changes the answer."""
    return [
        {"problem": name if kind == "original" else f"{name} {kind} {n}", "correct": verdict}
        | {"answer": "8" if kind == "numbers" else "7", "perturbation_type": kind.replace("_", " ")}
        | {"original_question": name}
        for kind, verdicts in ({"original": original} | variants).items()
        for n, verdict in enumerate(verdicts)
    ]


ROWS = [
    *graded("a", [False], names=[True], numbers=[False]),
    *graded("b", [True], names=[False], numbers=[True]),
    *graded("c", [True], names=[True], numbers=[False]),
    *graded("d", [True], names=[True], numbers=[True], critical_thinking=[False, False]),
    *graded("e", [True], names=[None]),
    *graded("f", [True]),
    *graded("g", [True], numbers=[False]),
]


def test_a_selection_of_variants_keeps_the_originals():
    by_kind = wtv.brittleness(ROWS, where="perturbation_type=names").table
    assert by_kind[["kind", "problems"]].to_numpy().tolist()[1:] == [["names", 5]]
    by_problem = wtv.brittleness(ROWS, where={"original_question": ["b", "d"]}).places
    assert by_problem.place.tolist() == [b.BRITTLE, b.CHANGED]


def test_places_drop_and_limem():
    found = brittleness([ROWS])
    expected = [b.UNSOLVED, b.BRITTLE, b.FAILS_CHANGED, b.CHANGED, b.UNTESTED, b.UNTESTED]
    expected.append(b.FAILS_CHANGED)
    assert found.places.place.tolist() == expected
    assert found.places.brittleness.fillna(-1).tolist() == [-1, 0.5, 0.5, 0, -1, -1, 1]
    assert found.places.fails_on[:4].tolist() == [[], ["names"], ["numbers"], []]
    names = found.table.set_index("kind").loc["names"]
    # Of 5 pairs, 4 are solved and 2 of those lost, one for want of a verdict; 1 is gained.
    columns = ["problems", "accuracy", "drop", "drop_at_least", "drop_at_most", "limem"]
    assert names[columns].tolist() == pytest.approx([5, 0.8, 0.2, 0, 0.2, 0.4])

    def agresti_min(lost, gained, n):
        """Half an observation more in each of the four cells."""
        lost, gained, n = lost + 0.5, gained + 0.5, n + 2
        half = 1.96 * np.sqrt(lost + gained - (lost - gained) ** 2 / n) / n
        return (lost - gained) / n - half, (lost - gained) / n + half

    expected = agresti_min(2, 1, 5)
    assert (names.drop_low, names.drop_high) == pytest.approx(expected, abs=1e-4)
    assert "limem_null" not in found.table
    findings = " ".join(found.findings)
    assert "too few to rule out" in findings and "1 answer has no verdict" in findings


@pytest.mark.parametrize(
    ("variants", "expected"),
    [
        ({"names": [True, None]}, b.UNTESTED),
        ({"names": [False, None]}, b.BRITTLE),
        ({"names": [True, True, None]}, b.SURFACE),
        ({"names": [True], "numbers": [None]}, b.SURFACE),
        ({"numbers": [None]}, b.UNTESTED),
    ],
)
def test_an_answer_without_a_verdict_is_no_evidence(variants, expected):
    assert brittleness([graded("a", [True], **variants)]).places.place[0] == expected


@pytest.mark.slow
def test_sampling_noise_is_the_null_and_intervals_cover():
    rng, covered, runs = np.random.default_rng(0), [], []
    for _ in range(40):
        rows = []
        for n, p in enumerate(rng.uniform(size=30)):
            draw = (rng.random((3, 3)) < [[p], [p], [p / 2]]).tolist()
            rows += graded(f"p{n}", draw[0], names=draw[1], numbers=draw[2])
        kinds = brittleness([rows]).table.drop(columns="model").set_index("kind")
        runs.append(kinds)
        for kind, drop in (("names", 0), ("numbers", 0.25)):
            covered.append(kinds.drop_low[kind] <= drop <= kinds.drop_high[kind])
    mean = sum(runs) / len(runs)
    # For uniform p, E p(1 - p) = 1/6 and E p(1 - p/2) = 1/3.
    assert (mean.limem["names"], mean.limem_null["names"]) == pytest.approx(
        (1 / 6, 1 / 6), abs=0.02
    )
    assert mean.limem_excess[["names", "numbers"]].tolist() == pytest.approx([0, 1 / 6], abs=0.02)
    assert np.mean(covered) >= 0.9


def test_the_finding_has_the_tables_range_and_no_negative_drop():
    rows = [row for n in range(10) for row in graded(f"p{n}", [n < 2], names=[n < 6 or None])]
    found = brittleness([rows])
    assert found.table.loc[0, ["drop_at_least", "drop_at_most"]].tolist() == [-0.8, -0.4]
    assert "a rise of 40.0 to 80.0 points, because" in found.findings[0]
    assert "rises by 40.0 points, from 20.0% to 60.0%" in found.findings[0]


def test_a_variant_that_is_a_problem_of_the_set_is_no_evidence():
    rows = [row for name in "abc" for row in graded(name, [True], numbers=[True])]
    rows[1]["problem"], rows[3]["problem"] = "c", "b "
    found = brittleness([rows])
    assert found.places.place.tolist() == [b.UNTESTED, b.UNTESTED, b.CHANGED]
    assert "2 answers to variants that equal a problem of the set" in found.findings[-1]


@pytest.mark.slow
def test_published_pairs_in_two_files(cli, tmp_path):
    originals = [{"question": "One  two?", "answer": "So\n#### 1,000", "correct": True}]
    variants = [
        {"question": text, "answer": answer, "seed_question": "One two?", "correct": right}
        | {"perturbation_type": "problem understanding"}
        for text, answer, right in (("Reworded?", "1000", True), ("Other?", "5", False))
    ]
    files = [tmp_path / "originals.jsonl", tmp_path / "variants.csv"]
    for rows, path in zip((originals, variants), files, strict=True):
        write_table(pd.DataFrame(rows), path)
    out, plot = tmp_path / "places.jsonl", tmp_path / "drop.png"
    result = cli("brittleness", *files, "--out", out, "--plot", plot, "--json")
    assert json.loads(result.stdout)[0]["drop"] == 0.5 and plot.exists()
    assert json.loads(out.read_text())["place"] == b.FAILS_CHANGED
    assert "no answers to the originals" in cli("brittleness", files[1], fails=True).stderr
    assert "No row is a variant" in cli("brittleness", files[0], fails=True).stderr


def test_a_failed_request_is_no_evidence_and_models_do_not_mix():
    rows = graded("a", [True], names=[True, None])
    rows[-1]["grade_reason"] = "failed request"
    assert brittleness([rows]).places.place[0] == b.SURFACE
    with pytest.raises(WtvError, match="1: There are no answers to the originals"):
        brittleness([[row | {"model": str(n)} for n, row in enumerate(rows[:2])]])


def answers(reply, problems=30, **more):
    """`reply(problem, kind, right answer, original's answer)` gives each final answer."""
    rows = []
    for n in range(problems):
        original = 2 * n + 100
        variants = [("original", original), ("names", original)]
        variants += [("numbers", original + step) for step in (1000, 2000, 3000)]
        for kind, right in variants:
            final = reply(n, kind, right, original)
            rows.append(
                {
                    "problem": f"p{n}" if kind == "original" else f"p{n} {kind} {right}",
                    "answer": str(right),
                    "original_question": f"p{n}",
                    "perturbation_type": kind,
                    "model_generation": "It is 3 or 4."
                    if final is None
                    else rf"So \boxed{{{final}}}.",
                    **more,
                }
            )
    return rows


@pytest.fixture
def measure(cli, tmp_path):
    """The places and the table of `wtv brittleness`, for one graded file a list of answers."""

    def run(*files):
        graded = [tmp_path / f"graded{number}.jsonl" for number in range(len(files))]
        for rows, path in zip(files, graded, strict=True):
            wtv.grade(rows, out=path, overwrite=True)
        out = tmp_path / "places.jsonl"
        result = cli("brittleness", *graded, "--out", out, "--overwrite", "--json")
        return list(map(json.loads, out.read_text().splitlines())), json.loads(result.stdout)

    return run


def repeats(n, kind, right, original):
    return original


def solves(n, kind, right, original):
    return right


def slips(n, kind, right, original):
    return right + 1 if kind == "numbers" else right


@pytest.mark.parametrize(
    ("reply", "place", "recalled", "mechanism"),
    [
        (repeats, "recalled", True, "recall"),
        (solves, "survives a changed answer", False, "method"),
        (slips, "fails a changed answer", False, None),
        (lambda n, kind, right, original: 7, "unsolved", None, None),
        (
            lambda n, kind, right, original: original if right < 3000 else 7,
            "recalled",
            True,
            "recall",
        ),
        (lambda n, kind, right, o: o if right < 2000 else 7, "fails a changed answer", False, None),
    ],
)
def test_recall_and_method_are_different_places(measure, reply, place, recalled, mechanism):
    places, _ = measure(answers(reply, problems=3))
    found = {(row["place"], row["recalled"], row["mechanism"]) for row in places}
    assert found == {(place, recalled, mechanism)}


def test_having_no_changed_answer_is_not_failing_one(measure):
    places, _ = measure([row for row in answers(repeats) if row["perturbation_type"] != "numbers"])
    assert {(row["place"], row["recalled"]) for row in places} == {("survives surface edits", None)}


def test_undecided_variants_give_a_range(measure):
    places, table = measure(
        answers(lambda n, kind, right, _: right if kind == "original" else None)
    )
    assert [table[0][f"drop{end}"] for end in ("", "_at_least", "_at_most")] == [1, 0, 1]
    assert {(row["place"], row["recalled"]) for row in places} == {("solved, but not tested", None)}


@pytest.mark.slow
def test_the_originals_answer_is_recognised_by_value(measure):
    rows = answers(lambda n, kind, right, original: rf"\frac{{{2 * original}}}{{2}}", problems=2)
    assert [row["recalled"] for row in measure(rows)[0]] == [True, True]


@pytest.mark.parametrize(("letter", "place"), [("A", "recalled"), ("B", "survives surface edits")])
def test_shuffled_options_can_show_recall_but_no_method(measure, letter, place):
    original = {"question": "Pick 1.", "options": ["1", "2"], "answer": "A", "response": "A"}
    shuffled = original | {"options": ["2", "1"], "answer": "B", "response": letter}
    shuffled |= {"perturbation_type": "options", "original_question": "Pick 1.\n\nA. 1\nB. 2"}
    assert measure([original, shuffled])[0][0]["place"] == place


@pytest.mark.parametrize("names", [("early", "late"), (None, None)])
def test_models_are_compared_problem_by_problem(measure, names):
    def half(n, kind, right, original):
        return original if n % 2 else right

    places, table = measure(answers(solves, model=names[0]), answers(half, model=names[1]))
    first, second = (name or f"graded{number}" for number, name in enumerate(names))
    assert [row["model"] for row in places] == [first] * 30 + [second] * 30
    compared = {row["kind"]: row for row in table if row["against"] == first}
    assert [row["drop_difference"] for row in compared.values()] == [0.375, 0, 0.5]
    assert 0.25 < compared["numbers"]["drop_difference_low"] < 0.5
    assert compared["names"]["drop_difference_low"] < 0 < compared["names"]["drop_difference_high"]
    assert compared["all with the same method"]["recalled_difference"] == 0.5
