"""How likely each token is given those before it, without ever holding a batch's logits."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from wtv.engine.batching.batch import Batch, upload
from wtv.engine.batching.scheduler import schedule
from wtv.engine.model.loading import Model
from wtv.errors import WtvError
from wtv.problems.tokens import Tokens, ranges

log = logging.getLogger(__name__)

# Logits made at once, and of those, reduced at once: on a CPU, as many as stay in the cache.
SLICE = {"cpu": 1 << 24, "cuda": 1 << 27}
BLOCK = {"cpu": 1 << 18, "cuda": 1 << 27}
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
# Below this, exp gives subnormal numbers, which are slow and count for nothing.
LEAST_LOGIT = -80.0

Head = Callable[[Tensor], Tensor]  # (tokens, width) -> (tokens, vocabulary)


@dataclass(frozen=True)
class TokenScores:
    """Each is (tokens,), in the order of `Tokens.ids`, with NaN at a sequence's first token."""

    log_p: np.ndarray
    standard: np.ndarray  # (log p - mu) / sigma, both under the next-token distribution


def score_tokens(model: Model, tokens: Tokens) -> TokenScores:
    """`model` needs its head."""
    model.check_ids(tokens.ids)
    scores = np.full((len(tokens.ids), 2), np.nan, np.float32)
    with torch.inference_mode():
        head = _separate_head(model, tokens)
        parts = _by_batch(model, head, tokens) if head else _by_row(model, tokens)
        for problems, values in parts:
            if not np.isfinite(values).all():
                raise WtvError(
                    "The model's logits are not finite. Try --dtype bfloat16 or float32."
                )
            scores[ranges(tokens.offsets[problems] + 1, tokens.lengths[problems] - 1)] = values
    return TokenScores(*scores.T)


def _by_batch(model: Model, head: Head, tokens: Tokens) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    step = max(1, SLICE[model.device.type] // model.config.vocab_size)

    def job(problems: np.ndarray, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        finals: list[Tensor] = []
        batch.run(lambda layer, states: finals.append(batch.by_token(layer, states)))
        before = ranges(batch.tokens.offsets[:-1], batch.tokens.lengths - 1)
        states = finals[0][upload(before, finals[0].device)]
        targets = torch.from_numpy(batch.tokens.ids[before + 1]).long()
        pairs = zip(states.split(step), targets.split(step), strict=True)
        return problems, torch.cat([_reduce(head(h), ids) for h, ids in pairs]).cpu().numpy()

    if (tokens.lengths > 1).any():
        with schedule(model, tokens, ["final"]) as scheduler:
            yield from scheduler.map(job, np.flatnonzero(tokens.lengths > 1))


def _by_row(model: Model, tokens: Tokens) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for row in np.flatnonzero(tokens.lengths > 1).tolist():
        ids = torch.from_numpy(tokens[row]).long()
        yield np.array([row]), _reduce(_plain_logits(model, ids)[:-1], ids[1:]).cpu().numpy()


def _reduce(logits: Tensor, targets: Tensor) -> Tensor:
    """(tokens, 2): log p and its standard score. Overwrites `logits`."""
    step = max(1, BLOCK[logits.device.type] // logits.shape[1])
    sums = []
    for block, ids in zip(logits.split(step), targets.to(logits.device).split(step), strict=True):
        # Measured from the largest logit, a sharp distribution's variance does not cancel away.
        x = block.float()
        x -= x.amax(dim=1, keepdim=True)
        chosen = x.gather(1, ids[:, None])[:, 0]
        weights = x.clamp_(min=LEAST_LOGIT).exp()
        moments = [weights.sum(dim=1), weights.mul_(x).sum(dim=1), weights.mul_(x).sum(dim=1)]
        sums.append(torch.stack([chosen, *moments]))
    chosen, total, first, second = torch.cat(sums, dim=1).double()
    mean = first / total
    sigma = (second / total - mean**2).clamp(min=1e-30).sqrt()
    return torch.stack([chosen - total.log(), (chosen - mean) / sigma], dim=1).float()


def _plain_logits(model: Model, ids: Tensor) -> Tensor:
    return model.module(input_ids=ids[None].to(model.device), use_cache=False).logits[0]


def _separate_head(model: Model, tokens: Tokens) -> Head | None:
    """The way from `final` to the logits, if it is the unembedding with a scale or a soft cap.

    Configurations name the scale in many ways, so it is measured, and the result is checked.
    """
    unembed = model.module.get_output_embeddings()
    ids = torch.from_numpy(tokens[int(tokens.lengths.argmax())][:8]).long()
    expected, finals = _plain_logits(model, ids).float(), []
    inputs = {"input_ids": ids[None].to(model.device)}
    model.anatomy.run(inputs, ["final"], lambda _, states: finals.append(states))
    if unembed is not None and finals[0].shape[1] == unembed.weight.shape[1]:
        raw = unembed(finals[0]).float().to(expected.device)
        heads: list[Head] = [unembed]
        if cap := getattr(model.config, "final_logit_softcapping", None):
            heads.append(lambda h: unembed(h).div_(cap).tanh_().mul_(cap))
        if raw.shape == expected.shape:
            scale = float((raw.double() * expected).sum() / raw.double().square().sum())
            heads.append(lambda h: unembed(h).mul_(scale))
            errors = [float((h(finals[0]).to(expected) - expected).norm()) for h in heads]
            if min(errors) <= TOLERANCE[model.dtype] * expected.norm():
                return heads[int(np.argmin(errors))]
    log.info("This model does more than unembed its last state, so it scores one text at a time.")
    return None
