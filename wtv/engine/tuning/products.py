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
from transformers.pytorch_utils import Conv1D

from wtv.engine.model.loading import Model
from wtv.engine.tuning import processor, swap
from wtv.engine.tuning.experts import Mixture
from wtv.engine.tuning.recognition import is_mixture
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
        stack.enter_context(swap.forwards(filter(_is_mixture_on_cpu, modules), _fast_mixture))
        yield


def _is_mixture_on_cpu(module: Any) -> bool:
    stack = module._parameters.get("down_proj")
    return is_plain_cpu_weight(stack) and is_mixture(module)


def _fast_mixture(module: Any) -> Mixture:
    mixture = Mixture(module)
    if product := _product_for(mixture.ups[0]):
        for matrix in mixture.ups + mixture.downs:
            vars(matrix)["forward"] = MethodType(product, matrix)
    return mixture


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
    dtype = layer.weight.dtype
    if not processor.multiplies(dtype):
        return _widened_linear
    return _linear if dtype == torch.float32 and processor.has_one_dnn_on_x86() else None


def _linear(layer: Any, x: Tensor) -> Tensor:
    if not x.numel() or x.requires_grad:  # an expert that no token chose, or a backward pass
        return type(layer).forward(layer, x)
    return processor.by_best_library(weight_of(layer), layer.bias, x)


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
