"""A local `wtv solve`: the states behind its answers, its identity, and several workers."""

import json
import shutil

import numpy as np
import pytest
import tiny
from fake_api import read_rows, write_rows

import wtv

pytestmark = pytest.mark.slow

PROBLEMS = [{"problem": f"Double {7**n}.", "answer": 2 * 7**n} for n in range(6)]
OPTIONS = {"max_new_tokens": 6, "instruction": "", "temperature": 1.0, "device": "cpu"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), "llama", chat=tiny.CHAT)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "answers.jsonl"


@pytest.fixture
def solve(model, out):
    return lambda **options: wtv.solve(PROBLEMS, **{"model": model, "out": out} | OPTIONS | options)


def response_ids(path):
    with wtv.open(path) as dump:
        rows = map(slice, dump.offsets[:-1], dump.offsets[1:])
        return [dump.ids[row][dump.roles[row] == 2].tolist() for row in rows]


def generated_ids(path):
    return [row["model_token_ids"] for row in read_rows(path)]


def test_the_dump_holds_the_generated_ids_and_follows_the_answers(solve, out, tmp_path):
    states = tmp_path / "states.h5"
    solve(states=states, limit=2)
    assert response_ids(states) == generated_ids(out)
    written = states.stat().st_mtime_ns
    solve(states=states, limit=2)
    assert states.stat().st_mtime_ns == written
    solve(states=states, samples=2)
    grown = response_ids(states)
    assert grown == generated_ids(out) and len(grown) == 12
    solve(states=states, samples=2, seed=1, overwrite=True)
    assert response_ids(states) == generated_ids(out) != grown


def test_solving_and_extracting_load_the_weights_once(solve, tmp_path, monkeypatch):
    import transformers

    load, loads = transformers.PreTrainedModel.from_pretrained.__func__, []

    def counted(kind, *args, **options):
        loads.append(kind)
        return load(kind, *args, **options)

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(counted))
    solve(states=tmp_path / "states.h5", limit=1)
    assert len(loads) == 1


def test_a_bad_name_for_the_states_is_refused_before_any_answer(solve, model, out, tmp_path):
    other, notes = tmp_path / "other.h5", tmp_path / "notes.h5"
    wtv.extract(PROBLEMS, model=model, out=other, device="cpu")
    notes.write_text("mine")
    (tmp_path / "folder.h5").mkdir()
    content = other.read_bytes()
    for states in (other, notes, out, tmp_path / "folder.h5", tmp_path / "states.csv"):
        with pytest.raises(wtv.WtvError):
            solve(states=states)
    with pytest.raises(wtv.WtvError, match="Cannot load"):
        solve(states=other, overwrite=True, model=tmp_path / "mistyped")
    assert not out.exists() and (other.read_bytes(), notes.read_text()) == (content, "mine")


def test_a_dump_with_options_of_the_users_own_is_never_replaced(solve, model, out, tmp_path):
    solve(limit=2)
    wtv.extract(out, model=model, out=tmp_path / "mine.h5", pool="tokens", device="cpu")
    with pytest.raises(wtv.WtvError, match="did not make it"):
        solve(states=tmp_path / "mine.h5")


def test_a_run_is_not_resumed_in_another_precision(solve, model, out):
    solve(limit=2)
    with pytest.raises(wtv.WtvError, match="precision"):
        solve(model=wtv.load_model(model, device="cpu", dtype="bfloat16"))
    assert solve(dtype="float32")["answers"] == 6


def test_a_moved_or_loaded_model_resumes_to_the_same_file(solve, model, out, tmp_path):
    solve()
    whole = out.read_text()
    solve(limit=2, overwrite=True)
    solve(limit=4, model=shutil.copytree(model, tmp_path / "moved"))
    solve(model=wtv.load_model(model, device="cpu"))
    assert out.read_text() == whole


def as_first_released(out):
    """Leave only what wtv 0.1 recorded."""
    rows = read_rows(out)
    for row in rows:
        del row["settings"]["precision"]
        del row["planned_problems"], row["planned_samples"], row["model_token_ids"]
    write_rows(out, rows)


def test_a_file_without_its_precision_resumes_only_where_that_is_certain(solve, out, tmp_path):
    solve(limit=2)
    as_first_released(out)
    with pytest.raises(wtv.WtvError, match="precision"):
        solve(dtype="bfloat16")
    assert solve()["answers"] == 6

    half = tiny.save_model(tmp_path / "half", "llama", chat=tiny.CHAT)
    config = json.loads((half / "config.json").read_text())
    (half / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    solve(model=half, limit=2, overwrite=True)
    as_first_released(out)
    content = out.read_bytes()
    assert solve(model=half, limit=2)["answers"] == 2 and out.read_bytes() == content
    with pytest.raises(wtv.WtvError, match="--dtype"):
        solve(model=half)
    assert solve(model=half, dtype="float32")["answers"] == 6


def test_a_random_subset_grows_into_the_whole_run(solve, out):
    solve()
    whole = out.read_text()
    solve(limit=2, shuffle=1, overwrite=True)
    pilot = read_rows(out)
    assert [row["problem_index"] for row in pilot] != [0, 1]
    assert wtv.accuracy(out).loc[0, ["n", "missing"]].tolist() == [2, 0]
    solve(limit=4, shuffle=1)
    solve()
    assert generated_ids(out) == [
        json.loads(line)["model_token_ids"] for line in whole.splitlines()
    ]


def test_top_k_of_one_is_greedy(solve, out):
    solve(temperature=0)
    greedy = generated_ids(out)
    solve(top_k=1, overwrite=True)
    assert generated_ids(out) == greedy
    solve(overwrite=True)
    assert generated_ids(out) != greedy


def test_two_workers_resume_a_run_to_the_same_answers_and_states(solve, out, tmp_path):
    solve(samples=2, states=tmp_path / "alone.h5")
    whole = out.read_text()
    out.write_text("".join(whole.splitlines(keepends=True)[3:6]))
    assert solve(samples=2, states=tmp_path / "shared.h5", gpus=2)["answers"] == 12
    assert out.read_text() == whole
    with wtv.open(tmp_path / "alone.h5") as alone, wtv.open(tmp_path / "shared.h5") as shared:
        found, expected = (dump.states("1", "response_mean") for dump in (shared, alone))
    np.testing.assert_allclose(found, expected, atol=1e-5)
