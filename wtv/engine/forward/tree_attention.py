"""Attention over the rows of a `Tree`. Tensors are (tokens, heads, head width) throughout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wtv.engine.forward.attention import Scoring, Unpackable
from wtv.engine.forward.batch import upload
from wtv.engine.forward.chunks import ChunkGroup, chunk_groups
from wtv.engine.forward.prefix_tree import Tree


class Shape(NamedTuple):
    """What one attention call stores for a token."""

    heads: int
    width: int
    dtype: torch.dtype
    device: torch.device


class KeysAndValues(NamedTuple):
    keys: Tensor
    values: Tensor


class _FlashLayout(NamedTuple):
    """The rows that compute anything, as FlashAttention takes them."""

    query_sums: Tensor
    key_sums: Tensor
    key_indices: Tensor | None  # among the distinct tokens; None if no row shares any
    most_queries: int
    most_keys: int


@dataclass
class Pack:
    """One forward pass over a tree's computed tokens."""

    tree: Tree
    kept: Sequence[KeysAndValues] = ()  # of the tree's kept tokens, for each attention call in turn
    on_keys: Callable[[int, Tensor, Tensor], None] | None = None  # gets each call's number, k and v
    audit: int = 0
    _calls: int = 0
    _layouts: dict[torch.device, _FlashLayout] = field(default_factory=dict)
    _groups: dict[tuple[torch.device, int], list[ChunkGroup]] = field(default_factory=dict)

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
        if len(q) != self.tree.computed or len(k) != self.tree.computed:
            raise Unpackable("its attention does not run over the tokens as given")
        if self.on_keys:
            self.on_keys(self._calls, k, v)
        kept = self.kept[self._calls] if self.tree.kept else None
        self._calls += 1
        scoring = Scoring(scale, window if window < self.tree.longest else 0, softcap, sinks)
        return kernel_for(q, scoring)(q, KeysAndValues(k, v), kept, self, scoring)

    def chunk_groups(self, device: torch.device, window: int) -> list[ChunkGroup]:
        """Made once for all layers with this window."""
        if (device, window) not in self._groups:
            self._groups[device, window] = chunk_groups(self.tree, window, device)
        return self._groups[device, window]

    def flash_layout(self, device: torch.device) -> _FlashLayout:
        """Made once for all layers."""
        if device not in self._layouts:
            tree = self.tree
            active = tree.own > 0
            counts = np.stack([tree.own[active], tree.lengths[active]])
            sums = np.pad(counts.cumsum(axis=1), [(0, 0), (1, 0)]).astype(np.int32)
            token_indices = None
            if tree.shared.any():
                token_indices = upload(tree.token_indices[np.repeat(active, tree.lengths)], device)
            query_sums, key_sums = (upload(each, device) for each in sums)
            most_queries, most_keys = counts.max(axis=1).tolist()
            layout = _FlashLayout(query_sums, key_sums, token_indices, most_queries, most_keys)
            self._layouts[device] = layout
        return self._layouts[device]


def kernel_for(q: Tensor, scoring: Scoring) -> Callable[..., Tensor]:
    if scoring.softcap is not None:
        return by_chunk
    if _suits_flash(q.device, q.dtype, q.shape[-1]):
        return varlen
    return merged if q.is_cpu and not scoring.window else by_chunk


@cache
def _suits_flash(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    return dtype.itemsize == 2 and width % 8 == 0 and width <= 256


def _distinct(kept: KeysAndValues | None, own: KeysAndValues) -> KeysAndValues:
    if kept is None:
        return own
    return KeysAndValues(torch.cat([kept.keys, own.keys]), torch.cat([kept.values, own.values]))


def varlen(
    q: Tensor, own: KeysAndValues, kept: KeysAndValues | None, pack: Pack, scoring: Scoring
) -> Tensor:
    """One launch of FlashAttention, whose causal mask aligns queries with the last keys."""
    layout = pack.flash_layout(q.device)
    k, v = _distinct(kept, own)
    if layout.key_indices is not None:
        k = k.index_select(0, layout.key_indices)
        v = v.index_select(0, layout.key_indices)
    # The operator behind torch's varlen_attn, whose own keywords differ from 2.11 to 2.13.
    out, log_weight, *_ = torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        layout.query_sums,
        layout.key_sums,
        layout.most_queries,
        layout.most_keys,
        0.0,  # dropout
        True,  # causal
        False,  # debug mask
        scale=scoring.scale,
        window_size_left=scoring.window - 1 if scoring.window else None,
        window_size_right=0 if scoring.window else None,
    )
    return _less_sinks(out, log_weight.T, scoring.sinks)


def _less_sinks(out: Tensor, log_weight: Tensor, sinks: Tensor | None) -> Tensor:
    """Take off the sinks' share. `log_weight` is the log-sum-exp of the scores, (tokens, heads)."""
    if sinks is None:
        return out
    return out.mul_(torch.sigmoid(log_weight - sinks)[..., None])


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]


def merged(
    q: Tensor, own: KeysAndValues, kept: KeysAndValues | None, pack: Pack, scoring: Scoring
) -> Tensor:
    """On a CPU: each segment with itself, then with each that it follows, joined by weight."""
    operator = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    flash = partial(operator, scale=scoring.scale)
    tree = pack.tree
    q, k, v = map(_heads_first, (q, *own))
    parts = [
        flash(q[:, :, span], k[:, :, span], v[:, :, span], is_causal=True)
        for span in tree.spans
        if span.start < span.stop
    ]
    out = torch.cat([part[0].transpose(0, 1) for part, _ in parts]).float()
    log_weight = torch.cat([weight[0].T for _, weight in parts])  # (tokens, heads)

    def join(views: list[tuple[slice, slice]], k: Tensor, v: Tensor) -> None:
        for queries, seen in views:
            part, weight = flash(q[:, :, queries], k[:, :, seen], v[:, :, seen])
            weight, so_far = weight[0].T, log_weight[queries]
            share = torch.sigmoid(weight - so_far)
            out[queries].lerp_(part[0].transpose(0, 1).float(), share[..., None])
            torch.logaddexp(so_far, weight, out=so_far)

    join(tree.views_of_computed, k, v)
    if kept is not None:
        join(tree.views_of_kept, *map(_heads_first, kept))
    return _less_sinks(out, log_weight, scoring.sinks).to(q.dtype)


def by_chunk(
    q: Tensor, own: KeysAndValues, kept: KeysAndValues | None, pack: Pack, scoring: Scoring
) -> Tensor:
    """Any device, type and scoring, at one call for each group of chunks."""
    k, v = _distinct(kept, own)
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    for group in pack.chunk_groups(q.device, scoring.window):
        queries, keys, visible = group.indices()
        group_q, group_k, group_v = (t.transpose(1, 2) for t in (q[queries], k[keys], v[keys]))
        attended = _masked_attention(group_q, group_k, group_v, visible, scoring)
        out[queries] = attended.transpose(1, 2)
    return out


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """Takes (chunks, heads, tokens, head width), and `visible` as (chunks, queries, keys)."""
    if scoring.is_plain:
        return functional.scaled_dot_product_attention(
            q, k, v, visible[:, None], scale=scoring.scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    groups = (k.shape[1], -1)  # each key head serves several query heads
    scores = torch.einsum("ckgqd,cktd->ckgqt", q.unflatten(1, groups).float(), k.float())
    scores *= scoring.scale
    if scoring.softcap is not None:
        scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
    scores.masked_fill_(~visible[:, None, None], -torch.inf)
    log_total = scores.logsumexp(dim=-1, keepdim=True)
    if scoring.sinks is not None:
        log_total = torch.logaddexp(log_total, scoring.sinks.float().view(*groups, 1, 1))
    weights = scores.sub_(log_total).exp_().to(v.dtype)
    return torch.einsum("ckgqt,cktd->ckgqd", weights, v).flatten(1, 2)
