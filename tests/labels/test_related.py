"""Rewordings that no column links must not give a probe its answers."""

import json

import numpy as np
import pytest
from planted import save, words

import wtv
from wtv.labels.families import families
from wtv.problems.read import read_problems

COUNT = 100


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def retold(random):
    """Two texts that share only their numbers, which the second spells in another way."""
    small, large = random.integers(2, 5), random.integers(1000, 9000)
    spelled = {2: "two", 3: "Three", 4: "four"}[small]
    return (
        f"{words(random, 3)} {small} {words(random, 2)} {large} {words(random, 2)}",
        f"{large:,} {words(random, 4)} {spelled} {words(random, 3)}",
    )


@pytest.fixture(params=["planted", "real"])
def pairs(request):
    if request.param == "planted":
        random = np.random.default_rng(0)
        return [retold(random) for _ in range(COUNT)]
    rows = lines(request.getfixturevalue("shared") / "problems/gsm8k-train-paraphrases.jsonl")
    return [(row["original_problem"], row["paraphrased_problem"]) for row in rows[-COUNT:]]


def test_a_probe_cannot_learn_arbitrary_labels_from_rewordings(pairs, tmp_path):
    """Both texts have the same state. With --split-wordings, it shows how much would leak."""
    states = np.random.default_rng(1).standard_normal((COUNT, 400))
    originals, reworded = (
        [{"problem": text, "y": n % 2} for n, text in enumerate(side)]
        for side in zip(*pairs, strict=True)
    )
    dump = save(tmp_path / "d.h5", originals, {"0": states})
    other = save(tmp_path / "o.h5", reworded, {"0": states})
    both = save(tmp_path / "b.h5", originals + reworded, {"0": np.vstack([states, states])})
    found = wtv.probe(dump, target="y", test=other)
    assert found.table["test_low"][0] < 0.5 and wtv.probe(both, target="y").table["low"][0] < 0.5
    assert wtv.probe(dump, target="y", test=other, split_wordings=True).table["test"][0] > 0.95
    assert wtv.probe(both, target="y", split_wordings=True).table["score"][0] > 0.8


def test_a_few_rewordings_in_a_large_set_are_linked(shared):
    rows = lines(shared / "problems/gsm8k-train-paraphrases.jsonl")[1:80:2]
    pairs = [row[side] for row in rows for side in ("original_problem", "paraphrased_problem")]
    others = [row["question"] for row in lines(shared / "problems/gsm8k-test.jsonl")[:700]]
    found = families(pairs + others)
    assert np.mean(found[:80:2] == found[1:80:2]) >= 0.8
    assert len(set(found[80:])) >= 0.95 * 700
    assert len(set(families(pairs + others, wordings=False))) == 780


def test_a_set_without_rewordings_gains_no_links(shared):
    texts = [row["question"] for row in lines(shared / "problems/gsm8k-test.jsonl")[:300]]
    assert len(set(families(texts))) == 300
    svamp = read_problems(shared / "forms/svamp.json", limit=100)
    assert len(set(families(svamp))) >= 90


def test_bare_calculations_retell_nothing():
    texts = [f"Compute {n} {sign} {n + 50}" for n in range(20) for sign in "+*"] + ["", "?"]
    assert len(set(families(texts))) == len(texts)
