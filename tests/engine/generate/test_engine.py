"""Generation against each row run alone, in float32, with eager attention and no cache."""

import itertools
import json
import logging
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import tiny
import torch
import transformers

import wtv
from scripts.support.generation import cache_of, chi_square, greedy_alone, ids_of, watched
from wtv.engine.generate import fallback, loop
from wtv.engine.generate.engine import generate
from wtv.engine.intervene import steered
from wtv.engine.tuning import tiling
from wtv.errors import WtvError
from wtv.options import Sampling
from wtv.progress import counted_tokens

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 70,
}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
GEMMA_4 = {  # as the larger ones, whose full layers have fewer key heads
    "layer_types": ["sliding_attention"] * 2 + ["full_attention"],
    "sliding_window": 20,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 0,
}
PAGED = {
    "llama": {},
    "gpt2": {"n_positions": 72},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "gpt_neox": {},
    "qwen3": {"head_dim": 12},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 2.0},
    "gemma3_text": {"sliding_window": 20, "sliding_window_pattern": 2},
    "gemma4_text": GEMMA_4,
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 4},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": LATENT | {"v_head_dim": 4, "num_key_value_heads": 4},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 70},
}
PADDED = {
    "gpt_neo": {
        "attention_types": [[["global", "local", "global"], 1]],
        "window_size": 4,
        "max_position_embeddings": 72,
    },
    "bloom": {},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
}
EQUAL_LENGTHS = {"openai-gpt": {}, "mamba": {"state_size": 4}}
MODELS = PAGED | PADDED | EQUAL_LENGTHS

TEXT = np.random.default_rng(0).integers(3, 259, 300).tolist()
# Rows that share a page, a part of one and nothing; two that are equal; several that fill a page.
PROMPTS = [
    TEXT[:60],
    TEXT[:30] + TEXT[100:131],
    TEXT[200:201],
    TEXT[:66],
    TEXT[:66],
    TEXT[210:219],
    TEXT[220:229],
]
LIMITS = [9, 8, 3, 8, 2, 7, 1]


@pytest.fixture(autouse=True)
def tiles_for_short_runs(monkeypatch):
    monkeypatch.setattr(tiling, "LEAST_STEPS", 1)


def load(folder, kind):
    tiny.save_model(folder, kind, **MODELS[kind])
    return wtv.load_model(folder, device="cpu")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return load(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def expected(llama):
    return greedy_alone(llama.module, PROMPTS, LIMITS)


def greedy(model, **options):
    return ids_of(model, PROMPTS, Sampling(), limits=LIMITS, end_ids=(), **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_greedy_equals_each_row_alone(tmp_path, kind, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "wtv")
    monkeypatch.setattr(fallback, "SPARE_TOKENS", 4)
    model = load(tmp_path, kind)
    model.module.generation_config.repetition_penalty = 5.0
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    expected = greedy_alone(plain, PROMPTS, LIMITS, model.context)
    assert greedy(model) == expected
    assert "Going on without" not in caplog.text
    assert ("padded batches" in caplog.text) == (kind not in PAGED)
    assert ("holds one length" in caplog.text) == (kind in [*EQUAL_LENGTHS, "phi3"])
    if kind in PAGED:
        with cache_of(pages=3), watched() as run:
            assert greedy(model) == expected
        assert run.scheduler.evictions > 0 or any(run.scheduler.windows)  # a ring does not grow


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_sharing_chunks_steps_and_evictions(llama, seed, either_cache, monkeypatch):
    rng = np.random.default_rng(seed)
    prompts = [TEXT[: rng.integers(0, 140)] + TEXT[-rng.integers(1, 5) :] for _ in range(8)]
    prompts += prompts[:2]
    limits = rng.integers(1, 14, len(prompts)).tolist()
    monkeypatch.setitem(loop.STEPS, "cpu", [1, 8, 3, 8][seed])
    monkeypatch.setattr(loop, "token_budget", lambda _: [1024, 50, 17, 100][seed])
    with cache_of(pages=[40, 6, 5, 4][seed]):
        got = ids_of(llama, prompts, Sampling(), limits=limits, end_ids=(), batch_size=9 - seed)
    assert got == greedy_alone(llama.module, prompts, limits)


def test_plain_runs_each_row_alone_in_the_models_own_code(llama, expected):
    seen = set()

    def look(layer, args, _):
        seen.add((len(args[0]), llama.config._attn_implementation, "forward" in vars(layer)))

    with llama.anatomy.blocks[0].mlp.up_proj.register_forward_hook(look), watched() as run:
        assert greedy(replace(llama, plain=True)) == expected
    assert seen == {(1, "sdpa", False)} and run.speedups is None


def test_wrong_tiles_are_not_used(llama, expected, monkeypatch, caplog):
    monkeypatch.setattr(tiling, "_parts", lambda _, layers: [torch.zeros_like] * len(layers))
    with watched() as run:
        assert greedy(llama) == expected
    assert "Going on without tiled weights" in caplog.text and run.scheduler


@pytest.mark.parametrize(("limit", "tiles"), [(3, False), (4, True)])
def test_weights_are_tiled_only_for_enough_steps(llama, limit, tiles, monkeypatch):
    monkeypatch.setattr(tiling, "LEAST_STEPS", 8)
    with patch.object(tiling, "tiled_weights", wraps=tiling.tiled_weights) as tiled:
        ids_of(llama, PROMPTS[5:], Sampling(limit), batch_size=1)
    assert tiled.called == tiles


def test_the_experts_code_does_not_depend_on_the_number_of_rows(tmp_path):
    model = load(tmp_path, "mixtral")
    before, seen = model.config._experts_implementation, []
    experts = model.anatomy.blocks[0].mlp.experts
    with experts.register_forward_hook(
        lambda *_: seen.append(experts.config._experts_implementation)
    ):
        ids_of(model, PROMPTS[5:], Sampling(2))
    assert seen[-1] == "grouped_mm" and model.config._experts_implementation == before


def test_a_row_that_outgrows_the_cache_goes_on_without_pages(llama, expected):
    with cache_of(pages=1), watched() as run:
        assert greedy(llama) == expected
    assert {sequence.index for sequence in run.scheduler.too_long} == {0, 1, 3, 4}


def test_unpaged_rows_that_outgrow_their_room_go_on_in_smaller_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(fallback, "PLANNED_STEPS", 2)
    monkeypatch.setattr(fallback, "_cache_tokens", lambda _: 24)
    for kind in ("bloom", "mamba"):
        model = load(tmp_path / kind, kind)
        got = ids_of(model, PROMPTS[5:], Sampling(7), end_ids=())
        assert got == greedy_alone(model.module, PROMPTS[5:], [7, 7])


def test_the_room_of_unpaged_rows_follows_what_each_layer_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(fallback, "free_bytes", lambda _: 2 * 128 * 1000)
    # Its one attention layer holds a key and a value of 2 heads x 8 floats: 128 bytes a token.
    assert fallback._cache_tokens(load(tmp_path, "lfm2")) == 1000


def watch(model):
    """A list that gets the number of tokens in each forward pass, and the hook that fills it."""
    sizes = []
    table = model.module.get_input_embeddings()
    return sizes, table.register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))


def test_samples_and_the_template_are_computed_once(llama):
    first, second = TEXT[:150], TEXT[:24] + TEXT[200:250]
    sizes, hook = watch(llama)
    with hook:
        ids_of(llama, [first, second] * 4, Sampling(1))
    assert sizes[-2:] == [149 + 49, 8]


def test_a_finished_row_is_replaced_at_once(llama):
    sizes, hook = watch(llama)
    with hook:
        ids_of(llama, [[5], [6], [7]], Sampling(), limits=[2, 6, 3], end_ids=(), batch_size=2)
    assert sizes[-6:] == [2, 2, 2, 2, 2, 1]


def test_answers_arrive_before_the_run_ends_and_closing_restores_the_model(llama):
    before = llama.config._attn_implementation
    sizes, hook = watch(llama)
    rows = generate(llama, [[5], [6]], Sampling(), limits=[500, 2], end_ids=())
    with hook, closing(rows):
        assert next(rows).index == 1
        assert len(sizes) < 20 and torch.is_grad_enabled()
    assert llama.config._attn_implementation == before
    assert not any("forward" in vars(module) for module in llama.module.modules())


@pytest.mark.parametrize("kind", ["llama", "bloom", "mamba"])
def test_samples_depend_on_the_seed_and_not_on_the_batch(tmp_path, kind):
    model = load(tmp_path, kind)
    sampling = Sampling(6, temperature=2.0, top_p=0.95)
    together = ids_of(model, PROMPTS, sampling, seeds=range(7))
    assert together[3] != together[4]
    assert together[4:] == ids_of(model, PROMPTS[4:], sampling, seeds=range(4, 7), batch_size=1)
    with cache_of(pages=3):
        assert together == ids_of(model, PROMPTS, sampling, seeds=range(7))


@pytest.mark.parametrize(("top_p", "top_k"), [(1.0, 0), (0.6, 0), (1.0, 5), (0.8, 8)])
def test_samples_follow_the_exact_distribution(llama, top_p, top_k):
    with torch.no_grad():
        logits = llama.module(torch.tensor(PROMPTS[5:6])).logits[0, -1]
    sampling = Sampling(1, temperature=1.3, top_p=top_p, top_k=top_k)
    rows = ids_of(llama, PROMPTS[5:6] * 2000, sampling, end_ids=(), batch_size=2000)
    assert chi_square(np.ravel(rows), logits, sampling) > 1e-3
    assert chi_square(np.ravel(rows), logits * 2, sampling) < 1e-3


def test_ends(llama):
    def one(stop=(), end_ids=(), **options):
        sampling = Sampling(70, stop=stop)
        (made,) = generate(llama, PROMPTS[:1], sampling, end_ids=end_ids, **options)
        return made

    free = one()
    assert (len(free.ids), free.finish_reason) == (70, "length")
    ended = one(end_ids=[free.ids[5]])
    assert (ended.ids, ended.finish_reason) == (free.ids[: free.ids.index(free.ids[5])], "stop")

    letter = next(c for c in free.text[8:] if c.isascii() and c not in free.text[:8])
    kept = free.text.partition(letter)[0]
    sizes, hook = watch(llama)
    with hook:
        stopped = one(stop=["never said", letter])
    assert (stopped.text, stopped.finish_reason) == (kept, "stop")
    assert stopped.ids == free.ids[: len(stopped.ids)] and len(sizes) < len(stopped.ids) + 30
    assert llama.tokenizer.decode(stopped.ids) == kept
    assert one(ends_at=lambda index, text: len(kept) if letter in text else None) == stopped
    assert one(ends_at=lambda index, text: index).ids == []
    with pytest.raises(WtvError, match="Row 2 .* no room"):
        list(generate(llama, [[5], [5] * llama.context], Sampling(1)))


@pytest.mark.parametrize("sampling", [Sampling(4), Sampling(4, temperature=1.0, top_p=0.9)])
def test_logits_that_are_not_finite(llama, sampling):
    def spoil(_, ids, states):
        return states.masked_fill(ids[0][..., None] == 250, torch.nan)

    hook = llama.module.get_input_embeddings().register_forward_hook(spoil)
    with hook, pytest.raises(WtvError, match="not finite"):
        ids_of(llama, [[5], [250, 7]], sampling)


@pytest.mark.parametrize("layer", ["embed", "1", "final"])
def test_steering(llama, expected, layer):
    with steered(llama, layer, np.random.default_rng(0).standard_normal(32) * 3):
        assert greedy(llama) == greedy_alone(llama.module, PROMPTS, LIMITS) != expected


@pytest.mark.parametrize("kind", ["llama", "bloom", "mamba"])
@pytest.mark.slow
def test_running_out_of_memory_goes_on_with_fewer_rows(tmp_path, kind, caplog):
    model = load(tmp_path, kind)
    prompts = [TEXT[start : start + 5] for start in range(24)]
    expected = greedy_alone(model.module, prompts, [3] * 24)
    most_tokens = 20

    def allocate(_, ids, __):
        if ids[0].numel() > most_tokens:
            torch.empty(1 << 50, dtype=torch.uint8)

    with model.module.get_input_embeddings().register_forward_hook(allocate):
        assert ids_of(model, prompts, Sampling(3), end_ids=()) == expected
        assert "Out of memory. Going on with" in caplog.text
        most_tokens = 0
        with pytest.raises(WtvError, match="Row 1 .* does not fit in memory even alone"):
            ids_of(model, prompts[:1], Sampling(3))


@pytest.mark.parametrize("failing", range(3))
def test_running_out_of_memory_once_in_the_self_check(llama, expected, failing, caplog):
    """In the reference, in the check of the tiles, and in the check of the steps."""
    calls = itertools.count()

    def run_out_once(*_):
        if next(calls) == [0, 4, 7][failing]:
            raise torch.OutOfMemoryError("CUDA out of memory")

    with llama.module.lm_head.register_forward_pre_hook(run_out_once), watched() as run:
        assert greedy(llama) == expected
    assert run.scheduler and [record.levelname for record in caplog.records] == ["WARNING"]
    assert "self-check" in caplog.text


def test_each_new_token_counts_as_progress(llama):
    before = counted_tokens()
    greedy(llama)
    assert counted_tokens() - before == sum(LIMITS)


def test_rows_grow_back_after_memory_ran_out_once(llama):
    sizes, hook = watch(llama)

    def run_out_once(*_):
        if sizes[-1] == 40 and sizes.count(40) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    with hook, llama.module.lm_head.register_forward_pre_hook(run_out_once):
        ids_of(llama, [[5]] * 40, Sampling(24), end_ids=())
    after = sizes[sizes.index(40) + 2 :]
    assert after[0] == 20 and 40 in after


def test_a_faint_leak_between_tokens_is_not_paged(tmp_path, caplog):
    caplog.set_level(logging.INFO, "wtv")
    model = load(tmp_path, "llama")

    def smear(_, __, states):
        return states + 1e-6 * torch.nn.functional.pad(states, (0, 0, 1, -1))

    model.anatomy.blocks[1].mlp.register_forward_hook(smear)
    greedy(model)
    assert "one sequence leaks into the next" in caplog.text


def test_a_model_that_ignores_positions_is_not_paged(tmp_path, caplog):
    caplog.set_level(logging.INFO, "wtv")
    model = load(tmp_path, "llama")

    def count_from_zero(_, args, kwargs):
        return (args[0], torch.arange(args[0].shape[1])[None]), {}

    model.trunk.rotary_emb.register_forward_pre_hook(count_from_zero, with_kwargs=True)
    ids_of(model, PROMPTS[:1], Sampling(1))
    assert "padded batches: its logits differ" in caplog.text


@pytest.mark.slow
def test_solve_goes_on_with_fewer_rows_when_memory_runs_out(tmp_path):
    model = tiny.save_model(tmp_path / "model", "llama")
    problems = [f"{n} + {n}" for n in range(10, 40)]

    def solve(name):
        out = tmp_path / name
        wtv.solve(problems, model=model, out=out, max_new_tokens=4, instruction="", device="cpu")
        rows = map(json.loads, out.read_text(encoding="utf-8").split("\n")[:-1])
        return {row["problem"]: row["model_generation"] for row in rows}

    def run_out(module, inputs):
        if isinstance(module, torch.nn.Embedding) and inputs[0].numel() > 25:
            raise torch.OutOfMemoryError("CUDA out of memory")

    with torch.nn.modules.module.register_module_forward_pre_hook(run_out):
        short_of_memory = solve("short.jsonl")
    assert len(short_of_memory) == 30
    assert short_of_memory == solve("roomy.jsonl")
