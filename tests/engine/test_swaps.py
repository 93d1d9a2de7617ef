"""Swaps against checkpoints that were put together by hand."""

import numpy as np
import pytest
import tiny
import torch
import transformers

import wtv
from wtv.engine.model.source import open_model
from wtv.engine.swaps import parent as weights
from wtv.engine.swaps.parent import Parent, Swap, load_parent, require_same_tokens
from wtv.engine.swaps.passes import score_swaps
from wtv.errors import WtvError
from wtv.options import ModelOptions
from wtv.problems.tokens import Tokens

RNG = np.random.default_rng(0)
ROWS = [[*range(5, 25), *RNG.integers(3, 250, length)] for length in (3, 9, 1, 30)]
FIRST = np.array([1, 22, 20, 25])
SWAPS = [Swap(1, 2, "both"), Swap(2, 2, "mlp"), Swap(0, 2, "attn"), Swap(0, 0, "both")]
PARTS = {"attn": "attn.|attention.", "mlp": "mlp.|block_sparse_moe.|fc1|fc2"}


def plain(folder, dtype="float32"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def tuned(parent, folder, names="", edit=None):
    model = plain(parent)
    torch.manual_seed(1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight += 0.05 * torch.randn_like(weight) * (names in name)
    if edit:
        edit(model)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def losses(model):
    found = []
    for row, first in zip(map(torch.tensor, ROWS), FIRST, strict=True):
        logits = model(row[None]).logits[0, first - 1 : -1].float()
        found.append(torch.nn.functional.cross_entropy(logits, row[first:]).item())
    return np.array(found)


def by_hand(child, parent, swap):
    model = plain(child)
    words = PARTS.get(swap.part, "").split("|")
    chosen = {
        name: weight
        for name, weight in plain(parent).state_dict().items()
        if any(f".{block}." in name for block in range(swap.first, swap.last + 1))
        and any(word in name for word in words)
    }
    model.load_state_dict(chosen, strict=False)
    return model


def pair(child, parent, **options):
    source = open_model(child, ModelOptions(device="cpu", **options))
    other = load_parent(open_model(parent, ModelOptions(device="cpu")), source)
    return Parent(source.load(), other)


def scored(parent, swaps=SWAPS):
    batches = score_swaps(parent, Tokens.join(ROWS), FIRST, swaps)
    found = dict(each for batch in batches for each in batch)
    return [found[row] for row in range(len(ROWS))]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gpt2", {}),
        ("bloom", {}),  # padded, and its blocks return tuples
        ("mixtral", {"num_local_experts": 4}),  # its files name the experts one by one
        ("gemma3_text", {}),
    ],
)
def test_swaps_equal_checkpoints_built_by_hand(kind, settings, tmp_path):
    def halved(model):
        model.bfloat16()

    parent = tiny.save_model(tmp_path / "parent", kind, edit=halved, **settings)
    child = tuned(parent, tmp_path / "child")
    found = scored(pair(child, parent))
    assert [own.child for own in found] == pytest.approx(losses(plain(child)), abs=1e-4)
    assert [own.parent for own in found] == pytest.approx(losses(plain(parent)), abs=1e-4)
    for at, swap in enumerate(SWAPS):
        expected = losses(by_hand(child, parent, swap))
        assert [own.swapped[at] for own in found] == pytest.approx(expected, abs=1e-4)
        assert np.abs(expected - losses(plain(child))).max() > 1e-3


def test_blocks_before_a_change_are_skipped_and_their_states_are_equal(llama, tmp_path):
    child = tuned(llama, tmp_path, "layers.2.mlp")
    parent, calls = pair(child, llama), []
    parent.blocks[0].mlp.register_forward_hook(lambda _, x, __: calls.append(x[0].shape[1]))
    found = scored(parent)
    assert calls.count(max(calls)) == 1
    assert found[0].swapped.tolist() == [found[0].parent] * 2 + [found[0].child] * 2

    ids = torch.tensor(ROWS[1])[None]
    ours, theirs = (plain(each).model(ids)[0][0, FIRST[1] - 1 : -1] for each in (child, llama))
    expected = ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).mean().item()
    assert found[1].changes[:3].tolist() == [0, 0, 0] and found[1].changes[3] > 0
    assert found[1].changes[4] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_an_adapter_on_its_base(llama, tmp_path, dtype, tolerance):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(plain(llama), config)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    found = scored(pair(tmp_path / "adapter", llama, dtype=dtype))
    assert [own.parent for own in found] == pytest.approx(losses(plain(llama)), abs=tolerance)
    expected = losses(by_hand(tmp_path / "merged", llama, SWAPS[2]))
    assert [own.swapped[2] for own in found] == pytest.approx(expected, abs=tolerance)
    assert np.abs(expected - [own.child for own in found]).max() > 0.2


def test_a_child_with_more_tokens_and_other_rotary_frequencies(llama, tmp_path):
    def extend(model):
        model.resize_token_embeddings(264, mean_resizing=False)
        model.config.rope_parameters["rope_theta"] = 100.0

    child = tuned(llama, tmp_path, edit=extend)
    found = scored(pair(child, llama), [])
    assert [own.parent for own in found] == pytest.approx(losses(plain(llama)), abs=1e-4)
    sources = [open_model(each, ModelOptions()) for each in (child, llama)]
    with pytest.raises(WtvError, match="no embedding"):
        require_same_tokens(*sources, np.array([5, 260]))


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("qwen2", {}, "model_type"),
        ("llama", {"num_hidden_layers": 2}, "num_hidden_layers"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_checkpoints_that_do_not_fit(llama, tmp_path, kind, settings, cause):
    with pytest.raises(WtvError, match=f"do not fit.*{cause}"):
        pair(llama, tiny.save_model(tmp_path, kind, **settings))


@pytest.mark.parametrize("moment", ["never", "in a block", "while undoing"])
def test_the_model_is_unchanged_afterwards(llama, tmp_path, monkeypatch, moment):
    model = wtv.load_model(tuned(llama, tmp_path), device="cpu")
    before, expected = dict(model.module.named_parameters()), losses(model.module)
    parent = pair(model, llama)

    def interrupt(*_):
        if model.module.lm_head.weight is not before["lm_head.weight"]:
            raise KeyboardInterrupt

    if moment == "in a block":
        parent.blocks[1].mlp.register_forward_hook(interrupt)
    if moment == "while undoing":
        monkeypatch.setattr(weights, "restore", interrupt)
    if moment == "never":
        scored(parent)
    else:
        with pytest.raises(KeyboardInterrupt):
            scored(parent)
    assert all(weight is before[name] for name, weight in model.module.named_parameters())
    assert losses(model.module).tolist() == expected.tolist()
