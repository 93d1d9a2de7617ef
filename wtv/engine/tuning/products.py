"""Faster matrix products on a CPU.

The library is chosen by rule and not by timing, so that a machine's bits never vary.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.integrations import moe
from transformers.pytorch_utils import Conv1D

from wtv.engine.model.loading import Model
from wtv.engine.tuning import processor, swap
from wtv.engine.tuning.widening import float32_product
from wtv.messages import log


@contextmanager
def fast_products(model: Model) -> Iterator[None]:
    """Give each linear layer on the CPU its fastest library, with no copy of its weight."""
    modules = [] if model.plain else list(model.module.modules())
    layers = list(filter(is_linear_on_cpu, modules))
    if layers and model.dtype == torch.float32 and processor.has_bfloat16_instructions():
        _mention_bfloat16()
    products = {layer: product for layer in layers if (product := _product_for(layer))}
    # transformers spells this one out in eight passes over the widest tensor.
    gelus = [module for module in modules if type(module) is NewGELUActivation]
    # Freeing a block this large tells glibc to keep such blocks, and not fault them in anew.
    torch.empty(30 << 20, dtype=torch.uint8)
    with ExitStack() as stack:
        # Blocks can share compiled code with a method, and not with a partial.
        stack.enter_context(swap.forwards(products, lambda each: MethodType(products[each], each)))
        stack.enter_context(swap.forwards(gelus, partial(MethodType, _gelu)))
        if layers and not processor.multiplies(model.dtype) and hasattr(moe, "_grouped_mm"):
            widened = partial(_widened_experts, moe._grouped_mm)
            stack.enter_context(swap.attribute(moe, "_grouped_mm", widened))
        yield


@cache
def _mention_bfloat16() -> None:
    log.info(
        "This processor has bfloat16 instructions. --dtype bfloat16 would make its matrix products "
        "about twice as fast and halve the weights' memory, but keep only two or three digits."
    )


def is_linear_on_cpu(module: Any) -> bool:
    return type(module) in (nn.Linear, Conv1D) and is_plain_cpu_weight(module.weight)


def is_plain_cpu_weight(weight: Tensor) -> bool:
    """Quantized and sharded weights are tensors of other classes, with products of their own."""
    usual_types = (torch.float32, torch.bfloat16, torch.float16)
    return type(weight) is nn.Parameter and weight.is_cpu and weight.dtype in usual_types


def weight_of(layer: Any) -> Tensor:
    """(outputs, inputs). GPT-2's layers hold theirs transposed."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _product_for(layer: Any) -> Callable[[Any, Tensor], Tensor] | None:
    """torch's default for float32 is MKL, which leaves AVX-512 unused on AMD's processors."""
    dtype = layer.weight.dtype
    if not processor.multiplies(dtype):
        return _widened_linear
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _linear if dtype == torch.float32 and is_wide and processor.has_one_dnn() else None


def _linear(layer: Any, x: Tensor) -> Tensor:
    if not x.numel() or x.requires_grad:  # an expert that no token chose, or a backward pass
        return type(layer).forward(layer, x)
    return by_one_dnn(weight_of(layer), layer.bias, x)


def by_one_dnn(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _gelu(_: nn.Module, x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def _widened(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Without 16-bit instructions, torch's own product takes five times as long."""
    return float32_product(x, weight, bias).to(x.dtype)


# As an operator of its own, its loop over the weight is not unrolled by torch.compile.
_widened_as_operator = torch.library.custom_op("wtv::widened", _widened, mutates_args=())
_widened_as_operator.register_fake(lambda x, weight, _: x.new_empty(*x.shape[:-1], weight.shape[0]))


def _widened_linear(layer: Any, x: Tensor) -> Tensor:
    if x.requires_grad:
        return type(layer).forward(layer, x)
    product = _widened_as_operator if torch.compiler.is_compiling() else _widened
    return product(x, weight_of(layer), layer.bias)


@torch.library.custom_op("wtv::widened_groups", mutates_args=())
def _widened_groups(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """`weights` is (experts, inputs, outputs), and each expert's rows of `x` stop at its end."""
    out = x.new_zeros((len(x), weights.shape[2]))
    stops = ends.tolist()
    for weight, start, stop in zip(weights, [0, *stops], stops, strict=False):
        if start < stop:
            out[start:stop] = _widened(x[start:stop], weight.T, None)
    return out


_widened_groups.register_fake(lambda x, weights, _: x.new_empty((x.shape[0], weights.shape[2])))


def _widened_experts(plain: Callable, x: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    """Stands in for a function that the experts of all models in this process share."""
    if not weights.is_cpu or weights.dtype.itemsize != 2 or x.requires_grad:
        return plain(x, weights, offs)
    return _widened_groups(x.to(weights.dtype), weights, offs)
