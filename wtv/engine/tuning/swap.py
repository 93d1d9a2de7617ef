"""Replace a model's attention function, or the forward pass of some of its modules."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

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
def forwards(modules: Iterable[nn.Module], make: Callable[[Any], Callable]) -> Iterator[None]:
    # accelerate has replaced the forward of a module whose weights it moves; those are left alone.
    plain = [module for module in set(modules) if "forward" not in vars(module)]
    try:
        for module in plain:
            module.forward = make(module)
        yield
    finally:
        for module in plain:
            vars(module).pop("forward", None)
