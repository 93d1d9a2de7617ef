"""Each matrix library against the product in float64."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import tiny
import torch
import transformers
from torch import nn
from torch._dynamo.testing import CompileCounter
from transformers.integrations import moe
from transformers.pytorch_utils import Conv1D

from scripts.support.offline import in_memory
from wtv.engine.tuning import processor, products, swap, tiling, widening


@pytest.fixture(autouse=True)
def without_16_bit_instructions(monkeypatch):
    monkeypatch.setattr(processor, "multiplies", lambda dtype: dtype == torch.float32)
    monkeypatch.setattr(widening, "WIDENED_VALUES", 200)


def build(kind, dtype, folder, **settings):
    torch.manual_seed(0)
    module = transformers.AutoModelForCausalLM.from_config(tiny.config(kind, **settings))
    for name, weight in module.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(weight)
    module = module.bfloat16().to(dtype).requires_grad_(False)  # as checkpoints are saved
    return in_memory(module, tiny.tokenizer(), folder)


def exact(layer, x):
    weight = layer.weight.double()
    product = x.double() @ (weight if type(layer) is Conv1D else weight.T)
    return product if layer.bias is None else product + layer.bias


@pytest.mark.parametrize("tuning", [products.fast_products, tiling.tiled_weights])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_every_product_is_rounded_once(kind, dtype, tuning, tmp_path):
    model = build(kind, dtype, tmp_path)
    layers = [layer for layer in model.module.modules() if type(layer) in (nn.Linear, Conv1D)]
    with tuning(model):
        if dtype != torch.float32 and processor.has_fbgemm():
            assert all("forward" in vars(layer) for layer in layers)
        for layer in layers:
            x = torch.randn(2, 3, products.weight_of(layer).shape[1]).to(dtype)
            rounding = torch.finfo(dtype).eps / 2
            torch.testing.assert_close(layer(x).double(), exact(layer, x), rtol=rounding, atol=1e-5)
            assert layer(x).dtype == dtype or layer is model.module.lm_head
            assert layer(x[:, :0]).shape[:2] == (2, 0)
    assert not any("forward" in vars(layer) for layer in layers)


def test_weights_are_halved_only_if_float16_holds_them():
    weight = (0.02 * torch.randn(64, 64, generator=torch.Generator().manual_seed(0))).bfloat16()
    assert tiling._float16_holds(weight) and tiling._float16_holds(weight.float())
    assert not tiling._float16_holds(weight.float() * 1.001)  # as training in float32 leaves them
    assert not tiling._float16_holds(weight * 1e-5)
    weight[3, 5] = 1e5
    assert not tiling._float16_holds(weight)


def test_layers_that_read_one_input_make_one_product(tmp_path):
    attention = build("qwen2", torch.float32, tmp_path).anatomy.blocks[0].self_attn
    layers = (attention.q_proj, attention.k_proj, attention.v_proj)
    weight, bias = tiling._weight_and_bias(layers, torch.float32)
    calls = []
    parts = tiling._parts(lambda x: calls.append(1) or x @ weight.T + bias, layers)
    x, other = torch.randn(2, 5, 32)
    for number, given, products_so_far in [(1, x, 1), (0, x, 1), (2, other, 2), (2, other, 3)]:
        torch.testing.assert_close(parts[number](given), layers[number](given))
        assert len(calls) == products_so_far


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts(kind, tmp_path, monkeypatch):
    model = build(kind, torch.bfloat16, tmp_path, num_local_experts=8, num_hidden_layers=1)
    experts = model.anatomy.blocks[0].mlp.experts
    inputs = (
        torch.randn(3, 32).bfloat16(),
        torch.tensor([[1, 7], [4, 1], [1, 2]]),
        torch.rand(3, 2).bfloat16(),
    )
    expected, plain = experts(*inputs), moe._grouped_mm
    calls, widened = [], products._widened
    monkeypatch.setattr(products, "_widened", lambda *args: calls.append(1) or widened(*args))
    with products.fast_products(model):
        torch.testing.assert_close(experts(*inputs), expected)
    assert len(calls) == 2 * 4 and moe._grouped_mm is plain


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])  # the second holds them transposed
@pytest.mark.parametrize("room", [1 << 30, 60_000])
def test_tiled_experts(kind, room, tmp_path, monkeypatch):
    monkeypatch.setattr(tiling, "MOST_BYTES", room)
    model = build(kind, torch.float32, tmp_path, num_local_experts=8, num_hidden_layers=1)
    experts = model.anatomy.blocks[0].mlp.experts
    inputs = (torch.randn(3, 32), torch.tensor([[1, 7], [4, 1], [1, 2]]), torch.rand(3, 2))
    expected, plain = experts(*inputs), Mock(wraps=moe._grouped_mm)
    monkeypatch.setattr(moe, "_grouped_mm", plain)
    with swap.pinned_experts(model), tiling.tiled_weights(model):
        torch.testing.assert_close(experts(*inputs), expected, rtol=1e-4, atol=1e-4)
    assert plain.call_count == (room == 60_000) and moe._grouped_mm is plain


def test_fast_products_have_a_backward_pass(tmp_path):
    """Finding a model's blocks may need one."""
    model = build("mixtral", torch.bfloat16, tmp_path, num_local_experts=4)
    states, gradients = torch.randn(1, 5, 32).bfloat16().requires_grad_(), []
    for tuning in (nullcontext(), products.fast_products(model)):
        with tuning:
            gradients += torch.autograd.grad(model.trunk(inputs_embeds=states)[0].sum(), states)
    assert torch.equal(*gradients)


@pytest.mark.slow
def test_layers_share_compiled_code_for_any_number_of_rows(tmp_path):
    model = build("llama", torch.bfloat16, tmp_path)
    counter = CompileCounter()
    with products.fast_products(model):
        for rows, block in enumerate(model.anatomy.blocks, 5):
            x = torch.randn(1, rows, 32).bfloat16()
            compiled = torch.compile(block.mlp.forward, backend=counter, dynamic=True)
            assert torch.equal(compiled(x), block.mlp(x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_bfloat16_would_gain_is_said_once(dtype, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "wtv")
    monkeypatch.setattr(processor, "has_bfloat16_instructions", lambda: True)
    products._mention_bfloat16.cache_clear()
    model = build("gpt2", dtype, tmp_path)
    with products.fast_products(model), products.fast_products(model):
        assert caplog.text.count("--dtype bfloat16") == (dtype == torch.float32)
