"""Fused blocks without a GPU: what is recognised, the kernels, and the ways back."""

import sys

import pytest
import tiny
import torch
import transformers
from transformers.models.llama import modeling_llama

from scripts import gpu_check
from scripts.support.offline import in_memory
from wtv.engine.tuning import fusing, recognition, triton_support


def fusable(kind, folder, change=None, **settings):
    module = transformers.AutoModel.from_config(tiny.config(kind, **settings))
    if change:
        change(module)
    return fusing.find_fusable(in_memory(module, tiny.tokenizer(), folder))


@pytest.mark.parametrize(
    ("kind", "settings", "offsets", "activations", "rotations"),
    [
        ("llama", {}, [False] * 7, ["silu"] * 3, 1),
        ("llama", {"hidden_act": "gelu"}, [False] * 7, ["gelu"] * 3, 1),
        ("llama", {"hidden_act": "relu"}, [False] * 7, [], 1),
        ("qwen3", {}, [False] * 13, ["silu"] * 3, 1),
        ("gemma3_text", {}, [True] * 19, ["gelu_tanh"] * 3, 1),
        # Its norms subtract the mean, and it turns neighbours and not halves.
        ("cohere", {}, [], ["silu"] * 3, 0),
        ("gpt2", {}, [], [], 0),
    ],
)
def test_what_is_recognised(kind, settings, offsets, activations, rotations, tmp_path):
    found = fusable(kind, tmp_path, **settings)
    assert [norm.offset for norm in found.norms.values()] == offsets
    assert list(found.gates.values()) == activations
    assert len(found.rotations) == rotations


class Clamping(modeling_llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=50)) * self.up_proj(x))


class Scaling(modeling_llama.LlamaMLP):
    def forward(self, x):
        return super().forward(x) * 1.001


class Mixing(modeling_llama.LlamaMLP):
    def forward(self, x):
        return super().forward(x + 1e-3 * x.roll(1, dims=1))


@pytest.mark.parametrize("kind", [Clamping, Scaling, Mixing])
def test_a_gate_that_does_a_little_more_is_left_alone(kind, tmp_path):
    def change(module):
        module.layers[1].mlp.__class__ = kind
        module.to(torch.bfloat16)  # its rounding must not blunt the probe

    found = fusable("llama", tmp_path, change)
    assert [type(module) for module in found.gates] == [modeling_llama.LlamaMLP] * 2


def test_a_norm_that_does_a_little_more_is_left_alone():
    class OtherEpsilon(modeling_llama.LlamaRMSNorm):
        def forward(self, x):
            return torch.rms_norm(x, self.weight.shape, self.weight, 2 * self.variance_epsilon)

    class Gated(modeling_llama.LlamaRMSNorm):
        def forward(self, x, gate=None):
            return super().forward(x if gate is None else x * gate)

    assert recognition.as_rms_norm(modeling_llama.LlamaRMSNorm(8))
    assert not recognition.as_rms_norm(OtherEpsilon(8))
    assert not recognition.as_rms_norm(Gated(8))


@pytest.mark.slow
def test_kernels_and_fused_models_in_tritons_interpreter(capsys):
    pytest.importorskip("triton")
    assert gpu_check.main(["--device", "cpu", "--tiny", "--only", "fused"]) == 0
    assert capsys.readouterr().out.count(", fused") >= 3


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_with_wide_loads(capability):
    pytest.importorskip("triton")
    from scripts.support.triton_build import build
    from wtv.engine.tuning import fused_kernels as kernels

    built = [
        build(
            kernels._gate,
            "*bf16 *bf16 i32",
            {"ACTIVATION": activation, "BLOCK": kernels.GATE_BLOCK},
            capability,
            num_warps=kernels.GATE_WARPS,
        )
        for activation in recognition.ACTIVATIONS
    ]
    heads = {"QH": 28, "QROOM": 32, "KH": 4, "KROOM": 4, "HALF": 64}
    built.append(build(kernels._rotate, "*bf16 *bf16 *bf16 *bf16 i32 i32", heads, capability))
    width = {"WIDTH": 5376, "ROOM": 8192}
    built.append(build(kernels._offset_norm, "*bf16 *bf16 *bf16 fp32", width, capability))
    for kernel in built:
        assert kernel.asm["cubin"]
        assert "ld.global.v4" in kernel.asm["ptx"]


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "wtv.engine.tuning.fused_kernels", raising=False)
    triton_support.unavailable.cache_clear()
    yield
    triton_support.unavailable.cache_clear()


def test_a_cpu_run_never_looks_for_triton(without_triton, llama, extract, caplog):
    assert extract(llama)["blocks"] == "plain"
    assert "Going on without" not in caplog.text


def test_a_missing_triton_only_costs_speed(
    without_triton, llama, extract, out, monkeypatch, caplog
):
    monkeypatch.setattr(fusing, "DEVICE_TYPE", "cpu")
    assert extract(llama)["blocks"] == "plain"
    assert "Going on without fused blocks: Triton, which needs a C compiler" in caplog.text
    assert tiny.worst_error(out, tiny.plain_model(llama)) < 1e-4


def test_a_wrong_kernel_is_caught_and_undone(llama, extract, out, monkeypatch, caplog):
    kernels = pytest.importorskip("wtv.engine.tuning.fused_kernels")
    rotation = modeling_llama.apply_rotary_pos_emb
    monkeypatch.setattr(fusing, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(kernels, "gate_in_place", lambda gate, up, _: gate * gate.sigmoid() * up)
    monkeypatch.setattr(kernels, "rotate_in_place", lambda *_: None)
    assert extract(llama)["blocks"] == "plain"
    assert "Going on without fused blocks: layer 0 differs from the plain model" in caplog.text
    assert modeling_llama.apply_rotary_pos_emb is rotation
    assert tiny.worst_error(out, tiny.plain_model(llama)) < 1e-4
