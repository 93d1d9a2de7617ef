"""Generation in fixed batches with the model's own cache, for models that cannot be paged."""

import inspect
from collections import abc, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from wtv.engine.forward.eager import plain_attention
from wtv.engine.forward.padded import length_thresholds
from wtv.engine.generate.sampler import Sampler
from wtv.engine.generate.sequence import Ending, Sequence
from wtv.engine.memory import Budget, Shrunk, free_bytes, retried_once
from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.loading import Model
from wtv.engine.selfcheck import LOGITS, SelfCheck
from wtv.engine.tuning import swap
from wtv.engine.tuning.fallback import reason
from wtv.messages import log

SPARE_TOKENS = 128


MOST_ROWS = {"cpu": 32, "cuda": 256}
# A step costs about this many prompt tokens, so a batch may waste as many on pads for each step.
STEP_COST = {"cpu": 8, "cuda": 128}
PROMPT_TOKENS = 32768
CACHE_SHARE = 0.5  # of free memory
# A batch has room for this many steps. Rows that outgrow its room go on in a smaller batch.
PLANNED_STEPS = 2048


class _Roomy(DynamicLayer):
    """Appends in place. The stock layer copies all keys and values for every new token."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self.hold(keys, values)

    def hold(self, keys: Tensor, values: Tensor) -> None:
        """Both are (rows, heads, tokens, head width)."""
        length = keys.shape[-2]
        self._room = [torch.nn.functional.pad(t, (0, 0, 0, SPARE_TOKENS)) for t in (keys, values)]
        self.keys, self.values = (room[..., :length, :] for room in self._room)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, stop = self.keys.shape[-2], self.keys.shape[-2] + keys.shape[-2]
        if stop > self._room[0].shape[-2]:
            self.hold(self.keys, self.values)
        for room, new in zip(self._room, (keys, values), strict=True):
            room[..., start:stop, :] = new
        self.keys, self.values = (room[..., :stop, :] for room in self._room)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor, start: int = 0) -> None:
        rows = rows.to(self.keys.device)
        self.hold(self.keys[rows, :, start:], self.values[rows, :, start:])


class Decoder:
    """`logits` is (rows, vocabulary), for the token after those that the rows hold."""

    _cache: Any = None

    def __init__(self, model: Model, prompts: abc.Sequence[abc.Sequence[int]]) -> None:
        self._model = model
        self._accepted = inspect.signature(model.module.forward).parameters
        # transformers is renaming it, model by model.
        self._cache_name = "cache" if "cache" in self._accepted else "past_key_values"
        width = max(map(len, prompts))
        # The mask hides the pads, so any id serves, and a real one is always in the vocabulary.
        ids = [[row[0]] * (width - len(row)) + list(row) for row in prompts]
        self._pads = [width - len(row) for row in prompts]
        self._width = 0
        self._forward(ids)
        for at, layer in enumerate(self._cache.layers):
            if type(layer) is DynamicLayer and layer.get_seq_length():
                self._cache.layers[at] = _Roomy(layer.keys, layer.values)

    @property
    def cached_bytes(self) -> int:
        """Of the keys and values."""
        keys = [getattr(layer, "keys", None) for layer in self._cache.layers]
        return sum(2 * each.nbytes for each in keys if isinstance(each, Tensor))

    def step(self, tokens: list[int], rows: list[int]) -> None:
        """Keep only `rows`, and give each its next token."""
        if len(rows) < len(self._pads):
            self._keep(rows)
        self._forward([[token] for token in tokens])

    def _keep(self, rows: list[int]) -> None:
        index, layers = torch.tensor(rows), self._cache.layers
        self._pads = [self._pads[row] for row in rows]
        if not all(isinstance(layer, _Roomy) for layer in layers):
            self._cache.reorder_cache(index)
            return
        # Columns of pads alone go too, so the batch never outgrows its longest row.
        start = min(self._pads)
        for layer in layers:
            layer.reorder_cache(index, start)
        self._pads, self._width = [pad - start for pad in self._pads], self._width - start

    def _forward(self, ids: list[list[int]]) -> None:
        device, new = self._model.device, len(ids[0])
        self._width += new
        positions = torch.arange(self._width) - torch.tensor(self._pads)[:, None]
        optional = {
            "position_ids": positions[:, -new:].clamp(min=0).to(device),
            "logits_to_keep": 1,
        }
        output = self._model.module(
            input_ids=torch.tensor(ids, device=device),
            attention_mask=(positions >= 0).long().to(device),
            use_cache=True,
            **{self._cache_name: self._cache},
            **{name: value for name, value in optional.items() if name in self._accepted},
        )
        self._cache, self.logits = getattr(output, self._cache_name), output.logits[:, -1]


@retried_once
def require_exact_padding(model: Model, selfcheck: SelfCheck) -> None:
    """Raise unless padding, the cache and dropping a row give the plain model's logits."""
    decoder = Decoder(model, selfcheck.prompts)
    logits = [decoder.logits[1:]]
    decoder.step([row[-2] for row in selfcheck.rows[1:]], [1, 2])
    logits.append(decoder.logits)
    decoder.step([row[-1] for row in selfcheck.rows[1:]], [0, 1])
    logits.append(decoder.logits)
    selfcheck.require_same(LOGITS, torch.stack(logits, dim=1), first=1)


def in_batches(
    model: Model,
    selfcheck: SelfCheck | None,
    sequences: deque[Sequence],
    sampler: Sampler,
    ending: Ending,
    batch_size: int | None,
) -> Generator[Sequence, None, None]:
    """Yield rows as they finish. It empties `sequences`, so that no finished row is held.

    Without a self-check, each row runs alone in transformers' own loop.
    """
    waiting = list(sequences)
    sequences.clear()
    budget = Budget((batch_size or MOST_ROWS[model.device.type]) if selfcheck else 1, "rows")
    longest = max(sequence.end for sequence in waiting)
    if selfcheck:
        selfcheck.run_plain_model()
    with plain_attention(model):
        pads = selfcheck is not None and _can_pad(model, selfcheck, longest)
        room = _cache_tokens(model)
        while waiting:
            # Longest first, so that a run which cannot fit in memory fails at its start.
            waiting.sort(key=lambda sequence: -len(sequence.ids))
            count = _batch_rows(model, waiting[: budget.size], pads, room)
            steps = max(PLANNED_STEPS, room / count - len(waiting[0].ids)) if count > 1 else np.inf
            batch = _Batch(model, waiting[:count], sampler, ending, steps)
            with suppress(Shrunk):
                yield from batch.run(budget, batch.pad if pads else batch.hand_over)
            yield from batch.finished()
            waiting[:count] = batch.sequences


def _can_pad(model: Model, selfcheck: SelfCheck, longest: int) -> bool:
    why = "long rows change the scaling of its positions"
    if all(longest <= threshold for threshold in length_thresholds(model.config)):
        try:
            with torch.no_grad(), quiet():
                require_exact_padding(model, selfcheck)
            return True
        # An unknown architecture can fail in any way on inputs that it was not written for.
        except Exception as error:
            why = reason(error)
    log.info("Padding would change this model's answers, so a batch holds one length: %s.", why)
    return False


def _batch_rows(model: Model, sequences: list[Sequence], pads: bool, room: float) -> int:
    """How many of these rows, which are sorted by falling length, make a batch."""
    width = len(sequences[0].ids)
    padding = steps = 0
    for count, sequence in enumerate(sequences, 1):
        padding += width - len(sequence.ids)
        steps = max(steps, min(sequence.end - len(sequence.ids), PLANNED_STEPS))
        most_padding = STEP_COST[model.device.type] * steps if pads else 0
        fits = count * width <= PROMPT_TOKENS and count * (width + steps) <= room
        if count > 1 and (padding > most_padding or not fits):
            return count - 1
    return len(sequences)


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
    sequences: list[Sequence]  # those that have not been taken out
    sampler: Sampler
    ending: Ending
    steps_left: float
    _decoder: Decoder | None = None
    _staying: list[int] | None = None  # of the decoder's rows

    def run(self, budget: Budget, advance: Callable[[], None]) -> Iterator[Sequence]:
        while self.sequences and self.steps_left >= 1:
            alone = self.sequences[0].name if len(self.sequences) == 1 else None
            budget.run(partial(self._quietly, advance), len(self.sequences), alone)
            yield from self.finished()

    def finished(self) -> list[Sequence]:
        """Take out the rows that have finished."""
        done = [sequence for sequence in self.sequences if sequence.finish_reason]
        self._staying = [
            row for row, sequence in enumerate(self.sequences) if not sequence.finish_reason
        ]
        self.sequences = [self.sequences[row] for row in self._staying]
        return done

    def pad(self) -> None:
        """Take one step, with the rows padded on the left."""
        if self._decoder is None or self._staying is None:
            self._decoder = Decoder(self.model, [sequence.ids for sequence in self.sequences])
        else:
            self._decoder.step([sequence.ids[-1] for sequence in self.sequences], self._staying)
        self._choose(self._decoder.logits)

    def hand_over(self) -> None:
        """Take all steps in transformers' own loop, which knows each model's kind of state."""

        def force(_: Tensor, logits: Tensor) -> Tensor:
            tokens = self._choose(logits).clamp(min=0)
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

        def ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            flags = [
                bool(sequence.finish_reason) or self.steps_left < 1 for sequence in self.sequences
            ]
            return torch.tensor(flags, device=ids.device)

        module = self.model.module
        ids = torch.tensor([sequence.ids for sequence in self.sequences], device=self.model.device)
        own_settings = module.generation_config
        module.generation_config = transformers.GenerationConfig()
        try:
            module.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max(sequence.end for sequence in self.sequences) - ids.shape[1],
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
        seeds = torch.tensor([sequence.seed for sequence in self.sequences])
        positions = torch.tensor([len(sequence.ids) - 1 for sequence in self.sequences])
        tokens = self.sampler(logits, seeds, positions)
        for sequence, token in zip(self.sequences, tokens.tolist(), strict=True):
            self.ending.extend(sequence, [token])
            self.ending.search(sequence)
        self.steps_left -= 1
        return tokens
