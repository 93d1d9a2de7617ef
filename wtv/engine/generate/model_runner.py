"""The model runner: prefill sequences, and take decoding steps for all that run."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wtv.engine.forward.attention import Pass, Scoring, packing
from wtv.engine.forward.batch import upload
from wtv.engine.forward.prefix_cache import PrefixCache
from wtv.engine.forward.prefix_tree import Tree
from wtv.engine.forward.tree_attention import Pack
from wtv.engine.generate.cuda_graphs import CudaGraphs, graph_size
from wtv.engine.generate.kv_cache import BlockTables, KVCache
from wtv.engine.generate.layer_groups import LayerGroups
from wtv.engine.generate.scheduler import PAGE, Piece, Scheduler, pages_for, slots_of
from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.loading import Model

# Takes logits (rows, vocabulary), seeds and positions. Returns a token for each row.
Choose = Callable[[Tensor, Tensor, Tensor], Tensor]
# For each attention call in turn: the number of its group, and its cache.
Layers = list[tuple[int, KVCache]]


def run_packed(module: Any, ids: Tensor, positions: Tensor, forward_pass: Pass) -> Any:
    """Run tokens that are laid end to end. `forward_pass` knows who attends to whom."""
    # The mask of ones stops transformers from looking for packed sequences by itself.
    ones = torch.ones_like(ids)
    with packing(forward_pass), quiet():
        return module(
            input_ids=ids[None],
            position_ids=positions[None],
            attention_mask=ones[None],
            use_cache=False,
        )


class ModelRunner:
    """Needs the model's attention set to wtv's, and a cache for each of `groups.shapes`."""

    def __init__(
        self,
        model: Model,
        groups: LayerGroups,
        caches: Sequence[KVCache],
        choose: Choose,
        table_shape: tuple[int, int],
        graphs: CudaGraphs | None,
    ) -> None:
        """`table_shape` is the most rows, and the most pages that one of them can hold."""
        self._graphs = graphs
        self._model = model
        self._windows = groups.windows
        self._layers = [(group, caches[index]) for group, index in groups.calls]
        self._choose = choose
        self._replays: dict[int, Callable[[], None]] = {}
        # A graph finds its inputs by their address, so these two tensors are never replaced.
        size = (len(groups.windows), *table_shape)
        self._tables = torch.zeros(size, dtype=torch.int32, device=model.device)
        # For each row: its newest token, that token's position, its last position, and its seed.
        self._state = torch.zeros((4, table_shape[0]), dtype=torch.long, device=model.device)

    @torch.inference_mode()
    def prefill(self, pieces: list[Piece], prefixes: PrefixCache | None = None) -> None:
        ids = np.concatenate([piece.sequence.ids[piece.known : piece.stop] for piece in pieces])
        positions = np.concatenate([np.arange(piece.known, piece.stop) for piece in pieces])
        columns = np.stack([ids, positions]).astype(np.int64)
        stops = np.array([piece.stop for piece in pieces])
        tree = Tree(stops, np.array([piece.known for piece in pieces]))
        prefill: Pass = _Prefill(self._layers, self._windows, pieces, tree)
        with ExitStack() as stack:
            if prefixes is not None:
                rows = [piece.sequence.ids[: piece.stop] for piece in pieces]
                prefill = reuse = stack.enter_context(prefixes.filling(prefill, tree, rows))
                columns = columns[:, reuse.fresh]
            inputs = upload(columns, self._model.device)
            with suppress(_Filled):
                run_packed(self._model.trunk, inputs[0], inputs[1], prefill)

    @torch.inference_mode()
    def launch(self, scheduler: Scheduler) -> Tensor:
        """The running rows' next tokens as (rows, steps). A card is still at work on them."""
        rows = len(scheduler.running)
        size = graph_size(rows, self._tables.shape[1]) if self._graphs else rows
        self._load(scheduler, size)
        step = self._step_of(size)
        made = []
        for _ in range(max(map(scheduler.steps_left, scheduler.running))):
            step()
            made.append(self._state[0, :rows].clone())
        return torch.stack(made, dim=1)

    def _load(self, scheduler: Scheduler, size: int) -> None:
        """Rows past the running ones are spare. They stay at position 0 of page 0."""
        state = np.zeros((size, 4), np.int64)
        for row, sequence in enumerate(scheduler.running):
            position = len(sequence.ids) - 1
            last_position = position + scheduler.steps_left(sequence) - 1
            state[row] = sequence.ids[-1], position, last_position, sequence.seed
        most_pages = pages_for(int(state[:, 2].max()) + 1)
        tables = np.zeros((len(self._windows), size, most_pages), np.int32)
        for group, table in enumerate(tables):
            held = [sequence.block_tables[group] for sequence in scheduler.running]
            _spell_out(held, table, rings=self._windows[group] > 0)
        self._tables[:, :size, :most_pages] = upload(tables, self._model.device)
        self._state[:, :size] = upload(state.T, self._model.device)

    def _step_of(self, size: int) -> Callable[[], None]:
        """The graph of a new size is captured when it is first needed."""
        if self._graphs is None:
            return partial(self._step, size)
        if size not in self._replays:
            before = self._state.clone()
            self._replays[size] = self._graphs.capture(partial(self._step, size), size)
            self._state.copy_(before)
        return self._replays[size]

    def _step(self, size: int) -> None:
        """One token for each row, with no word from the host."""
        tokens, positions, last_positions, seeds = self._state[:, :size]
        lengths, columns, offsets = (positions + 1).int(), positions // PAGE, positions % PAGE
        tables = []
        for table in self._tables[:, :size]:
            pages = table.gather(1, columns[:, None])[:, 0].long()
            tables.append(BlockTables(table, lengths, pages * PAGE + offsets))
        ids = tokens.clamp(min=0)  # the host has yet to see a token that marks broken logits
        output = run_packed(self._model.module, ids, positions, _Step(self._layers, tables))
        tokens.copy_(self._choose(output.logits[0].to(ids.device), seeds, positions))
        # A row that can go no further idles in place, inside its pages and the model's context.
        torch.minimum(positions + 1, last_positions, out=positions)


def _spell_out(block_tables: list[list[int]], table: np.ndarray, rings: bool) -> None:
    """Fill the first rows of `table`. A ring is repeated, so a kernel need not know of it."""
    for row, pages in zip(table, block_tables, strict=False):
        row[: len(pages)] = pages
    if rings:
        lengths = np.array([len(pages) for pages in block_tables])
        columns = np.arange(table.shape[1]) % lengths[:, None]
        table[: len(lengths)] = np.take_along_axis(table[: len(lengths)], columns, axis=1)


class _Step:
    """The attention of a step."""

    audit = 0

    def __init__(self, layers: Layers, tables: list[BlockTables]) -> None:
        self._layers = iter(layers)
        self._tables_on = cache(lambda group, device: tables[group].to(device))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *scoring: Any) -> Tensor:
        group, layer = next(self._layers)
        tables = self._tables_on(group, q.device)
        layer.append(k, v, tables)
        return layer.attend(q, tables, Scoring(*scoring))


class _Filled(Exception):
    """Leaves a prefill once the last layer has stored its keys, since nothing reads the rest."""


class _Prefill:
    """The attention of a packed batch whose kept tokens come from pages, and all go into pages."""

    audit = 0

    def __init__(
        self, layers: Layers, windows: tuple[int, ...], pieces: list[Piece], tree: Tree
    ) -> None:
        indices = [_indices(tree, pieces, group, window) for group, window in enumerate(windows)]
        self._indices_on = cache(lambda group, device: [upload(i, device) for i in indices[group]])
        self._pack = Pack(tree)
        self._calls = len(layers)
        self._layers = enumerate(layers, 1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *scoring: Any) -> Tensor:
        call, (group, layer) = next(self._layers)
        kept_slots, unstored, slots = self._indices_on(group, q.device)
        kept = layer.read(kept_slots)
        keys = torch.cat([kept.keys, k]).index_select(0, unstored)
        values = torch.cat([kept.values, v]).index_select(0, unstored)
        layer.store(keys, values, slots)
        if call == self._calls:
            raise _Filled
        # The pack looks up this call's kept tokens. Reading all calls' at once might not fit.
        self._pack.kept = [kept] * self._calls
        return self._pack.attend(q, k, v, *scoring)


def _indices(tree: Tree, pieces: list[Piece], group: int, window: int) -> list[np.ndarray]:
    """The slots of the kept tokens, the tokens to store among the tree's, and their slots."""
    # Kept tokens behind the window are gone. No query sees them, so any finite ones will do.
    oldest = max(0, pieces[0].source_stop - window) if window else 0
    kept_slots = slots_of(pieces[0].source[group], np.arange(tree.kept).clip(min=oldest))
    rows = np.split(tree.token_indices, np.cumsum(tree.lengths)[:-1])
    unstored, slots = [], []
    for row, piece in zip(rows, pieces, strict=True):
        positions = np.arange(max(0, piece.stop - window) if window else piece.stored, piece.stop)
        unstored.append(row[positions])
        slots.append(slots_of(piece.sequence.block_tables[group], positions))
    return [kept_slots, np.concatenate(unstored), np.concatenate(slots)]
