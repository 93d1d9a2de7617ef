"""Changes to a loaded model that make it faster. Each is undone on leaving its context."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from wtv.engine.checkpoint import quiet
from wtv.engine.model import Model

# Compiling is worth its start-up once the matrix products alone take minutes on a large card.
COMPILE_FROM_FLOP = 1e17


@contextmanager
def attention(model: Model, implementation: str) -> Iterator[None]:
    """Switch the attention function. A model that cannot switch keeps its own."""
    before = model.config._attn_implementation
    try:
        with quiet():
            model.module.set_attn_implementation(implementation)
        yield
    finally:
        with quiet():
            model.module.set_attn_implementation(before)


@contextmanager
def _forwards(modules: Iterable[nn.Module], make: Callable[[Any], Callable]) -> Iterator[None]:
    # accelerate has replaced the forward of a module whose weights it moves; those are left alone.
    plain = [module for module in set(modules) if "forward" not in vars(module)]
    try:
        for module in plain:
            module.forward = make(module)
        yield
    finally:
        for module in plain:
            vars(module).pop("forward", None)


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
        _forwards(linear, partial(MethodType, _linear)),
        _forwards(gelus, partial(MethodType, _gelu)),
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


def compiling_pays(model: Model, tokens: int) -> bool:
    weights = sum(p.numel() for block in model.anatomy.blocks for p in block.parameters())
    return model.device.type == "cuda" and 2 * weights * tokens >= COMPILE_FROM_FLOP


@contextmanager
def compiled_blocks(model: Model) -> Iterator[None]:
    """Fuse the small operations in each block. Blocks of one class share the compiled code."""
    with _forwards(model.anatomy.blocks, lambda block: torch.compile(block.forward, dynamic=True)):
        yield
