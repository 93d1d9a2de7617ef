"""A model's own attention, with its scores in float32.

transformers' eager attention rounds each product of a query and a key to the model's type. Trained
models reach products in the thousands, where bfloat16 has steps of 8 and more, and float16 ends.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from wtv.engine.model.loading import Model
from wtv.engine.tuning import swap

EAGER = "eager_attention_forward"  # the function that a model's attention looks up in its file


@contextmanager
def float32_attention(model: Model) -> Iterator[None]:
    """Eager attention in float32. A model that cannot switch its attention keeps its own."""
    files = {sys.modules.get(type(module).__module__) for module in model.trunk.modules()}
    with swap.attention(model, "eager"), ExitStack() as stack:
        for file in files:
            if eager := getattr(file, EAGER, None):
                stack.enter_context(swap.attribute(file, EAGER, partial(_in_float32, eager)))
        yield


def plain_attention(model: Model) -> AbstractContextManager[None]:
    """The attention that the model was loaded with. PyTorch's fused kernels score in float32."""
    is_eager = model.config._attn_implementation == "eager"
    return float32_attention(model) if is_eager else nullcontext()


def _in_float32(
    eager: Callable, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    return eager(module, q.float(), k.float(), v.float(), *args, **kwargs)[0].to(v.dtype), None
