"""The door through which transformers hands its attention to wtv.

A model set to `NAME` calls `_mask` and `_attention` in place of its own. Both refuse whatever
they cannot describe exactly, which is how packing is limited without a list of models.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from wtv.engine.tuning.fallback import Unfit

NAME = "wtv_packed"
# Tensors that models pass to every attention function, and that eager attention ignores too.
BYSTANDERS = ("position_ids", "cache_position")


class Unpackable(Unfit):
    """The model does something that packed attention would get wrong."""


@dataclass(frozen=True)
class Reach:
    """Stands in for a mask: a token sees this many tokens, itself included. 0 is all before it."""

    window: int

    def __getitem__(self, index: Any) -> "Reach":
        """Gemma 4 slices its masks, even where it keeps all of them."""
        parts = index if isinstance(index, tuple) else (index,)
        wholes = (slice(None), slice(0, None))
        if not all(isinstance(part, slice) and part in wholes for part in parts):
            raise Unpackable("it uses a part of its attention mask")
        return self


class Scoring(NamedTuple):
    """How one attention call weighs its keys."""

    scale: float
    window: int = 0  # the tokens that a query sees, itself included; 0 for all
    softcap: float | None = None
    sinks: Tensor | None = None  # for each head, a logit that takes weight and adds nothing

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sinks is None


class Pass(Protocol):
    """One forward pass over tokens laid end to end, which knows who attends to whom."""

    audit: int  # if set, the model's own masks are checked up to this length

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        window: int,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Takes and returns (tokens, heads, head width). `sinks` is a logit for each head."""


_PASS: ContextVar[Pass] = ContextVar("pass")


@contextmanager
def packing(forward_pass: Pass) -> Iterator[None]:
    token = _PASS.set(forward_pass)
    try:
        yield
    finally:
        _PASS.reset(token)


def _mask(*, mask_function: Callable, local_size: int | None = None, **_: Any) -> Reach:
    if longest := _PASS.get().audit:
        query = torch.linspace(0, longest - 1, 64).long()[:, None]
        key = torch.arange(longest)[None]
        zero = torch.zeros((), dtype=torch.long)
        ours = (key <= query) & (key > query - (local_size or longest))
        if not torch.equal(mask_function(zero, zero, query, key), ours):
            raise Unpackable("its mask is neither causal nor a sliding window")
    return Reach(local_size or 0)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes (rows, heads, tokens, head width) and returns (rows, tokens, heads, head width)."""
    if not isinstance(attention_mask, Reach):
        raise Unpackable("it makes its own attention mask")
    for name, extra in extras.items():
        if isinstance(extra, Tensor) and name not in BYSTANDERS:
            raise Unpackable(f"its attention takes {name}")
    width = value.shape[-1]
    if width < query.shape[-1]:  # fused kernels want one width, and zeros change nothing
        value = functional.pad(value, (0, query.shape[-1] - width))
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    attend = _attend_as_operator if torch.compiler.is_compiling() else _attend
    out = attend(q, k, v, scale, attention_mask.window, softcap, s_aux)
    return out.unflatten(0, (len(query), -1))[..., :width], None


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    window: int,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    q, k, v = (t if t.stride(-1) == 1 else t.contiguous() for t in (q, k, v))
    return _PASS.get().attend(q, k, v, scale, window, softcap, sinks).contiguous()


# As an operator of its own, torch.compile fuses what is around it and never looks inside.
# Uncompiled models skip the operator, whose dispatch costs more than a kernel launch.
_attend_as_operator = torch.library.custom_op("wtv::attend", _attend, mutates_args=())
_attend_as_operator.register_fake(lambda q, *_: q.new_empty(q.shape))

transformers.AttentionInterface.register(NAME, _attention)
transformers.AttentionMaskInterface.register(NAME, _mask)
