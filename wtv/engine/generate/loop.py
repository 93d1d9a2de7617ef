"""Continuous batching: run rows until each has ended, and replace every one that does."""

import math
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial

import torch

from wtv.engine.forward.padded import length_thresholds
from wtv.engine.forward.prefix_cache import PrefixCache
from wtv.engine.generate.choice import Paged, fastest_paged, is_on_one_device
from wtv.engine.generate.model_runner import ModelRunner
from wtv.engine.generate.sampler import Sampler
from wtv.engine.generate.scheduler import Scheduler, pages_for
from wtv.engine.generate.sequence import Ending, Sequence
from wtv.engine.memory import Budget, Shrunk, free_bytes_on, token_budget
from wtv.engine.model.loading import Model
from wtv.engine.selfcheck import SelfCheck
from wtv.messages import log

MOST_ROWS = {"cpu": 128, "cuda": 1024}
# Between two looks by the host. A finished row idles for at most this many steps.
STEPS = {"cpu": 1, "cuda": 8}
# Of the free memory. The rest is for activations, for weights that come and go, and for others.
CACHE_SHARE = 0.5
CACHE_SHARE_OF_ONE_CARD = 0.85
# A step reads the weights and the cache. Once the cache is this many times as large, more rows
# gain little, so a CPU leaves the memory alone.
MOST_CPU_CACHE = 8
LEAST_CPU_CACHE_BYTES = 1 << 30


def continuously(
    model: Model,
    selfcheck: SelfCheck,
    waiting: deque[Sequence],
    sampler: Sampler,
    ending: Ending,
    batch_size: int | None,
    prefixes: PrefixCache | None,
) -> Generator[Sequence, None, None]:
    """Yield rows as they finish. Rows that cannot be paged to their end are left in `waiting`."""
    kind = model.device.type
    # The model sees all of a row but its last token.
    ceiling = min([max(sequence.end for sequence in waiting) - 1, *length_thresholds(model.config)])
    rows = Budget(min(batch_size or MOST_ROWS[kind], len(waiting)), "rows")
    with fastest_paged(model, selfcheck, sampler, ceiling, rows.size) as paged:
        if paged is None:
            return
        if prefixes is not None:
            prefixes.allocate([paged.groups.shapes[cache] for _, cache in paged.groups.calls])
        pages = Budget(_cache_pages(paged, waiting, rows.size), "pages")
        runner = _allocate(paged, pages, (rows.size, pages_for(ceiling)), paged.sampler(sampler))
        scheduler = Scheduler(waiting, pages.size, STEPS[kind], ceiling, paged.groups.windows)
        log.debug("Generating with %s, in %s pages.", paged.speedups, pages.size)
        tokens = Budget(token_budget(model), "tokens")
        prefill = partial(_prefill, scheduler, runner, tokens, prefixes)
        yield from _run(scheduler, runner, ending, rows, prefill)
    waiting.extend(scheduler.too_long)


def _run(
    scheduler: Scheduler,
    runner: ModelRunner,
    ending: Ending,
    rows: Budget,
    prefill: Callable[[], None],
) -> Iterator[Sequence]:
    finished: list[Sequence] = []
    while True:
        scheduler.plan(rows.size)
        if not scheduler.running:
            break
        alone = scheduler.running[0].name if len(scheduler.running) == 1 else None
        try:
            prefill()
            made = rows.run(partial(runner.launch, scheduler), len(scheduler.running), alone)
        except Shrunk:
            continue
        # A card takes its steps while the caller stores answers, and while texts are searched.
        yield from finished
        for sequence in scheduler.running:
            ending.search(sequence)
        for sequence, new in zip(scheduler.running, made.tolist(), strict=True):
            ending.extend(sequence, new[: scheduler.steps_left(sequence)])
        finished = scheduler.retire()
    yield from finished


def _prefill(
    scheduler: Scheduler, runner: ModelRunner, budget: Budget, prefixes: PrefixCache | None
) -> None:
    while pieces := scheduler.next_prefill(budget.size):
        computed = sum(piece.stop - piece.known for piece in pieces)
        alone = pieces[0].sequence.name if computed == len(pieces) == 1 else None
        try:
            budget.run(partial(runner.prefill, pieces, prefixes), computed, alone)
            scheduler.filled(pieces)
        except Shrunk:
            scheduler.prefill_failed()


def _allocate(
    paged: Paged, pages: Budget, table_shape: tuple[int, int], sampler: Sampler
) -> ModelRunner:
    while True:
        allocate = partial(paged.runner, pages.size, table_shape, sampler)
        with suppress(Shrunk):
            return pages.run(allocate, pages.size, "The cache" if pages.size == 1 else None)


def _cache_pages(paged: Paged, waiting: deque[Sequence], most_rows: int) -> int:
    """As many pages as the rows could fill, or as fit. A row takes its pages only as it grows."""
    model = paged.model
    steps = STEPS[model.device.type]
    needs = sorted((paged.groups.pages(sequence.end, steps) for sequence in waiting), reverse=True)
    pages = sum(needs[:most_rows]) * 5 // 4 + 2  # with those that the scheduler keeps spare
    page_bytes: Counter[torch.device] = Counter()
    for shape in paged.groups.shapes:
        page_bytes[shape.device] += paged.cache_class.page_bytes(shape)
    if model.device.type == "cpu":
        weights = sum(weight.nbytes for weight in model.module.parameters())
        useful = max(MOST_CPU_CACHE * weights, LEAST_CPU_CACHE_BYTES) // page_bytes.total()
        pages = min(pages, max(useful, needs[0] + 1))
    one_card = model.device.type == "cuda" and is_on_one_device(model)
    share = CACHE_SHARE_OF_ONE_CARD if one_card else CACHE_SHARE
    for device, size in page_bytes.items():
        pages = min(pages, math.ceil(share * free_bytes_on(device) / size))
    return max(1, pages)
