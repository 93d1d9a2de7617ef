"""The prefix cache: the keys and values of prompts, for the later passes of the same job.

A study answers a prompt, and then scores several endings behind it. Generation fills the cache
until it is full. A later pass leaves out each token that it holds, unless its states are read.
Attention still runs over the whole tree, so no kernel knows of the cache.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wtv.engine.forward.attention import Pass
from wtv.engine.forward.prefix_tree import Tree
from wtv.engine.forward.tree_attention import KeysAndValues, Shape
from wtv.engine.memory import free_bytes_on

MOST_BYTES = 4 << 30
MOST_SHARE = 1 / 4  # of the free memory
NO_SLOT = -1


class PrefixCache:
    """For one model on a CPU, whose weights and hooks stay as they are."""

    def __init__(self) -> None:
        self.layers: list[KeysAndValues] = []  # for each attention call in turn, by slot
        self._capacity = 0
        self._slots: dict[tuple[int, int], int] = {}  # by the slot before a token, and its id

    def __len__(self) -> int:
        return len(self._slots)

    def allocate(self, shapes: Sequence[Shape]) -> None:
        """Make the tables once, with a shape for each call. They take memory as they fill."""
        if self.layers:
            return
        token_bytes = sum(2 * shape.heads * shape.width * shape.dtype.itemsize for shape in shapes)
        room = min(MOST_BYTES, MOST_SHARE * free_bytes_on(shapes[0].device))
        self._capacity = int(room // token_bytes)
        self.layers = [
            KeysAndValues(*torch.empty((2, self._capacity, heads, width), dtype=dtype))
            for heads, width, dtype, _ in shapes
        ]

    def reading(self, whole: Pass, tree: Tree, unread: Sequence[np.ndarray]) -> "Reuse":
        """`unread` has each row's first ids, as far as nobody reads their states."""
        slots = [self._held(ids.tolist()) for ids in unread]
        return Reuse(self, whole, tree, slots, first_new=len(self))

    @contextmanager
    def filling(self, whole: Pass, tree: Tree, rows: Sequence[list[int]]) -> Iterator["Reuse"]:
        """A pass through all layers, which reads no states. If it fails, nothing is added."""
        size = len(self)
        try:
            slots = list(map(self._extended, rows, tree.shared))
            yield Reuse(self, whole, tree, slots, first_new=size)
        except BaseException:
            while len(self) > size:
                self._slots.popitem()
            raise

    def _held(self, ids: list[int]) -> list[int]:
        """The slots of the longest beginning that is held."""
        slots = [NO_SLOT]
        for token in ids:
            if (slot := self._slots.get((slots[-1], token))) is None:
                break
            slots.append(slot)
        return slots[1:]

    def _extended(self, ids: list[int], shared: int) -> list[int]:
        """The held slots, and new ones for the rest. The row does not compute `shared` tokens."""
        slots = self._held(ids)
        if len(slots) >= shared:
            for token in ids[len(slots) :][: self._capacity - len(self)]:
                self._slots[slots[-1] if slots else NO_SLOT, token] = len(self)
                slots.append(len(self) - 1)
        return slots


class Reuse:
    """Stands between a model that runs only the `fresh` tokens, and a pass over the whole tree."""

    audit = 0

    def __init__(
        self, cache: PrefixCache, whole: Pass, tree: Tree, slots: list[list[int]], first_new: int
    ) -> None:
        """Row i has `slots[i]` for its first tokens. This pass fills those from `first_new` on."""
        slot_of = np.full(tree.computed, NO_SLOT)
        for row, shared, span in zip(slots, tree.shared, tree.spans, strict=True):
            slot_of[span][: len(row[shared:])] = row[shared:]
        is_reused = (slot_of != NO_SLOT) & (slot_of < first_new)
        is_reused[-1] &= not is_reused.all()  # a model cannot run on nothing
        self.fresh = np.flatnonzero(~is_reused)  # among the tree's computed tokens
        self._whole, self._layers = whole, iter(cache.layers)
        self._slot_of, self._fresh = torch.from_numpy(slot_of), torch.from_numpy(self.fresh)
        self._reused = torch.from_numpy(np.flatnonzero(is_reused))
        self._new = torch.from_numpy(np.flatnonzero(slot_of >= first_new))

    def spread(self, fresh: Tensor) -> Tensor:
        """A row for each of the tree's computed tokens. Those that were left out are zero."""
        if not len(self._reused):
            return fresh
        whole = fresh.new_zeros((len(self._slot_of), *fresh.shape[1:]))
        return whole.index_copy_(0, self._fresh, fresh)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *scoring: Any) -> Tensor:
        q, k, v = map(self.spread, (q, k, v))
        for table, own in zip(next(self._layers), (k, v), strict=True):
            table[self._slot_of[self._new]] = own[self._new]
            own[self._reused] = table[self._slot_of[self._reused]]
        out = self._whole.attend(q, k, v, *scoring)
        return out.index_select(0, self._fresh) if len(self._reused) else out
