"""Every path against each row run alone, unpadded, in float32 with eager attention."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from accelerate import dispatch_model
from transformers.models.llama import modeling_llama

import wtv
from scripts.support.offline import in_memory
from wtv.engine.tuning import processor, products

LONGROPE = {
    "max_position_embeddings": 256,
    "original_max_position_embeddings": 40,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
    },
}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 20,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 259,
    "hidden_size_per_layer_input": 8,
}
CAUSAL = {
    "keys shared between blocks": ("gemma4_text", "packed", SHARED_KEYS),
    "gpt2": ("gpt2", "packed", {}),
    "llama": ("llama", "packed", {}),
    "window of 4": ("mistral", "packed", {"sliding_window": 4}),
    "window past the start-up check": ("mistral", "packed", {"sliding_window": 30}),
    "experts": ("mixtral", "packed", {"num_local_experts": 4}),
    "narrow values": (
        "deepseek_v3",
        "packed",
        LATENT | {"v_head_dim": 4, "num_key_value_heads": 4},
    ),
    "projected final": ("opt", "packed", {"word_embed_proj_dim": 16, "ffn_dim": 48}),
    "soft cap": ("gemma2", "packed", {"attn_logit_softcapping": 2.0, "sliding_window": 4}),
    "longrope": ("phi3", "padded", LONGROPE),
    "alibi, tuples": ("bloom", "padded", {}),
    "state space": ("mamba", "padded", {"state_size": 4}),
    "hybrid": ("lfm2", "padded", {"layer_types": ["conv", "full_attention", "conv"]}),
    "attention sinks": ("gpt_oss", "packed", {"num_local_experts": 4, "sliding_window": 4}),
    "lists": ("openai-gpt", "padded", {}),
}


@pytest.mark.parametrize("case", CAUSAL)
def test_decoder(case, tmp_path, extract, out):
    kind, path, settings = CAUSAL[case]
    folder = tiny.save_model(tmp_path / "model", kind, chat=tiny.CHAT, **settings)
    assert extract(folder, batch_tokens=150)["path"] == path
    assert tiny.worst_error(out, tiny.plain_model(folder)) < 1e-4


@pytest.mark.skipif(not processor.has_one_dnn_on_x86(), reason="needs oneDNN on x86")
@pytest.mark.parametrize("case", ["gpt2", "llama", "experts"])
@pytest.mark.parametrize("capability", ["DEFAULT", "AVX2", "AVX512"])
def test_either_matrix_library(capability, case, monkeypatch, tmp_path, extract, out):
    kind, path, settings = CAUSAL[case]
    folder = tiny.save_model(tmp_path / "model", kind, **settings)
    calls, linear = [], products._linear
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(processor, "HAS_AVX512", capability == "AVX512")
    monkeypatch.setattr(products, "_linear", lambda *args: calls.append(1) or linear(*args))
    assert extract(folder)["path"] == path
    assert bool(calls) == (capability != "DEFAULT")
    assert tiny.worst_error(out, tiny.plain_model(folder)) < 1e-4


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "albert", "fnet", "xlm"])
def test_encoder(kind, tmp_path, extract, out):
    """ALBERT shares one block, FNet cannot be padded, and XLM has no list of blocks."""
    folder = tiny.save_model(tmp_path / "model", kind, adds_start=True)
    assert extract(folder)["path"] == "padded"
    plain = tiny.plain_model(folder)
    if kind == "xlm":
        plain.modules = list  # it has no block for the reference to hook
    assert tiny.worst_error(out, plain, causal=False) < 1e-4


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("problems", [["1+1", "2 + 2 = ?"], ["only one"], ["x"]])
def test_raw_rows_of_gpt2(problems, pack, tmp_path, extract, out):
    folder = tiny.save_model(tmp_path / "model", "gpt2", pad_token_id=None)
    assert extract(folder, problems, pack=pack)["tokens"] == sum(map(len, problems))
    assert tiny.worst_error(out, tiny.plain_model(folder)) < 1e-4


def test_text_decoder_beside_a_deeper_vision_tower(tmp_path, extract, out):
    vision = {"num_hidden_layers": 5, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=tiny.config("gemma3_text", sliding_window=4).to_dict(),
        vision_config=vision | {"hidden_size": 64, "intermediate_size": 64},
        mm_tokens_per_image=4,
    )
    folder = tiny.save_model(tmp_path / "model", config, chat=tiny.CHAT)
    extract(folder)
    with wtv.open(out) as dump:
        assert dump.layers == ["embed", "0", "1", "2", "final"]
    assert tiny.worst_error(out, tiny.plain_model(folder).language_model) < 1e-4


def smear(x):
    return x + 1e-3 * torch.nn.functional.pad(x, (0, 0, 1, -1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_unknown_architecture_with_a_faint_leak_is_not_packed(dtype, llama, tmp_path, extract, out):
    """Nothing in its configuration or its modules shows that it mixes neighbours."""

    class Smearing(modeling_llama.LlamaMLP):
        def forward(self, x):
            return super().forward(smear(x))

    module = tiny.plain_model(llama, dtype)
    module.layers[1].mlp.__class__ = Smearing
    assert extract(in_memory(module, tiny.tokenizer(tiny.CHAT), tmp_path))["path"] == "padded"
    assert dtype != torch.float32 or tiny.worst_error(out, module) < 1e-4


def test_unknown_architecture_that_ignores_positions(llama, tmp_path, extract, out):
    module = tiny.plain_model(llama)
    module.rotary_emb.register_forward_pre_hook(
        lambda _, args, kwargs: ((args[0], torch.arange(args[0].shape[1])[None]), {}),
        with_kwargs=True,
    )
    assert extract(in_memory(module, tiny.tokenizer(tiny.CHAT), tmp_path))["path"] == "padded"
    assert tiny.worst_error(out, module) < 1e-4


def test_unknown_architecture_that_mixes_rows(llama, tmp_path, extract, out):
    module = tiny.plain_model(llama)
    module.layers[0].mlp.register_forward_hook(lambda _, x, y: y - y.mean(dim=0) / 2)
    extract(in_memory(module, tiny.tokenizer(), tmp_path), ["one", "two", "three"])
    assert tiny.worst_error(out, module) < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("pack", [True, False])
def test_a_neighbour_changes_nothing(dtype, pack, llama, extract, out):
    seen = []
    for first in ("aaaaaaaa", "What is?"):
        extract(llama, [first, "Add 2 and 3."], dtype=dtype, pack=pack)
        with wtv.open(out) as dump:
            seen.append([dump.states("final", "tokens", [row]) for row in (0, 1)])
    assert not np.array_equal(seen[0][0], seen[1][0])
    assert np.array_equal(seen[0][1], seen[1][1])


def test_bfloat16_is_as_close_to_float32_as_the_plain_model(llama, extract, out):
    assert extract(llama, dtype="bfloat16")["path"] == "packed"
    exact, plain = tiny.plain_model(llama), tiny.plain_model(llama, torch.bfloat16)
    assert 0 < tiny.rounding_ratio(out, exact, plain) <= 1.5


@pytest.mark.slow
def test_rounding_in_a_deep_model_is_not_taken_for_a_fault(tmp_path, extract):
    sizes = {"num_hidden_layers": 64, "hidden_size": 64, "head_dim": 16, "intermediate_size": 224}
    folder = tiny.save_model(tmp_path / "model", "llama", initializer_range=0.16, **sizes)
    assert extract(folder, ["1+1"], dtype="bfloat16", layers="final")["path"] == "packed"


@pytest.mark.parametrize("pack", [True, False])
def test_blocks_offloaded_to_disk(pack, llama, tmp_path, extract, out):
    model = wtv.load_model(llama, device="cpu", head=False)
    places = dict.fromkeys(["embed_tokens", "layers.1", "layers.2"], "disk")
    places |= dict.fromkeys(["layers.0", "norm", "rotary_emb"], "cpu")
    dispatch_model(model.module, places, offload_dir=tmp_path / "offload")
    assert model.module.layers[1].mlp.up_proj.weight.is_meta
    assert extract(model, pack=pack)["path"] == ("packed" if pack else "padded")
    assert tiny.worst_error(out, tiny.plain_model(llama)) < 1e-4


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("gpt2", "packed"),
        ("bert-base-uncased", "padded"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "packed"),
    ],
)
@pytest.mark.slow
def test_real_model(name, path, extract, out, record_property):
    problems = ["Add 2 and 3.", "What is the last digit of $7^{2024}$? Explain why.", "1+1"]
    assert extract(name, problems)["path"] == path
    error = tiny.worst_error(out, tiny.plain_model(name), causal="bert" not in name)
    record_property("error", float(error))
    assert error < 1e-4
