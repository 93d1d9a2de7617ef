"""The layers N.attn and N.mlp, and the head."""

import numpy as np
import pytest
import tiny
import torch

import wtv
from wtv.engine.model.head import NoHead, find_head
from wtv.layers import describe, layer_names, select_layers

# For each family, the module that ends its attention part, read from its source by eye.
FAMILIES = {
    "llama": ("self_attn", {}),
    "mistral": ("self_attn", {}),
    "qwen3": ("self_attn", {}),
    "gpt2": ("attn", {}),
    "gemma2": ("post_attention_layernorm", {}),
    "gemma3_text": ("post_attention_layernorm", {}),
    "olmo2": ("post_attention_layernorm", {}),
    "glm4": ("post_self_attn_layernorm", {}),
    "gpt_neox": ("attention", {}),
    "phi": ("self_attn", {}),
    "phi3": ("self_attn", {}),
    "cohere": ("self_attn", {}),
    "falcon": ("self_attention", {}),
    "bloom": ("self_attention.dense", {}),
    "granite": ("self_attn", {"residual_multiplier": 0.22, "logits_scaling": 8.0}),
    "mixtral": ("self_attn", {"num_local_experts": 3}),
    "gpt_oss": ("self_attn", {"num_local_experts": 3, "num_experts_per_tok": 2}),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    ending, settings = FAMILIES[request.param]
    folder = tiny.save_model(tmp_path_factory.mktemp("m"), request.param, **settings)
    return wtv.load_model(folder, device="cpu"), ending


def test_parts_add_up_to_the_blocks_change(family, extract, out):
    model, ending = family
    extract(model, layers="all,all.attn,all.mlp", pool="tokens")
    with wtv.open(out) as dump:
        states = {layer: dump.states(layer, "tokens") for layer in dump.layers}
        ids = torch.tensor(dump.token_ids(0)).long()[None]
    for before, block in [("embed", "0"), ("0", "1"), ("1", "2")]:
        added = states[f"{block}.attn"] + states[f"{block}.mlp"]
        assert tiny.relative(added, states[block] - states[before]).max() < 1e-4

    seen = []

    def keep(_, __, output):
        seen.append((output[0] if isinstance(output, tuple) else output).clone())

    with model.anatomy.blocks[1].get_submodule(ending).register_forward_hook(keep):
        model.module(input_ids=ids)
    expected = seen[0][0].numpy() * getattr(model.config, "residual_multiplier", 1)
    assert tiny.relative(states["1.attn"][: ids.shape[1]], expected).max() < 1e-4


def test_head_gives_the_models_own_logits(family):
    model, _ = family
    head, states = find_head(model), {}
    inputs = {"input_ids": torch.arange(40, 52)[None]}
    with torch.no_grad():
        model.anatomy.run(inputs, ["2"], lambda layer, seen: states.update({layer: seen}))
        logits = head.logits(head.normed(states["2"]))
        assert torch.allclose(logits, model.module(**inputs).logits[0], atol=1e-4)


def test_a_head_with_layers_of_its_own_is_refused(tmp_path):
    config = tiny.config("bert", is_decoder=True)
    torch.manual_seed(0)
    tiny.transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(NoHead):
        find_head(wtv.load_model(tmp_path, device="cpu", head=True))


@pytest.mark.parametrize("kind", ["gemma2", "granite"])
def test_parts_are_found_in_bfloat16(kind, tmp_path):
    ending, settings = FAMILIES[kind]
    model = wtv.load_model(
        tiny.save_model(tmp_path, kind, **settings), device="cpu", dtype="bfloat16"
    )
    model.anatomy.find_parts(["2.attn"], model.device)
    part = model.anatomy.parts["2.attn"]
    assert part.module is model.anatomy.blocks[2].get_submodule(ending)
    assert np.isclose(part.scale, settings.get("residual_multiplier", 1), rtol=0.01)


@pytest.mark.parametrize("kind", ["bert", "albert", "mamba"])
def test_parts_that_do_not_add_up_are_refused(kind, tmp_path, extract, out):
    with pytest.raises(wtv.WtvError, match="no layer 1.mlp"):
        extract(tiny.save_model(tmp_path / "m", kind), layers="1.mlp")
    assert not out.exists()


def test_notation():
    names = layer_names(4)
    chosen = select_layers("1-2.attn,-1.MLP,2", names, 4, parts=True)
    assert chosen == ["1.attn", "2.attn", "2", "3.mlp"]
    assert select_layers(describe(chosen), names, 4, parts=True) == chosen
    assert select_layers("all", names, 4, parts=True) == names
    assert select_layers("all.attn", chosen, 4) == ["1.attn", "2.attn"]
    with pytest.raises(wtv.WtvError, match="no layer 'final.mlp'"):
        select_layers("final.mlp", names, 4, parts=True)
