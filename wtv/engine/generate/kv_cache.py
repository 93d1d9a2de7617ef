"""The KV cache: one layer's keys and values in pages, and attention over them in plain torch.

A slot is a page's number times `PAGE`, plus an offset. Queries, keys and values cross this
boundary as (tokens, heads, head width).
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from wtv.engine.forward.tree_attention import KeysAndValues
from wtv.engine.generate.scheduler import PAGE


class Shape(NamedTuple):
    """What one attention call stores for a token."""

    heads: int
    width: int
    dtype: torch.dtype
    device: torch.device

    @property
    def page_bytes(self) -> int:
        return 2 * PAGE * self.heads * self.width * self.dtype.itemsize


class Scoring(NamedTuple):
    """How one attention call weighs its keys."""

    scale: float
    window: int = 0  # tokens that a query sees, itself included. 0 is all before it.
    softcap: float | None = None
    sinks: Tensor | None = None  # for each head, the logit of attending to nothing


@dataclass
class BlockTables:
    """What the rows of one step hold in the cache."""

    table: Tensor  # (rows, most pages) int32
    lengths: Tensor  # (rows,) int32, counting the new token
    newest: Tensor  # (rows,), the slot of the new token
    tiles: dict[tuple, "_Tiles"] = field(default_factory=dict)  # made once for all like layers

    def to(self, device: torch.device) -> "BlockTables":
        return BlockTables(self.table.to(device), self.lengths.to(device), self.newest.to(device))


class KVCache(Protocol):
    def __init__(self, shape: Shape, pages: int) -> None: ...

    def store(self, k: Tensor, v: Tensor, slots: Tensor) -> None: ...

    def read(self, slots: Tensor) -> KeysAndValues: ...

    def attend(self, q: Tensor, tables: BlockTables, scoring: Scoring) -> Tensor:
        """One query for each row, over the tokens that the row holds."""


class PlainKVCache:
    """For any device, and the reference for the kernels.

    Attention is bound by reading the cache, and gathering a row's pages would read it three
    times. `embedding_bag` instead adds up weighted lines of a table where they lie. That gives
    the values' sum, and also the scores if each page holds its keys transposed.
    """

    def __init__(self, shape: Shape, pages: int) -> None:
        heads, width, dtype, device = shape
        self._keys = torch.empty((pages, heads, width, PAGE), dtype=dtype, device=device)
        self._values = torch.empty((pages, heads, PAGE, width), dtype=dtype, device=device)

    def store(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        pages, offsets = slots // PAGE, slots % PAGE
        self._keys[pages, :, :, offsets] = k
        self._values[pages, :, offsets] = v

    def read(self, slots: Tensor) -> KeysAndValues:
        pages, offsets = slots // PAGE, slots % PAGE
        keys, values = self._keys[pages, :, :, offsets], self._values[pages, :, offsets]
        return KeysAndValues(keys.contiguous(), values.contiguous())

    def attend(self, q: Tensor, tables: BlockTables, scoring: Scoring) -> Tensor:
        _, heads, width = q.shape
        kind = (scoring.window, heads, self._keys.shape[1], width)
        if kind not in tables.tiles:
            tables.tiles[kind] = _Tiles(tables, *kind)
        tiles = tables.tiles[kind]

        queries = tiles.spread(q * scoring.scale)
        scores = _weighted_sums(self._keys, tiles.key_lines, queries).float()
        if scoring.softcap:
            scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
        scores.masked_fill_(tiles.unseen, -torch.inf)

        top = tiles.by_row(scores.amax(dim=2), "max")
        weights = scores.sub_(tiles.spread(top)[..., None]).exp_()
        total = tiles.by_row(weights.sum(dim=2), "sum")
        if scoring.sinks is not None:
            total += (scoring.sinks.float() - top).exp()
        weights.div_(tiles.spread(total)[..., None])
        parts = _weighted_sums(self._values, tiles.value_lines, weights.to(q.dtype))
        return tiles.by_row(parts.flatten(1), "sum").view(q.shape)


class _Tiles:
    """A tile is one page as one row sees it. A row's tiles follow each other."""

    def __init__(
        self, tables: BlockTables, window: int, heads: int, key_heads: int, width: int
    ) -> None:
        device = tables.table.device
        lengths = tables.lengths.long()
        first = (lengths - window).clamp(min=0) if window else torch.zeros_like(lengths)
        counts = (lengths - 1) // PAGE - first // PAGE + 1
        self._starts = counts.cumsum(dim=0) - counts
        self._row = row = torch.repeat_interleave(counts)
        self._each = torch.arange(len(row), device=device)
        column = self._each - self._starts[row] + first[row] // PAGE
        page = tables.table[row, column].long()

        offsets = torch.arange(PAGE, device=device)
        positions = column[:, None] * PAGE + offsets
        seen = (positions >= first[row, None]) & (positions < lengths[row, None])
        self.unseen = ~seen[:, None]

        # Queries that share a key head are neighbours, so its tile is read from memory once.
        key_head = torch.arange(heads, device=device) // (heads // key_heads)
        block = (page[:, None] * key_heads + key_head)[..., None]  # (tiles, heads, 1)
        self.key_lines = block * width + torch.arange(width, device=device)
        # A slot that is not yet written may hold NaN, which a weight of 0 would not cancel.
        last_written = (lengths[row] - 1 - column * PAGE)[:, None]
        self.value_lines = block * PAGE + offsets.minimum(last_written)[:, None]

    def spread(self, by_row: Tensor) -> Tensor:
        return by_row.index_select(0, self._row)

    def by_row(self, by_tile: Tensor, mode: str) -> Tensor:
        """(rows, n) from (tiles, n), by "sum" or by "max"."""
        return functional.embedding_bag(self._each, by_tile, self._starts, mode=mode)


def _weighted_sums(table: Tensor, lines: Tensor, weights: Tensor) -> Tensor:
    """(tiles, heads, length of a line), from `lines` and `weights` of (tiles, heads, n)."""
    sums = functional.embedding_bag(
        lines.flatten(0, 1),
        table.flatten(0, 2),
        per_sample_weights=weights.flatten(0, 1),
        mode="sum",
    )
    return sums.unflatten(0, lines.shape[:2])
