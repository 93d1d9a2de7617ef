"""Reduce one layer's states to what is stored, on the device and without waiting for it."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wtv.engine.forward.batch import Batch, upload
from wtv.engine.tuning.widening import multiplies_into_float32
from wtv.problems.tokens import MARKS, PROBLEM, RESPONSE

SINK_FACTOR = 10.0
AVERAGED = {"mean": PROBLEM, "response_mean": RESPONSE}
# A product with a matrix of (problems, tokens) costs little beside a block up to this many.
MOST_PROBLEMS_IN_A_PRODUCT = 1024

Index = dict[str, Tensor]


class Pooler:
    """Holds a batch's indices, which are made once on the host and serve every layer."""

    def __init__(self, batch: Batch, pools: Collection[str], causal: bool) -> None:
        self._pools = pools
        self._host = _sequence_index(batch, causal) | _pool_index(batch, pools)
        self._uploaded: dict[torch.device, Index] = {}

    def __call__(self, states: Tensor) -> dict[str, Tensor]:
        """Each pool; "finite", a flag a problem; and with the pool "tokens", "sinks"."""
        if states.device not in self._uploaded:
            self._uploaded[states.device] = _upload_together(self._host, states.device)
        index = self._uploaded[states.device]
        sinks, finite = _sinks(states, index)
        pooled = {}
        for pool in self._pools:
            if pool in AVERAGED:
                pooled[pool] = _mean(states, sinks, index, pool)
            else:
                pooled[pool] = states.index_select(0, index[pool])
        if "tokens" in self._pools:
            pooled["sinks"] = sinks.to(torch.uint8)
        return pooled | {"finite": finite}


def _sequence_index(batch: Batch, causal: bool) -> dict[str, np.ndarray]:
    """What finds each sequence's median norm."""
    tokens = batch.tokens
    lengths, count = tokens.lengths, len(tokens.ids)
    owner = np.repeat(np.arange(len(tokens)), lengths)
    position = np.arange(count) - tokens.offsets[owner]
    grid = np.full((len(tokens), lengths.max()), count)  # pads point past the last token
    grid[owner, position] = np.arange(count)
    return {
        "owner": owner,
        "grid": grid,
        "ranks": np.stack([(lengths - 1) // 2, lengths // 2, lengths - 1], axis=1),
        "always sinks": tokens.offsets[:-1] if causal else tokens.offsets[:0],
    }


def _pool_index(batch: Batch, pools: Collection[str]) -> dict[str, np.ndarray]:
    """For each pool, its rows among a layer's states."""
    tokens, rows = batch.tokens, batch.rows

    def last(where: np.ndarray) -> np.ndarray:
        places = np.where(where, np.arange(len(where)), 0)
        return rows[np.maximum.reduceat(places, tokens.offsets[:-1])]

    index = {
        "tokens": rows,
        "last": last(tokens.role != RESPONSE),
        "problem_last": last(tokens.role == PROBLEM),
        "response_last": rows[tokens.offsets[1:] - 1],
    }
    for pool in MARKS.keys() & set(pools):
        index[pool] = rows[tokens.marked(MARKS[pool])]
    for pool in AVERAGED.keys() & set(pools):
        members = np.flatnonzero(tokens.role == AVERAGED[pool])
        bounds = np.searchsorted(members, tokens.offsets)
        index[f"{pool} members"] = members
        index[f"{pool} rows"] = rows[members]
        index[f"{pool} bounds"] = bounds
        index[f"{pool} owners"] = np.repeat(np.arange(len(tokens)), np.diff(bounds))
    return index


def _upload_together(arrays: dict[str, np.ndarray], device: torch.device) -> Index:
    """One copy to the device in place of a dozen."""
    joined = np.concatenate([values.ravel() for values in arrays.values()], dtype=np.int64)
    parts = upload(joined, device).split([values.size for values in arrays.values()])
    return {name: part.view(arrays[name].shape) for name, part in zip(arrays, parts, strict=True)}


def _sinks(states: Tensor, index: Index) -> tuple[Tensor, Tensor]:
    """Which tokens are sinks, and which sequences are finite."""
    norms = torch.linalg.vector_norm(states, dim=1, dtype=torch.float32)[index["tokens"]]
    # NaN and infinity sort to the end, so a sequence's largest norm shows either.
    ordered = functional.pad(norms, (0, 1), value=torch.inf)[index["grid"]].sort(dim=1).values
    below, above, largest = ordered.gather(1, index["ranks"]).unbind(1)
    limit = (below + above) * (SINK_FACTOR / 2)
    sinks = (norms > limit[index["owner"]]).index_fill_(0, index["always sinks"], True)
    return sinks, largest.isfinite()


def _mean(states: Tensor, sinks: Tensor, index: Index, pool: str) -> Tensor:
    kept, bounds = ~sinks[index[f"{pool} members"]], index[f"{pool} bounds"]
    rows, problems = index[f"{pool} rows"], len(bounds) - 1
    if problems <= MOST_PROBLEMS_IN_A_PRODUCT and multiplies_into_float32(
        states.device, states.dtype
    ):
        weights = states.new_zeros(problems, len(states))
        weights[index[f"{pool} owners"], rows] = kept.to(states.dtype)
        sums = torch.mm(weights, states, out_dtype=torch.float32)
    else:
        sums = functional.embedding_bag(
            rows,
            states.float(),
            bounds,
            mode="sum",
            per_sample_weights=kept.float(),
            include_last_offset=True,
        )
    counts = functional.pad(kept.cumsum(0), (1, 0))[bounds].diff()[:, None]
    fallback = states.index_select(0, index[pool.replace("mean", "last")])
    return torch.where(counts > 0, sums / counts, fallback)
