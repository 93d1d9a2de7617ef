"""Attention in pieces of bounded size, for the cases that no fused kernel takes whole.

A chunk is a few consecutive queries of one row, with the keys that they can see. So a mask grows
with a row's length, and never with its square. Chunks of like size go through in one call.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wtv.engine.forward.batch import upload
from wtv.engine.forward.prefix_tree import Tree

MOST_QUERIES = 256
# Pairs of a query and a key in one call, unless a single chunk has more.
MOST_PAIRS = {"cpu": 1 << 17, "cuda": 1 << 21}


class _Chunk(NamedTuple):
    queries: int
    keys: int  # the last of them belong to the queries themselves
    first_query: int  # among the computed tokens
    first_key: int  # in `Tree.token_indices`


@dataclass(frozen=True)
class ChunkGroup:
    chunks: Tensor  # (chunks, 4): the fields of `_Chunk`
    most_queries: int
    most_keys: int
    window: int
    token_indices: Tensor  # `Tree.token_indices`

    def indices(self) -> tuple[Tensor, Tensor, Tensor]:
        """Queries (chunks, queries), keys (chunks, keys), and which of them see each other.

        A short chunk repeats its last query and its last key, so it never touches another row.
        """
        queries, keys, first_query, first_key = self.chunks.T[..., None]
        steps = torch.arange(self.most_keys, device=self.chunks.device)
        query_steps = torch.minimum(steps[: self.most_queries], queries - 1)
        key_steps = torch.minimum(steps, keys - 1)
        own_key = (keys - queries + query_steps)[..., None]
        visible = steps <= own_key
        if self.window:
            visible &= steps > own_key - self.window
        return first_query + query_steps, self.token_indices[first_key + key_steps], visible


def chunk_groups(tree: Tree, window: int, device: torch.device) -> list[ChunkGroup]:
    chunks = sorted(_chunks(tree, window or tree.longest), key=lambda chunk: -chunk.keys)
    table = upload(np.array(chunks), device)
    token_indices = upload(tree.token_indices, device)
    groups = []
    start = 0
    while start < len(chunks):
        most_keys = chunks[start].keys
        count = max(1, MOST_PAIRS[device.type] // (min(most_keys, MOST_QUERIES) * most_keys))
        members = slice(start, start + count)
        most_queries = max(chunk.queries for chunk in chunks[members])
        groups.append(ChunkGroup(table[members], most_queries, most_keys, window, token_indices))
        start += count
    return groups


def _chunks(tree: Tree, window: int) -> list[_Chunk]:
    chunks = []
    row_start = 0
    rows = zip(tree.lengths.tolist(), tree.shared.tolist(), tree.spans, strict=True)
    for length, shared, span in rows:
        for start in range(shared, length, MOST_QUERIES):
            stop = min(start + MOST_QUERIES, length)
            first_seen = max(0, start - window + 1)
            first_query = span.start + start - shared
            chunks.append(
                _Chunk(stop - start, stop - first_seen, first_query, row_start + first_seen)
            )
        row_start += length
    return chunks
