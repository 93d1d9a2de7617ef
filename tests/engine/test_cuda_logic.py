"""The CUDA-only branches, driven on the CPU. This is no proof that they run on a GPU."""

from functools import partial

import pytest
import tiny
import torch
from torch._dynamo.utils import counters

from scripts.gpu import extraction as gpu_extraction
from wtv.engine.forward import tree_attention


def flash(q, k, v, q_sums, k_sums, most_q, most_k, dropout, causal, debug, **options):
    """FlashAttention's documented meaning: masks align a sequence's last query and last key."""
    assert q_sums.dtype == k_sums.dtype == torch.int32 and causal and not dropout
    assert (q_sums.diff().max(), k_sums.diff().max()) == (most_q, most_k)
    assert (q_sums[-1], k_sums[-1]) == (len(q), len(k))
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    parts, log_weights = [], []
    for a, b, c, d in zip(q_sums, q_sums[1:], k_sums, k_sums[1:], strict=False):
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * options["scale"]
        behind = torch.arange(b - a)[:, None] + (d - c) - (b - a) - torch.arange(d - c)
        hidden = (behind < 0) | (behind > options.get("window_size_left", most_k))
        scores = scores.masked_fill(hidden, -torch.inf)
        parts.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[c:d]))
        log_weights.append(scores.logsumexp(-1))
    return torch.cat(parts), torch.cat(log_weights, dim=1), *[q.new_empty(0)] * 3


@pytest.mark.parametrize("prompt", ["raw", "chat"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mistral", {"sliding_window": None}),
        ("gpt_oss", {"sliding_window": 4, "num_local_experts": 4}),  # with learned sinks
    ],
)
def test_variable_length_call(kind, settings, prompt, tmp_path, extract, out, monkeypatch):
    folder = tiny.save_model(tmp_path / "m", kind, chat=tiny.CHAT, **settings)
    monkeypatch.setattr(tree_attention, "_suits_flash", lambda *_: True)
    monkeypatch.setattr(tree_attention, "by_chunk", None)
    # Through torch's dispatcher, so that the call is checked against the operator's schema.
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash, "CPU")
        record = extract(folder, gpu_extraction.PROBLEMS, prompt=prompt, batch_tokens=256)
    assert record["path"] == "packed"
    assert tiny.worst_error(out, tiny.plain_model(folder)) < 1e-4


@pytest.mark.slow
def test_blocks_compile_to_one_graph_for_all_layers_and_sizes(
    llama, extract, out, monkeypatch, caplog
):
    strict = partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", strict)
    counters.clear()
    torch.compiler.reset()
    monkeypatch.setattr(torch._dynamo.config, "error_on_recompile", True)
    assert extract(llama, compile=True, batch_tokens=64)["blocks"] == "compiled", caplog.text
    assert counters["stats"]["calls_captured"] > 0
    assert tiny.worst_error(out, tiny.plain_model(llama)) < 1e-4


def test_a_failing_compiler_only_costs_speed(llama, extract, out, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", lambda f, **kw: lambda *a, **k: 1 / 0)
    assert extract(llama, compile=True)["path"] == "packed"
    assert "without compiling" in caplog.text
    assert tiny.worst_error(out, tiny.plain_model(llama)) < 1e-4
