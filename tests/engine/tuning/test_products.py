"""Each matrix library against the product in float64."""

import copy
from contextlib import nullcontext

import pytest
import tiny
import torch
import transformers
from torch import nn
from torch._dynamo.testing import CompileCounter
from transformers.pytorch_utils import Conv1D

from scripts.support.offline import in_memory
from wtv.engine.tuning import processor, products, tiling, widening
from wtv.engine.tuning.experts import Mixture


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


@pytest.mark.skipif(not processor.has_one_dnn_on_x86(), reason="needs oneDNN on x86")
@pytest.mark.parametrize("has_avx512", [False, True])
@pytest.mark.parametrize("rows", [(), (1,), (2, 16), (3, 11), (400,), (1, 401)])
def test_each_number_of_rows_gets_the_same_product(rows, has_avx512, monkeypatch):
    monkeypatch.setattr(processor, "HAS_AVX512", has_avx512)
    torch.manual_seed(0)
    x = torch.randn(*rows, 24)
    for layer in (nn.Linear(24, 40), nn.Linear(24, 40, bias=False), Conv1D(40, 24)):
        layer.requires_grad_(False)
        found = processor.by_best_library(products.weight_of(layer), layer.bias, x)
        torch.testing.assert_close(found, exact(layer, x).float())
        assert found.is_contiguous()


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


def mixture_of(kind, dtype, folder):
    model = build(kind, dtype, folder, num_local_experts=8, num_hidden_layers=1)
    return model, model.anatomy.blocks[0].mlp.experts


def routed(tokens, dtype):
    weights, chosen = torch.rand(tokens, 8).topk(2)
    return torch.randn(tokens, 32).to(dtype), chosen, weights.to(dtype)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])  # the second holds them transposed
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("room", [0, 60_000, 1 << 30])
def test_experts(kind, dtype, room, tmp_path, monkeypatch):
    monkeypatch.setattr(tiling, "MOST_BYTES", room)
    model, experts = mixture_of(kind, dtype, tmp_path)
    in_float64 = copy.deepcopy(experts).double()
    in_float64.config._experts_implementation = "eager"
    with products.fast_products(model), tiling.tiled_weights(model):
        assert isinstance(experts.forward, Mixture)
        for tokens in (1, 3, 400):  # the last takes several runs of experts
            x, chosen, weights = routed(tokens, dtype)
            found, expected = experts(x, chosen, weights), in_float64(x.double(), chosen, weights)
            assert found.dtype == dtype
            assert (found - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()
    assert "forward" not in vars(experts)


def test_experts_that_compute_something_else_are_left_alone(tmp_path, monkeypatch):
    model, experts = mixture_of("mixtral", torch.float32, tmp_path)
    plain = type(experts).forward
    monkeypatch.setattr(type(experts), "forward", lambda *args: 1.01 * plain(*args))
    with products.fast_products(model):
        assert "forward" not in vars(experts)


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
