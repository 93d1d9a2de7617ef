"""Run each batch through the child, its parent and every swap, from the first changed block."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wtv.engine.forward.batch import Batch, upload
from wtv.engine.forward.scheduler import schedule
from wtv.engine.model.anatomy import Tap, probe_ids
from wtv.engine.model.head import Head, find_head
from wtv.engine.score import SLICE, not_finite
from wtv.engine.swaps.parent import Difference, Parent, Swap, restore
from wtv.engine.tuning import swap as tuning
from wtv.problems.tokens import Tokens, ranges

SKIP_TOLERANCE = 1e-2  # of the final states' length; a GPU may sum in another order each time


@dataclass(frozen=True)
class Scores:
    """One sequence's means over its scored tokens. A loss is in nats."""

    child: float
    parent: float
    swapped: np.ndarray  # (swaps,)
    changes: np.ndarray  # (layers,): the distance between the two states, over the parent's length


def score_swaps(
    parent: Parent, tokens: Tokens, first_scored: np.ndarray, swaps: Sequence[Swap]
) -> Iterator[list[tuple[int, Scores]]]:
    """Yield each batch's sequences by number. Sequence i is scored from `first_scored[i]` on."""
    model, count = parent.child, len(tokens)
    model.check_ids(tokens.ids)
    head = find_head(model)
    everything = frozenset(parent.differences)
    chosen = [parent.within(each) for each in swaps]
    probe = probe_ids(model.trunk)[0].numpy()
    inputs = Tokens.join([*(tokens[row][:-1] for row in range(count)), probe])

    def job(skips: bool, rows: np.ndarray, batch: Batch) -> list[tuple[int, Scores]]:
        counts = tokens.lengths[rows] - first_scored[rows]
        predicting = ranges(batch.tokens.offsets[:-1] + first_scored[rows] - 1, counts)
        targets = tokens.ids[ranges(tokens.offsets[rows] + first_scored[rows], counts)]
        passes = _Passes(parent, batch, skips)
        losses, changes = _losses_and_changes(passes, head, predicting, targets, chosen)
        columns = [losses[key] for key in (frozenset(), everything, *chosen)] + changes
        by_token = torch.stack([column.cpu() for column in columns], dim=1).double().numpy()
        means = np.add.reduceat(by_token, np.cumsum(counts) - counts) / counts[:, None]
        if not np.isfinite(means).all():
            raise not_finite()
        return [
            (row, Scores(mean[0], mean[1], *np.split(mean[2:], [len(swaps)])))
            for row, mean in zip(rows.tolist(), means, strict=True)
        ]

    try:
        with schedule(model, inputs, model.anatomy.layers) as scheduler:
            # A beginning that one batch kept for the next would hold the last swap's states.
            run = partial(scheduler.map, private_from=inputs.lengths)
            firsts = set(map(_first_block, [everything, *chosen])) - {0}
            (skips,) = run(partial(_can_skip, parent, firsts), np.array([count]))
            yield from run(partial(job, skips), np.arange(count))
    finally:
        restore(everything)  # Ctrl-C can strike while a swap is being undone


def _first_block(differences: frozenset[Difference]) -> int:
    """The blocks before this one act as in the child."""
    return min((each.block or 0 for each in differences), default=0)


class _Passes:
    """A batch and the child's states in it. Creating it runs the child."""

    def __init__(self, parent: Parent, batch: Batch, skips: bool) -> None:
        self.parent, self.batch, self.skips = parent, batch, skips
        self.layers = parent.child.anatomy.layers
        self.states: dict[str, Tensor] = {}
        batch.run(lambda layer, states: self.states.update({layer: states.clone()}))

    def run_from(self, block: int, tap: Tap) -> Tensor:
        """The final states of a pass that takes the child's states as that block's input."""
        skipped = self.layers[: block + 1] if self.skips and block else []
        finals = []

        def see(layer: str, states: Tensor) -> None:
            if layer not in skipped:
                tap(layer, states)
            elif layer == skipped[-1]:
                states.copy_(self.states[layer])
            if layer == "final":
                finals.append(states)

        with tuning.forwards(self.parent.blocks[: len(skipped[1:])], lambda _: _unchanged):
            self.batch.run(see)
        return finals[0]


def _unchanged(hidden_states: Tensor, *_: object, **__: object) -> Tensor:
    return hidden_states


def _ignore(_: str, __: Tensor) -> None:
    pass


def _can_skip(parent: Parent, blocks: set[int], _: np.ndarray, batch: Batch) -> bool:
    """Whether passes that start at these blocks end as a whole pass does."""
    with suppress(Exception):  # blocks may hand on more than their states
        passes = _Passes(parent, batch, skips=True)
        whole = passes.states["final"].float()
        errors = [(passes.run_from(block, _ignore) - whole).norm() for block in blocks]
        return all(error <= SKIP_TOLERANCE * whole.norm() for error in errors)
    return False


def _losses_and_changes(
    passes: _Passes,
    head: Head,
    predicting: np.ndarray,
    targets: np.ndarray,
    swaps: list[frozenset[Difference]],
) -> tuple[dict[frozenset[Difference], Tensor], list[Tensor]]:
    """Each token's loss under each set of differences, and its state's change in each layer."""
    gather = partial(passes.batch.gather, chosen=predicting)
    step = max(1, SLICE[passes.parent.child.device.type] // passes.parent.child.config.vocab_size)
    ids = upload(targets.astype(np.int64), passes.states["final"].device)
    changes = dict.fromkeys(passes.layers, torch.zeros(len(targets)))

    def loss(finals: Tensor) -> Tensor:
        slices = zip(map(head.logits, gather(finals).split(step)), ids.split(step), strict=True)
        by_slice = [
            functional.cross_entropy(x, y.to(x.device), reduction="none") for x, y in slices
        ]
        return torch.cat(by_slice)

    def compare(layer: str, states: Tensor) -> None:
        ours, theirs = gather(passes.states[layer]).float(), gather(states).float()
        changes[layer] = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-30)

    losses: dict[frozenset[Difference], Tensor] = {frozenset(): loss(passes.states["final"])}
    everything = frozenset(passes.parent.differences)
    for differences in (everything, *swaps):
        if differences not in losses:  # a swap of weights that training left alone needs no pass
            with passes.parent.swapped(differences):
                tap = compare if differences == everything else _ignore
                losses[differences] = loss(passes.run_from(_first_block(differences), tap))
    return losses, list(changes.values())
