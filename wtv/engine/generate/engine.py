"""Generation. A row's tokens depend on its prompt and its seed, not on the rows beside it."""

from collections import abc, deque
from collections.abc import Callable, Collection, Generator
from contextlib import closing

import numpy as np

from wtv.engine.forward.prefix_cache import PrefixCache
from wtv.engine.forward.prefix_tree import depth_first
from wtv.engine.generate.choice import tuned_for_decoding
from wtv.engine.generate.fallback import in_batches
from wtv.engine.generate.loop import MOST_ROWS, continuously
from wtv.engine.generate.sampler import Sampler
from wtv.engine.generate.sequence import Ending, Generation, Sequence
from wtv.engine.model.loading import Model
from wtv.engine.tuning.restoring import restored_after_interrupt
from wtv.errors import WtvError
from wtv.options import Sampling


def generate(
    model: Model,
    prompts: abc.Sequence[abc.Sequence[int] | np.ndarray],
    sampling: Sampling,
    *,
    limits: abc.Sequence[int] | None = None,
    seeds: abc.Sequence[int] | None = None,
    end_ids: Collection[int] | None = None,
    ends_at: Callable[[int, str], int | None] | None = None,
    batch_size: int | None = None,
    prefixes: PrefixCache | None = None,
) -> Generator[Generation, None, None]:
    """Continue each prompt's token ids, and yield each row as it ends, in no fixed order.

    `model` needs its head, and nothing else may run it until the generator ends or is closed.
    `limits` and `seeds` have one entry a prompt. `batch_size` is the most rows that run at once.
    The prompts are looked up in `prefixes`, and added to it.

    A row ends on one of `end_ids` (by default the model's), before a stop text, at its limit, when
    the context is full, or at the offset that `ends_at(index, text so far)` returns. Without a
    temperature it is greedy. Penalties in the model's generation settings are not applied.
    """
    if limits is None:
        limits = [sampling.max_new_tokens or 1] * len(prompts)
    waiting = _sequences(model, prompts, limits, range(len(prompts)) if seeds is None else seeds)
    if not waiting:
        return
    sampler = Sampler(sampling.temperature or 0.0, sampling.top_p or 1.0, sampling.top_k or 0)
    end_ids = end_tokens(model) if end_ids is None else frozenset(end_ids)
    ending = Ending(model.tokenizer, end_ids, sampling.stop, ends_at)
    new_tokens = [sequence.end - sequence.start for sequence in waiting]
    steps = max(*new_tokens, sum(new_tokens) // (batch_size or MOST_ROWS[model.device.type]))
    with restored_after_interrupt(model), tuned_for_decoding(model, steps) as selfcheck:
        run = (waiting, sampler, ending, batch_size)
        if selfcheck:
            with closing(continuously(model, selfcheck, *run, prefixes)) as finished:
                yield from map(ending.result, finished)
        if waiting:
            with closing(in_batches(model, selfcheck, *run)) as finished:
                yield from map(ending.result, finished)


def _sequences(
    model: Model,
    prompts: abc.Sequence[abc.Sequence[int] | np.ndarray],
    limits: abc.Sequence[int],
    seeds: abc.Sequence[int],
) -> deque[Sequence]:
    """In an order in which prompts that begin alike are neighbours, and so share their keys."""
    arrays = [np.asarray(prompt, np.int64) for prompt in prompts]
    sequences = []
    for index, (prompt, limit, seed) in enumerate(zip(arrays, limits, seeds, strict=True)):
        start = len(prompt)
        end = min(start + limit, model.context or start + limit)
        if not 0 < start < end:
            raise WtvError(f"Row {index + 1} has {start:,} tokens and no room for an answer.")
        sequences.append(Sequence(index, prompt.tolist(), start, end, int(seed) % 2**63))
    if sequences:
        model.check_ids(np.concatenate(arrays))
    return deque(sequences[index] for index in depth_first(arrays))


def end_tokens(model: Model) -> frozenset[int]:
    """Every id that the tokenizer, the configuration or the generation settings end a text on."""
    sources = (model.tokenizer, model.config, getattr(model.module, "generation_config", None))
    found = [getattr(source, "eos_token_id", None) for source in sources]
    return frozenset(int(token) for ids in found if ids is not None for token in np.ravel(ids))
