"""The files in v1/ were written by commit fad3347, those in v2/ by fd1199a, and v3/ by 72373f0.

All used the tiny model and the problems beside them. They stand for users' files, so they are
never written again. The folders of the audit and the study lack their pages and pictures.
"""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import tiny
from fake_api import serving
from fake_engines import engine

import wtv
from wtv.io.journal import KeyedJournal
from wtv.remote import address

RELEASED = Path(__file__).parent
DUMPS = [str(path.relative_to(RELEASED)) for path in sorted(RELEASED.glob("v*/**/*.h5"))]
OF_ANSWERS = {"v1": "v1/bfloat16.h5", "v2": "v2/marked.h5", "v3": "v3/answers.h5"}


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def rows(name):
    return [json.loads(line) for line in Path(name).read_text(encoding="utf-8").splitlines()]


def test_both_formats_are_here():
    versions = []
    for name in DUMPS:
        with h5py.File(name, locking=False) as file:
            versions.append(file.attrs["format_version"])
    assert versions == [1, 1, 1, 1, 2, 1, 1, 1]


@pytest.mark.parametrize("name", DUMPS)
def test_a_dump_opens_whole(name):
    with wtv.open(name) as dump, h5py.File(name, locking=False) as file:
        dump.verify()
        assert set(dump.pools) == set(file["states"])
        for pool, layers in file["states"].items():
            assert set(dump.layers) == set(layers)
            for layer, values in layers.items():
                assert np.array_equal(dump.states(layer, pool), values.astype(np.float32)[()])
        for pool, columns in file.get("places", {}).items():
            for column, values in columns.items():
                assert np.array_equal(dump.places(pool)[column], values[()])
        assert np.array_equal(dump.tokens["id"], file["tokens/ids"][()])
        given = pd.DataFrame(rows("problems.jsonl"))
        given = given.drop(columns="solution") if "variants" in name else given
        problems = dump.problems.drop_duplicates("id")[list(given)]
        assert problems.to_dict("records") == given.to_dict("records")


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_its_states_and_scores_are_the_models(version):
    assert tiny.worst_error(f"{version}/float32.h5", tiny.plain_model("model")) < 1e-4
    with wtv.open(f"{version}/float32.h5") as dump:
        assert dump.scores["id"].tolist() == ["p0", "p1", "p2", "p3"]
        assert dump.scores["loss"].gt(0).all()


@pytest.mark.parametrize("version", OF_ANSWERS)
def test_answers_are_graded_counted_and_extracted(version):
    answers = f"{version}/answers.jsonl"
    assert wtv.grade(answers, out="again.jsonl")["n"] == 8
    for old, new in zip(rows(answers), rows("again.jsonl"), strict=True):
        assert old.items() <= new.items()
    assert wtv.accuracy(f"{version}/graded.jsonl")["n"].iloc[0] == 8
    wtv.extract(answers, model="model", out="answers.h5", device="cpu")
    with wtv.open("answers.h5") as new, wtv.open(OF_ANSWERS[version]) as old:
        assert np.array_equal(new.ids, old.ids)


def test_an_unfinished_dump_resumes():
    with h5py.File("v2/float32.h5", "r+") as file:
        file["done"][1:] = 0
        file["states/mean/0"][1:] = 0
    options = {"model": "model", "layers": "0,final", "device": "cpu"}
    assert wtv.extract("problems.jsonl", out="v2/float32.h5", **options)[0]["problems"] == 3
    assert tiny.worst_error("v2/float32.h5", tiny.plain_model("model")) < 1e-4


def test_answers_resume():
    path = "v2/answers.jsonl"
    before = rows(path)
    options = {"model": "model", "device": "cpu", "max_new_tokens": 5, "instruction": ""}
    assert wtv.solve("problems.jsonl", out=path, samples=3, **options)["answers"] == 12
    kept = [row["model_generation"] for row in rows(path) if row["sample"] < 2]
    assert kept == [row["model_generation"] for row in before]


@pytest.mark.parametrize("name", ["unfinished", "unfinished_at_a_server", "unfinished_by_ids"])
def test_unfinished_answers_resume_and_none_is_generated_twice(name, generations):
    path = Path(f"v3/{name}.jsonl")
    kept = list(map(json.loads, path.read_text().splitlines()[:-1]))  # a kill has torn the last
    options = {"model": "model", "out": path, "samples": 2, "max_new_tokens": 5}
    if name == "unfinished":
        wtv.solve("problems.jsonl", **options)
        assert rows(path) == rows("v3/answers.jsonl") and len(generations) == 5
    else:
        with engine("vllm", "model") as server:
            tokenizer = "model" if "ids" in name else None
            wtv.solve("problems.jsonl", base_url=server.url, tokenizer=tokenizer, **options)
        assert sum("seed" in request.body for request in server.requests) == 5
    assert len(kept) == 3 and len(rows(path)) == 8 and all(row in rows(path) for row in kept)


def test_reports_that_were_paid_for_are_not_bought_again(monkeypatch):
    monkeypatch.setattr(address, "server_name", lambda url: "http://localhost:47231/v1")
    before, options = rows("v3/judged.jsonl"), {"judge": "judge", "judge_all": True, "workers": 1}
    with serving(lambda _: None) as server:
        options |= {"out": "v3/judged.jsonl", "base_url": server.url, "overwrite": True}
        wtv.grade("v3/answers.jsonl", **options)
    reports = [[row["omni_judge"] for row in own] for own in (before, rows("v3/judged.jsonl"))]
    assert not server.requests and reports[0] == reports[1]


@pytest.mark.parametrize(
    "name", ["trace.jsonl.partial", "scores.jsonl.partial", "audit/journal.jsonl"]
)
def test_a_journal_opens_whole(name):
    results = {row["key"]: row["result"] for row in rows(f"v3/{name}")}
    assert results and json.dumps(KeyedJournal(Path("v3", name)).results) == json.dumps(results)


def test_a_stopped_trace_ends_in_the_same_table():
    before = pd.read_json("v3/trace.jsonl", lines=True)
    Path("v3/trace.jsonl").unlink()
    wtv.trace("v3/answers.jsonl", model="model", out="v3/trace.jsonl", cuts=2)
    pd.testing.assert_frame_equal(pd.read_json("v3/trace.jsonl", lines=True), before, atol=1e-4)
