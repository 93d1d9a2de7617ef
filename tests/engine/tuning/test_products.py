"""Each matrix library against the product in float64."""

import pytest
import tiny
import torch
import transformers
from torch import nn
from torch._dynamo.testing import CompileCounter
from transformers.integrations import moe
from transformers.pytorch_utils import Conv1D

from scripts.support.offline import in_memory
from wtv.engine.tuning import processor, products

needs_fbgemm = pytest.mark.skipif(not processor.has_fbgemm(), reason="torch has no FBGEMM")


@pytest.fixture(autouse=True)
def without_16_bit_instructions(monkeypatch):
    monkeypatch.setattr(processor, "multiplies", lambda dtype: dtype == torch.float32)
    monkeypatch.setattr(products, "BLOCK_VALUES", 200)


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


@pytest.mark.parametrize("few_rows", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_every_product_is_rounded_once(kind, dtype, few_rows, tmp_path):
    model = build(kind, dtype, tmp_path)
    layers = [layer for layer in model.module.modules() if type(layer) in (nn.Linear, Conv1D)]
    with products.fast_products(model, few_rows):
        if dtype != torch.float32:
            assert all("forward" in vars(layer) for layer in layers)
        for layer in layers:
            x = torch.randn(2, 3, products._weight(layer).shape[1]).to(dtype)
            rounding = torch.finfo(dtype).eps / 2
            torch.testing.assert_close(layer(x).double(), exact(layer, x), rtol=rounding, atol=1e-5)
            assert layer(x).dtype == dtype and layer(x[:, :0]).shape[:2] == (2, 0)
    assert not any("forward" in vars(layer) for layer in layers)


@needs_fbgemm
def test_weights_are_halved_only_if_float16_holds_them():
    weight = (0.02 * torch.randn(64, 64, generator=torch.Generator().manual_seed(0))).bfloat16()
    assert products._suits_fbgemm(weight) and products._suits_fbgemm(weight.float())
    assert not products._suits_fbgemm(weight.float() * 1.001)  # as training in float32 leaves them
    assert not products._suits_fbgemm(weight * 1e-5)
    weight[3, 5] = 1e5
    assert not products._suits_fbgemm(weight)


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


def test_a_plain_model_keeps_its_own_products(tmp_path):
    model = build("gpt2", torch.bfloat16, tmp_path)
    model.plain = True
    with products.fast_products(model, few_rows=True) as changed:
        assert not changed
        assert not any("forward" in vars(module) for module in model.module.modules())
