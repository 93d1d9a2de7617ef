"""Layers under a sliding window reuse their pages, and give the same answers."""

from collections import deque

import numpy as np
import pytest
import tiny
import torch

import wtv
from scripts.support.generation import cache_of, ids_of, watched
from wtv.engine.forward.attention import Scoring
from wtv.engine.generate import kv_cache, loop
from wtv.engine.generate.layer_groups import LayerGroups
from wtv.engine.generate.scheduler import Scheduler
from wtv.engine.generate.sequence import Sequence
from wtv.engine.selfcheck import AttentionCall
from wtv.options import Sampling

TEXT = np.random.default_rng(0).integers(3, 259, 400).tolist()


def calls(windows):
    storage = (torch.bfloat16, torch.device("cpu"))
    return [AttentionCall(16, 8, 256, 256, *storage, Scoring(1.0, window)) for window in windows]


def rows_held(groups, layer_pages, tokens):
    """How many rows of this length run at once in a cache of this many pages of one layer."""
    prompts = [[n] + [0] * (tokens - 2) for n in range(40)]
    waiting = deque(Sequence(n, ids, len(ids), tokens, 0) for n, ids in enumerate(prompts))
    scheduler = Scheduler(waiting, layer_pages // len(groups.shapes), 8, tokens, groups.windows)
    scheduler.plan(40)
    return len(scheduler.running)


@pytest.mark.parametrize("layers", [48, 62])  # Gemma 3 in 12B and 27B
def test_five_layers_in_six_under_a_window_hold_four_times_the_rows(layers):
    windows = [0 if n % 6 == 5 else 1024 for n in range(layers)]
    room = layers * 2300
    assert rows_held(LayerGroups.of(calls([0] * layers), 32_000), room, 32_000) == 4
    groups = LayerGroups.of(calls(windows), 32_000)
    assert rows_held(groups, room, 32_000) >= 19
    assert [groups.windows[group] for group, _ in groups.calls] == windows
    assert len(set(groups.calls)) == layers
    # Short rows take no more memory than they would without groups, but for the padding.
    assert groups.pages(64, steps=8) * len(groups.shapes) <= layers * 9 / 8


def test_rows_that_barely_pass_the_window_keep_their_pages():
    assert LayerGroups.of(calls([1024, 0] * 4), 1500).windows == (0,)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A random Gemma only repeats its last token, whatever it attends to. This one does not."""
    kinds = ["sliding_attention"] * 2 + ["full_attention"]
    settings = {"use_sliding_window": True, "sliding_window": 70, "layer_types": kinds}
    folder = tmp_path_factory.mktemp("qwen2")
    tiny.save_model(folder, "qwen2", max_position_embeddings=512, **settings)
    return wtv.load_model(folder, device="cpu")


@pytest.fixture(autouse=True)
def poisoned_pages(monkeypatch):
    def not_a_number(size, dtype, device):
        return torch.full(size, torch.nan, dtype=dtype, device=device)

    monkeypatch.setattr(kv_cache, "_empty", not_a_number)


@torch.no_grad()
def require_greedy(model, prompts, answers, limits):
    assert list(map(len, answers)) == limits and len(set(answers[-1])) > limits[-1] / 3
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = model.module(torch.tensor([prompt + answer]), use_cache=False).logits[0]
        assert logits[len(prompt) - 1 : -1].argmax(dim=1).tolist() == answer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "steps", "budget", "pages"), [(0, 1, 1024, 60), (1, 8, 90, 22), (2, 3, 300, 16)]
)
def test_any_mix_of_sharing_chunks_and_evictions(
    model, seed, steps, budget, pages, either_cache, monkeypatch
):
    rng = np.random.default_rng(seed)
    prompts = [TEXT[: rng.integers(0, 330)] + TEXT[-rng.integers(1, 5) :] for _ in range(5)]
    prompts += [TEXT[:330], TEXT[:330], TEXT[:329], TEXT[:329], TEXT[:60], TEXT[:1]]
    limits = [*rng.integers(1, 14, len(prompts) - 2).tolist(), 80, 70]
    monkeypatch.setitem(loop.STEPS, "cpu", steps)
    monkeypatch.setattr(loop, "token_budget", lambda _: budget)
    with cache_of(pages), watched() as run:
        answers = ids_of(model, prompts, Sampling(), limits=limits, end_ids=())
    assert run.scheduler.windows == (70, 70, 0) and not run.scheduler.too_long
    require_greedy(model, prompts, answers, limits)


def test_a_prefill_whose_pages_are_all_shared(model, either_cache):
    prompts, limits = [TEXT[:65]] * 3, [2, 60, 9]
    answers = ids_of(model, prompts, Sampling(), limits=limits, end_ids=(), batch_size=2)
    require_greedy(model, prompts, answers, limits)


def test_a_prefill_that_runs_out_of_memory_does_not_read_what_it_overwrote(model, monkeypatch):
    monkeypatch.setattr(loop, "token_budget", lambda _: 150)
    passes = []

    def run_out(_, args):
        passes.append(args[0].shape[1])
        if passes[-2:] == [150, 150]:
            raise torch.OutOfMemoryError("CUDA out of memory")

    with model.anatomy.blocks[2].register_forward_pre_hook(run_out):
        answers = ids_of(model, [TEXT], Sampling(12), end_ids=())
    assert sum(passes[passes.index(150) + 2 :]) == 399 + 12
    require_greedy(model, [TEXT], answers, [12])
