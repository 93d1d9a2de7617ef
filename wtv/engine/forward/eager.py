"""A model's own attention, with its scores in float32.

transformers' eager attention rounds each product of a query and a key to the model's type. Trained
models reach products in the thousands, where bfloat16 has steps of 8 and more, and float16 ends.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from wtv.engine.model.loading import Model
from wtv.engine.tuning import swap

EAGER = "eager_attention_forward"  # the function that a model's attention looks up in its file


@contextmanager
def widened_attention(
    model: Model, widen: Callable[[Tensor], Tensor] = Tensor.float
) -> Iterator[None]:
    """Eager attention on widened q, k and v. A model that cannot switch keeps its own."""
    files = {sys.modules.get(type(module).__module__) for module in model.trunk.modules()}
    with swap.attention(model, "eager"), ExitStack() as stack:
        for file in files:
            if eager := getattr(file, EAGER, None):
                stack.enter_context(swap.attribute(file, EAGER, _widened(eager, widen)))
        yield


def plain_attention(model: Model) -> AbstractContextManager[None]:
    """The attention that the model was loaded with. PyTorch's fused kernels score in float32."""
    is_eager = model.config._attn_implementation == "eager"
    return widened_attention(model) if is_eager else nullcontext()


def _widened(eager: Callable, widen: Callable[[Tensor], Tensor]) -> Callable:
    def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **more: Any) -> Any:
        return eager(module, widen(q), widen(k), widen(v), *rest, **more)[0].to(v.dtype), None

    return attend
