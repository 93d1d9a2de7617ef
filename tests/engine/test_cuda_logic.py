"""The CUDA-only branches, driven on the CPU. This is no proof that they run on a GPU."""

from functools import partial

import pytest
import tiny
import torch
from torch._dynamo.utils import counters

from scripts import gpu_check
from scripts.gpu import extraction as gpu_extraction
from wtv.engine import pooling
from wtv.engine.batching import tree_attention


def flash(q, k, v, q_sums, k_sums, most_q, most_k, dropout, causal, debug, **options):
    """FlashAttention's documented meaning: masks align a sequence's last query and last key."""
    assert q_sums.dtype == k_sums.dtype == torch.int32 and causal and not dropout
    assert (q_sums.diff().max(), k_sums.diff().max()) == (most_q, most_k)
    assert (q_sums[-1], k_sums[-1]) == (len(q), len(k))
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    parts = []
    for a, b, c, d in zip(q_sums, q_sums[1:], k_sums, k_sums[1:], strict=False):
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * options["scale"]
        behind = torch.arange(b - a)[:, None] + (d - c) - (b - a) - torch.arange(d - c)
        hidden = (behind < 0) | (behind > options.get("window_size_left", most_k))
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        parts.append(torch.einsum("hqk,khd->qhd", weights, v[c:d]))
    return (torch.cat(parts),) * 5


@pytest.mark.parametrize("prompt", ["raw", "chat"])
@pytest.mark.parametrize("window", [None, 4])
def test_variable_length_call(window, prompt, tmp_path, extract, out, monkeypatch):
    folder = tiny.save_model(tmp_path / "m", "mistral", chat=tiny.CHAT, sliding_window=window)
    monkeypatch.setattr(tree_attention, "kernel_for", lambda *_: tree_attention.varlen)
    # Through torch's dispatcher, so that the call is checked against the operator's schema.
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash, "CPU")
        assert extract(folder, prompt=prompt)["path"] == "packed"
    assert tiny.worst_error(out, tiny.plain_model(folder)) < 1e-4


def test_blocks_compile_to_one_graph_for_all_layers_and_sizes(
    llama, extract, out, monkeypatch, caplog
):
    strict = partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", strict)
    counters.clear()
    torch.compiler.reset()
    monkeypatch.setattr(torch._dynamo.config, "error_on_recompile", True)
    assert extract(llama, compile=True, batch_tokens=64)["path"] == "packed"
    assert "without compiling" not in caplog.text
    assert counters["stats"]["calls_captured"] > 0
    assert tiny.worst_error(out, tiny.plain_model(llama)) < 1e-4


def test_a_failing_compiler_only_costs_speed(llama, extract, out, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", lambda f, **kw: lambda *a, **k: 1 / 0)
    assert extract(llama, compile=True)["path"] == "packed"
    assert "without compiling" in caplog.text
    assert tiny.worst_error(out, tiny.plain_model(llama)) < 1e-4


def test_gpu_check_at_a_tiny_size(capsys):
    assert gpu_check.main(["--device", "cpu", "--tiny", "--only", "extraction"]) == 0
    assert capsys.readouterr().out.count("True") >= 12


def test_gpu_check_fails_on_wrong_states(tmp_path, monkeypatch):
    monkeypatch.setattr(pooling, "SINK_FACTOR", 1.0)
    assert not gpu_extraction.agrees("llama", "float32", "cpu", tmp_path)[2]
