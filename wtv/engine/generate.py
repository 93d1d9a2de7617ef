"""Batched generation. A row's tokens depend on its prompt and its seed, not on its batch."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil
import torch
import transformers
from torch import Tensor

from wtv.engine.batching.decoding import Decoder, decodes_exactly
from wtv.engine.batching.padded import length_thresholds
from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.loading import Model
from wtv.engine.tuning import products
from wtv.errors import WtvError
from wtv.options import Sampling

log = logging.getLogger(__name__)

MOST_ROWS = {"cpu": 32, "cuda": 256}
# A step costs about this many prompt tokens, so a batch may waste as many on pads for each step.
STEP_COST = {"cpu": 8, "cuda": 128}
PROMPT_TOKENS = 32768
CACHE_SHARE = 0.5  # of free memory
STOP_WINDOW = 24  # tokens at a row's end that are searched for a stop text


@dataclass(frozen=True)
class Generation:
    index: int  # of the prompt
    ids: list[int]  # without the end token
    text: str
    finish_reason: str  # "stop" or "length"


@dataclass
class _Row:
    index: int
    prompt: list[int]
    limit: int
    draw: np.random.Generator
    ids: list[int] = field(default_factory=list)
    finish_reason: str = ""


@dataclass(frozen=True)
class _Sampler:
    tokenizer: Any
    temperature: float
    top_p: float
    end_ids: frozenset[int]
    stop: Sequence[str]

    def advance(self, rows: list[_Row], logits: Tensor) -> list[int]:
        """Give each unfinished row its next token. `logits` is (rows, vocabulary)."""
        logits = logits.float()
        best, tokens = logits.max(dim=1)
        if not best.isfinite().all():
            raise WtvError("The model's logits are not finite. Try --dtype bfloat16 or float32.")
        if self.temperature > 0:
            tokens = self._sample(logits - best[:, None], [row.draw.random() for row in rows])
        chosen = tokens.tolist()
        for row, token in zip(rows, chosen, strict=True):
            if not row.finish_reason:
                self._append(row, token)
        return chosen

    def _sample(self, logits: Tensor, uniforms: list[float]) -> Tensor:
        weights = (logits.double() / self.temperature).softmax(dim=1)
        if self.top_p < 1:
            ranked, order = weights.sort(dim=1, descending=True, stable=True)
            ranked[ranked.cumsum(dim=1) - ranked >= self.top_p] = 0
            weights = weights.scatter(1, order, ranked)
        sums = weights.cumsum(dim=1)
        targets = sums.new_tensor(uniforms)[:, None] * sums[:, -1:]
        return torch.searchsorted(sums, targets, right=True)[:, 0].clamp(max=sums.shape[1] - 1)

    def _append(self, row: _Row, token: int) -> None:
        if token in self.end_ids:
            row.finish_reason = "stop"
            return
        row.ids.append(token)
        tail = self.tokenizer.decode(row.ids[-STOP_WINDOW:]) if self.stop else ""
        if any(text in tail for text in self.stop):
            row.finish_reason = "stop"
        elif len(row.ids) == row.limit:
            row.finish_reason = "length"

    def result(self, row: _Row) -> Generation:
        # Decoded alone, the first token could lose its leading space. Special tokens stay,
        # since some models mark their reasoning with them.
        lead, whole, alone = self.tokenizer.batch_decode(
            [row.prompt[-4:], row.prompt[-4:] + row.ids, row.ids or row.prompt[-1:]],
            clean_up_tokenization_spaces=False,
        )
        text = whole[len(lead) :] if whole.startswith(lead) else alone
        return Generation(row.index, row.ids, text, row.finish_reason)


def end_tokens(model: Model) -> frozenset[int]:
    """Every id that the tokenizer, the configuration or the generation settings end a text on."""
    sources = (model.tokenizer, model.config, getattr(model.module, "generation_config", None))
    found = [getattr(source, "eos_token_id", None) for source in sources]
    return frozenset(int(token) for ids in found if ids is not None for token in np.ravel(ids))


def generate(
    model: Model,
    prompts: Sequence[Sequence[int] | np.ndarray],
    sampling: Sampling,
    *,
    limits: Sequence[int] | None = None,
    seeds: Sequence[int] | None = None,
    end_ids: Collection[int] | None = None,
    batch_size: int | None = None,
) -> Iterator[Generation]:
    """Continue each prompt's token ids, and yield each row as it ends, in no fixed order.

    `model` needs its head. Temperature 0 is greedy. `seeds` has one seed a prompt. A row ends on
    one of `end_ids` (by default the model's), after a text of `stop`, at its `max_new_tokens`,
    or when the context is full. Penalties in the model's generation settings are not applied.
    """
    if limits is None:
        limits = [sampling.max_new_tokens or 1] * len(prompts)
    rows = []
    for index, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
        room = min(limit, model.context - len(prompt)) if model.context else limit
        if not len(prompt) or room < 1:
            raise WtvError(f"Row {index + 1} has {len(prompt):,} tokens and no room for an answer.")
        draw = np.random.default_rng(index if seeds is None else seeds[index])
        rows.append(_Row(index, np.asarray(prompt).tolist(), room, draw))
    if not rows:
        return
    ends = end_tokens(model) if end_ids is None else frozenset(end_ids)
    sampler = _Sampler(
        model.tokenizer, sampling.temperature or 0.0, sampling.top_p or 1.0, ends, sampling.stop
    )
    longest = max(len(row.prompt) + row.limit for row in rows)
    rescales = any(longest > threshold for threshold in length_thresholds(model.config))
    with _running(model):
        padded = not rescales and decodes_exactly(model)
    if not padded:
        log.info("Padding would change this model's answers, so a batch holds one prompt length.")
    for batch in _batches(model, rows, padded, batch_size):
        try:
            for row in (_decode if padded else _decode_unpadded)(model, batch, sampler):
                yield sampler.result(row)
        except torch.OutOfMemoryError as error:
            raise WtvError(
                f"A batch of {len(batch)} does not fit in memory. Lower --batch-size."
            ) from error


@contextmanager
def _running(model: Model) -> Iterator[None]:
    """Never held across a yield, where it would reach into the caller's code."""
    with torch.no_grad(), quiet(), products.fast_products(model, few_rows=True):
        yield


def _batches(model: Model, rows: list[_Row], padded: bool, size: int | None) -> list[list[_Row]]:
    """Longest first, so that a run which cannot fit in memory fails at its start."""
    kind = "cuda" if model.device.type == "cuda" else "cpu"
    room = _cache_tokens(model)
    batches: list[list[_Row]] = []
    pads = steps = 0
    for row in sorted(rows, key=lambda row: -len(row.prompt)):
        count, width = (len(batches[-1]) + 1, len(batches[-1][0].prompt)) if batches else (0, 0)
        pads, steps = pads + width - len(row.prompt), max(steps, row.limit)
        fits = count <= MOST_ROWS[kind] and count * width <= PROMPT_TOKENS
        fits = count <= size if size else fits and count * (width + steps) <= room
        if batches and fits and pads <= (STEP_COST[kind] * steps if padded else 0):
            batches[-1].append(row)
        else:
            batches.append([row])
            pads, steps = 0, row.limit
    return batches


def _cache_tokens(model: Model) -> float:
    """How many tokens' keys and values fit in memory."""
    config, device = model.config, model.device
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int):
        return np.inf
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    shared = np.max(getattr(config, "num_key_value_heads", None) or heads)
    size = 2 * config.num_hidden_layers * shared * width * model.dtype.itemsize
    if device.type != "cuda":
        return CACHE_SHARE * psutil.virtual_memory().available / size
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return CACHE_SHARE * (torch.cuda.mem_get_info(device)[0] + idle) / size


def _decode(model: Model, rows: list[_Row], sampler: _Sampler) -> Iterator[_Row]:
    with _running(model):
        decoder = Decoder(model, [row.prompt for row in rows])
        tokens = sampler.advance(rows, decoder.logits)
    while True:
        yield from (row for row in rows if row.finish_reason)
        keep = [at for at, row in enumerate(rows) if not row.finish_reason]
        if not keep:
            return
        rows, tokens = [rows[at] for at in keep], [tokens[at] for at in keep]
        with _running(model):
            while not any(row.finish_reason for row in rows):
                decoder.step(tokens, keep)
                tokens, keep = sampler.advance(rows, decoder.logits), list(range(len(rows)))


def _decode_unpadded(model: Model, rows: list[_Row], sampler: _Sampler) -> Iterator[_Row]:
    """transformers' own loop, which knows each model's kind of state, with our choice of token."""

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        tokens = torch.tensor(sampler.advance(rows, logits), device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

    def ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([bool(row.finish_reason) for row in rows], device=ids.device)

    ids = torch.tensor([row.prompt for row in rows], device=model.device)
    own, model.module.generation_config = (
        model.module.generation_config,
        transformers.GenerationConfig(),
    )
    try:
        with _running(model):
            model.module.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max(row.limit for row in rows),
                do_sample=False,
                logits_processor=transformers.LogitsProcessorList([choose]),
                stopping_criteria=transformers.StoppingCriteriaList([ended]),
            )
    finally:
        model.module.generation_config = own
    yield from rows
