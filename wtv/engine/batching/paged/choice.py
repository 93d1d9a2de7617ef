"""Choose the fastest way to take a step that gives the plain model's logits, on this very card."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wtv.engine import sampling
from wtv.engine.batching import attention
from wtv.engine.batching.attention import Unpackable, reason
from wtv.engine.batching.packed import require_packable
from wtv.engine.batching.paged.cache import Cache, PlainCache, Shape
from wtv.engine.batching.paged.graphs import Graphs
from wtv.engine.batching.paged.roster import PAGE, Roster
from wtv.engine.batching.paged.stepper import Choose, Stepper, run_packed
from wtv.engine.batching.trial import Differs, Trial
from wtv.engine.drafts import Draft
from wtv.engine.model.loading import Model
from wtv.engine.sampling import Sampler
from wtv.engine.tuning import swap
from wtv.engine.tuning.fusing import fused_blocks
from wtv.engine.tuning.triton_kernels import unavailable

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

    def __str__(self) -> str:
        names = {
            "Triton kernels": self.kernels,
            "fused blocks": self.fused,
            "CUDA graphs": self.graphs,
        }
        return ", ".join(name for name, used in names.items() if used) or "plain torch"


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


def ways(model: Model) -> list[Way]:
    """The ways worth a trial, fastest first."""
    if model.device.type != "cuda":
        return [Way()]
    if why := unavailable(model.device):
        log.warning("Generating without Triton kernels: %s.", why)
        return [Way()]
    slower = [Way(kernels=True, fused=True), Way(kernels=True), Way()]
    if not is_on_one_device(model):
        log.info("Generating without CUDA graphs: the weights are not all on one card.")
        return slower
    return [Way(kernels=True, fused=True, graphs=True), *slower]


def is_on_one_device(model: Model) -> bool:
    return {weight.device for weight in model.module.parameters()} == {model.device}


@contextmanager
def fastest_paged(model: Model, sampler: Sampler, longest: int) -> Iterator[Paged | None]:
    """Yield the first way that passes, or None if the model cannot page rows of this length."""
    with ExitStack() as stack:
        try:
            with torch.inference_mode():
                paged = stack.enter_context(_first_passing(model, sampler, longest))
        # An unknown architecture can fail in any way on inputs that it was not written for.
        except Exception as error:
            log.info("This model generates in padded batches: %s.", reason(error))
            paged = None
        yield paged


@contextmanager
def _first_passing(model: Model, sampler: Sampler, longest: int) -> Iterator[Paged]:
    require_packable(model, longest)
    trial = Trial.of(model, TRIAL_LENGTHS[model.device.type])
    with swap.attention(model, attention.NAME), ExitStack() as stack:
        if model.config._attn_implementation != attention.NAME:
            raise Unpackable("it has attention of its own")
        shapes = _survey(model, trial.rows[0][:3], longest)
        *faster, slowest = ways(model)
        for way in faster:
            try:
                paged = _tried(Paged(model, way, shapes), trial, sampler, stack)
                break
            except Exception as error:  # no compiler, too little shared memory, or a wrong result
                stack.close()
                log.warning("Generating with %s fails, so it goes slower: %s.", way, reason(error))
        else:
            paged = _tried(Paged(model, slowest, shapes), trial, sampler, stack)
        yield paged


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


def _tried(paged: Paged, trial: Trial, sampler: Sampler, stack: ExitStack) -> Paged:
    """Tune the model for as long as `stack` lasts, and take the trial's rows through their steps."""
    if paged.way.fused:
        stack.enter_context(fused_blocks(paged.model))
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
    # A graph that could not be captured has been reported, and the steps ran without it.
    return replace(paged, way=replace(paged.way, graphs=stepper.graphs is not None))


def _require_same_shares(draw: sampling.Draw, model: Model) -> None:
    """Of these five tokens, the nucleus of 0.8 holds the first three."""
    shares = torch.tensor([0.4, 0.3, 0.2, 0.06, 0.04], device=model.device)
    logits = (2 * shares.log()).to(model.dtype).repeat(TRIAL_DRAWS, 1)
    seeds = torch.arange(TRIAL_DRAWS, device=model.device)
    drawn = draw(logits, seeds, seeds % 7, 2.0, 0.8).cpu().numpy()
    found = np.bincount(drawn, minlength=5) / TRIAL_DRAWS
    expected = np.array([4, 3, 2]) / 9
    if found[3:].any() or np.abs(found[:3] - expected).max() > 3 / np.sqrt(TRIAL_DRAWS):
        raise Differs("its draws do not follow the probabilities")
