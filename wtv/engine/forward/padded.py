"""Batches sorted by length and padded on the right: the path for any architecture."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from wtv.engine.forward.attention import packing
from wtv.engine.forward.batch import Batch, upload
from wtv.engine.forward.prefix_tree import Tree
from wtv.engine.forward.tree_attention import Pack
from wtv.engine.model.anatomy import Tap
from wtv.engine.model.loading import Model
from wtv.problems.tokens import Tokens, ranges

Mixing = Literal["any lengths", "equal lengths", "one row"]


@dataclass(frozen=True)
class Padded:
    model: Model
    layers: Sequence[str]
    mixing: Mixing  # which rows may share a batch
    name: str = "padded"

    def line_up(
        self, tokens: Tokens, problems: np.ndarray, private_from: np.ndarray | None = None
    ) -> "_PaddedLineup":
        # Longest first, so that a run which cannot fit in memory fails at its start.
        order = np.argsort(-tokens.lengths[problems], kind="stable")
        return _PaddedLineup(self, tokens, problems[order])

    def costs(self, lengths: np.ndarray) -> np.ndarray:
        costs = lengths[0] * np.arange(1.0, len(lengths) + 1)
        for limit in length_thresholds(self.model.config):
            costs[(lengths > limit) != (lengths[0] > limit)] = np.inf
        if self.mixing != "any lengths":
            costs[lengths != lengths[0]] = np.inf
        return costs[:1] if self.mixing == "one row" else costs

    def batch(self, tokens: Tokens) -> Batch:
        anatomy, lengths = self.model.anatomy, tokens.lengths
        shape = (len(tokens), lengths.max())
        rows = ranges(np.arange(shape[0]) * shape[1], lengths)
        pad = getattr(self.model.config, "pad_token_id", None)
        ids = np.full(shape, tokens.ids[-1] if anatomy.causal or pad is None else pad, np.int64)
        ids.flat[rows] = tokens.ids
        inputs = {"input_ids": ids}
        # In a causal model no token sees the pads after it, and attention is faster unmasked.
        if not anatomy.causal:
            inputs["attention_mask"] = (np.arange(shape[1]) < lengths[:, None]).astype(np.int64)
        tensors = {key: upload(value, self.model.device) for key, value in inputs.items()}
        # Read only where the model's attention is set to wtv's. To it, pads are a row's end.
        tree = Tree(np.full(shape[0], shape[1]), np.zeros(shape[0], np.int64))

        def run(tap: Tap) -> None:
            with packing(Pack(tree)):
                anatomy.run(tensors, self.layers, tap)

        return Batch(tokens, rows, run)


@dataclass
class _PaddedLineup:
    path: Padded
    tokens: Tokens
    order: np.ndarray
    may_keep: bool = False

    def costs(self, start: int, stop: int) -> np.ndarray:
        return self.path.costs(self.tokens.lengths[self.order[start:stop]])

    def batch(self, start: int, stop: int) -> Batch:
        return self.path.batch(self.tokens.take(self.order[start:stop]))

    def keep_nothing(self) -> None:
        """Padded rows share nothing."""


def length_thresholds(config: Any) -> set[int]:
    """Lengths past which one long row changes the positions' scaling for its whole batch."""
    return {
        rope["original_max_position_embeddings"]
        for rope in _dicts(getattr(config, "rope_parameters", None))
        if rope.get("original_max_position_embeddings")
        and (rope.get("rope_type") not in ("default", "linear", "yarn", "llama3"))
    }


def _dicts(value: Any) -> Iterator[dict]:
    if isinstance(value, dict):
        yield value
        for inner in value.values():
            yield from _dicts(inner)
