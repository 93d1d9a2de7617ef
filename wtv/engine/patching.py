"""Run a sequence with the states of another put in, at one layer and some of its tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from wtv.engine.forward.batch import Batch, upload
from wtv.engine.forward.scheduler import Scheduler, schedule
from wtv.engine.model.head import find_head
from wtv.engine.model.loading import Model
from wtv.engine.score import not_finite
from wtv.errors import WtvError
from wtv.problems.tokens import Tokens

PROBE_LENGTH = 6
# Of the distance between two texts' final states, the share that rounding may leave.
PROBE_TOLERANCE = 0.1


@dataclass(frozen=True)
class Patch:
    """At `layer`, the token `targets[i]` gets the state of a donor's token `sources[i]`."""

    layer: str
    donor: int
    sources: np.ndarray
    targets: np.ndarray


@dataclass(frozen=True)
class Experiment:
    """A sequence that runs once for each patch. Its margin is what two rival tokens' logits
    differ by after its last token: the first one's less the second one's."""

    ids: np.ndarray
    donors: Sequence[np.ndarray]
    patches: Sequence[Patch]
    rivals: tuple[int, int]

    @property
    def sequences(self) -> list[np.ndarray]:
        return [self.ids, *self.donors, *[self.ids] * len(self.patches)]


@dataclass(frozen=True)
class Margins:
    unpatched: float
    donors: np.ndarray  # (donors,), each of them run by itself
    patched: np.ndarray  # (patches,)


def run_experiments(model: Model, experiments: Sequence[Experiment]) -> Iterator[Margins]:
    """Yield each experiment's margins, in order. `model` needs its head."""
    head = find_head(model)
    layers = {patch.layer for experiment in experiments for patch in experiment.patches}
    in_order = [layer for layer in model.anatomy.layers if layer in layers]
    everything = [_probe(experiments[0].ids, in_order), *experiments]
    tokens = Tokens.join([ids for experiment in everything for ids in experiment.sequences])
    model.check_ids(tokens.ids)
    with schedule(model, tokens, list(dict.fromkeys([*in_order, "final"]))) as scheduler:
        finals = _last_states(scheduler, everything)
        _require_restored(model, next(finals))
        for experiment, states in zip(experiments, finals, strict=True):
            logits = head.logits(states)[:, list(experiment.rivals)].double().cpu().numpy()
            if not np.isfinite(logits).all():
                raise not_finite()
            margins = logits[:, 0] - logits[:, 1]
            first_patched = 1 + len(experiment.donors)
            yield Margins(margins[0], margins[1:first_patched], margins[first_patched:])


def _last_states(scheduler: Scheduler, experiments: Sequence[Experiment]) -> Iterator[Tensor]:
    """For each experiment, the final state of each of its sequences' last token."""
    private_from = scheduler.tokens.lengths.copy()
    first_row = 0
    for experiment in experiments:
        run = _Run(experiment, first_row)
        for row, patch in run.patches.items():
            private_from[row] = patch.targets.min(initial=len(experiment.ids) - 1)
        # The donors' states must be there before any patched row needs them.
        for _ in scheduler.map(run.record, run.plain_rows):
            pass
        for _ in scheduler.map(run.patch, np.array(list(run.patches)), private_from=private_from):
            pass
        yield torch.stack([run.finals[row] for row in sorted(run.finals)])
        first_row += len(run.finals)


class _Run:
    """The two jobs of one experiment, whose sequences are the rows from `first_row` on."""

    def __init__(self, experiment: Experiment, first_row: int) -> None:
        self.plain_rows = first_row + np.arange(1 + len(experiment.donors))
        self.patches = dict(enumerate(experiment.patches, first_row + len(self.plain_rows)))
        self.finals: dict[int, Tensor] = {}  # by row, (width,)
        self._donated: dict[tuple[int, str], Tensor] = {}  # by donor and layer, (tokens, width)

    def record(self, rows: np.ndarray, batch: Batch) -> None:
        donors = (rows - self.plain_rows[1]).tolist()

        def tap(layer: str, states: Tensor) -> None:
            by_row = batch.gather(states).split(batch.tokens.lengths.tolist())
            for donor, own in zip(donors, by_row, strict=True):
                self._donated[donor, layer] = own
            if layer == "final":
                self._keep_finals(rows, batch, states)

        batch.run(tap)

    def patch(self, rows: np.ndarray, batch: Batch) -> None:
        by_layer: dict[str, list[tuple[Patch, np.ndarray]]] = {}
        for row, start in zip(rows.tolist(), batch.tokens.offsets, strict=False):
            patch = self.patches[row]
            by_layer.setdefault(patch.layer, []).append((patch, batch.rows[start + patch.targets]))

        def tap(layer: str, states: Tensor) -> None:
            for patch, token_indices in by_layer.get(layer, ()):
                donated = self._donated[patch.donor, layer]
                given = donated.index_select(0, upload(patch.sources, states.device))
                states.index_copy_(0, upload(token_indices, states.device), given)
            if layer == "final":
                self._keep_finals(rows, batch, states)

        batch.run(tap)

    def _keep_finals(self, rows: np.ndarray, batch: Batch, states: Tensor) -> None:
        last = batch.gather(states, batch.tokens.offsets[1:] - 1)
        self.finals.update(zip(rows.tolist(), last, strict=True))


def _probe(ids: np.ndarray, layers: Sequence[str]) -> Experiment:
    """Put in all of another text's states, which must turn the run into that text's."""
    own = np.resize(ids[np.sort(np.unique(ids, return_index=True)[1])], PROBE_LENGTH)
    every = np.arange(PROBE_LENGTH)
    patches = [Patch(layer, 0, every, every) for layer in layers]
    return Experiment(own, [np.roll(own, 1)], patches, (0, 0))


def _require_restored(model: Model, finals: Tensor) -> None:
    own, donor, patched = finals[0].float(), finals[1].float(), finals[2:].float()
    if (patched - donor).norm(dim=1).max() > PROBE_TOLERANCE * (own - donor).norm():
        raise WtvError(
            f"{model.name} cannot be patched: its later blocks read more than one state a token, "
            "so another text's states do not stand for that text."
        )
