"""`wtv patch`: run each variant with its original's states put in, by layer and place."""

import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from wtv.analysis.patch import WHERE, Patching, mean_restored, patch_findings
from wtv.analysis.result import Outputs
from wtv.engine.model.loading import Model
from wtv.engine.model.source import ModelLike, open_model
from wtv.engine.patching import Experiment, Margins, Patch, run_experiments
from wtv.engine.text.cue import Cue, Question, forced_tokens
from wtv.engine.text.encoding import check_context
from wtv.engine.text.prompts import PromptStyle, shared_length
from wtv.engine.text.reasoning import markers_of
from wtv.errors import WtvError, listing
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.jobs.lens import prompts_alone
from wtv.jobs.references import Origin, origins, stated_answers
from wtv.layers import LayerSpec, select_layers, split_spec
from wtv.options import ModelOptions
from wtv.problems.alignment import NO_PARTNER, Alignment, align
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.problems.tokens import PROBLEM, Tokens
from wtv.progress import progress

log = logging.getLogger(__name__)

VARIANTS_A_PART = 256  # each is spelled out once for every patch
CONTROL_DRAWS = 100
ORIGINAL_DONOR, CONTROL_DONOR = range(2)


def patch(
    variants: Source | Problems,
    *,
    model: ModelLike,
    layers: LayerSpec = "all",
    where: str | Sequence[str] = "changed,rest,last",
    cue: str | None = None,
    prompt: str = "auto",
    system: str | None = None,
    template: PathLike | None = None,
    template_args: Mapping[str, Any] | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    limit: int | None = None,
    shuffle: int | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    seed: int = 0,
    plot: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Patching:
    """Measure how far the original's states bring its answer back into a variant's run.

    Only variants with another answer count, and `limit` counts those. The keywords are the
    options of `wtv patch`.
    """
    outputs = Outputs(plot, out, overwrite)
    places = list(dict.fromkeys(split_spec(where)))
    if not places or not set(places) <= set(WHERE):
        raise WtvError(f"--where takes one or more of {listing(WHERE)}, not {where!r}.")
    forcing = Cue.from_option(cue)
    style = PromptStyle.from_options(prompt, system, template, template_args)
    twins = _twins(read_problems(variants, column=column), limit, shuffle, seed)
    source = open_model(model, ModelOptions(revision, device, dtype, trust_remote_code))
    pairs = list(_pairs(twins, source.tokenizer, style, forcing))
    if not pairs:
        raise WtvError("Every answer begins with the other one. End --cue with a full stop.")
    table = _restored(source.load(), pairs, layers, places)
    means = mean_restored(table, seed)
    found = Patching(table, patch_findings(table, means), means)
    outputs.save(table, found.figure)
    return found


@dataclass(frozen=True)
class _Twins:
    """Variants with another answer, and for each its original and an unrelated problem."""

    problems: Problems
    origins: list[Origin]
    controls: list[str | None]


def _twins(problems: Problems, limit: int | None, shuffle: int | None, seed: int) -> _Twins:
    all_origins, texts = origins(problems), problems.texts
    origin_of: dict[str, Origin] = {}
    rows = []
    for row, origin in enumerate(all_origins):
        if origin and origin.has_other_answer and texts[row] not in origin_of:
            origin_of[texts[row]] = origin
            rows.append(row)
    if not rows:
        raise WtvError(
            "No row is a variant with another answer than its original's, so there is nothing to "
            "restore. Make such variants with `wtv perturb --kinds numbers`, or give published "
            "pairs with the columns original_question and original_answer."
        )
    twins = read_problems(problems.take(rows), limit=limit, shuffle=shuffle)
    own_origins = [origin_of[text] for text in twins.texts]
    answer_of: dict[str, str | None] = {}  # by the text of each original
    for origin, text, answer in zip(all_origins, texts, stated_answers(problems), strict=True):
        answer_of[origin.text if origin else text] = origin.answer if origin else answer
    candidates = list(answer_of.items())
    pairs = zip(own_origins, stated_answers(twins), strict=True)
    controls = [_unrelated(origin, answer, candidates, seed) for origin, answer in pairs]
    return _Twins(twins, own_origins, controls)


def _unrelated(
    origin: Origin, answer: str | None, candidates: list[tuple[str, str | None]], seed: int
) -> str | None:
    """A problem with a third answer. It is drawn by the text, so --limit does not change it."""
    draw = random.Random(f"{seed} {origin.text}")
    for text, own in draw.sample(candidates, min(len(candidates), CONTROL_DRAWS)):
        if text != origin.text and own not in (origin.answer, answer):
            return text
    return None


@dataclass(frozen=True)
class _Text:
    """A prompt and the cue, up to the first token in which the two answers differ."""

    ids: np.ndarray
    problem: range  # the positions of the problem's own tokens

    @classmethod
    def of(cls, prompts: Tokens, row: int, tail: np.ndarray) -> "_Text":
        roles = prompts.role[prompts.offsets[row] : prompts.offsets[row + 1]]
        own = np.flatnonzero(roles == PROBLEM)
        return cls(np.concatenate([prompts[row], tail]), range(own[0], own[-1] + 1))

    @property
    def landmarks(self) -> list[int]:
        return [0, self.problem[0], self.problem[-1], len(self.ids) - 1]


@dataclass(frozen=True)
class _Pair:
    id: Any
    origin: Origin
    variant: _Text
    original: _Text
    control: _Text | None
    rivals: tuple[int, int]  # the next token of the original's answer, and of the variant's
    alignment: Alignment

    def targets(self, where: str) -> np.ndarray:
        """The variant's tokens at a place. Those before the first change are the original's."""
        positions, changed = np.arange(len(self.variant.ids)), self.alignment.is_changed
        chosen = {
            "changed": changed,
            "rest": ~changed & (positions < self.variant.problem.stop),
            "last": positions == positions[-1],
            "all": np.ones_like(changed),
        }[where]
        differs = positions >= self.alignment.first_change
        return positions[chosen & differs & (self.alignment.partners != NO_PARTNER)]

    def experiment(self, layers: Sequence[str], places: Sequence[str]) -> Experiment:
        """Its patches run over the places, then the donors, then the layers."""
        donors = [text.ids for text in (self.original, self.control) if text]
        patches = []
        for targets in map(self.targets, places):
            sources = self.alignment.partners[targets]
            patches += [Patch(layer, ORIGINAL_DONOR, sources, targets) for layer in layers]
            if self.control:
                # An unrelated problem has no partners, so its tokens are taken from as far along.
                along = np.interp(targets, self.variant.landmarks, self.control.landmarks)
                sources = along.round().astype(np.int64)
                patches += [Patch(layer, CONTROL_DONOR, sources, targets) for layer in layers]
        return Experiment(self.variant.ids, donors, patches, self.rivals)


def _pairs(twins: _Twins, tokenizer: Any, style: PromptStyle, cue: Cue) -> Iterator[_Pair]:
    problems = twins.problems

    def prompts_of(texts: list[str]) -> Tokens:
        """Other problems, each in the prompt that its variant has."""
        table = pd.DataFrame({"problem": texts, "system": problems.cells("system")}, dtype=object)
        others = Problems(table, {"problem": "problem", "system": "system"})
        return prompts_alone(others, tokenizer, style).tokens

    variants = prompts_alone(problems, tokenizer, style)
    originals = prompts_of([origin.text for origin in twins.origins])
    controls = prompts_of([text or "none" for text in twins.controls])
    markers = markers_of(tokenizer)
    rows = zip(problems.ids, twins.origins, stated_answers(problems), strict=True)
    for row, (name, origin, answer) in enumerate(rows):
        start, lead = variants.tokens[row], cue.lead(variants.prompts[row], "", markers)
        questions = [Question(start, lead, str(text)) for text in (origin.answer, answer)]
        stated, _ = forced_tokens(tokenizer, cue, questions)
        fork = shared_length(stated[0].tolist(), stated[1].tolist())
        if fork == stated.lengths.min():
            log.warning(f"{name} is left out: one answer's tokens begin with all the other's.")
            continue
        tail = stated[0][len(start) : fork]
        variant, original = _Text.of(variants.tokens, row, tail), _Text.of(originals, row, tail)
        control = _Text.of(controls, row, tail) if twins.controls[row] else None
        rivals = (int(stated[0][fork]), int(stated[1][fork]))
        alignment = align(variant.ids, original.ids)
        yield _Pair(name, origin, variant, original, control, rivals, alignment)


def _restored(
    model: Model, pairs: list[_Pair], spec: LayerSpec, places: Sequence[str]
) -> pd.DataFrame:
    available = model.anatomy.layers
    layers = select_layers(spec, available, len(available) - 2)
    longest = [
        max((text.ids for text in (pair.variant, pair.original, pair.control) if text), key=len)
        for pair in pairs
    ]
    check_context(Tokens.join(longest), model.context, "Leave those problems out.")
    tables = []
    with progress(len(pairs), "variants") as advance:
        for start in range(0, len(pairs), VARIANTS_A_PART):
            part = pairs[start : start + VARIANTS_A_PART]
            experiments = [pair.experiment(layers, places) for pair in part]
            for pair, margins in zip(part, run_experiments(model, experiments), strict=True):
                tables.append(_records(pair, margins, layers, places))
                advance(1)
    return pd.concat(tables, ignore_index=True)


def _records(
    pair: _Pair, margins: Margins, layers: Sequence[str], places: Sequence[str]
) -> pd.DataFrame:
    gap = margins.donors[ORIGINAL_DONOR] - margins.unpatched
    shares = (margins.patched - margins.unpatched) / (gap or np.nan)
    shares = shares.reshape(len(places), len(margins.donors), len(layers))
    return pd.DataFrame(
        {
            "id": pair.id,
            "layer": list(layers) * len(places),
            "where": np.repeat(places, len(layers)),
            "restored": shares[:, ORIGINAL_DONOR].ravel(),
            "control": shares[:, CONTROL_DONOR].ravel() if pair.control else np.nan,
            "gap": gap,
            "aligned": pair.alignment.is_exact,
            "original_id": pair.origin.id,
        }
    )
