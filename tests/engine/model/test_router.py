"""The layers N.router."""

import numpy as np
import pytest
import torch
import transformers

import wtv
from scripts.experiments.tensor_parallel import save_family
from wtv.engine.model.router import Router


def softmax_of_two_largest(logits, _):
    least = logits.topk(2).values[:, -1:]
    return logits.masked_fill(logits < least, -torch.inf).softmax(-1)


def two_largest_of_softmax(logits, _):
    return logits.softmax(-1) * (softmax_of_two_largest(logits, _) > 0)


def best_group_after_bias(logits, gate):
    """DeepSeek-V3's report: the bias and the groups choose, and the plain scores weigh."""
    biased = (logits.sigmoid() + gate.e_score_correction_bias).unflatten(1, (2, 4))
    group = biased.topk(2).values.sum(-1).argmax(-1)
    allowed = biased.masked_fill((torch.arange(2) != group[:, None])[..., None], -torch.inf)
    weights = logits.sigmoid() * (softmax_of_two_largest(allowed.flatten(1), gate) > 0)
    return 2.5 * weights / weights.sum(-1, keepdim=True)


# Each family's gate, its published rule, and its blocks that have experts.
RULES = {
    "mixtral": ("gate", softmax_of_two_largest, [0, 1]),
    "qwen3_moe": ("gate", two_largest_of_softmax, [1]),
    "gpt_oss": ("router", softmax_of_two_largest, [0, 1]),
    "deepseek_v3": ("gate", best_group_after_bias, [1]),
}


@pytest.mark.parametrize("family", RULES)
def test_a_router_holds_the_models_own_weights(family, tmp_path, extract, out):
    name, rule, blocks = RULES[family]
    folder = save_family(family, tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    gate = plain.model.layers[1].mlp.get_submodule(name)
    if family == "deepseek_v3":
        gate.e_score_correction_bias.copy_(torch.linspace(0.3, -0.3, 8))
        plain.save_pretrained(folder)
    assert extract(folder, layers="all.router", pool="tokens,mean")["path"] == "packed"

    given = []
    gate.register_forward_pre_hook(lambda _, args: given.append(args[0].flatten(0, -2)))
    with wtv.open(out) as dump, torch.no_grad():
        assert dump.layers == [f"{block}.router" for block in blocks]
        for row in range(len(dump)):
            plain(torch.tensor(dump.token_ids(row)).long()[None])
            logits = torch.nn.functional.linear(
                given[row], gate.weight, getattr(gate, "bias", None)
            )
            expected, stored = rule(logits, gate).numpy(), dump.states("1.router", "tokens", [row])
            assert np.array_equal(stored > 0, expected > 0)
            assert np.allclose(stored, expected, atol=1e-5)
            if len(expected) > 1:  # as at every layer, the first token is left out
                usage = dump.states("1.router", "mean", [row])[0]
                assert np.allclose(usage, expected[1:].mean(axis=0), atol=1e-5)


def test_a_dense_layer_is_refused_by_name(llama, tmp_path, extract, out):
    mixed = save_family("qwen3_moe", tmp_path)
    for model, layer in [(llama, "1.router"), (llama, "all.router"), (mixed, "0.router")]:
        with pytest.raises(wtv.WtvError, match=f"no layer '{layer}': a dense block has no router"):
            extract(model, layers=layer)
    assert not out.exists()


def test_weights_that_the_experts_do_not_go_by_are_refused(tmp_path, extract, monkeypatch):
    right = Router.weights
    monkeypatch.setattr(Router, "weights", lambda *given: right(*given).roll(1, dims=1))
    with pytest.raises(wtv.WtvError, match="no layer '1.router'"):
        extract(save_family("mixtral", tmp_path), layers="1.router")


@pytest.mark.slow
def test_routers_are_analysed_like_any_layer(tmp_path, extract, out):
    rows = [
        {"problem": f"{n} {word * 6}", "word": word} for n in range(20) for word in ("up", "DOWN")
    ]
    model = save_family("mixtral", tmp_path)
    record = extract(model, rows, layers="1,all.router", pool="mean", dtype="bfloat16")
    assert record["path"] == "packed"
    with wtv.open(out) as dump:
        usage = dump.states("1.router", "mean")
    assert np.allclose(usage.sum(axis=1), 1)
    variances = np.linalg.svd(usage - usage.mean(axis=0), compute_uv=False) ** 2
    needed = 1 + np.searchsorted(np.cumsum(variances) / variances.sum(), 0.8)
    assert wtv.dim(out, layers="1.router").table["dim"].tolist() == [needed]
    assert wtv.map(out, layer="1.router", plot=tmp_path / "map.png").findings
    probed = wtv.probe(out, target="word").table.set_index("layer")
    assert probed.loc["0.router", "score"] > 0.9
