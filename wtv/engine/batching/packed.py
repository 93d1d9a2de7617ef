"""Batches without padding, behind a prefix that is computed once for the run."""

import inspect
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from wtv.engine.batching.attention import Pack, Unpackable, packing, rows_behind_prefix
from wtv.engine.batching.batch import Batch, upload
from wtv.engine.batching.padded import length_thresholds
from wtv.engine.model.anatomy import Tap
from wtv.engine.model.loading import Model
from wtv.problems.tokens import TEMPLATE, Tokens, ranges


class Packed:
    """Needs the model's attention set to `attention.NAME`. Every sequence starts with `prefix`."""

    name = "packed"

    def __init__(
        self, model: Model, layers: Sequence[str], prefix: np.ndarray, audit: int = 0
    ) -> None:
        self._model, self._layers, self._audit = model, layers, audit
        self.shared = len(prefix)
        self._keys_and_values: list[tuple[Tensor, Tensor]] = []
        self._states: dict[str, Tensor] = {}
        if self.shared:
            pack = Pack(np.array([self.shared]), self._keys_and_values, 0, recording=True)
            self._run(prefix, pack, lambda layer, h: self._states.update({layer: h.clone()}))

    def order(self, lengths: np.ndarray) -> np.ndarray:
        return np.arange(len(lengths))  # input order makes the writes contiguous

    def costs(self, lengths: np.ndarray) -> np.ndarray:
        return np.cumsum(lengths - self.shared)

    def batch(self, tokens: Tokens) -> Batch:
        own = tokens.lengths - self.shared
        ids = tokens.ids[ranges(tokens.offsets[:-1] + self.shared, own)]

        def run(tap: Tap) -> None:
            self._run(ids, Pack(own, self._keys_and_values, self.shared, audit=self._audit), tap)

        return Batch(tokens, rows_behind_prefix(own, self.shared), run, self._states)

    def _run(self, ids: np.ndarray, pack: Pack, tap: Tap) -> None:
        positions = ranges(np.full_like(pack.lengths, pack.shared), pack.lengths)
        # The mask of ones stops transformers from looking for packed sequences by itself.
        inputs = upload(np.stack([ids, positions, np.ones_like(positions)]), self._model.device)
        names = ("input_ids", "position_ids", "attention_mask")
        with packing(pack):
            self._model.anatomy.run(
                dict(zip(names, inputs[:, None], strict=True)), self._layers, tap
            )


def shared_prefix(tokens: Tokens) -> np.ndarray:
    """The template tokens that every sequence starts with."""
    starts = tokens.offsets[:-1]
    length = 0
    while length < tokens.lengths.min() - 1:
        at = starts + length
        if (tokens.ids[at] != tokens.ids[length]).any() or (tokens.role[at] != TEMPLATE).any():
            break
        length += 1
    return tokens.ids[:length]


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


def require_no_leak(path: Packed, model: Model, tokens: Tokens) -> None:
    """Fill the first sequence with NaN, which no rounding can hide, and look for it in the rest."""
    first = int(tokens.lengths[0]) - path.shared

    def poison(_: nn.Module, __: tuple, embedded: Tensor) -> Tensor:
        return embedded.index_fill(1, torch.arange(first, device=embedded.device), torch.nan)

    def look(_: str, states: Tensor) -> None:
        if states[first:].isnan().any():
            raise Unpackable("one sequence leaks into the next")

    with model.trunk.get_input_embeddings().register_forward_hook(poison):
        path.batch(tokens).run(look)
