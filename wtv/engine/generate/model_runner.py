"""The model runner: prefill sequences, and take decoding steps for all that run."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wtv.engine.forward.attention import Pass, packing
from wtv.engine.forward.batch import upload
from wtv.engine.forward.prefix_tree import Tree
from wtv.engine.forward.tree_attention import Pack
from wtv.engine.generate.cuda_graphs import CudaGraphs, graph_size
from wtv.engine.generate.kv_cache import BlockTables, KVCache, Scoring
from wtv.engine.generate.scheduler import PAGE, Piece, Scheduler
from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.loading import Model

# Takes logits (rows, vocabulary), seeds and positions. Returns a token for each row.
Choose = Callable[[Tensor, Tensor, Tensor], Tensor]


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
    """Needs the model's attention set to `attention.NAME`, and a cache for each of its calls."""

    def __init__(
        self,
        model: Model,
        caches: Sequence[KVCache],
        choose: Choose,
        table_shape: tuple[int, int],
        graphs: CudaGraphs | None,
    ) -> None:
        """`table_shape` is the most rows, and the most pages that one of them can hold."""
        self._graphs = graphs
        self._model = model
        self._caches = caches
        self._choose = choose
        self._replays: dict[int, Callable[[], None]] = {}
        # A graph finds its inputs by their address, so these two tensors are never replaced.
        self._table = torch.zeros(table_shape, dtype=torch.int32, device=model.device)
        # For each row: its newest token, that token's position, its last position, and its seed.
        self._state = torch.zeros((4, table_shape[0]), dtype=torch.long, device=model.device)

    @torch.inference_mode()
    def prefill(self, pieces: list[Piece]) -> None:
        ids = np.concatenate([piece.sequence.ids[piece.known : piece.stop] for piece in pieces])
        positions = np.concatenate([np.arange(piece.known, piece.stop) for piece in pieces])
        columns = upload(np.stack([ids, positions]).astype(np.int64), self._model.device)
        run_packed(self._model.trunk, columns[0], columns[1], _Prefill(self._caches, pieces))

    @torch.inference_mode()
    def launch(self, scheduler: Scheduler) -> Tensor:
        """The running rows' next tokens as (rows, steps). A card is still at work on them."""
        rows = len(scheduler.running)
        size = graph_size(rows, len(self._table)) if self._graphs else rows
        self._load(scheduler, size)
        step = self._step_of(size)
        made = []
        for _ in range(max(map(scheduler.steps_left, scheduler.running))):
            step()
            made.append(self._state[0, :rows].clone())
        return torch.stack(made, dim=1)

    def _load(self, scheduler: Scheduler, size: int) -> None:
        """Rows past the running ones are spare. They stay at position 0 of page 0."""
        most_pages = max(len(sequence.pages) for sequence in scheduler.running)
        table = np.zeros((size, most_pages), np.int32)
        state = np.zeros((size, 4), np.int64)
        for row, sequence in enumerate(scheduler.running):
            position = len(sequence.ids) - 1
            last_position = position + scheduler.steps_left(sequence) - 1
            state[row] = sequence.ids[-1], position, last_position, sequence.seed
            table[row, : len(sequence.pages)] = sequence.pages
        self._table[:size, :most_pages] = upload(table, self._model.device)
        self._state[:, :size] = upload(state.T, self._model.device)

    def _step_of(self, size: int) -> Callable[[], None]:
        """The graph of a new size is captured when it is first needed."""
        if self._graphs is None:
            return partial(self._step, size)
        if size not in self._replays:
            before = self._state.clone()
            self._replays[size] = self._graphs.capture(partial(self._step, size))
            self._state.copy_(before)
        return self._replays[size]

    def _step(self, size: int) -> None:
        """One token for each row, with no word from the host."""
        tokens, positions, last_positions, seeds = self._state[:, :size]
        table = self._table[:size]
        pages = table.gather(1, positions[:, None] // PAGE)[:, 0].long()
        tables = BlockTables(table, (positions + 1).int(), pages * PAGE + positions % PAGE)
        ids = tokens.clamp(min=0)  # the host has yet to see a token that marks broken logits
        output = run_packed(self._model.module, ids, positions, _Step(self._caches, tables))
        tokens.copy_(self._choose(output.logits[0].to(ids.device), seeds, positions))
        # A row that can go no further idles in place, inside its pages and the model's context.
        torch.minimum(positions + 1, last_positions, out=positions)


class _Step:
    """The attention of a step."""

    audit = 0

    def __init__(self, caches: Sequence[KVCache], tables: BlockTables) -> None:
        self._caches = iter(caches)
        self._tables_on = cache(tables.to)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *scoring: Any) -> Tensor:
        layer, tables = next(self._caches), self._tables_on(q.device)
        layer.store(k, v, tables.newest)
        return layer.attend(q, tables, Scoring(*scoring))


class _Prefill:
    """The attention of a packed batch whose kept tokens come from pages, and all go into pages."""

    audit = 0

    def __init__(self, caches: Sequence[KVCache], pieces: list[Piece]) -> None:
        stops = np.array([piece.stop for piece in pieces])
        tree = Tree(stops, np.array([piece.known for piece in pieces]))
        rows = np.split(tree.token_indices, np.cumsum(stops)[:-1])
        unstored = [row[piece.stored :] for row, piece in zip(rows, pieces, strict=True)]
        slots = [_slots(piece.sequence.pages, piece.stored, piece.stop) for piece in pieces]
        kept_slots = _slots(pieces[0].source, 0, tree.kept)
        indices = (kept_slots, np.concatenate(unstored), np.concatenate(slots))
        self._indices_on = cache(lambda device: [upload(each, device) for each in indices])
        self._pack = Pack(tree)
        self._calls = len(caches)
        self._caches = iter(caches)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *scoring: Any) -> Tensor:
        layer = next(self._caches)
        kept_slots, unstored, slots = self._indices_on(q.device)
        kept = layer.read(kept_slots)
        keys = torch.cat([kept.keys, k]).index_select(0, unstored)
        values = torch.cat([kept.values, v]).index_select(0, unstored)
        layer.store(keys, values, slots)
        # The pack looks up this call's kept tokens. Reading all calls' at once might not fit.
        self._pack.kept = [kept] * self._calls
        return self._pack.attend(q, k, v, *scoring)


def _slots(pages: list[int], start: int, stop: int) -> np.ndarray:
    """Where these positions of a row lie in the cache."""
    positions = np.arange(start, stop)
    return np.array(pages, np.int64)[positions // PAGE] * PAGE + positions % PAGE
