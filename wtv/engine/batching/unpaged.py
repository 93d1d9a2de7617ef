"""Generation in fixed batches with the model's own cache, for models that cannot be paged."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from wtv.engine.batching.decoding import Decoder, require_exact_padding
from wtv.engine.batching.memory import Budget, Shrunk, free_bytes
from wtv.engine.batching.padded import length_thresholds
from wtv.engine.drafts import Draft, Ending
from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.loading import Model
from wtv.engine.sampling import Sampler
from wtv.engine.tuning import swap
from wtv.engine.tuning.fallback import reason

log = logging.getLogger(__name__)

MOST_ROWS = {"cpu": 32, "cuda": 256}
# A step costs about this many prompt tokens, so a batch may waste as many on pads for each step.
STEP_COST = {"cpu": 8, "cuda": 128}
PROMPT_TOKENS = 32768
CACHE_SHARE = 0.5  # of free memory
# A batch has room for this many steps. Rows that outgrow its room go on in a smaller batch.
PLANNED_STEPS = 2048


def in_batches(
    model: Model, drafts: deque[Draft], sampler: Sampler, ending: Ending, batch_size: int | None
) -> Iterator[Draft]:
    """Yield rows as they finish. It empties `drafts`, so that no finished row is held."""
    waiting = list(drafts)
    drafts.clear()
    budget = Budget(batch_size or MOST_ROWS[model.device.type], "rows")
    pads = _can_pad(model, max(draft.end for draft in waiting))
    room = _cache_tokens(model)
    while waiting:
        # Longest first, so that a run which cannot fit in memory fails at its start.
        waiting.sort(key=lambda draft: -len(draft.ids))
        count = _batch_rows(model, waiting[: budget.size], pads, room)
        steps = max(PLANNED_STEPS, room / count - len(waiting[0].ids)) if count > 1 else np.inf
        batch = _Batch(model, waiting[:count], sampler, ending, steps)
        with suppress(Shrunk):
            yield from batch.run(budget, batch.pad if pads else batch.hand_over)
        yield from batch.finished()
        waiting[:count] = batch.drafts


def _can_pad(model: Model, longest: int) -> bool:
    why = "long rows change the scaling of its positions"
    if all(longest <= threshold for threshold in length_thresholds(model.config)):
        try:
            with torch.no_grad(), quiet():
                require_exact_padding(model)
            return True
        # An unknown architecture can fail in any way on inputs that it was not written for.
        except Exception as error:
            why = reason(error)
    log.info("Padding would change this model's answers, so a batch holds one length: %s.", why)
    return False


def _batch_rows(model: Model, drafts: list[Draft], pads: bool, room: float) -> int:
    """How many of these rows, which are sorted by falling length, make a batch."""
    width = len(drafts[0].ids)
    padding = steps = 0
    for count, draft in enumerate(drafts, 1):
        padding += width - len(draft.ids)
        steps = max(steps, min(draft.end - len(draft.ids), PLANNED_STEPS))
        most_padding = STEP_COST[model.device.type] * steps if pads else 0
        fits = count * width <= PROMPT_TOKENS and count * (width + steps) <= room
        if count > 1 and (padding > most_padding or not fits):
            return count - 1
    return len(drafts)


def _cache_tokens(model: Model) -> float:
    """How many tokens' keys and values fit in memory, going by what the model caches for one."""
    try:
        with torch.no_grad(), quiet():
            token_bytes = Decoder(model, [[0]]).cached_bytes
    except Exception:  # it has no cache of this kind, like Mamba, whose state does not grow
        return np.inf
    return CACHE_SHARE * free_bytes(model) / max(1, token_bytes)


@dataclass
class _Batch:
    model: Model
    drafts: list[Draft]  # those that have not been taken out
    sampler: Sampler
    ending: Ending
    steps_left: float
    _decoder: Decoder | None = None
    _staying: list[int] | None = None  # of the decoder's rows

    def run(self, budget: Budget, advance: Callable[[], None]) -> Iterator[Draft]:
        while self.drafts and self.steps_left >= 1:
            alone = self.drafts[0].name if len(self.drafts) == 1 else None
            budget.run(partial(self._quietly, advance), len(self.drafts), alone)
            yield from self.finished()

    def finished(self) -> list[Draft]:
        """Take out the rows that have finished."""
        done = [draft for draft in self.drafts if draft.finish_reason]
        self._staying = [row for row, draft in enumerate(self.drafts) if not draft.finish_reason]
        self.drafts = [self.drafts[row] for row in self._staying]
        return done

    def pad(self) -> None:
        """Take one step, with the rows padded on the left."""
        if self._decoder is None or self._staying is None:
            self._decoder = Decoder(self.model, [draft.ids for draft in self.drafts])
        else:
            self._decoder.step([draft.ids[-1] for draft in self.drafts], self._staying)
        self._choose(self._decoder.logits)

    def hand_over(self) -> None:
        """Take all steps in transformers' own loop, which knows each model's kind of state."""

        def force(_: Tensor, logits: Tensor) -> Tensor:
            tokens = self._choose(logits).clamp(min=0)
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

        def ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            flags = [bool(draft.finish_reason) or self.steps_left < 1 for draft in self.drafts]
            return torch.tensor(flags, device=ids.device)

        module = self.model.module
        ids = torch.tensor([draft.ids for draft in self.drafts], device=self.model.device)
        own_settings = module.generation_config
        module.generation_config = transformers.GenerationConfig()
        try:
            module.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max(draft.end for draft in self.drafts) - ids.shape[1],
                do_sample=False,
                logits_processor=transformers.LogitsProcessorList([force]),
                stopping_criteria=transformers.StoppingCriteriaList([ended]),
            )
        finally:
            module.generation_config = own_settings

    def _quietly(self, advance: Callable[[], None]) -> None:
        with torch.no_grad(), quiet(), swap.without_cudnn_attention():
            advance()

    def _choose(self, logits: Tensor) -> Tensor:
        seeds = torch.tensor([draft.seed for draft in self.drafts])
        positions = torch.tensor([len(draft.ids) - 1 for draft in self.drafts])
        tokens = self.sampler(logits, seeds, positions)
        for draft, token in zip(self.drafts, tokens.tolist(), strict=True):
            self.ending.extend(draft, [token])
            self.ending.search(draft)
        self.steps_left -= 1
        return tokens
