"""`wtv patch`: run each variant with its original's states put in, by layer and site."""

import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from wtv.analysis.result import Outputs, Result
from wtv.engine.model.loading import Model
from wtv.engine.model.source import ModelLike, open_model
from wtv.engine.patching import Experiment, Margins, Patch, run_experiments
from wtv.engine.text.cue import Cue, Question, forced_tokens
from wtv.engine.text.encoding import check_context
from wtv.engine.text.prompts import PromptStyle, shared_length
from wtv.engine.text.reasoning import markers_of
from wtv.errors import WtvError, listing
from wtv.figures.colours import BLUE, GREY
from wtv.figures.style import layer_ticks, new_figure, styled
from wtv.geometry.scores import bootstrap_weights
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.io.guard import guarded
from wtv.jobs.lens import prompts_alone
from wtv.jobs.references import Origin, origins, stated_answers
from wtv.layers import LayerSpec, select_layers, split_spec
from wtv.options import ModelOptions
from wtv.problems.alignment import NO_PARTNER, Alignment, align
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.problems.tokens import PROBLEM, Tokens
from wtv.progress import progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure


WHERE = {
    "changed": "the changed tokens",
    "rest": "the rest of the problem",
    "last": "the last token",
    "all": "all tokens",
}
CLEAR_GAP = 1.0  # nats
RESAMPLES = 1000
FEWEST_FOR_INTERVAL = 5  # originals

log = logging.getLogger(__name__)

VARIANTS_A_PART = 256  # each is spelled out once for every patch
CONTROL_DRAWS = 100
ORIGINAL_DONOR, CONTROL_DONOR = range(2)

LINES = (("restored", "the original's states", BLUE), ("control", "an unrelated problem's", GREY))


@dataclass(frozen=True, repr=False, eq=False)
class Patching(Result):
    """`table` has a row for each variant, layer and site.

    `means` has one for each layer and site, with 95% intervals.
    """

    means: pd.DataFrame

    def summary(self) -> pd.DataFrame:
        columns = {}
        for where, rows in self.means.set_index("layer").groupby("where", sort=False):
            columns[f"{where}"] = rows["restored"]
            columns[f"{where}_control"] = rows["control"]
        return pd.DataFrame(columns).round(3).reset_index()

    def figure(self) -> "Figure":
        return patch_figure(self.means, WHERE)


def _averaged(table: pd.DataFrame) -> pd.DataFrame:
    """The rows behind the means: those of the variants that align exactly, if any does."""
    return table[table["aligned"]] if table["aligned"].any() else table


def mean_restored(table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Each variant counts by the size of its gap, since a small gap makes its shares noise."""
    records = []
    resamples = None
    for (where, layer), rows in _averaged(table).groupby(["where", "layer"], sort=False):
        originals = rows["original_id"].astype(str).factorize()[0]
        if resamples is None and originals.max() + 1 >= FEWEST_FOR_INTERVAL:
            resamples = bootstrap_weights(originals, RESAMPLES, seed)
        record = {"layer": layer, "where": where}
        for name in ("restored", "control"):
            shares = rows[name].to_numpy(float)
            weights = np.where(np.isnan(shares), 0, rows["gap"].abs())
            moved = weights * np.nan_to_num(shares)
            low = high = np.nan
            with np.errstate(invalid="ignore"):
                record[name] = moved.sum() / weights.sum()
                if resamples is not None:
                    means = (resamples @ moved) / (resamples @ weights)
                    low, high = pd.Series(means).quantile([0.025, 0.975])
            record |= {f"{name}_low": low, f"{name}_high": high}
        records.append(record)
    return pd.DataFrame(records)


def patch_findings(table: pd.DataFrame, means: pd.DataFrame) -> list[str]:
    variants = table.drop_duplicates("id")
    averaged = _averaged(variants)
    findings = [
        _place_finding(str(where), rows) for where, rows in means.groupby("where", sort=False)
    ]
    clear = int((averaged["gap"] >= CLEAR_GAP).sum())
    gaps = (
        f"In {clear:,} of {len(averaged):,} variants, the original's answer leads by at least "
        f"{CLEAR_GAP:g} nat more behind the original than behind the variant."
    )
    if clear < len(averaged) / 2:
        doubt = (
            "The model's forced answer hardly follows the change, so little is there to restore."
        )
        findings.insert(0, f"{doubt} {gaps}")
    else:
        findings.append(gaps)
    if inexact := int((~variants["aligned"]).sum()):
        fate = "The means leave them out."
        if inexact == len(variants):
            fate = "So the shares fall short of what exact pairs would give."
        findings.append(
            f"The tokens of {inexact:,} variants do not pair one to one with their originals'. "
            f"{fate}"
        )
    if table["control"].isna().all():
        findings.append("There is no control: it needs a second problem, with a third answer.")
    return findings


def _place_finding(where: str, means: pd.DataFrame) -> str:
    known = means.dropna(subset="restored")
    if known.empty:
        return f"For {WHERE[where]}, there is no gap to restore."
    over_half = known[known["restored"] > 0.5]
    if over_half.empty:
        peak = known.loc[known["restored"].idxmax()]
        extent = f"at most {peak['restored']:.0%} of its answer, at layer {peak['layer']}"
        control = peak["control"]
    else:
        first, last = over_half["layer"].iloc[[0, -1]]
        span = f"at layer {first}" if first == last else f"first at layer {first}, last at {last}"
        extent = f"over half of its answer {span} ({over_half['restored'].mean():.0%} on average)"
        control = over_half["control"].mean()
    finding = f"The original's states at {WHERE[where]} restore {extent}."
    if np.isnan(control):
        return finding
    return f"{finding} An unrelated problem's restore {control:.0%} there."


@guarded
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
    plain: bool = False,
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
    sites = list(dict.fromkeys(split_spec(where)))
    if not sites or not set(sites) <= set(WHERE):
        raise WtvError(f"--where takes one or more of {listing(WHERE)}, not {where!r}.")
    forcing = Cue.from_option(cue)
    style = PromptStyle.from_options(prompt, system, template, template_args)
    twins = _twins(read_problems(variants, column=column), limit, shuffle, seed)
    source = open_model(model, ModelOptions(revision, device, dtype, trust_remote_code, plain))
    pairs = list(_pairs(twins, source.tokenizer, style, forcing))
    if not pairs:
        raise WtvError("Every answer begins with the other one. End --cue with a full stop.")
    table = _restored(source.load(), pairs, layers, sites)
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
        """The variant's tokens at a site. Those before the first change are the original's."""
        positions, changed = np.arange(len(self.variant.ids)), self.alignment.is_changed
        chosen = {
            "changed": changed,
            "rest": ~changed & (positions < self.variant.problem.stop),
            "last": positions == positions[-1],
            "all": np.ones_like(changed),
        }[where]
        differs = positions >= self.alignment.first_change
        return positions[chosen & differs & (self.alignment.partners != NO_PARTNER)]

    def experiment(self, layers: Sequence[str], sites: Sequence[str]) -> Experiment:
        """Its patches run over the sites, then the donors, then the layers."""
        donors = [text.ids for text in (self.original, self.control) if text]
        patches = []
        for targets in map(self.targets, sites):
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
    model: Model, pairs: list[_Pair], spec: LayerSpec, sites: Sequence[str]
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
            experiments = [pair.experiment(layers, sites) for pair in part]
            for pair, margins in zip(part, run_experiments(model, experiments), strict=True):
                tables.append(_records(pair, margins, layers, sites))
                advance(1)
    return pd.concat(tables, ignore_index=True)


def _records(
    pair: _Pair, margins: Margins, layers: Sequence[str], sites: Sequence[str]
) -> pd.DataFrame:
    gap = margins.donors[ORIGINAL_DONOR] - margins.unpatched
    shares = (margins.patched - margins.unpatched) / (gap or np.nan)
    shares = shares.reshape(len(sites), len(margins.donors), len(layers))
    return pd.DataFrame(
        {
            "id": pair.id,
            "layer": list(layers) * len(sites),
            "where": np.repeat(sites, len(layers)),
            "restored": shares[:, ORIGINAL_DONOR].ravel(),
            "control": shares[:, CONTROL_DONOR].ravel() if pair.control else np.nan,
            "gap": gap,
            "aligned": pair.alignment.is_exact,
            "original_id": pair.origin.id,
        }
    )


@styled
def patch_figure(means: pd.DataFrame, titles: Mapping[str, str]) -> "Figure":
    """`means` has a row for each site (`where`) and layer."""
    sites = means.groupby("where", sort=False)
    figure, panels = new_figure(1, sites.ngroups, size=(2.6, 2.8))
    for axes, (where, rows) in zip(panels, sites, strict=True):
        x = np.arange(len(rows))
        for column, name, colour in LINES:
            axes.plot(x, rows[column], "o-", color=colour, label=name)
            low, high = rows[f"{column}_low"], rows[f"{column}_high"]
            axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
        for level in (0, 1):
            axes.axhline(level, color=GREY, linewidth=0.6, linestyle=":")
        layer_ticks(axes.xaxis, rows["layer"].tolist(), most=6)
        axes.set(xlabel="layer", title=titles[str(where)])
    for axes in panels[1:]:
        axes.sharey(panels[0])
    panels[0].autoscale()
    panels[0].set(ylabel="original's answer restored")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
