"""A self-check that has passed is not made again, until anything that it depends on changes."""

import json
import sys

import pytest
import tiny
import torch
import transformers

import wtv
from wtv.engine import passed, selfcheck
from wtv.engine.forward import tree_attention
from wtv.engine.tuning import tiling


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(passed, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def is_checked(monkeypatch):
    """Whether a job compares anything with the plain model."""
    calls, compare = [], selfcheck.SelfCheck.require_same
    monkeypatch.setattr(
        selfcheck.SelfCheck, "require_same", lambda *a, **k: calls.append(1) or compare(*a, **k)
    )

    def run(job, *args, **options):
        calls.clear()
        job(*args, **options)
        return bool(calls)

    return run


def test_a_second_extraction_is_not_checked(llama, extract, out, is_checked):
    assert [is_checked(extract, llama) for _ in range(2)] == [True, False]
    assert tiny.worst_error(out, tiny.plain_model(llama)) < 1e-4


def test_generation_is_checked_once_with_tiles_and_once_without(llama, tmp_path, is_checked):
    out, answers = tmp_path / "a.jsonl", []

    def solve(limit):
        wtv.solve(["1+1"], model=llama, out=out, max_new_tokens=limit, device="cpu", overwrite=True)
        answers.append(json.loads(out.read_bytes())["model_generation"])

    limits = [2, 2, tiling.LEAST_STEPS, tiling.LEAST_STEPS]
    assert [is_checked(solve, limit) for limit in limits] == [True, False, True, False]
    assert answers[0::2] == answers[1::2]


@pytest.mark.parametrize("change", ["weights", "dtype", "layers", "version", "patch", "in hand"])
def test_what_is_checked_again(change, llama, tmp_path, extract, is_checked, monkeypatch):
    extract(llama)
    model, options = llama, {}
    if change == "weights":
        model = tiny.save_model(tmp_path / "other", "llama", seed=1)
    elif change == "version":
        monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.99.0")
    elif change == "patch":
        file = sys.modules[transformers.LlamaModel.__module__]
        monkeypatch.setattr(file, "rotate_half", lambda x, own=file.rotate_half: own(x))
    elif change == "in hand":
        model = wtv.load_model(llama, device="cpu")
    else:
        options = {"dtype": "bfloat16"} if change == "dtype" else {"layers": "1"}
    assert is_checked(extract, model, **options)


def test_a_failed_check_leaves_no_record(tmp_path, extract):
    def forward(module, x, position_ids):
        return own(module, x, torch.arange(x.shape[1])[None] ** 2)

    rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding
    own, model = rotary.forward, tiny.save_model(tmp_path / "m", "llama")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rotary, "forward", forward)
        assert [extract(model)["path"] for _ in range(2)] == ["padded"] * 2


def test_the_runs_own_sizes_are_still_checked(llama, extract, out, monkeypatch):
    def forgets_far_keys(q, own, kept, pack, scoring):
        return tree_attention.by_chunk(q, own, kept, pack, scoring._replace(window=600))

    monkeypatch.setattr(tree_attention, "merged", forgets_far_keys)
    assert extract(llama)["path"] == "packed"
    assert extract(llama, ["What is 12 + 30? " * 40])["path"] == "padded"
    assert tiny.worst_error(out, tiny.plain_model(llama)) < 1e-4


def test_a_cache_that_cannot_be_written_costs_only_time(llama, extract, cache, is_checked):
    cache.write_text("a file where the folder would be")
    assert [is_checked(extract, llama) for _ in range(2)] == [True, True]
