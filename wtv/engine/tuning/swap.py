"""Replace a model's attention function, or the forward pass of some of its modules."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.loading import Model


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
def pinned_experts(model: Model) -> Iterator[None]:
    """transformers' "auto" picks the experts' code by the count of tokens.

    A self-check on a few rows would then say nothing about a step on many.
    """
    if getattr(model.config, "_experts_implementation", None) != "auto":
        yield
        return
    with attribute(model.config, "_experts_implementation_internal", "grouped_mm"):
        yield


def without_cudnn_attention() -> AbstractContextManager:
    """cuDNN's attention plans anew for every length, and nearly every batch has its own."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def with_own_forward(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Those whose forward pass is not replaced yet, as accelerate's is where it moves weights."""
    return [module for module in dict.fromkeys(modules) if "forward" not in vars(module)]


@contextmanager
def forwards(modules: Iterable[nn.Module], make: Callable[[Any], Callable]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in with_own_forward(modules):
            stack.enter_context(attribute(module, "forward", make(module)))
        yield


@contextmanager
def attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)
