"""Run rows until each has ended, replacing every one that does."""

import logging
import math
from collections import Counter, deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import partial

import torch

from wtv.engine.batching.memory import Budget, Shrunk, free_bytes_on, token_budget
from wtv.engine.batching.padded import length_thresholds
from wtv.engine.batching.paged.choice import Paged, fastest_paged, is_on_one_device
from wtv.engine.batching.paged.roster import Roster, pages_for
from wtv.engine.batching.paged.stepper import Stepper
from wtv.engine.drafts import Draft, Ending
from wtv.engine.model.loading import Model
from wtv.engine.sampling import Sampler

log = logging.getLogger(__name__)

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
    model: Model, waiting: deque[Draft], sampler: Sampler, ending: Ending, batch_size: int | None
) -> Generator[Draft, None, None]:
    """Yield rows as they finish. Rows that cannot be paged to their end are left in `waiting`."""
    kind = model.device.type
    # The model sees all of a row but its last token.
    ceiling = min([max(draft.end for draft in waiting) - 1, *length_thresholds(model.config)])
    with fastest_paged(model, sampler, ceiling) as paged:
        if paged is None:
            return
        rows = Budget(min(batch_size or MOST_ROWS[kind], len(waiting)), "rows")
        pages = Budget(_cache_pages(paged, waiting, rows.size), "pages")
        stepper = _allocate(paged, pages, (rows.size, pages_for(ceiling)), paged.sampler(sampler))
        roster = Roster(waiting, pages.size, STEPS[kind], ceiling)
        log.debug("Generating with %s, in %s pages.", paged.way, pages.size)
        yield from _run(roster, stepper, ending, rows, Budget(token_budget(model), "tokens"))
    waiting.extend(roster.too_long)


def _run(
    roster: Roster, stepper: Stepper, ending: Ending, rows: Budget, tokens: Budget
) -> Iterator[Draft]:
    finished: list[Draft] = []
    while True:
        roster.plan(rows.size)
        if not roster.running:
            break
        alone = roster.running[0].name if len(roster.running) == 1 else None
        try:
            _prefill(roster, stepper, tokens)
            made = rows.run(partial(stepper.launch, roster), len(roster.running), alone)
        except Shrunk:
            continue
        # A card takes its steps while the caller stores answers, and while texts are searched.
        yield from finished
        for draft in roster.running:
            ending.search(draft)
        for draft, new in zip(roster.running, made.tolist(), strict=True):
            ending.extend(draft, new[: roster.steps_left(draft)])
        finished = roster.retire()
    yield from finished


def _prefill(roster: Roster, stepper: Stepper, budget: Budget) -> None:
    while pieces := roster.next_prefill(budget.size):
        computed = sum(piece.stop - piece.known for piece in pieces)
        alone = pieces[0].draft.name if computed == len(pieces) == 1 else None
        with suppress(Shrunk):
            budget.run(partial(stepper.prefill, pieces), computed, alone)
            roster.filled(pieces)


def _allocate(
    paged: Paged, pages: Budget, table_shape: tuple[int, int], sampler: Sampler
) -> Stepper:
    while True:
        allocate = partial(paged.stepper, pages.size, table_shape, sampler)
        with suppress(Shrunk):
            return pages.run(allocate, pages.size, "The cache" if pages.size == 1 else None)


def _cache_pages(paged: Paged, waiting: deque[Draft], most_rows: int) -> int:
    """As many pages as the rows could fill, or as fit. A row takes its pages only as it grows."""
    model = paged.model
    needs = sorted((pages_for(draft.end) for draft in waiting), reverse=True)
    pages = sum(needs[:most_rows]) * 5 // 4 + 2  # with those that the roster keeps spare
    page_bytes: Counter[torch.device] = Counter()
    for shape in paged.shapes:
        page_bytes[shape.device] += shape.page_bytes
    if model.device.type == "cpu":
        weights = sum(weight.nbytes for weight in model.module.parameters())
        useful = max(MOST_CPU_CACHE * weights, LEAST_CPU_CACHE_BYTES) // page_bytes.total()
        pages = min(pages, max(useful, needs[0] + 1))
    one_card = model.device.type == "cuda" and is_on_one_device(model)
    share = CACHE_SHARE_OF_ONE_CARD if one_card else CACHE_SHARE
    for device, size in page_bytes.items():
        pages = min(pages, math.ceil(share * free_bytes_on(device) / size))
    return max(1, pages)
