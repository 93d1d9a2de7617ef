"""Trained models, and tiny ones with their outliers, through every job in 16 bits.

Random weights hide what rounding does to large q.k, massive activations and logits far from 0.
Each job is judged by its own result in float32, which other tests hold to the plain model.
"""

import json
import logging
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
import transformers
from accelerate import cpu_offload

import wtv
from wtv.engine.forward import scheduler
from wtv.engine.intervene import next_log_probabilities, steered
from wtv.engine.model.head import find_head
from wtv.engine.score import ranks, score_tokens
from wtv.engine.text.cue import Cue
from wtv.engine.unembedding import final_states
from wtv.jobs.forcing.cues import CheckedCue
from wtv.problems.tokens import Tokens

PYTHIA = "EleutherAI/pythia-70m"
ORIGINAL = {"id": "a", "problem": "Ann has 16 hats and buys 3. How many?", "answer": "19"}
TWIN = {"id": "b", "problem": "Ann has 11 hats and buys 4. How many?", "answer": "15"}
ROWS = [ORIGINAL, TWIN | {"original_question": ORIGINAL["problem"], "original_answer": "19"}]
FORCED = {"cue": CheckedCue(Cue(" So ", "."), 1, 1), "prompt": "raw"}
# Mean errors in nats. Pythia's states are off by several percent, whatever the path.
MOST_NATS = {
    "planted": {"bfloat16": 0.1, "float16": 0.015},
    "trained": {"bfloat16": 1.5, "float16": 0.6},
}


def lens(model, folder):
    return wtv.lens(ROWS, model=model, layers="1", **FORCED).table.logp


def trace(model, folder):
    rows = [row | {"response": "We add. So 20."} for row in ROWS]
    return wtv.trace(
        rows, model=model, out=folder / "t.jsonl", cuts=2, **FORCED
    ).table.logp_reference


def patch(model, folder):
    table = wtv.patch(ROWS[1:], model=model, layers="0,1", where="changed,last", **FORCED).table
    return np.r_[table.gap[:1], table.restored * table.gap]


def memorization(model, folder):
    texts = [row["problem"] for row in ROWS]
    return wtv.memorization(texts, model=model, out=folder / "scores.csv").loss


def steering(model, folder):
    """A concept's direction from final states, and what it does to the likeliest tokens."""
    sides = final_states(model, ["one and two", "1 and 2"], most_tokens=16)
    with steered(model, "final", 0.1 * (sides[1] - sides[0])):
        log_p = next_log_probabilities(model, model.tokenizer.encode("Two and"))
    return np.sort(log_p)[-10:]


@pytest.fixture(
    scope="module", params=["qwen2", "phi", pytest.param(PYTHIA, marks=pytest.mark.slow)]
)
def subject(request, tmp_path_factory):
    kind = request.param
    name = kind if kind == PYTHIA else tiny.save_planted(tmp_path_factory.mktemp("model"), kind)
    load = cache(lambda dtype: wtv.load_model(name, device="cpu", dtype=dtype))
    run = cache(lambda job, dtype: np.array(job(load(dtype), tmp_path_factory.mktemp("job"))))
    most_nats = MOST_NATS["trained" if kind == PYTHIA else "planted"]
    return SimpleNamespace(name=name, load=load, run=run, most_nats=most_nats)


@pytest.fixture
def paths(monkeypatch):
    """The names of the paths that batches have taken."""
    names, run = set(), scheduler.Scheduler.map

    def noted(self, *args, **options):
        names.add(self.path.name)
        return run(self, *args, **options)

    monkeypatch.setattr(scheduler.Scheduler, "map", noted)
    return names


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("job", [lens, trace, patch, memorization, steering])
def test_forward_jobs(job, dtype, subject, paths):
    errors = abs(subject.run(job, dtype) - subject.run(job, "float32"))
    assert paths == {"packed"}
    assert 0 < errors.mean() < subject.most_nats[dtype]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_generation(dtype, subject, tmp_path, caplog):
    """Each greedy token is the float32 model's likeliest, but for rounding."""
    out, exact = tmp_path / "answers.jsonl", subject.load("float32")
    options = {"max_new_tokens": 5, "temperature": 0, "prompt": "raw", "instruction": ""}
    with caplog.at_level(logging.INFO):
        wtv.solve(ROWS, model=subject.load(dtype), out=out, **options)
    assert "padded batches" not in caplog.text and "Going on without" not in caplog.text
    behind = []
    for row in map(json.loads, out.read_text().splitlines()):
        prompt, answer = exact.tokenizer.encode(row["problem"]), row["model_token_ids"]
        logits = exact.module(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        behind += (logits.amax(dim=1) - logits[range(len(answer)), answer]).tolist()
    assert np.mean(behind) < subject.most_nats[dtype] / 4


def ratio_to_sdpa(name, dtype, out):
    plain = tiny.plain_model(name, getattr(torch, dtype))
    return tiny.rounding_ratio(out, tiny.plain_model(name), plain)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("path", "options"), [("packed", {}), ("padded", {"pack": False}), ("plain", {"plain": True})]
)
@pytest.mark.parametrize("kind", ["qwen2", "gpt_oss"])  # the second has no SDPA
def test_no_path_is_less_accurate_than_sdpa(kind, path, options, dtype, tmp_path, extract, out):
    folder = tiny.save_planted(tmp_path / "model", kind)
    assert extract(folder, ROWS, dtype=dtype, **options)["path"] == path
    assert 0.5 < ratio_to_sdpa(folder, dtype, out) <= 1.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("EleutherAI/pythia-160m", "bfloat16"),
        ("EleutherAI/pythia-160m", "float16"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16"),
    ],
)
def test_trained_states_are_as_accurate_as_sdpas(name, dtype, extract, out):
    problem = "What is the last digit of $7^{2024}$? Explain why, step by step."
    assert extract(name, [problem], dtype=dtype, prompt="raw")["path"] == "packed"
    assert 0.5 < ratio_to_sdpa(name, dtype, out) <= 1.5


def test_the_planted_outliers_defeat_eager_attention(tmp_path):
    folder, ids = tiny.save_planted(tmp_path, "qwen2"), range(40, 60)
    want = tiny.reference(tiny.plain_model(folder), ids)["final"]
    for dtype in ("bfloat16", "float16"):
        eager = transformers.AutoModel.from_pretrained(
            folder, dtype=dtype, attn_implementation="eager"
        )
        assert not tiny.relative(tiny.reference(eager, ids)["final"], want).mean() < 0.3


@pytest.mark.parametrize("offloaded", [False, True])
def test_logits_that_tie_in_bfloat16_keep_their_order(offloaded, tmp_path):
    model = wtv.load_model(tiny.save_planted(tmp_path, "phi"), device="cpu", dtype="bfloat16")
    ids, linear = list(range(40, 60)), model.module.lm_head
    final = model.trunk(torch.tensor([ids[:-1]])).last_hidden_state[0]
    want = final.double() @ linear.weight.double().T + linear.bias
    assert len(linear(final)[-1].unique()) < 6  # for 259 tokens
    if offloaded:
        cpu_offload(linear, torch.device("cpu"))
    assert (find_head(model).logits(final) - want).abs().max() < 1e-3
    ((_, found),) = score_tokens(model, Tokens.join([ids]), np.array([1]), ranks)
    wanted_ranks = (want > want[range(19), ids[1:], None]).sum(dim=1).numpy() + 1
    assert abs(found[:, 0, 1] - wanted_ranks).max() <= 5
