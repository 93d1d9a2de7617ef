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

from wtv.engine import sampling
from wtv.engine.batching import attention
from wtv.engine.batching.attention import Unpackable
from wtv.engine.batching.packed import require_packable
from wtv.engine.batching.paged.cache import Cache, PlainCache, Shape
from wtv.engine.batching.paged.graphs import Graphs
from wtv.engine.batching.paged.roster import PAGE, Roster
from wtv.engine.batching.paged.stepper import Choose, Stepper, run_packed
from wtv.engine.batching.trial import Trial
from wtv.engine.drafts import Draft
from wtv.engine.model.loading import Model
from wtv.engine.sampling import Sampler
from wtv.engine.tuning import swap
from wtv.engine.tuning.fallback import Unfit, if_it_works, reason
from wtv.engine.tuning.fusing import fused_blocks
from wtv.engine.tuning.triton_support import unavailable

log = logging.getLogger(__name__)

# On a card the trial shares a page and fills the next. On a CPU that would cost seconds.
TRIAL_LENGTHS = {"cpu": (9, 7, 3), "cuda": (2 * PAGE - 1, PAGE + 9, 3)}
TRIAL_PAGES = 8
TRIAL_DRAWS = 4096


@dataclass(frozen=True)
class Way:
    """The speed-ups in use. With none of them, a step is plain torch."""

    kernels: bool = False
    fused: bool = False
    graphs: bool = False


@dataclass(frozen=True)
class Paged:
    """A way that has passed its trial, on a model that is tuned for it."""

    model: Model
    way: Way
    shapes: list[Shape]  # of each attention call in turn

    def sampler(self, plain: Sampler) -> Sampler:
        return replace(plain, draw=_kernels().draw) if self.way.kernels else plain

    def stepper(self, pages: int, table_shape: tuple[int, int], choose: Choose) -> Stepper:
        kind: type[Cache] = _kernels().KernelCache if self.way.kernels else PlainCache
        with torch.inference_mode():
            caches = [kind(shape, pages) for shape in self.shapes]
            graphs = Graphs(self.model.device) if self.way.graphs else None
            return Stepper(self.model, caches, choose, table_shape, graphs)


def _kernels() -> Any:
    from wtv.engine.batching.paged import kernels  # imports Triton, which a CPU does not need

    return kernels


def possible_way(model: Model) -> Way:
    """The speed-ups that are worth a trial."""
    if model.device.type != "cuda":
        return Way()
    if why := unavailable(model.device):
        log.warning("Going on without Triton kernels and CUDA graphs: %s.", why)
        return Way()
    if not is_on_one_device(model):
        log.info("Going on without CUDA graphs: the weights are not all on one card.")
    return Way(kernels=True, graphs=is_on_one_device(model))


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
    """Add one speed-up after the other, and keep each with which the trial still passes."""
    require_packable(model, longest)
    trial = Trial.of(model, TRIAL_LENGTHS[model.device.type])
    with swap.attention(model, attention.NAME):
        if model.config._attn_implementation != attention.NAME:
            raise Unpackable("it has attention of its own")
        shapes = _survey(model, trial.rows[0][:3], longest)

        def check(way: Way) -> None:
            _require_same(Paged(model, way, shapes), trial, sampler)

        def works(way: Way, name: str) -> bool:
            with if_it_works(nullcontext(True), partial(check, way), name) as passed:
                return passed

        possible = possible_way(model)
        way = Way(kernels=possible.kernels and works(Way(kernels=True), "Triton kernels"))
        if not way.kernels:
            check(way)
        with if_it_works(fused_blocks(model), partial(check, way), "fused blocks") as fused:
            # Only the kernels take a step with no word from the host.
            graphs = way.kernels and possible.graphs
            graphs = graphs and works(replace(way, graphs=True), "CUDA graphs")
            yield Paged(model, replace(way, fused=fused, graphs=graphs), shapes)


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
def _require_same(paged: Paged, trial: Trial, sampler: Sampler) -> None:
    """Take the trial's rows through their steps, as a run would."""
    sampler = paged.sampler(sampler)
    if paged.way.kernels and not sampler.greedy:
        _require_same_shares(sampler.draw, paged.model)
    rows = len(trial.rows)
    newest = torch.empty_like(trial.expected[:, 0], device=paged.model.device)

    def choose(logits: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        newest.copy_(logits[:rows])  # a graph replays this copy
        return sampler(logits, seeds, positions)

    stepper = paged.stepper(TRIAL_PAGES, (rows + 1, TRIAL_PAGES), choose)
    drafts = [
        Draft(index, prompt, len(prompt), len(row) + 1, seed=index)
        for index, (prompt, row) in enumerate(zip(trial.prompts, trial.rows, strict=True))
    ]
    roster = Roster(deque(drafts), TRIAL_PAGES, steps=1, ceiling=TRIAL_PAGES * PAGE)
    logits = []
    for _ in range(trial.steps):
        roster.plan(rows)
        while pieces := roster.next_prefill(budget=2 * PAGE):
            stepper.prefill(pieces)
            roster.filled(pieces)
        stepper.launch(roster)
        logits.append(newest.clone())
        for draft, row in zip(drafts, trial.rows, strict=True):
            draft.ids = row[: len(draft.ids) + 1]
    trial.require_same(torch.stack(logits, dim=1))


def _require_same_shares(draw: sampling.Draw, model: Model) -> None:
    """Of these five tokens, the nucleus of 0.8 holds the first three."""
    shares = torch.tensor([0.4, 0.3, 0.2, 0.06, 0.04], device=model.device)
    logits = (2 * shares.log()).to(model.dtype).repeat(TRIAL_DRAWS, 1)
    seeds = torch.arange(TRIAL_DRAWS, device=model.device)
    drawn = draw(logits, seeds, seeds % 7, 2.0, 0.8).cpu().numpy()
    found = np.bincount(drawn, minlength=5) / TRIAL_DRAWS
    expected = np.array([4, 3, 2]) / 9
    if found[3:].any() or np.abs(found[:3] - expected).max() > 3 / np.sqrt(TRIAL_DRAWS):
        raise Unfit("its draws do not follow the probabilities")
