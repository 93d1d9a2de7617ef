"""Recall as a place, undecided variants, and several models."""

import json

import pytest

import wtv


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
                    "model_generation": "Let me think."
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
    places, _ = measure(answers(reply, problems=300 if reply in (repeats, solves) else 3))
    found = {(row["place"], row["recalled"], row["mechanism"]) for row in places}
    assert found == {(place, recalled, mechanism)}


def test_having_no_changed_answer_is_not_failing_one(measure):
    places, _ = measure([row for row in answers(repeats) if row["perturbation_type"] != "numbers"])
    assert {(row["place"], row["recalled"]) for row in places} == {("survives surface edits", None)}


def test_undecided_variants_give_a_range(measure):
    places, table = measure(
        answers(lambda n, kind, right, _: right if kind == "original" else None)
    )
    assert [table[0][f"drop{end}"] for end in ("", "_at_least", "_at_most")] == [None, 0, 1]
    assert table[0]["drop_low"] < 0 and table[0]["drop_high"] == 1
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
