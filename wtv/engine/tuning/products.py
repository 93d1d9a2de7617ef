"""Faster linear layers on a CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from types import MethodType
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from wtv.engine.model.loading import Model
from wtv.engine.tuning.swap import forwards

# Tiled weights are a second copy, so they take at most this much, and this share of all memory.
MOST_TILED_BYTES = 4 << 30
MOST_TILED_SHARE = 1 / 8
TYPICAL_ROWS = 64
WIDENED_VALUES = 1 << 20  # of a weight at once, so that their float32 copy stays in the cache


@contextmanager
def fast_products(model: Model, few_rows: bool = False) -> Iterator[None]:
    """Run float32 linear layers through oneDNN where it beats torch's default, MKL.

    MKL leaves AVX-512 unused on AMD's processors. With AVX2 it is the faster, except on the few
    rows of a decoding step. This is a rule and not a timing, so that a machine's bits never vary.
    """
    modules = list(model.module.modules())
    capability = torch.backends.cpu.get_cpu_capability()
    faster = capability == "AVX512" or (capability == "AVX2" and few_rows)
    layers = [module for module in modules if faster and _suits_one_dnn(module)]
    tiled = _worth_tiling(layers) if few_rows else set()

    def product_of(layer: Any) -> Callable[[Tensor], Tensor]:
        if layer not in tiled:  # blocks can share compiled code with a method, not with a partial
            return MethodType(_linear, layer)
        weight = _weight(layer).contiguous()
        return partial(
            _product, layer, torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
        )

    # transformers spells this one out in eight passes over the widest tensor.
    gelus = [module for module in modules if type(module) is NewGELUActivation]
    # Freeing a block this large tells glibc to keep such blocks, and not fault them in anew.
    torch.empty(30 << 20, dtype=torch.uint8)
    with (
        forwards(layers, product_of),
        forwards(list(filter(_lacks_instructions, modules)), partial(MethodType, _widened)),
        forwards(gelus, partial(MethodType, _gelu)),
    ):
        yield


def _suits_one_dnn(module: Any) -> bool:
    return (
        type(module) in (nn.Linear, Conv1D)
        and module.weight.is_cpu
        and module.weight.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
    )


def _lacks_instructions(module: Any) -> bool:
    """Whether this is a 16-bit layer on a processor that cannot multiply such numbers."""
    if type(module) not in (nn.Linear, Conv1D) or not module.weight.is_cpu:
        return False
    if module.weight.dtype == torch.bfloat16:
        return not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return module.weight.dtype == torch.float16 and not torch.ops.mkldnn._is_mkldnn_fp16_supported()


def _widened(layer: Any, x: Tensor) -> Tensor:
    """The product in float32, a block of the weight at a time. torch's is five times as slow."""
    weight = _weight(layer)
    columns = x.reshape(-1, x.shape[-1]).float().T
    sums = columns.new_empty((len(weight), columns.shape[1]))
    step = max(1, WIDENED_VALUES // weight.shape[1])
    for block, out in zip(weight.detach().split(step), sums.split(step), strict=True):
        torch.mm(block.float(), columns, out=out)
    if layer.bias is not None:
        sums += layer.bias[:, None]
    return sums.to(x.dtype).T.contiguous().view(*x.shape[:-1], len(weight))


def _worth_tiling(layers: list[Any]) -> set[nn.Module]:
    """oneDNN lays a weight out in tiles at every call, which takes as long as a few rows do."""
    room = min(MOST_TILED_BYTES, MOST_TILED_SHARE * psutil.virtual_memory().total)
    sums = accumulate(layer.weight.nbytes for layer in layers)
    return {layer for layer, taken in zip(layers, sums, strict=True) if taken <= room}


def _weight(layer: Any) -> Tensor:
    """(outputs, inputs). GPT-2's layers hold theirs transposed."""
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T


def _linear(layer: Any, x: Tensor) -> Tensor:
    return _product(layer, _weight(layer), x)


def _product(layer: Any, weight: Tensor, x: Tensor) -> Tensor:
    if not x.numel():  # an expert that no token chose
        return type(layer).forward(layer, x)
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, layer.bias, "none", [], "")


def _gelu(_: nn.Module, x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")
