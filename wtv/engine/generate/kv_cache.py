"""The KV cache: one layer's keys and values in pages, and attention over them in plain torch.

A slot is a page's number times `PAGE`, plus an offset. Queries, keys and values cross this
boundary as (tokens, heads, head width).
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from wtv.engine.forward.attention import Scoring
from wtv.engine.forward.tree_attention import KeysAndValues, Shape
from wtv.engine.generate.scheduler import PAGE

LOG2_E = math.log2(math.e)
CACHE_LINE = 64  # bytes
SUM, MAX = 0, 2  # modes of torch.embedding_bag, which skips the checks of its functional form


@dataclass
class BlockTables:
    """What the rows of one step hold in the cache, for one group of layers."""

    table: Tensor  # (rows, most pages) int32: the page of each row's first 64 tokens, and so on
    lengths: Tensor  # (rows,) int32, counting the new token
    newest: Tensor  # (rows,), the slot of the new token
    tiles: dict[tuple, "_Tiles"] = field(default_factory=dict)  # made once for all like layers

    def to(self, device: torch.device) -> "BlockTables":
        return BlockTables(self.table.to(device), self.lengths.to(device), self.newest.to(device))

    @cached_property
    def newest_page_and_offset(self) -> tuple[Tensor, Tensor]:
        return self.newest // PAGE, self.newest % PAGE


class KVCache(Protocol):
    def __init__(self, shape: Shape, pages: int) -> None: ...

    @staticmethod
    def page_bytes(shape: Shape) -> int: ...

    def store(self, k: Tensor, v: Tensor, slots: Tensor) -> None: ...

    def append(self, k: Tensor, v: Tensor, tables: BlockTables) -> None:
        """Store the new token of each row."""

    def read(self, slots: Tensor) -> KeysAndValues: ...

    def attend(self, q: Tensor, tables: BlockTables, scoring: Scoring) -> Tensor:
        """One query for each row, over the tokens that the row holds."""


class PlainKVCache:
    """For any device.

    Attention is bound by reading the cache, and gathering a row's pages would read it three
    times. `embedding_bag` instead adds up weighted lines of a table where they lie. That gives
    the values' sum, and also the scores if each page holds its keys transposed. Its sums have the
    table's type, and scores must not be rounded to 16 bits, so keys are held in float32.
    """

    def __init__(self, shape: Shape, pages: int) -> None:
        heads, width, dtype, device = shape
        self._keys = _empty((pages, heads, width, PAGE), torch.float32, device)
        self._values = _empty((pages, heads, PAGE, width), dtype, device)
        self._key_lines, self._value_lines = self._keys.flatten(0, 2), self._values.flatten(0, 2)

    @staticmethod
    def page_bytes(shape: Shape) -> int:
        return PAGE * shape.heads * shape.width * (4 + shape.dtype.itemsize)

    def store(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        self._put(k, v, slots // PAGE, slots % PAGE)

    def append(self, k: Tensor, v: Tensor, tables: BlockTables) -> None:
        self._put(k, v, *tables.newest_page_and_offset)

    def _put(self, k: Tensor, v: Tensor, pages: Tensor, offsets: Tensor) -> None:
        self._keys[pages, :, :, offsets] = k.float()
        self._values[pages, :, offsets] = v

    def read(self, slots: Tensor) -> KeysAndValues:
        pages, offsets = slots // PAGE, slots % PAGE
        keys, values = self._keys[pages, :, :, offsets], self._values[pages, :, offsets]
        return KeysAndValues(keys.to(values.dtype).contiguous(), values.contiguous())

    def attend(self, q: Tensor, tables: BlockTables, scoring: Scoring) -> Tensor:
        _, heads, width = q.shape
        kind = (scoring.window, heads, self._keys.shape[1], width)
        if kind not in tables.tiles:
            tables.tiles[kind] = _Tiles(tables, *kind)
        tiles = tables.tiles[kind]

        # Scores count in powers of two, since torch's exp2 takes a third of the time of its exp.
        queries = tiles.spread(q.float() * (scoring.scale * LOG2_E))
        flat = _weighted_sums(self._key_lines, tiles.key_lines, queries).view(-1)
        if scoring.softcap:
            flat.div_(scoring.softcap * LOG2_E).tanh_().mul_(scoring.softcap * LOG2_E)
        scores = flat.index_fill_(0, tiles.unseen, -torch.inf).view(-1, heads, PAGE)

        top = tiles.by_row(scores.amax(dim=2), MAX)
        weights = scores.sub_(tiles.spread(top).unsqueeze(2)).exp2_()
        total = tiles.by_row(weights.sum(dim=2), SUM)
        if scoring.sinks is not None:
            total += (scoring.sinks.float() * LOG2_E - top).exp2()
        if q.dtype == torch.float16:  # a page's sum could overflow
            weights, total = weights.div_(PAGE), total.div_(PAGE)
        parts = _weighted_sums(self._value_lines, tiles.value_lines, weights.to(q.dtype))
        sums = tiles.by_row(parts.view(-1, heads * width).float(), SUM).view(q.shape)
        return sums.div_(total.unsqueeze(2)).to(q.dtype)


def _empty(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the host it comes from NumPy, which asks for huge pages. They are read a tenth faster."""
    if device.type != "cpu":
        return torch.empty(size, dtype=dtype, device=device)
    count = math.prod(size) * dtype.itemsize
    memory = np.empty(count + CACHE_LINE, np.uint8)
    aligned = memory[-memory.ctypes.data % CACHE_LINE :][:count]
    return torch.from_numpy(aligned).view(dtype).view(size)


class _Bags(NamedTuple):
    """Lines of a table, in bags of equal size: one for each tile and head."""

    lines: Tensor
    starts: Tensor

    @classmethod
    def of(cls, lines: Tensor) -> "_Bags":
        """`lines` is (tiles, heads, lines in a bag)."""
        starts = torch.arange(0, lines.numel(), lines.shape[2], device=lines.device)
        return cls(lines.flatten(), starts)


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

        # A slot that the row does not see may hold NaN, which a weight of 0 would not cancel.
        offsets = torch.arange(PAGE, device=device)
        least, most = ((end[row] - column * PAGE)[:, None] for end in (first, lengths - 1))
        nearest_seen = offsets.clamp(least, most)[:, None]  # (tiles, 1, PAGE)
        self.unseen = (nearest_seen != offsets).expand(-1, heads, -1).flatten().nonzero()[:, 0]

        # Queries that share a key head are neighbours, so its tile is read from memory once.
        key_head = torch.arange(heads, device=device) // (heads // key_heads)
        block = (page[:, None] * key_heads + key_head)[..., None]  # (tiles, heads, 1)
        self.key_lines = _Bags.of(block * width + torch.arange(width, device=device))
        self.value_lines = _Bags.of(block * PAGE + nearest_seen)

    def spread(self, by_row: Tensor) -> Tensor:
        return by_row.index_select(0, self._row)

    def by_row(self, by_tile: Tensor, mode: int) -> Tensor:
        """(rows, n) from (tiles, n), by `SUM` or by `MAX`."""
        return torch.embedding_bag(by_tile, self._each, self._starts, False, mode)[0]


def _weighted_sums(table: Tensor, bags: _Bags, weights: Tensor) -> Tensor:
    """(bags, length of a line), with one of `weights` for each line of the bags."""
    return torch.embedding_bag(table, *bags, False, SUM, False, weights.reshape(-1))[0]
