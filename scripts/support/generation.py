"""References and handles that generation's tests and its GPU check share."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from scipy.stats import chisquare
from torch import Tensor

from wtv.engine.forward.attention import Scoring
from wtv.engine.forward.tree_attention import Shape
from wtv.engine.generate import loop
from wtv.engine.generate.choice import Paged, Speedups
from wtv.engine.generate.engine import end_tokens, generate
from wtv.engine.generate.kv_cache import BlockTables, KVCache
from wtv.engine.generate.scheduler import PAGE, Scheduler, pages_for
from wtv.engine.model.loading import Model
from wtv.engine.tuning.swap import without_cudnn_attention
from wtv.options import Sampling

LEAST_EXPECTED = 10  # rarer tokens are counted together, or chi-square would not apply


def ids_of(model: Model, prompts: Sequence, sampling: Sampling, **options: Any) -> list[list[int]]:
    """wtv's answers, in the order of the prompts."""
    made = sorted(generate(model, prompts, sampling, **options), key=lambda row: row.index)
    assert [row.index for row in made] == list(range(len(prompts)))
    return [row.ids for row in made]


def by_transformers(
    model: Model, prompts: list[list[int]], limit: int, batch_size: int = 32
) -> list[list[int]]:
    """Greedy answers by transformers' `generate`, in batches padded on the left."""
    ends = sorted(end_tokens(model))
    answers = []
    for start in range(0, len(prompts), batch_size):
        batch = prompts[start : start + batch_size]
        width = max(map(len, batch))
        ids = torch.tensor([ends[:1] * (width - len(row)) + row for row in batch])
        mask = torch.arange(width) >= torch.tensor([[width - len(row)] for row in batch])
        with without_cudnn_attention():
            made = model.module.generate(
                input_ids=ids.to(model.device),
                attention_mask=mask.long().to(model.device),
                max_new_tokens=limit,
                do_sample=False,
                eos_token_id=ends,
                pad_token_id=ends[0],
            )
        rows = made[:, width:].tolist()
        answers += [[token for token in row if token not in ends] for row in rows]
    return answers


@torch.no_grad()
def greedy_alone(
    module: Any, prompts: Sequence, limits: Sequence[int], context: int | None = None
) -> list[list[int]]:
    """Each row alone, with a whole forward pass for every token."""
    answers = []
    for prompt, limit in zip(prompts, limits, strict=True):
        row = list(prompt)
        while len(row) < len(prompt) + limit and len(row) != context:
            logits = module(torch.tensor([row], device=module.device), use_cache=False).logits
            row.append(int(logits[0, -1].argmax()))
        answers.append(row[len(prompt) :])
    return answers


def chi_square(tokens: np.ndarray, logits: Tensor, sampling: Sampling) -> float:
    """The p-value of these draws under transformers' own top-k and top-p. 0 if one is cut out."""
    scores = logits.double().cpu()[None] / sampling.temperature
    if sampling.top_k:
        scores = transformers.TopKLogitsWarper(sampling.top_k)(None, scores)
    if sampling.top_p:
        kept = transformers.TopPLogitsWarper(sampling.top_p)(None, scores)
        scores = scores.where(scores >= kept[kept.isfinite()].min(), -torch.inf)  # ties stay
    expected = scores.softmax(dim=1)[0].numpy() * len(tokens)
    counts = np.bincount(tokens, minlength=len(expected))
    if counts[expected == 0].any():
        return 0.0
    common = (expected >= LEAST_EXPECTED).sum()
    classes = np.minimum(np.argsort(np.argsort(-expected)), common - 1)
    return float(chisquare(np.bincount(classes, counts), np.bincount(classes, expected)).pvalue)


def attention_error(
    kind: type[KVCache], shape: Shape, heads: int, lengths: list[int], scoring: Scoring
) -> float:
    """Store random rows in scattered pages, attend, and give the worst row's relative error."""
    torch.manual_seed(0)
    most_pages = pages_for(max(lengths))
    pages = len(lengths) * most_pages
    table = torch.randperm(pages, device=shape.device).view(-1, most_pages)
    slots = (table[..., None] * PAGE + torch.arange(PAGE, device=shape.device)).flatten(1)
    like = {"dtype": shape.dtype, "device": shape.device}
    q = 2 * torch.randn(len(lengths), heads, shape.width, **like)
    keys, values = torch.randn(2, *slots.shape, shape.heads, shape.width, **like)
    cache = kind(shape, pages)
    for row, length in enumerate(lengths):
        keys[row, length:] = values[row, length:] = torch.nan  # as an unwritten slot may be
        end = pages_for(length) * PAGE
        cache.store(keys[row, :end], values[row, :end], slots[row, :end])
    held = torch.tensor(lengths, dtype=torch.int32, device=shape.device)
    got = cache.attend(q, BlockTables(table.int(), held, slots[:, 0]), scoring).double()
    errors = []
    for row, length in enumerate(lengths):
        want = _attention(q[row], keys[row, :length], values[row, :length], scoring)
        errors.append((got[row] - want).norm() / want.norm())
    return float(torch.stack(errors).max())


def _attention(q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    """One row's attention by its definition, in float64."""
    group = len(q) // keys.shape[1]
    keys = keys[-scoring.window :].double().repeat_interleave(group, dim=1)
    values = values[-scoring.window :].double().repeat_interleave(group, dim=1)
    scores = torch.einsum("hd,thd->ht", q.double(), keys) * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * (scores / scoring.softcap).tanh()
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.double()[:, None]], dim=1)
    return torch.einsum("ht,thd->hd", scores.softmax(dim=1)[:, : len(keys)], values)


def cache_of(pages: int) -> AbstractContextManager:
    """Give the rows this many pages, however much memory is free."""
    return patch.object(loop, "_cache_pages", return_value=pages + 1)


@dataclass
class PagedRun:
    """What the last paged run used. Both are None if the model was not paged."""

    speedups: Speedups | None = None
    scheduler: Scheduler | None = None


@contextmanager
def watched() -> Iterator[PagedRun]:
    run = PagedRun()
    allocate = loop._allocate

    def note_speedups(paged: Paged, *args: Any) -> Any:
        run.speedups = paged.speedups
        return allocate(paged, *args)

    def note_scheduler(*args: Any) -> Scheduler:
        run.scheduler = Scheduler(*args)
        return run.scheduler

    with (
        patch.object(loop, "_allocate", note_speedups),
        patch.object(loop, "Scheduler", note_scheduler),
    ):
        yield run
