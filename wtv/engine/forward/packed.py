"""Batches without padding, in which a beginning that rows share is computed once."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from wtv.engine.forward.attention import Pass, Unpackable, packing
from wtv.engine.forward.batch import Batch, upload
from wtv.engine.forward.padded import length_thresholds
from wtv.engine.forward.prefix_cache import PrefixCache
from wtv.engine.forward.prefix_tree import Tree, depth_first, shared_lengths
from wtv.engine.forward.tree_attention import KeysAndValues, Pack
from wtv.engine.memory import free_bytes
from wtv.engine.model.anatomy import Tap
from wtv.engine.model.loading import Model
from wtv.problems.tokens import Tokens, ranges

# Indices, and on a GPU keys, are spelled out for every row. So however much the rows share,
# a batch's whole rows may hold only this many times its budget.
MOST_SHARING = 32
# Joining kept tokens to a batch copies the batch. That costs about as much as computing this
# share of its tokens, so a shorter beginning is computed again by each batch.
LEAST_KEPT_SHARE = 1 / 64


class Reusable(NamedTuple):
    """Tokens that need not run if `cache` holds them: in problem i, those before `read_from[i]`."""

    cache: PrefixCache
    read_from: np.ndarray


@dataclass(frozen=True)
class Packed:
    """Needs the model's attention set to `attention.NAME`."""

    model: Model
    layers: Sequence[str]
    name: str = "packed"
    reusable: Reusable | None = None

    def line_up(
        self, tokens: Tokens, problems: np.ndarray, private_from: np.ndarray | None = None
    ) -> "_PackedLineup":
        ends = tokens.lengths if private_from is None else private_from
        beginnings = [tokens[problem][: ends[problem]] for problem in problems.tolist()]
        order = depth_first(beginnings)
        shared = shared_lengths([beginnings[at] for at in order])
        lineup = _PackedLineup(self, tokens, problems[order], shared)
        if private_from is not None:
            lineup.keep_nothing()  # joined to kept tokens, a tap would get only a copy
        return lineup


@dataclass
class _Kept:
    """The first tokens of the row at `start`, which the batch before it has computed."""

    start: int = 0
    length: int = 0
    attention: list[KeysAndValues] = field(default_factory=list)  # for each call in turn
    states: dict[str, Tensor] = field(default_factory=dict)  # by layer


class _PackedLineup:
    def __init__(self, path: Packed, tokens: Tokens, order: np.ndarray, shared: np.ndarray) -> None:
        self.order = order
        self._path = path
        self._tokens = tokens
        self._lengths = tokens.lengths[order]
        self._shared = shared
        self._most_kept = _most_kept_tokens(path.model, path.layers)
        self._kept = _Kept()
        self._next = _Kept()  # becomes `_kept` when its batch starts, so that one can run again

    def costs(self, start: int, stop: int) -> np.ndarray:
        tree = self._tree(start, stop)
        return np.maximum(np.cumsum(tree.own), np.cumsum(tree.lengths) // MOST_SHARING)

    def batch(self, start: int, stop: int) -> Batch:
        tokens = self._tokens.take(self.order[start:stop])
        tree = self._tree(start, stop)
        self._kept = kept = self._kept_for(start)
        keep = self._to_keep(stop, tree)

        def run(tap: Tap) -> None:
            keeper = _Keeper(tree, kept, _Kept(stop, keep))
            self._run(start, tokens, tree, keeper, tap)
            self._next = keeper.made

        return Batch(tokens, tree.token_indices, run)

    @property
    def may_keep(self) -> bool:
        return self._most_kept > 0

    def keep_nothing(self) -> None:
        self._most_kept = 0
        self._kept = self._next = _Kept()

    def _kept_for(self, start: int) -> _Kept:
        return next((kept for kept in (self._next, self._kept) if kept.start == start), _Kept())

    def _tree(self, start: int, stop: int) -> Tree:
        shared = self._shared[start:stop].copy()
        shared[0] = self._kept_for(start).length
        return Tree(self._lengths[start:stop], shared)

    @cached_property
    def _unread(self) -> list[int]:
        """How many first tokens of each row are not read, in it or in a row that shares them."""
        assert self._path.reusable
        unread = self._path.reusable.read_from[self.order].tolist()
        for row in reversed(range(1, len(unread))):
            if unread[row] < self._shared[row]:
                unread[row - 1] = min(unread[row - 1], unread[row])
        return unread

    def _to_keep(self, stop: int, tree: Tree) -> int:
        if stop >= len(self.order):
            return 0
        # The next batch must compute at least one token, or the model would not run.
        length = min(self._shared[stop], self._lengths[stop] - 1, self._most_kept)
        return int(length) if length >= LEAST_KEPT_SHARE * tree.computed else 0

    def _run(self, start: int, tokens: Tokens, tree: Tree, keeper: "_Keeper", tap: Tap) -> None:
        model = self._path.model
        ids = tokens.ids[ranges(tokens.offsets[:-1] + tree.shared, tree.own)]
        positions = ranges(tree.shared, tree.own)
        attention: Pass = Pack(tree, keeper.given.attention, keeper.keep_keys)
        reuse = None
        if reusable := self._path.reusable:
            unread = [tokens[row][: self._unread[start + row]] for row in range(len(tokens))]
            attention = reuse = reusable.cache.reading(attention, tree, unread)
            ids, positions = ids[reuse.fresh], positions[reuse.fresh]
        # The mask of ones stops transformers from looking for packed sequences by itself.
        columns = upload(np.stack([ids, positions, np.ones_like(positions)]), model.device)
        names = ("input_ids", "position_ids", "attention_mask")
        inputs = dict(zip(names, columns[:, None], strict=True))

        def see(layer: str, states: Tensor) -> None:
            states = reuse.spread(states) if reuse else states
            keeper.keep_states(layer, states)
            if tree.kept:
                states = torch.cat([keeper.given.states[layer], states])
            tap(layer, states)

        with packing(attention):
            model.anatomy.run(inputs, self._path.layers, see)


class _Keeper:
    """Fills `made` with the beginning of a batch's last row, as the model goes through it."""

    def __init__(self, tree: Tree, given: _Kept, made: _Kept) -> None:
        self.given = given
        self.made = made
        token_indices = tree.token_indices[-tree.lengths[-1] :][: made.length]
        self._from_given = int((token_indices < tree.kept).sum())
        self._computed = token_indices[self._from_given :] - tree.kept
        self._uploaded: dict[torch.device, Tensor] = {}

    def keep_keys(self, call: int, k: Tensor, v: Tensor) -> None:
        if self.made.length:
            given_k, given_v = self.given.attention[call] if self._from_given else (k, v)
            pair = KeysAndValues(self._beginning(given_k, k), self._beginning(given_v, v))
            self.made.attention.append(pair)

    def keep_states(self, layer: str, states: Tensor) -> None:
        if self.made.length:
            given = self.given.states[layer] if self._from_given else states
            self.made.states[layer] = self._beginning(given, states)

    def _beginning(self, given: Tensor, computed: Tensor) -> Tensor:
        given = given[: self._from_given]
        if not len(self._computed):
            return given
        if computed.device not in self._uploaded:
            self._uploaded[computed.device] = upload(self._computed, computed.device)
        return torch.cat([given, computed.index_select(0, self._uploaded[computed.device])])


def _most_kept_tokens(model: Model, layers: Sequence[str]) -> int:
    """As many as fill a quarter of the free memory: two sets are held while a batch runs."""
    site = model.anatomy.site
    keys_and_values = 2 * site("embed").width * len(model.anatomy.blocks)  # most models hold fewer
    numbers = keys_and_values + sum(site(name).width for name in layers)
    return free_bytes(model) // 4 // (numbers * model.dtype.itemsize)


def require_packable(model: Model, longest: int) -> None:
    """Raise unless tokens meet only in the attention function, at the positions they are given."""
    anatomy, config = model.anatomy, model.config
    kinds = set(getattr(config, "layer_types", None) or []) - {
        "full_attention",
        "sliding_attention",
    }
    if not anatomy.causal:
        raise Unpackable("it is an encoder")
    if kinds:
        raise Unpackable(f"it has {', '.join(sorted(kinds))} layers")
    if any(isinstance(m, nn.Conv1d | nn.RNNBase) for b in anatomy.blocks for m in b.modules()):
        raise Unpackable("its blocks mix tokens outside attention")
    if not anatomy.blocks or not getattr(model.trunk, "_supports_attention_backend", False):
        raise Unpackable("it has attention of its own")
    if "position_ids" not in inspect.signature(model.trunk.forward).parameters:
        raise Unpackable("it takes no positions")
    if any(longest > limit for limit in length_thresholds(config)):
        raise Unpackable("long prompts change the scaling of its positions")
