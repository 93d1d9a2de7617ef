from collections import Counter

import numpy as np
import pytest
import tiny
import torch
import transformers

from wtv.engine.batching import decoding
from wtv.engine.generate import generate
from wtv.engine.model.loading import load_model
from wtv.errors import WtvError

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 20,
}
MODELS = {
    "llama": {},
    "gpt2": {"n_positions": 36},
    "gpt_neo": {
        "attention_types": [[["global", "local", "global"], 1]],
        "window_size": 4,
        "max_position_embeddings": 36,
    },
    "openai-gpt": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "bloom": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 2.0},
    "mixtral": {"num_local_experts": 4},
    "mamba": {"state_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 20},
}
DRAW = np.random.default_rng(0)
PROMPTS = [DRAW.integers(3, 259, size).tolist() for size in (3, 9, 9, 1, 30, 5)]
LIMITS = [14, 3, 10, 12, 12, 1]


def load(folder, kind):
    tiny.save_model(folder, kind, **MODELS[kind])
    return load_model(folder, head=True, device="cpu")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return load(tmp_path_factory.mktemp("llama"), "llama")


def ids_of(model, prompts, **options):
    found = sorted(generate(model, prompts, **options), key=lambda row: row.index)
    assert [row.index for row in found] == list(range(len(prompts)))
    return [row.ids for row in found]


@pytest.mark.parametrize("kind", MODELS)
def test_greedy_equals_each_row_alone_without_a_cache(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(decoding, "SPARE_TOKENS", 4)
    model = load(tmp_path, kind)
    model.module.generation_config.repetition_penalty = 5.0
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    expected = []
    for prompt, limit in zip(PROMPTS, LIMITS, strict=True):
        row = list(prompt)
        while len(row) < min(len(prompt) + limit, model.context or 999):
            with torch.no_grad():
                row.append(int(plain(torch.tensor([row]), use_cache=False).logits[0, -1].argmax()))
        expected.append(row[len(prompt) :])
    assert ids_of(model, PROMPTS, max_new_tokens=LIMITS, end_ids=()) == expected
    if kind in ("llama", "gpt2", "mistral", "gemma2", "mixtral", "opt", "bloom"):
        with torch.no_grad():
            assert decoding.decodes_exactly(model)


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_samples_depend_on_the_seed_and_not_on_the_batch(tmp_path, kind):
    model = load(tmp_path, kind)
    options = {"max_new_tokens": 8, "temperature": 2.0, "top_p": 0.95}
    together = ids_of(model, PROMPTS, seeds=range(6), **options)
    assert together == ids_of(model, PROMPTS, seeds=range(6), batch_size=1, **options)
    assert together[2:] == ids_of(model, PROMPTS[2:], seeds=range(2, 6), **options)
    assert together != ids_of(model, PROMPTS, seeds=range(6, 12), **options)


def test_samples_follow_the_nucleus(llama):
    with torch.no_grad():
        logits = llama.module(torch.tensor([PROMPTS[0]])).logits[:, -1]
    expected = transformers.TopPLogitsWarper(0.6)(None, logits / 0.7).softmax(-1)[0].numpy()
    options = {"temperature": 0.7, "top_p": 0.6, "end_ids": (), "batch_size": 4000}
    rows = ids_of(llama, [PROMPTS[0]] * 4000, max_new_tokens=1, **options)
    counts = Counter(row[0] for row in rows)
    assert set(counts) == set(np.flatnonzero(expected)) and len(counts) > 2
    assert max(abs(count / 4000 - expected[token]) for token, count in counts.items()) < 0.025


def test_ends(llama):
    (free,) = generate(llama, PROMPTS[:1], max_new_tokens=12, end_ids=())
    assert free.finish_reason == "length"
    (ended,) = generate(llama, PROMPTS[:1], max_new_tokens=12, end_ids=[free.ids[5]])
    assert (ended.ids, ended.finish_reason) == (free.ids[: free.ids.index(free.ids[5])], "stop")
    letter = next(c for c in free.text[1:] if c.isascii())
    (stopped,) = generate(llama, PROMPTS[:1], max_new_tokens=12, end_ids=(), stop=[letter])
    assert stopped.text == free.text[: free.text.index(letter) + 1]
    with pytest.raises(WtvError, match="Row 2 .* no room"):
        list(generate(llama, [[5], [5] * llama.context], max_new_tokens=1))


def test_finished_rows_leave_the_batch(llama):
    sizes = []
    hook = llama.module.lm_head.register_forward_hook(lambda _, x, y: sizes.append(len(y)))
    ids_of(llama, PROMPTS[:3], max_new_tokens=[2, 6, 4], end_ids=())
    hook.remove()
    assert sizes[-6:] == [3, 3, 2, 2, 1, 1]
