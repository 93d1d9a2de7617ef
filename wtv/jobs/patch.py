"""`wtv patch`: run each variant with its original's states put in, by layer and site."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from wtv.analysis.result import Outputs, Result
from wtv.analysis.wording import counted
from wtv.answers.layouts import read_responses
from wtv.engine.model.source import ModelLike
from wtv.engine.patching import run_experiments
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError, listing
from wtv.figures.colours import BLUE, GREY
from wtv.figures.depths import depth_of, depth_ticks
from wtv.figures.style import Figure, new_figure, styled
from wtv.intervals import Interval, average
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.jobs.forcing import reporting
from wtv.jobs.forcing.cues import CheckedCue, CueLike, Given, cue_for, given_cue
from wtv.jobs.forcing.pairs import (
    CONTROL_DONOR,
    ORIGINAL_DONOR,
    Pair,
    Twins,
    pairs_of,
    require_context,
    twins_of,
)
from wtv.jobs.forcing.responses import Asked
from wtv.jobs.forcing.scores import steering_of
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.handle.opening import open_handle
from wtv.jobs.intervention import Intervention
from wtv.jobs.resumable import ResumableMap
from wtv.jobs.sequences import answered
from wtv.jobs.workers import run_job
from wtv.keywords import public
from wtv.layers import LayerSpec, select_layers, split_spec
from wtv.options import Device, Dtype, ModelOptions, PromptForm, as_list
from wtv.problems.selection import Where
from wtv.problems.table import Problems

WHERE = {
    "changed": "the changed tokens",
    "rest": "the rest of the problem",
    "last": "the last token",
    "all": "all tokens",
}
USUAL_SITES = "changed,rest,last"
FEWEST_SOLVED = 5  # pairs, for a conclusion
VARIANTS_PER_PART = 256  # each is spelled out once for every patch

LINES = (("restored", "the original's states", BLUE), ("control", "an unrelated problem's", GREY))


@dataclass(frozen=True, repr=False, eq=False)
class Patching(Result):
    """`table` has a row for each variant, layer and site.

    `means` has one for each layer and site, with 95% intervals. Its `excess` is `restored` less
    `control`.
    """

    means: pd.DataFrame
    cue: CheckedCue | None = None

    def summary(self) -> pd.DataFrame:
        columns = {}
        for where, rows in self.means.set_index("layer").groupby("where", sort=False):
            columns[f"{where}"] = rows["restored"]
            columns[f"{where}_control"] = rows["control"]
        return pd.DataFrame(columns).round(3).reset_index()

    def figure(self) -> Figure:
        return patch_figure(self.means, _can_tell(self.table), self.cue)


def _can_tell(table: pd.DataFrame) -> bool:
    return table["id"][table["solved"]].astype(str).nunique() >= FEWEST_SOLVED


def _averaged(table: pd.DataFrame) -> pd.DataFrame:
    """The rows behind the means: the solved pairs, and of those the ones that align exactly.

    A condition that would leave too few is dropped, and the findings say so.
    """
    if not _can_tell(table):
        return table[table["aligned"]] if table["aligned"].any() else table
    solved = table[table["solved"]]
    return solved[solved["aligned"]] if _can_tell(solved[solved["aligned"]]) else solved


def _means(rows: pd.DataFrame) -> dict[str, Interval]:
    """Each variant counts by the size of its gap, since a small gap makes its shares noise."""
    found = {}
    columns = rows.assign(excess=rows["restored"] - rows["control"])
    for name in ("restored", "control", "excess"):
        known = columns.dropna(subset=name)
        shares, weights = known[name], known["gap"].abs() / known["gap"].abs().mean()
        mean = (weights * shares).mean()
        # A weighted mean is a ratio. These values have that mean and, to first order, its spread.
        found[name] = average(mean + weights * (shares - mean), known["family"])
    return found


def mean_restored(table: pd.DataFrame) -> pd.DataFrame:
    records = []
    for (where, layer), rows in _averaged(table).groupby(["where", "layer"], sort=False):
        record = {"layer": layer, "depth": rows["depth"].iloc[0], "where": where}
        for name, mean in _means(rows).items():
            record |= {name: mean.value, f"{name}_low": mean.low, f"{name}_high": mean.high}
        records.append(record)
    return pd.DataFrame(records)


def patch_findings(table: pd.DataFrame, means: pd.DataFrame) -> list[str]:
    variants, averaged = table.drop_duplicates("id"), _averaged(table)
    solved = (
        "Forced to answer at once, the model solves both the original and its twin in "
        f"{variants['solved'].sum():,} of {counted(len(variants), 'pair')}."
    )
    if not _can_tell(table):
        return [
            f"{solved} That is too few to say which states carry its answers, which takes "
            f"{FEWEST_SOLVED}. The table covers unsolved pairs too, where it compares two answers "
            "that the model would not give. Take more pairs, or easier ones."
        ]
    used = averaged.drop_duplicates("id")
    if len(used) < variants["solved"].sum():
        solved += f" The means use the {len(used):,} of these whose tokens pair one to one."
    elif used["aligned"].all():
        solved += " The means use these."
    else:
        solved += (
            f" The means use these. In {(~used['aligned']).sum():,} the tokens do not pair one to "
            "one, so the shares fall short of what exact pairs would give."
        )
    findings = [solved]
    for where, rows in means.groupby("where", sort=False):
        findings.append(_site_finding(str(where), rows, averaged[averaged["where"] == where]))
    if table["control"].isna().all():
        findings.append("There is no control: it needs a second problem, with a third answer.")
    return findings


def _site_finding(where: str, means: pd.DataFrame, rows: pd.DataFrame) -> str:
    """The finding on the layers that restore over half, or else on the one that restores most."""
    layers = means["layer"][means["restored"] > 0.5].tolist()
    if layers:
        span = f"from layer {layers[0]} to layer {layers[-1]}"
        span = f"at layer {layers[0]}" if len(layers) == 1 else span
        extent = f"over half of its answer {span}"
    else:
        layers = [means["layer"][means["restored"].idxmax()]]
        extent = f"less than half of its answer in every layer, and most at layer {layers[0]}"
    found = _means(rows[rows["layer"].isin(layers)])
    finding = (
        f"The original's states at {WHERE[where]} restore {extent}: {found['restored'].value:.0%}"
    )
    excess = found["excess"]
    if not excess.families:
        return f"{finding}."
    finding += f", against {found['control'].value:.0%} for an unrelated problem's."
    if excess.families == 1:
        return f"{finding} The pairs are all of one wording, so there is no interval."
    return (
        f"{finding} The difference is {100 * excess.value:+.0f} points (95% interval "
        f"{100 * excess.low:+.0f} to {100 * excess.high:+.0f})."
    )


@public
def patch(
    variants: Source | Problems,
    *,
    model: ModelLike | ModelHandle,
    layers: LayerSpec = "all",
    where: Where = (),
    cue: CueLike = None,
    prompt: PromptForm = "auto",
    system: str | None = None,
    template: PathLike | None = None,
    template_args: Mapping[str, Any] | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    limit: int | None = None,
    shuffle: int | None = None,
    revision: str | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    gpus: int | None = None,
    seed: int = 0,
    plot: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Patching:
    """Find which states carry the original's answer.

    Each variant that has another answer is run with its original's states put in, to measure how
    far the original's answer returns. `limit` counts those variants.

    Args:
        variants: The output of `wtv perturb`, or published pairs.
        where: The tokens to patch, each in a run of its own: changed, rest, last or all. As
            COLUMN=VALUE, the rows to take. Default: changed,rest,last.
        out (FILE): Save a row for each variant, layer and place. With it, a stopped run resumes.
    """
    outputs = Outputs(plot, out, overwrite)
    sites, rows = _sites_and_rows(where)
    given = given_cue(cue)
    style = PromptStyle.from_options(prompt, system, template, template_args)
    problems = read_responses(variants, column=column, where=rows)
    problems = answered(problems) if "response" in problems.roles else problems
    twins = twins_of(problems, limit, shuffle, seed)
    handle = open_handle(model, ModelOptions(revision, device, dtype, trust_remote_code, plain))
    job = _PatchJob(handle, problems, twins, style, given, layers, sites, outputs)
    return run_job(job.run, [handle], gpus)


def _sites_and_rows(where: Where) -> tuple[list[str], Where]:
    """Here --where names the tokens to patch, as well as the rows to take."""
    if isinstance(where, Mapping):
        return split_spec(USUAL_SITES), where
    named = [text for text in as_list(where) if "=" not in text] or [USUAL_SITES]
    sites = list(dict.fromkeys(split_spec(",".join(named))))
    if not sites or not set(sites) <= set(WHERE):
        raise WtvError(f"--where takes COLUMN=VALUE or any of {listing(WHERE)}, not {where!r}.")
    return sites, [text for text in as_list(where) if "=" in text]


@dataclass(frozen=True)
class _PatchJob:
    model: ModelHandle
    problems: Problems
    twins: Twins
    style: PromptStyle
    cue: Given
    layers: LayerSpec
    sites: list[str]
    outputs: Outputs

    def run(self) -> Patching:
        model, outputs = self.model, self.outputs
        asked = Asked.of(self.twins.problems, model.tokenizer, self.style)
        loaded = model.require_local("Patching").load()
        blocks = len(loaded.anatomy.layers) - 2
        layers = select_layers(self.layers, loaded.anatomy.layers, blocks)
        with ResumableMap.until_written([outputs.out, outputs.plot], outputs.overwrite) as stored:
            cue = cue_for(model, self.problems, asked.sequences, self.style, self.cue)
            steering = steering_of(self.problems, model)
            with model.under(steering):
                pairs = list(pairs_of(self.twins, asked, model, cue.cue))
            if not pairs:
                raise WtvError(
                    "Every answer begins with the other one. End --cue with a full stop."
                )
            require_context(pairs, loaded.context)
            table = self._restored(stored, pairs, layers, steering)
            table.insert(2, "depth", [depth_of(layer, blocks) for layer in table["layer"]])
            table = reporting.with_origin(table, model, cue)
            means = mean_restored(table)
            findings = reporting.with_cue(patch_findings(table, means), cue)
            findings += reporting.other_models(self.problems, model)
            found = Patching(table, findings, means, cue)
            outputs.save(table, found.figure)
        return found

    def _restored(
        self,
        stored: ResumableMap,
        pairs: list[Pair],
        layers: list[str],
        steering: Intervention | None,
    ) -> pd.DataFrame:
        settings = {
            "layers": layers,
            "where": self.sites,
            "steering": steering and steering.identity,
        }
        keys = [pair.key for pair in pairs]
        work = partial(
            _patch, self.model, steering, layers, self.sites, dict(zip(keys, pairs, strict=True))
        )
        found = stored.map(work, keys, self.model.identity.with_settings(**settings), "variants")
        rows = zip(pairs, keys, strict=True)
        tables = [_records(pair, found[key], layers, self.sites) for pair, key in rows]
        return pd.concat(tables, ignore_index=True)


def _patch(
    model: ModelHandle,
    steering: Intervention | None,
    layers: list[str],
    sites: list[str],
    pairs: dict[str, Pair],
    keys: list[str],
) -> Iterator[tuple[str, tuple]]:
    """Yield each pair's gap, and the share of it that each patch restores."""
    loaded = model.require_local("Patching").load()
    with model.under(steering):
        for start in range(0, len(keys), VARIANTS_PER_PART):
            part = keys[start : start + VARIANTS_PER_PART]
            experiments = [pairs[key].experiment(layers, sites) for key in part]
            for key, margins in zip(part, run_experiments(loaded, experiments), strict=True):
                gap = margins.donors[ORIGINAL_DONOR] - margins.unpatched
                yield key, (gap, (margins.patched - margins.unpatched) / (gap or np.nan))


def _records(
    pair: Pair, result: list[Any], layers: Sequence[str], sites: Sequence[str]
) -> pd.DataFrame:
    gap, restored = result
    shares = np.reshape(restored, (len(sites), -1, len(layers)))  # the middle axis is the donor
    return pd.DataFrame(
        {
            "id": pair.id,
            "layer": list(layers) * len(sites),
            "where": np.repeat(sites, len(layers)),
            "restored": shares[:, ORIGINAL_DONOR].ravel(),
            "control": shares[:, CONTROL_DONOR].ravel() if pair.control else np.nan,
            "gap": gap,
            "aligned": pair.alignment.is_exact,
            "solved": pair.is_solved,
            "original_id": pair.original.id,
            "family": pair.family,
        }
    )


@styled
def patch_figure(means: pd.DataFrame, can_tell: bool, cue: CheckedCue | None) -> Figure:
    """`means` has a row for each site (`where`) and layer."""
    sites = means.groupby("where", sort=False)
    figure, panels = new_figure(1, sites.ngroups, size=(2.6, 2.8))
    for axes, (where, rows) in zip(panels, sites, strict=True):
        x = rows["depth"].to_numpy(float)
        for column, name, colour in LINES:
            axes.plot(x, rows[column], "o-", color=colour, label=name)
            low, high = rows[f"{column}_low"], rows[f"{column}_high"]
            axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
        for level in (0, 1):
            axes.axhline(level, color=GREY, linewidth=0.6, linestyle=":")
        depth_ticks(axes, rows)
        axes.set(title=WHERE[str(where)])
    for axes in panels[1:]:
        axes.sharey(panels[0])
    panels[0].autoscale()
    panels[0].set(ylabel="original's answer restored")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    if not can_tell:
        figure.suptitle("The model solves too few of these pairs for a conclusion.")
    reporting.mark_misfit(figure, cue)
    return figure
