"""A prompt that was answered does not run again, and every result is that of the row alone."""

import pickle
from contextlib import contextmanager

import numpy as np
import pytest
import tiny
import torch

import wtv
from scripts.support.generation import greedy_alone, ids_of
from wtv.engine import memory
from wtv.engine.forward import prefix_cache
from wtv.engine.forward.prefix_cache import PrefixCache
from wtv.engine.generate import model_runner
from wtv.engine.intervene import steered
from wtv.engine.score import ranks, score_tokens
from wtv.jobs.handle.opening import open_handle
from wtv.options import ModelOptions, Sampling
from wtv.problems.tokens import Tokens


@pytest.fixture(scope="module", params=[None, 7], ids=["full", "window"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    tiny.save_model(folder, "mistral", sliding_window=request.param, max_position_embeddings=512)
    return wtv.load_model(folder, device="cpu")


def branches(rng, stems, count):
    """Rows that leave the stems, or each other, anywhere."""
    rows = list(stems)
    for _ in range(count):
        stem = rows[rng.integers(len(rows))]
        kept = rng.choice([len(stem), rng.integers(2, len(stem) + 1)])
        rows.append(stem[:kept] + rng.integers(3, 200, rng.choice([0, 1, 25])).tolist())
    return rows[len(stems) :]


@torch.no_grad()
def assert_as_alone(model, rows, first, scores):
    assert len(scores) == len(rows)
    for row, log_p in scores.items():
        ids = torch.tensor(rows[row])
        alone = model.module(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
        np.testing.assert_allclose(log_p, alone[first[row] - 1 :, 0], atol=2e-4)


def scored(model, rows, first, cache):
    found = score_tokens(model, Tokens.join(rows), first, ranks, cache=cache)
    return {row: values[:, 0, 0] for row, values in found}


@contextmanager
def counting(model, token):
    """How often this token runs. It adds no hook, which would switch the cache off."""
    table, seen = model.module.get_input_embeddings(), []
    table.forward = lambda ids: seen.append(int((ids == token).sum())) or table.weight[ids]
    try:
        yield seen
    finally:
        del table.forward


@pytest.mark.parametrize(("budget", "room"), [(1024, 1 << 20), (20, 1 << 20), (50, 40_000)])
@pytest.mark.parametrize("seed", range(3))
def test_any_rows_equal_each_row_alone(seed, budget, room, model, monkeypatch):
    monkeypatch.setitem(memory.MOST_TOKENS, "cpu", budget)
    monkeypatch.setattr(prefix_cache, "MOST_BYTES", room)
    rng, cache = np.random.default_rng(seed), PrefixCache()
    prompts = rng.integers(3, 200, (2, 70)).tolist()
    for _ in range(2):  # the second run reads what the first has stored
        prompts = branches(rng, prompts, 8)
        answers = ids_of(model, prompts, Sampling(3), end_ids=(), prefixes=cache)
        assert answers == greedy_alone(model.module, prompts, [3] * 8)
    assert len(cache) > 20
    rows = branches(rng, prompts, 24)
    first = np.array([rng.choice([len(row) - 1, rng.integers(1, len(row))]) for row in rows])
    assert_as_alone(model, rows, first, scored(model, rows, first, cache))


def test_a_pass_that_runs_out_of_memory_leaves_no_half_filled_slots(model, monkeypatch):
    cache, attend, failures = PrefixCache(), model_runner._Prefill.attend, [MemoryError()]

    def failing(self, *arguments):
        if len(cache) and failures:
            raise failures.pop()
        return attend(self, *arguments)

    monkeypatch.setattr(model_runner._Prefill, "attend", failing)
    prompts = np.random.default_rng(0).integers(3, 200, (3, 40)).tolist()
    ids_of(model, prompts, Sampling(1), prefixes=cache)
    first = np.full(3, 39)
    assert not failures and len(cache) == 3 * 39
    assert_as_alone(model, prompts, first, scored(model, prompts, first, cache))


MARK = 250  # no self-check draws it
PROMPT = [5, MARK, *range(10, 40)]


def runs_of_the_prompt(handle):
    row, first = [*PROMPT, 7, 8], np.array([len(PROMPT)])
    model = handle.source.load()
    with counting(model, MARK) as seen:
        list(handle.greedy([np.array(PROMPT)], [2]))
        scores = {row: own.log_p for row, own in handle.score(Tokens.join([row]), first)}
    assert_as_alone(model, [row], first, scores)
    return sum(seen)


def test_a_handle_runs_a_prompt_once_if_its_job_asks(model):
    handle = open_handle(model, ModelOptions())
    assert runs_of_the_prompt(handle) == 2
    handle.cache_prompts()
    assert [runs_of_the_prompt(handle) for _ in range(2)] == [1, 0]
    with steered(model, "0", np.full(model.anatomy.site("0").width, 3.0)):
        assert runs_of_the_prompt(handle) == 2
    assert runs_of_the_prompt(handle) == 0
    handle.release()
    assert runs_of_the_prompt(handle) == 1


def test_the_cache_does_not_travel_to_other_workers(llama):
    handle = open_handle(llama, ModelOptions(device="cpu"))
    handle.cache_prompts()
    assert runs_of_the_prompt(handle) == 1
    assert len(pickle.dumps(handle)) < 5000
