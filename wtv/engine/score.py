"""How likely tokens are, given those before them, without ever holding a batch's logits."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from wtv.engine.forward.batch import Batch, upload
from wtv.engine.forward.packed import Reusable
from wtv.engine.forward.padded import length_thresholds
from wtv.engine.forward.prefix_cache import PrefixCache
from wtv.engine.forward.scheduler import schedule
from wtv.engine.generate.sampler import likeliest
from wtv.engine.model.head import Head, NoHead, find_head, plain_logits
from wtv.engine.model.loading import Model
from wtv.errors import WtvError
from wtv.messages import log
from wtv.problems.tokens import Tokens, ranges

# Logits made at once, and of those, reduced at once: on a CPU, as many as stay in the cache.
SLICE = {"cpu": 1 << 24, "cuda": 1 << 27}
BLOCK = {"cpu": 1 << 18, "cuda": 1 << 27}
# Below this, exp gives subnormal numbers, which are slow and count for nothing.
LEAST_LOGIT = -80.0

# From logits (tokens, vocabulary) whose rows peak at 0, which it may overwrite, and the ids to be
# scored (tokens, 1), to (tokens, statistics) in float64. The first statistic is log p.
Reduction = Callable[[Tensor, Tensor], Tensor]


def standard_scores(logits: Tensor, targets: Tensor) -> Tensor:
    """log p, and (log p - mu) / sigma with both under the next-token distribution."""
    chosen = logits.gather(1, targets)[:, 0].double()
    weights = logits.clamp_(min=LEAST_LOGIT).exp()
    total = weights.sum(dim=1).double()
    mean = weights.mul_(logits).sum(dim=1) / total
    mean_square = weights.mul_(logits).sum(dim=1) / total
    sigma = (mean_square - mean**2).clamp(min=1e-30).sqrt()
    return torch.stack([chosen - total.log(), (chosen - mean) / sigma], dim=1)


def ranks(logits: Tensor, targets: Tensor) -> Tensor:
    """log p, the token's rank from 1, and the id of the likeliest token."""
    chosen = logits.gather(1, targets)
    rank, best = _rank_and_best(logits, chosen)
    total = logits.clamp_(min=LEAST_LOGIT).exp_().sum(dim=1).double()
    return torch.stack([chosen[:, 0] - total.log(), rank, best], dim=1)


def ranks_and_standard_scores(logits: Tensor, targets: Tensor) -> Tensor:
    """log p, the rank, the id of the likeliest token, and the standard score."""
    rank, best = _rank_and_best(logits, logits.gather(1, targets))
    log_p, z = standard_scores(logits, targets).unbind(dim=1)
    return torch.stack([log_p, rank, best, z], dim=1)


def _rank_and_best(logits: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    is_above = torch.gt(logits, chosen, out=torch.empty_like(logits))  # floats sum far faster
    return is_above.sum(dim=1).double() + 1, likeliest(logits).double()


def score_tokens(
    model: Model,
    tokens: Tokens,
    first_scored: np.ndarray,
    reduction: Reduction,
    layers: Sequence[str] = ("final",),
    cache: PrefixCache | None = None,
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each sequence's number and its (scored tokens, layers, statistics), in any order.

    Sequence i is scored from the position `first_scored[i]`, which is 1 or more, to its end. One
    with nothing to score is left out. An earlier layer is read through the final norm and head.
    """
    model.check_ids(tokens.ids)
    rows = np.flatnonzero(tokens.lengths > first_scored)
    if not len(rows):
        return
    tokens, first_scored = tokens.take(rows), first_scored[rows]
    try:
        scored = _by_batch(model, find_head(model), tokens, first_scored, reduction, layers, cache)
    except NoHead as error:
        if list(layers) != ["final"]:
            raise NoHead(f"{error} Only --layers final can be read.") from error
        log.info(f"{error} So it scores one text at a time.")
        scored = _by_row(model, tokens, first_scored, reduction)
    with closing(scored):  # or an error's traceback would keep the model tuned
        for row, values in scored:
            if not np.isfinite(values).all():
                raise not_finite()
            yield int(rows[row]), values


def not_finite() -> WtvError:
    return WtvError("The model's logits are not finite. Try --dtype bfloat16 or float32.")


def _by_batch(
    model: Model,
    head: Head,
    tokens: Tokens,
    first_scored: np.ndarray,
    reduction: Reduction,
    layers: Sequence[str],
    cache: PrefixCache | None,
) -> Generator[tuple[int, np.ndarray], None, None]:
    counts = tokens.lengths - first_scored
    step = max(1, SLICE[model.device.type] // model.config.vocab_size)

    def job(rows: np.ndarray, batch: Batch) -> list[tuple[int, np.ndarray]]:
        predicting = ranges(batch.tokens.offsets[:-1] + first_scored[rows] - 1, counts[rows])
        by_layer = {}

        def keep(layer: str, states: Tensor) -> None:
            chosen = batch.gather(states, predicting)
            by_layer[layer] = chosen if layer == "final" else head.normed(chosen)

        batch.run(keep)
        finals = torch.stack([by_layer[layer] for layer in layers], dim=1).flatten(0, 1)
        ids = tokens.ids[ranges(tokens.offsets[rows] + first_scored[rows], counts[rows])]
        targets = upload(np.repeat(ids, len(layers)).astype(np.int64), finals.device)
        pairs = zip(finals.split(step), targets.split(step), strict=True)
        reduced = torch.cat([_reduce(head.logits(h), part, reduction) for h, part in pairs])
        values = reduced.cpu().numpy().reshape(len(ids), len(layers), -1)
        return list(zip(rows.tolist(), np.split(values, np.cumsum(counts[rows])[:-1]), strict=True))

    # Under LongRoPE, a row's length chooses the scaling of all its positions.
    given = tokens if length_thresholds(model.config) else _without_last(tokens)
    reusable = Reusable(cache, first_scored - 1) if cache else None  # an empty one is no use
    with schedule(model, given, layers, reusable=reusable) as scheduler:
        for results in scheduler.map(job):
            yield from results


def _without_last(tokens: Tokens) -> Tokens:
    """A last token is predicted, and predicts nothing."""
    last = tokens.offsets[1:] - 1
    offsets = tokens.offsets - np.arange(len(tokens) + 1)
    return Tokens(np.delete(tokens.ids, last), np.delete(tokens.role, last), offsets)


def _by_row(
    model: Model, tokens: Tokens, first_scored: np.ndarray, reduction: Reduction
) -> Generator[tuple[int, np.ndarray], None, None]:
    for row, first in enumerate(first_scored):
        ids = torch.from_numpy(tokens[row]).long().to(model.device)
        with torch.inference_mode():
            values = _reduce(plain_logits(model, ids)[first - 1 : -1], ids[first:], reduction)
        yield row, values.cpu().numpy()[:, None]


def _reduce(logits: Tensor, targets: Tensor, reduction: Reduction) -> Tensor:
    """Overwrites `logits`."""
    step = max(1, BLOCK[logits.device.type] // logits.shape[1])
    parts = []
    for block, ids in zip(logits.split(step), targets.to(logits.device).split(step), strict=True):
        # Measured from the largest logit, a sharp distribution's variance does not cancel away.
        shifted = block.float()
        shifted -= shifted.amax(dim=1, keepdim=True)
        parts.append(reduction(shifted, ids[:, None]))
    return torch.cat(parts)
