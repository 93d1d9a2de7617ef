"""Attention over sequences laid end to end behind one shared prefix.

transformers calls `_mask` and `_attention` in place of its own. Both refuse whatever they
do not reproduce exactly, which is how packing is limited without a list of models.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from wtv.engine.batching.batch import upload
from wtv.problems.tokens import ranges

NAME = "wtv_packed"
# Tensors that models pass to every attention function, and that eager attention ignores too.
BYSTANDERS = ("position_ids", "cache_position")


class Unpackable(Exception):
    """The model does something that packed attention would get wrong."""


@dataclass(frozen=True)
class Reach:
    """Stands in for a mask: a token sees this many tokens, itself included. 0 is all before it."""

    window: int


@dataclass
class Pack:
    """One forward pass. Queries, keys and values are (tokens, heads, head width) throughout."""

    lengths: np.ndarray  # of each sequence, without the prefix
    prefix: list[tuple[Tensor, Tensor]]  # its keys and values, for each attention call in turn
    shared: int  # the prefix's length
    recording: bool = False  # this pass is the prefix itself, and fills `prefix`
    audit: int = 0  # if set, check the model's own masks up to this length
    calls: int = 0
    _indices: dict[torch.device, tuple[Tensor, ...]] = field(default_factory=dict)

    @property
    def spans(self) -> list[slice]:
        ends = np.cumsum(self.lengths).tolist()
        return [slice(a, b) for a, b in zip([0, *ends], ends, strict=False)]

    def indices(self, device: torch.device) -> tuple[Tensor, ...]:
        """Cumulative query and key lengths, and the rows of [prefix; keys] for each sequence."""
        if device not in self._indices:
            lengths = (self.lengths, self.lengths + self.shared)
            sums = [np.r_[0, np.cumsum(each)].astype(np.int32) for each in lengths]
            rows = rows_behind_prefix(self.lengths, self.shared)
            self._indices[device] = tuple(upload(values, device) for values in (*sums, rows))
        return self._indices[device]


def rows_behind_prefix(lengths: np.ndarray, shared: int) -> np.ndarray:
    """Each whole sequence in turn, as rows of the prefix followed by the packed tokens."""
    starts = np.stack([np.zeros_like(lengths), shared + np.cumsum(lengths) - lengths], axis=1)
    counts = np.stack([np.full_like(lengths, shared), lengths], axis=1)
    return ranges(starts.ravel(), counts.ravel())


_PACK: ContextVar[Pack] = ContextVar("pack")


@contextmanager
def packing(pack: Pack) -> Iterator[None]:
    token = _PACK.set(pack)
    try:
        yield
    finally:
        _PACK.reset(token)


def _mask(*, mask_function: Callable, local_size: int | None = None, **_: Any) -> Reach:
    if longest := _PACK.get().audit:
        query = torch.linspace(0, longest - 1, 64).long()[:, None]
        key, zero = torch.arange(longest)[None], torch.zeros((), dtype=torch.long)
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
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, head width) and returns (1, tokens, heads, head width)."""
    if not isinstance(attention_mask, Reach):
        raise Unpackable("it makes its own attention mask")
    for name, extra in extras.items():
        changes_scores = isinstance(extra, Tensor) or (name == "softcap" and extra is not None)
        if changes_scores and name not in BYSTANDERS:
            raise Unpackable(f"its attention takes {name}")
    width = value.shape[-1]
    if width != query.shape[-1]:  # fused kernels want one width, and zeros change nothing
        value = functional.pad(value, (0, max(query.shape[-1] - width, 0)))
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return _attend(q, k, v, scale, attention_mask.window)[None, :, :, :width], None


# An operator of its own, so that torch.compile fuses what is around it and never looks inside.
@torch.library.custom_op("wtv::attend", mutates_args=())
def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
    pack = _PACK.get()
    if not len(q) == len(k) == pack.lengths.sum():
        raise Unpackable("its attention does not run over the tokens as given")
    q, k, v = (t if t.stride(-1) == 1 else t.contiguous() for t in (q, k, v))
    if pack.recording:
        pack.prefix.append((k.clone(), v.clone()))
    prefix = pack.prefix[pack.calls] if pack.shared else (k[:0], v[:0])
    pack.calls += 1
    window = window if window < pack.shared + pack.lengths.max() else 0
    return kernel_for(q, window)(q, k, v, prefix, pack, scale, window).contiguous()


@_attend.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
    return q.new_empty(q.shape)


def kernel_for(q: Tensor, window: int) -> Callable[..., Tensor]:
    if q.is_cuda:
        fits = q.element_size() == 2 and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
        if fits and torch.cuda.get_device_capability(q.device) >= (8, 0):
            return varlen
    return merged if q.is_cpu and not window else by_sequence


def varlen(
    q: Tensor, k: Tensor, v: Tensor, prefix: tuple, pack: Pack, scale: float, window: int
) -> Tensor:
    """One launch of FlashAttention, whose causal mask aligns queries with the last keys."""
    query_sums, key_sums, rows = pack.indices(q.device)
    if pack.shared:
        k, v = (
            torch.cat(parts).index_select(0, rows) for parts in zip(prefix, (k, v), strict=True)
        )
    longest = int(pack.lengths.max())
    # The operator behind torch's varlen_attn, whose own keywords differ from 2.11 to 2.13.
    return torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        query_sums,
        key_sums,
        longest,
        longest + pack.shared,
        0.0,  # dropout
        True,  # causal
        False,  # debug mask
        scale=scale,
        window_size_left=window - 1 if window else None,
        window_size_right=0 if window else None,
    )[0]


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]


def merged(
    q: Tensor, k: Tensor, v: Tensor, prefix: tuple, pack: Pack, scale: float, window: int
) -> Tensor:
    """On a CPU: each sequence with itself, all queries with the prefix, joined by their weights."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    q, k, v = map(_heads_first, (q, k, v))
    parts = [
        flash(q[:, :, span], k[:, :, span], v[:, :, span], is_causal=True, scale=scale)
        for span in pack.spans
    ]
    own = torch.cat([out[0].transpose(0, 1) for out, _ in parts])
    if not pack.shared:
        return own
    out, log_weight = flash(q, *map(_heads_first, prefix), scale=scale)
    share = torch.sigmoid(log_weight - torch.cat([weight for _, weight in parts], dim=2))
    return own.float().lerp_(out[0].transpose(0, 1).float(), share[0].T[..., None]).to(own.dtype)


def by_sequence(
    q: Tensor, k: Tensor, v: Tensor, prefix: tuple, pack: Pack, scale: float, window: int
) -> Tensor:
    """Any device, type and window, at one call a sequence."""
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    for span in pack.spans:
        keys, values = (torch.cat([a, b[span]]) for a, b in zip(prefix, (k, v), strict=True))
        at = torch.arange(len(keys), device=q.device)
        behind = at[pack.shared :, None] - at
        out[span] = functional.scaled_dot_product_attention(
            _heads_first(q[span]),
            _heads_first(keys),
            _heads_first(values),
            attn_mask=(behind >= 0) & (behind < (window or len(keys))),
            scale=scale,
            enable_gqa=q.shape[1] != k.shape[1],
        )[0].transpose(0, 1)
    return out


transformers.AttentionInterface.register(NAME, _attention)
transformers.AttentionMaskInterface.register(NAME, _mask)
