"""Reduce one layer's states to what is stored, on the device and without waiting for it."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wtv.engine.batching.batch import Batch, upload
from wtv.problems.tokens import PROBLEM, RESPONSE

SINK_FACTOR = 10.0
AVERAGED = {"mean": PROBLEM, "response_mean": RESPONSE}


class Pooler:
    """Holds a batch's indices, which are made once on the host and serve every layer."""

    def __init__(self, batch: Batch, pools: Collection[str], causal: bool) -> None:
        self._batch, self._pools = batch, pools
        tokens = batch.tokens
        starts, lengths, count = tokens.offsets[:-1], tokens.lengths, len(tokens.ids)
        owner = np.repeat(np.arange(len(tokens)), lengths)
        position = np.arange(count) - starts[owner]
        own_rows = batch.rows - batch.shared  # valid past the template, where pools look

        def last(where: np.ndarray) -> np.ndarray:
            return own_rows[np.maximum.reduceat(np.where(where, np.arange(count), 0), starts)]

        grid = np.full((len(tokens), lengths.max()), count)  # pads point past the last token
        grid[owner, position] = np.arange(count)
        self._host = {
            "rows": batch.rows,
            "owner": owner,
            "grid": grid,
            "ranks": np.stack([(lengths - 1) // 2, lengths // 2, lengths - 1], axis=1),
            "first": (position == 0) & causal,
            "last": last(tokens.role != RESPONSE),
            "problem_last": last(tokens.role == PROBLEM),
            "response_last": own_rows[starts + lengths - 1],
        }
        for pool in AVERAGED.keys() & set(pools):
            members = np.flatnonzero(tokens.role == AVERAGED[pool])
            self._host[f"{pool} members"] = members
            self._host[f"{pool} rows"] = own_rows[members]
            self._host[f"{pool} bounds"] = np.searchsorted(members, tokens.offsets)
        self._uploaded: dict[torch.device, dict[str, Tensor]] = {}

    def __call__(self, layer: str, states: Tensor) -> dict[str, Tensor]:
        """Each pool; "finite", a flag a problem; and with the pool "tokens", "sinks"."""
        device = states.device
        if device not in self._uploaded:
            self._uploaded[device] = {k: upload(v, device) for k, v in self._host.items()}
        index = self._uploaded[device]
        sinks, finite = self._sinks(layer, states, index)
        pooled = {"finite": finite}
        for pool in self._pools:
            if pool == "tokens":
                pooled[pool] = self._batch.by_token(layer, states, index["rows"])
                pooled["sinks"] = sinks.to(torch.uint8)
            elif pool in AVERAGED:
                pooled[pool] = _mean(states, sinks, index, pool)
            else:
                pooled[pool] = states.index_select(0, index[pool])
        return pooled

    def _sinks(self, layer: str, states: Tensor, index: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        parts = [self._batch.prefix[layer], states] if self._batch.prefix else [states]
        norms = torch.cat([torch.linalg.vector_norm(h, dim=1, dtype=torch.float32) for h in parts])
        norms = norms[index["rows"]]
        # NaN and infinity sort to the end, so a sequence's largest norm shows either.
        ordered = functional.pad(norms, (0, 1), value=torch.inf)[index["grid"]].sort(dim=1).values
        below, above, largest = ordered.gather(1, index["ranks"]).unbind(1)
        limit = (below + above) * (SINK_FACTOR / 2)
        return (norms > limit[index["owner"]]) | index["first"], largest.isfinite()


def _mean(states: Tensor, sinks: Tensor, index: dict[str, Tensor], pool: str) -> Tensor:
    kept, bounds = ~sinks[index[f"{pool} members"]], index[f"{pool} bounds"]
    sums = functional.embedding_bag(
        index[f"{pool} rows"],
        states.float(),
        bounds,
        mode="sum",
        per_sample_weights=kept.float(),
        include_last_offset=True,
    )
    counts = functional.pad(kept.cumsum(0), (1, 0))[bounds].diff()[:, None]
    fallback = states.index_select(0, index[pool.replace("mean", "last")])
    return torch.where(counts > 0, sums / counts, fallback.float())
