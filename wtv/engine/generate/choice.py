"""Choose the speed-ups of a step that give the plain model's logits, on this very device."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wtv.engine.forward import attention
from wtv.engine.forward.attention import Unpackable
from wtv.engine.forward.batch import upload
from wtv.engine.forward.eager import plain_attention
from wtv.engine.forward.packed import require_packable
from wtv.engine.generate.cuda_graphs import CudaGraphs
from wtv.engine.generate.kv_cache import BlockTables, KVCache, PlainKVCache
from wtv.engine.generate.layer_groups import LayerGroups, shape_of
from wtv.engine.generate.model_runner import Choose, ModelRunner
from wtv.engine.generate.sampler import Draw, Sampler
from wtv.engine.generate.scheduler import PAGE, Scheduler, pages_for
from wtv.engine.generate.sequence import Sequence
from wtv.engine.memory import out_of_memory, retried_once
from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.head import float32_logits
from wtv.engine.model.loading import Model
from wtv.engine.model.placement import serving_advice
from wtv.engine.selfcheck import (
    LOGITS,
    STEPS,
    AttentionCall,
    SelfCheck,
    require_same_attention,
    survey,
)
from wtv.engine.tuning import swap, tiling
from wtv.engine.tuning.fallback import Unfit, if_it_works, reason
from wtv.engine.tuning.fusing import fused_blocks
from wtv.engine.tuning.products import fast_products
from wtv.engine.tuning.triton_support import unavailable
from wtv.messages import log

CHECK_COPIES = {"cpu": 1, "cuda": 8}  # of the self-check's rows
CHECK_DRAWS = 4096


@dataclass(frozen=True)
class Speedups:
    """The speed-ups of a paged step. With none of them, it is plain torch."""

    kernels: bool = False
    fused: bool = False
    graphs: bool = False


@dataclass(frozen=True)
class Paged:
    """A model that is tuned for paged steps, and the speed-ups that it takes them with."""

    model: Model
    speedups: Speedups
    groups: LayerGroups

    @property
    def cache_class(self) -> type[KVCache]:
        return _kernels().TritonKVCache if self.speedups.kernels else PlainKVCache

    def sampler(self, plain: Sampler) -> Sampler:
        if not self.speedups.kernels:
            return plain
        return replace(plain, draw=_kernels().draw, likeliest=partial(torch.argmax, dim=1))

    def runner(
        self, pages: int, table_shape: tuple[int, int], choose: Choose, *, checking: bool = False
    ) -> ModelRunner:
        with torch.inference_mode():
            caches = [self.cache_class(shape, pages) for shape in self.groups.shapes]
            graphs = CudaGraphs(self.model.device, checking) if self.speedups.graphs else None
            return ModelRunner(self.model, self.groups, caches, choose, table_shape, graphs)


def _kernels() -> Any:
    from wtv.engine.generate import kernels  # imports Triton, which a CPU does not need

    return kernels


def possible_speedups(model: Model) -> Speedups:
    """The speed-ups that are worth a self-check."""
    if model.device.type != "cuda":
        return Speedups()
    if why := unavailable(model.device):
        log.warning("Going on without Triton kernels and CUDA graphs: %s.", why)
        return Speedups()
    return Speedups(kernels=True, graphs=is_on_one_device(model))


def is_on_one_device(model: Model) -> bool:
    return {weight.device for weight in model.module.parameters()} == {model.device}


@contextmanager
def tuned_for_decoding(model: Model, steps: int) -> Iterator[SelfCheck | None]:
    """Tune what paged and padded steps share, for a run of at most so many steps.

    Yields their self-check, or None to run neither.
    """
    with ExitStack() as stack:
        stack.enter_context(fast_products(model))
        if not model.plain:
            # Finding the blocks can take a backward pass, which tiled layers lack.
            with suppress(Exception):  # a model without blocks goes on in padded batches
                _ = model.anatomy
        stack.enter_context(float32_logits(model))
        selfcheck = None if model.plain else _reference(model)
        if selfcheck:
            stack.enter_context(swap.pinned_experts(model))
        if selfcheck and steps >= tiling.LEAST_STEPS:
            check = selfcheck.once("tiled weights", partial(_require_same_alone, model, selfcheck))
            stack.enter_context(if_it_works(tiling.tiled_weights(model), check, "tiled weights"))
        yield selfcheck


def _reference(model: Model) -> SelfCheck | None:
    try:
        return SelfCheck(model, [LOGITS])
    except Exception as error:  # an unknown architecture can fail in any way
        log.warning("Going on without speed-ups, which cannot be checked: %s.", reason(error))
        return None


@retried_once
@torch.no_grad()
def _require_same_alone(model: Model, selfcheck: SelfCheck) -> None:
    ids = torch.tensor(selfcheck.rows[-1:], device=model.device)
    with quiet(), plain_attention(model):
        logits = model.module(input_ids=ids, use_cache=False).logits
    selfcheck.require_same(LOGITS, logits, first=len(selfcheck.rows) - 1)


@contextmanager
def fastest_paged(
    model: Model, selfcheck: SelfCheck, sampler: Sampler, longest: int, most_rows: int
) -> Iterator[Paged | None]:
    """Yield the speed-ups that pass, or None if the model cannot page rows of this length."""
    with ExitStack() as stack:
        try:
            with torch.no_grad():
                paged = stack.enter_context(_checked(model, selfcheck, sampler, longest, most_rows))
        # An unknown architecture can fail in any way on inputs that it was not written for.
        except Exception as error:
            level = logging.WARNING if out_of_memory(error) else logging.INFO
            log.log(level, "This model generates in padded batches: %s.", reason(error))
            paged = None
        yield paged


@contextmanager
def _checked(
    model: Model, selfcheck: SelfCheck, sampler: Sampler, longest: int, most_rows: int
) -> Iterator[Paged]:
    """Add one speed-up after the other, and keep each with which the self-check still passes."""
    require_packable(model, longest)
    with swap.attention(model, attention.NAME):
        if model.config._attn_implementation != attention.NAME:
            raise Unpackable("it has attention of its own")
        calls = survey(model, longest)
        if any(call.value_width != call.width for call in calls):
            raise Unpackable("its values are wider than its keys")
        groups = LayerGroups.of(calls, longest)

        def check_steps(speedups: Speedups) -> None:
            check = partial(_require_same_steps, Paged(model, speedups, groups), selfcheck, sampler)
            selfcheck.once(f"{speedups} under the windows {groups.windows}", check)()

        def check_cache_and_steps(speedups: Speedups) -> None:
            attend = partial(attend_over_pages, Paged(model, speedups, groups).cache_class)
            require_same_attention(calls, attend, longest, most_rows)
            check_steps(speedups)

        possible, speedups = possible_speedups(model), Speedups(kernels=True)
        if not (possible.kernels and _passes(check_cache_and_steps, speedups, "Triton kernels")):
            speedups = Speedups()
            check_cache_and_steps(speedups)
        check = partial(check_steps, speedups)
        with if_it_works(fused_blocks(model), check, "fused blocks") as fused:
            # Only the kernels take a step with no word from the host.
            graphs = speedups.kernels and possible.graphs
            if graphs and not _passes(check_steps, replace(speedups, graphs=True), "CUDA graphs"):
                log.warning("Each step then waits for the host. %s", serving_advice(model.name))
                graphs = False
            yield Paged(model, replace(speedups, fused=fused, graphs=graphs), groups)


def _passes(check: Callable[[Speedups], None], speedups: Speedups, name: str) -> bool:
    with if_it_works(nullcontext(True), partial(check, speedups), name) as passed:
        return passed


def attend_over_pages(
    cache_class: type[KVCache],
    call: AttentionCall,
    lengths: np.ndarray,
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> Tensor:
    """Store rows that are laid end to end in scattered pages, and attend from their last tokens."""
    counts = -(-lengths // PAGE)
    table = np.zeros((len(lengths), counts.max()), np.int32)
    table[np.arange(counts.max()) < counts[:, None]] = np.random.default_rng(0).permutation(
        counts.sum()
    )
    every_slot = (table[..., None].astype(np.int64) * PAGE + np.arange(PAGE)).reshape(len(q), -1)
    slots = every_slot[np.arange(every_slot.shape[1]) < lengths[:, None]]
    cache = cache_class(shape_of(call), int(counts.sum()))
    cache.store(k, v, upload(slots, q.device))
    held, newest = lengths.astype(np.int32), slots[np.cumsum(lengths) - 1]
    tables = BlockTables(upload(table, q.device), upload(held, q.device), upload(newest, q.device))
    return cache.attend(q, tables, call.scoring)


@retried_once
@torch.inference_mode()
def _require_same_steps(paged: Paged, selfcheck: SelfCheck, sampler: Sampler) -> None:
    """Take copies of the self-check's rows through their steps, as a run would."""
    model, sampler = paged.model, paged.sampler(sampler)
    if paged.speedups.kernels and not sampler.greedy:
        _require_same_shares(sampler.draw, model)
    copies = CHECK_COPIES[model.device.type]
    rows, prompts = selfcheck.rows * copies, selfcheck.prompts * copies
    order = sorted(range(len(rows)), key=lambda n: n % len(selfcheck.rows))  # copies share pages
    sequences = [Sequence(n, prompts[n], len(prompts[n]), len(rows[n]) + 1, seed=n) for n in order]
    vocabulary = selfcheck.references[LOGITS].expected[0].shape[1]
    newest = torch.empty((len(rows), vocabulary), device=model.device)

    def choose(logits: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        newest.copy_(logits[: len(rows)])  # a graph replays this copy
        return sampler(logits, seeds, positions)

    longest = max(map(len, rows))
    pages = sum(paged.groups.pages(len(row), steps=1) for row in rows) * 5 // 4 + 2
    runner = paged.runner(pages, (len(rows) + 1, pages_for(longest)), choose, checking=True)
    scheduler = Scheduler(deque(sequences), pages, 1, longest, paged.groups.windows)
    logits = []
    for _ in range(STEPS):
        scheduler.plan(len(rows))
        while pieces := scheduler.next_prefill(budget=2 * PAGE):
            runner.prefill(pieces)
            scheduler.filled(pieces)
        runner.launch(scheduler)
        logits.append(newest.clone())
        for sequence in sequences:
            sequence.ids = rows[sequence.index][: len(sequence.ids) + 1]
    found = torch.stack(logits, dim=1)
    selfcheck.require_same(LOGITS, [found[at] for at in np.argsort(order)])


def _require_same_shares(draw: Draw, model: Model) -> None:
    """Of these five tokens, the nucleus of 0.8 holds the first three."""
    shares = torch.tensor([0.4, 0.3, 0.2, 0.06, 0.04], device=model.device)
    logits = (2 * shares.log()).repeat(CHECK_DRAWS, 1)
    seeds = torch.arange(CHECK_DRAWS, device=model.device)
    drawn = draw(logits, seeds, seeds % 7, 2.0, 0.8).cpu().numpy()
    found = np.bincount(drawn, minlength=5) / CHECK_DRAWS
    expected = np.array([4, 3, 2]) / 9
    if found[3:].any() or np.abs(found[:3] - expected).max() > 3 / np.sqrt(CHECK_DRAWS):
        raise Unfit("its draws do not follow the probabilities")
