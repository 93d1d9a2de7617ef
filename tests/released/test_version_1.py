"""The files in v1/ were written by commit fad3347, with the tiny model beside them.

They stand for users' files, so they are never written again.
"""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tiny

import wtv

RELEASED = Path(__file__).with_name("v1")


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def rows(name):
    return [json.loads(line) for line in Path(name).read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("name", ["float32.h5", "bfloat16.h5", "imported.h5"])
def test_a_dump_opens_whole(name):
    with wtv.open(name) as dump, h5py.File(name, locking=False) as file:
        dump.verify()
        assert file.attrs["format_version"] == 1
        assert set(dump.pools) == set(file["states"])
        for pool, layers in file["states"].items():
            assert set(dump.layers) == set(layers)
            for layer, values in layers.items():
                assert np.array_equal(dump.states(layer, pool), values.astype(np.float32)[()])
        assert np.array_equal(dump.tokens["id"], file["tokens/ids"][()])
        problems = dump.problems.drop_duplicates("id")[list(rows("problems.jsonl")[0])]
        assert problems.to_dict("records") == rows("problems.jsonl")


def test_its_states_and_scores_are_the_models():
    assert tiny.worst_error("float32.h5", tiny.plain_model("model")) < 1e-4
    with wtv.open("float32.h5") as dump:
        assert dump.scores["id"].tolist() == ["p0", "p1", "p2", "p3"]
        assert dump.scores["loss"].gt(0).all()


def test_an_unfinished_dump_resumes():
    with h5py.File("float32.h5", "r+") as file:
        file["done"][1:] = 0
        file["states/mean/0"][1:] = 0
    options = {"model": "model", "layers": "0,final", "device": "cpu"}
    assert wtv.extract("problems.jsonl", out="float32.h5", **options)[0]["problems"] == 3
    assert tiny.worst_error("float32.h5", tiny.plain_model("model")) < 1e-4


def test_answers_are_graded_counted_and_extracted():
    assert wtv.grade("answers.jsonl", out="again.jsonl")["n"] == 8
    for old, new in zip(rows("answers.jsonl"), rows("again.jsonl"), strict=True):
        assert old.items() <= new.items()
    assert wtv.accuracy("graded.jsonl")["n"].iloc[0] == 8
    wtv.extract("answers.jsonl", model="model", out="answers.h5", device="cpu")
    with wtv.open("answers.h5") as new, wtv.open("bfloat16.h5") as old:
        assert np.array_equal(new.ids, old.ids)


def test_answers_resume():
    before = rows("answers.jsonl")
    options = {"model": "model", "device": "cpu", "max_new_tokens": 5, "instruction": ""}
    assert wtv.solve("problems.jsonl", out="answers.jsonl", samples=3, **options)["answers"] == 12
    kept = [row["model_generation"] for row in rows("answers.jsonl") if row["sample"] < 2]
    assert kept == [row["model_generation"] for row in before]
