"""Faster linear layers on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from wtv.engine.model.loading import Model
from wtv.engine.tuning.swap import forwards


@contextmanager
def fast_products(model: Model, few_rows: bool = False) -> Iterator[None]:
    """Run float32 linear layers through oneDNN where it beats torch's default, MKL.

    MKL leaves AVX-512 unused on AMD's processors. With AVX2 it is the faster, except on the few
    rows of a decoding step. This is a rule and not a timing, so that a machine's bits never vary.
    """
    modules = list(model.module.modules())
    capability = torch.backends.cpu.get_cpu_capability()
    faster = capability == "AVX512" or (capability == "AVX2" and few_rows)
    linear = filter(_suits_one_dnn, modules if faster else [])
    # transformers spells this one out in eight passes over the widest tensor.
    gelus = [module for module in modules if type(module) is NewGELUActivation]
    # Freeing a block this large tells glibc to keep such blocks, and not fault them in anew.
    torch.empty(30 << 20, dtype=torch.uint8)
    with (
        forwards(linear, partial(MethodType, _linear)),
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


def _linear(layer: Any, x: Tensor) -> Tensor:
    if not x.numel():  # an expert that no token chose
        return type(layer).forward(layer, x)
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, layer.bias, "none", [], "")


def _gelu(_: nn.Module, x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")
