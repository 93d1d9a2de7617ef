"""Choose the fastest way to take a step that gives the plain model's logits, on this very card."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wtv.engine.forward import attention
from wtv.engine.forward.attention import Unpackable
from wtv.engine.forward.packed import require_packable
from wtv.engine.generate import sampler as sampling
from wtv.engine.generate.cuda_graphs import CudaGraphs
from wtv.engine.generate.kv_cache import KVCache, PlainKVCache, Shape
from wtv.engine.generate.model_runner import Choose, ModelRunner, run_packed
from wtv.engine.generate.sampler import Sampler
from wtv.engine.generate.scheduler import PAGE, Scheduler
from wtv.engine.generate.sequence import Sequence
from wtv.engine.model.loading import Model
from wtv.engine.selfcheck import LogitCheck
from wtv.engine.tuning import swap
from wtv.engine.tuning.fallback import Unfit, if_it_works, reason
from wtv.engine.tuning.fusing import fused_blocks
from wtv.engine.tuning.triton_support import unavailable

log = logging.getLogger(__name__)

# On a card the self-check shares a page and fills the next. On a CPU that would cost seconds.
CHECK_LENGTHS = {"cpu": (9, 7, 3), "cuda": (2 * PAGE - 1, PAGE + 9, 3)}
CHECK_PAGES = 8
CHECK_DRAWS = 4096


@dataclass(frozen=True)
class Speedups:
    """The speed-ups in use. With none of them, a step is plain torch."""

    kernels: bool = False
    fused: bool = False
    graphs: bool = False


@dataclass(frozen=True)
class Paged:
    """A way that has passed its self-check, on a model that is tuned for it."""

    model: Model
    speedups: Speedups
    shapes: list[Shape]  # of each attention call in turn

    def sampler(self, plain: Sampler) -> Sampler:
        return replace(plain, draw=_kernels().draw) if self.speedups.kernels else plain

    def runner(self, pages: int, table_shape: tuple[int, int], choose: Choose) -> ModelRunner:
        kind: type[KVCache] = _kernels().TritonKVCache if self.speedups.kernels else PlainKVCache
        with torch.inference_mode():
            caches = [kind(shape, pages) for shape in self.shapes]
            graphs = CudaGraphs(self.model.device) if self.speedups.graphs else None
            return ModelRunner(self.model, caches, choose, table_shape, graphs)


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
    if not is_on_one_device(model):
        log.info("Going on without CUDA graphs: the weights are not all on one card.")
    return Speedups(kernels=True, graphs=is_on_one_device(model))


def is_on_one_device(model: Model) -> bool:
    return {weight.device for weight in model.module.parameters()} == {model.device}


@contextmanager
def fastest_paged(model: Model, sampler: Sampler, longest: int) -> Iterator[Paged | None]:
    """Yield the fastest way that passes, or None if the model cannot page rows of this length."""
    with ExitStack() as stack:
        try:
            with torch.no_grad():
                paged = stack.enter_context(_checked(model, sampler, longest))
        # An unknown architecture can fail in any way on inputs that it was not written for.
        except Exception as error:
            log.info("This model generates in padded batches: %s.", reason(error))
            paged = None
        yield paged


@contextmanager
def _checked(model: Model, sampler: Sampler, longest: int) -> Iterator[Paged]:
    """Add one speed-up after the other, and keep each with which the self-check still passes."""
    require_packable(model, longest)
    selfcheck = LogitCheck.of(model, CHECK_LENGTHS[model.device.type])
    with swap.attention(model, attention.NAME):
        if model.config._attn_implementation != attention.NAME:
            raise Unpackable("it has attention of its own")
        shapes = _survey(model, selfcheck.rows[0][:3], longest)

        def check(speedups: Speedups) -> None:
            _require_same(Paged(model, speedups, shapes), selfcheck, sampler)

        def works(speedups: Speedups, name: str) -> bool:
            with if_it_works(nullcontext(True), partial(check, speedups), name) as passed:
                return passed

        possible = possible_speedups(model)
        speedups = Speedups(
            kernels=possible.kernels and works(Speedups(kernels=True), "Triton kernels")
        )
        if not speedups.kernels:
            check(speedups)
        with if_it_works(fused_blocks(model), partial(check, speedups), "fused blocks") as fused:
            # Only the kernels take a step with no word from the host.
            graphs = speedups.kernels and possible.graphs
            graphs = graphs and works(replace(speedups, graphs=True), "CUDA graphs")
            yield Paged(model, replace(speedups, fused=fused, graphs=graphs), shapes)


@dataclass
class _Survey:
    """An attention that only takes notes. With it, no token may affect another."""

    audit: int
    tokens: int
    shapes: list[Shape] = field(default_factory=list)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
        if len(q) != self.tokens or len(k) != self.tokens:
            raise Unpackable("its attention does not run over the tokens as given")
        if v.shape != k.shape:
            raise Unpackable("its values are wider than its keys")
        self.shapes.append(Shape(k.shape[1], k.shape[2], k.dtype, k.device))
        return torch.zeros_like(q)


def _survey(model: Model, ids: list[int], longest: int) -> list[Shape]:
    """Check the masks, and make the middle token NaN, which no rounding can hide in the others."""
    survey = _Survey(audit=longest, tokens=len(ids))
    positions = torch.arange(len(ids), device=model.device)

    def poison(_: nn.Module, __: tuple, embedded: Tensor) -> Tensor:
        return embedded.index_fill(1, positions[1:2].to(embedded.device), torch.nan)

    with model.trunk.get_input_embeddings().register_forward_hook(poison):
        states = run_packed(model.trunk, positions.new_tensor(ids), positions, survey)[0][0]
    if states[[0, 2]].isnan().any():
        raise Unpackable("one sequence leaks into the next")
    return survey.shapes


@torch.inference_mode()
def _require_same(paged: Paged, selfcheck: LogitCheck, sampler: Sampler) -> None:
    """Take the self-check's rows through their steps, as a run would."""
    sampler = paged.sampler(sampler)
    if paged.speedups.kernels and not sampler.greedy:
        _require_same_shares(sampler.draw, paged.model)
    rows = len(selfcheck.rows)
    newest = torch.empty_like(selfcheck.expected[:, 0], device=paged.model.device)

    def choose(logits: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        newest.copy_(logits[:rows])  # a graph replays this copy
        return sampler(logits, seeds, positions)

    runner = paged.runner(CHECK_PAGES, (rows + 1, CHECK_PAGES), choose)
    sequences = [
        Sequence(index, prompt, len(prompt), len(row) + 1, seed=index)
        for index, (prompt, row) in enumerate(zip(selfcheck.prompts, selfcheck.rows, strict=True))
    ]
    scheduler = Scheduler(deque(sequences), CHECK_PAGES, steps=1, ceiling=CHECK_PAGES * PAGE)
    logits = []
    for _ in range(selfcheck.steps):
        scheduler.plan(rows)
        while pieces := scheduler.next_prefill(budget=2 * PAGE):
            runner.prefill(pieces)
            scheduler.filled(pieces)
        runner.launch(scheduler)
        logits.append(newest.clone())
        for sequence, row in zip(sequences, selfcheck.rows, strict=True):
            sequence.ids = row[: len(sequence.ids) + 1]
    selfcheck.require_same(torch.stack(logits, dim=1))


def _require_same_shares(draw: sampling.Draw, model: Model) -> None:
    """Of these five tokens, the nucleus of 0.8 holds the first three."""
    shares = torch.tensor([0.4, 0.3, 0.2, 0.06, 0.04], device=model.device)
    logits = (2 * shares.log()).to(model.dtype).repeat(CHECK_DRAWS, 1)
    seeds = torch.arange(CHECK_DRAWS, device=model.device)
    drawn = draw(logits, seeds, seeds % 7, 2.0, 0.8).cpu().numpy()
    found = np.bincount(drawn, minlength=5) / CHECK_DRAWS
    expected = np.array([4, 3, 2]) / 9
    if found[3:].any() or np.abs(found[:3] - expected).max() > 3 / np.sqrt(CHECK_DRAWS):
        raise Unfit("its draws do not follow the probabilities")
