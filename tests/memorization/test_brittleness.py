"""Brittleness on tables whose answers are worked out by hand or planted."""

import json

import numpy as np
import pandas as pd
import pytest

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


def test_places_drop_and_limem():
    found = brittleness([ROWS])
    expected = [b.UNSOLVED, b.BRITTLE, b.FAILS_CHANGED, b.CHANGED, b.UNTESTED, b.UNTESTED]
    expected.append(b.FAILS_CHANGED)
    assert found.places.place.tolist() == expected
    assert found.places.brittleness.fillna(-1).tolist() == [-1, 0.5, 0.5, 0, -1, -1, 1]
    assert found.places.fails_on[:4].tolist() == [[], ["names"], ["numbers"], []]
    names = found.table.set_index("kind").loc["names"]
    # Of 4 pairs with verdicts, 3 are solved and 1 of those lost; 1 is gained. A fifth is open.
    columns = ["problems", "accuracy", "drop", "drop_at_least", "drop_at_most", "limem"]
    assert names[columns].tolist() == pytest.approx([5, 0.75, 0, 0, 0.2, 0.25])

    def agresti_min(lost, gained, n):
        """Half an observation more in each of the four cells."""
        lost, gained, n = lost + 0.5, gained + 0.5, n + 2
        half = 1.96 * np.sqrt(lost + gained - (lost - gained) ** 2 / n) / n
        return (lost - gained) / n - half, (lost - gained) / n + half

    expected = agresti_min(1, 1, 5)[0], agresti_min(2, 1, 5)[1]
    assert (names.drop_low, names.drop_high) == pytest.approx(expected, abs=1e-4)
    assert "limem_null" not in found.table
    findings = " ".join(found.findings)
    assert "too few to conclude" in findings and "1 answers have no verdict" in findings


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
