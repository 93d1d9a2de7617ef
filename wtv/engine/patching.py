"""Run a sequence with the states of another put in, at one layer and some of its tokens."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from wtv.engine.forward.batch import Batch, upload
from wtv.engine.forward.scheduler import Scheduler, schedule
from wtv.engine.model.head import find_head
from wtv.engine.model.loading import Model
from wtv.engine.score import not_finite
from wtv.engine.tuning import swap
from wtv.errors import WtvError
from wtv.problems.tokens import Tokens

PROBE_LENGTH = 6
# Of the distance between two texts' final states, the share that rounding may leave.
PROBE_TOLERANCE = 0.1
UNPATCHED = -1  # in place of a donor
# Patches at neighbouring layers share batches. More groups would skip more blocks, in more passes.
LAYER_GROUPS = 6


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
        first_rows = np.cumsum([0, *(len(experiment.sequences) for experiment in everything)])
        skips = _may_skip_blocks(model, scheduler, everything[0])
        for experiment, first_row in zip(experiments, first_rows[1:].tolist(), strict=False):
            states = _ExperimentJobs(model, experiment, first_row, skips).last_states(scheduler)
            logits = head.logits(states)[:, list(experiment.rivals)].double().cpu().numpy()
            if not np.isfinite(logits).all():
                raise not_finite()
            margins = logits[:, 0] - logits[:, 1]
            first_patched = 1 + len(experiment.donors)
            yield Margins(margins[0], margins[1:first_patched], margins[first_patched:])


class _ExperimentJobs:
    """The two jobs of one experiment, whose sequences are the rows from `first_row` on.

    Up to its patch, a row is the unpatched run. With `skips`, it takes that run's states there.
    """

    def __init__(self, model: Model, experiment: Experiment, first_row: int, skips: bool) -> None:
        self.plain_rows = first_row + np.arange(1 + len(experiment.donors))
        self.patches = dict(enumerate(experiment.patches, first_row + len(self.plain_rows)))
        self.finals: dict[int, Tensor] = {}  # by row, (width,)
        self._donated: dict[tuple[int, str], Tensor] = {}  # by donor and layer, (tokens, width)
        self._anatomy, self._length, self._skips = model.anatomy, len(experiment.ids), skips

    def last_states(self, scheduler: Scheduler) -> Tensor:
        """The final state of each sequence's last token."""
        private_from = scheduler.tokens.lengths.copy()
        for row, patch in self.patches.items():
            private_from[row] = patch.targets.min(initial=self._length - 1)
        # The donors' states must be there before any patched row needs them.
        list(scheduler.map(self.record, self.plain_rows))
        rows = np.array(list(self.patches))
        depths = np.array([self._depth(row) for row in self.patches])
        groups = np.array_split(np.unique(depths), LAYER_GROUPS if self._skips else 1)
        for group in filter(len, groups):
            list(scheduler.map(self.patch, rows[np.isin(depths, group)], private_from=private_from))
        return torch.stack([self.finals[row] for row in sorted(self.finals)])

    def _depth(self, row: int) -> int:
        """The number of blocks before a row's patch, and one more for `final`."""
        return self._anatomy.layers.index(self.patches[row].layer)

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

        skipped = min(map(self._depth, rows.tolist())) if self._skips else 0

        def tap(layer: str, states: Tensor) -> None:
            if skipped and layer == self._anatomy.layers[skipped]:
                places, firsts = np.unique(batch.rows, return_index=True)
                positions = upload(firsts % self._length, states.device)
                unpatched = self._donated[UNPATCHED, layer].index_select(0, positions)
                states.index_copy_(0, upload(places, states.device), unpatched)
            for patch, token_indices in by_layer.get(layer, ()):
                donated = self._donated[patch.donor, layer]
                given = donated.index_select(0, upload(patch.sources, states.device))
                states.index_copy_(0, upload(token_indices, states.device), given)
            if layer == "final":
                self._keep_finals(rows, batch, states)

        with swap.forwards(self._anatomy.blocks[:skipped], lambda _: _unchanged):
            batch.run(tap)

    def _keep_finals(self, rows: np.ndarray, batch: Batch, states: Tensor) -> None:
        last = batch.gather(states, batch.tokens.offsets[1:] - 1)
        self.finals.update(zip(rows.tolist(), last, strict=True))


def _unchanged(hidden_states: Tensor, *_: object, **__: object) -> Tensor:
    return hidden_states


def _may_skip_blocks(model: Model, scheduler: Scheduler, probe: Experiment) -> bool:
    """Whether rows can begin at their patch. It raises if the model cannot be patched at all."""
    if scheduler.path.name == "packed":
        with suppress(Exception):  # its blocks may hand on more than their states
            finals = _ExperimentJobs(model, probe, 0, skips=True).last_states(scheduler)
            _require_restored(model, finals)
            if finals.isfinite().all():
                return True
    _require_restored(model, _ExperimentJobs(model, probe, 0, skips=False).last_states(scheduler))
    return False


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
