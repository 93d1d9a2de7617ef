"""`wtv lens`: the forced answer's log-probability and rank at each layer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from wtv.analysis.result import Outputs, Result
from wtv.analysis.wording import counted
from wtv.answers.layouts import read_responses
from wtv.engine.model.head import NoHead, find_head
from wtv.engine.model.loading import Model
from wtv.engine.model.source import ModelLike
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError
from wtv.figures.colours import BLUE, GREY
from wtv.figures.depths import depth_of, depth_ticks
from wtv.figures.style import Figure, new_figure, styled
from wtv.intervals import share
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.io.identity import digest
from wtv.jobs.forcing import reporting
from wtv.jobs.forcing.cues import CheckedCue, CueLike, Given, cue_for, given_cue
from wtv.jobs.forcing.reporting import percent
from wtv.jobs.forcing.responses import Asked
from wtv.jobs.forcing.scores import AnswerScore, Forced, score_answers, settled_from, steering_of
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.handle.opening import open_handle
from wtv.jobs.intervention import Ablation, Intervention, load_ablation
from wtv.jobs.references import originals_of, require_references
from wtv.jobs.resumable import ResumableMap
from wtv.jobs.workers import on_every_worker, run_job
from wtv.keywords import public
from wtv.labels.families import families
from wtv.layers import LayerSpec, select_layers
from wtv.options import Device, Dtype, ModelOptions, PromptForm
from wtv.problems.selection import Where
from wtv.problems.table import Problems


@dataclass(frozen=True, repr=False, eq=False)
class Lens(Result):
    """`table` has a row for each problem and layer.

    `problems` has one row a problem. It is what --out saves, and it serves as labels.
    """

    problems: pd.DataFrame
    cue: CheckedCue | None = None

    @classmethod
    def of(cls, table: pd.DataFrame, problems: pd.DataFrame, cue: CheckedCue | None) -> "Lens":
        return cls(table, lens_findings(problems, cue=cue), problems, cue)

    def summary(self) -> pd.DataFrame:
        by_layer = self.table.groupby("layer", sort=False)
        summary = {
            "median_logp": by_layer["logp"].median(),
            "median_rank": by_layer["rank"].median(),
            "ranked_first": by_layer["rank"].agg(lambda ranks: (ranks == 1).mean()),
        }
        return pd.DataFrame(summary).reset_index()

    def figure(self) -> Figure:
        return lens_figure(self.table, self.problems, self.cue)


def lens_findings(
    problems: pd.DataFrame, left_out: int = 0, cue: CheckedCue | None = None
) -> list[str]:
    """Variants are counted apart from their originals."""
    is_variant = problems.reindex(columns=["original_id"])["original_id"].notna()
    main = problems if is_variant.all() else problems[~is_variant]
    findings = [
        "Forced to answer at once, the model ranks the reference first for "
        f"{_known(main, 'problem')}."
    ]
    if len(main) < len(problems):
        findings.append(
            f"It ranks their own reference first for {_known(problems[is_variant], 'variant')}."
        )
    settled = main.dropna(subset="settled_depth").sort_values("settled_depth")
    if len(settled):
        early, middle, late = (settled.iloc[len(settled) * n // 4] for n in (1, 2, 3))
        findings.append(
            f"An answer that ranks first typically does so from layer {middle['settled_layer']} "
            f"on, after {middle['settled_depth']:.0%} of the blocks. For the middle half of these "
            f"answers, that point lies between {early['settled_depth']:.0%} and "
            f"{late['settled_depth']:.0%} of the blocks."
        )
    if left_out:
        findings.append(
            "Left out, for lack of a reference answer or of room for it in the model's context: "
            f"{counted(left_out, 'problem')}."
        )
    findings.append(
        "The head was trained on the last layer only, so an earlier layer may hold an answer "
        "that the lens cannot read. An easy problem is answered at once without any recall."
    )
    return reporting.with_cue(findings, cue)


def _known(problems: pd.DataFrame, noun: str) -> str:
    known = problems["answer_rank"] == 1
    interval = share(known, problems["family"])
    return f"{known.sum():,} of {counted(len(known), noun)} ({percent(interval)})"


@public
def lens(
    input: Source | Problems,
    *,
    model: ModelLike | ModelHandle,
    layers: LayerSpec = "all",
    cue: CueLike = None,
    ablate: PathLike | None = None,
    concept: str | None = None,
    random_direction: int | None = None,
    prompt: PromptForm = "auto",
    system: str | None = None,
    template: PathLike | None = None,
    template_args: Mapping[str, Any] | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    where: Where = (),
    limit: int | None = None,
    shuffle: int | None = None,
    revision: str | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    gpus: int | None = None,
    tensor_parallel: int = 1,
    plot: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Lens:
    """Read the forced answer out of every layer.

    Each layer's states go through the model's final norm and head. The summary has the medians of
    each layer, and the full table a row for each problem and layer. If `input` holds answers, their
    prompts are used, and the cue is checked on them.

    Args:
        out (FILE): Save each problem's settling depth, which serves as labels. With it, a stopped
            run resumes.
    """
    job = _LensJob(
        outputs=Outputs(plot, out, overwrite),
        cue=given_cue(cue),
        ablation=load_ablation(ablate, concept, random_direction),
        style=PromptStyle.from_options(prompt, system, template, template_args),
        problems=require_references(
            read_responses(input, column=column, where=where, limit=limit, shuffle=shuffle),
            "The lens",
        ),
        model=open_handle(model, ModelOptions(revision, device, dtype, trust_remote_code, plain)),
        layers=layers,
    )
    return run_job(job.run, [job.model], gpus, tensor_parallel)


@dataclass(frozen=True)
class _LensJob:
    outputs: Outputs
    cue: Given
    ablation: Ablation | None
    style: PromptStyle
    problems: Problems
    model: ModelHandle
    layers: LayerSpec

    def run(self) -> Lens:
        model, outputs = self.model, self.outputs
        if self.ablation:
            self.ablation.directions.check_model(model.name, model.identity.weights)
        asked = Asked.of(self.problems, model.tokenizer, self.style)
        problems = asked.sequences.problems
        with ResumableMap.until_written([outputs.out, outputs.plot], outputs.overwrite) as stored:
            layers, cue = on_every_worker(partial(self._layers_and_cue, asked))
            scores = self._scores(stored, asked.forced(cue.cue), layers.read)
            if not scores:
                raise WtvError("The model's context has no room for the cue behind any problem.")
            by_problem = reporting.with_origin(
                _by_problem(problems, scores, layers, cue), model, cue
            )
            findings = lens_findings(by_problem, len(problems) - len(scores), cue)
            if self.ablation and cue.fits is not False:
                findings[0] = f"{self.ablation.in_words} {findings[0]}"
            findings += reporting.other_models(self.problems, model)
            found = Lens(_by_layer(problems, scores, layers), findings, by_problem, cue)
            outputs.save(by_problem, found.figure)
        return found

    def _layers_and_cue(self, asked: Asked) -> tuple["_Layers", CheckedCue]:
        layers = _Layers.of(self.model.require_local("The lens").load(), self.layers)
        return layers, cue_for(self.model, self.problems, asked.sequences, self.style, self.cue)

    def _scores(
        self, stored: ResumableMap, forced: dict[int, Forced], layers: list[str]
    ) -> dict[int, AnswerScore]:
        """The scores by row, in rising order."""
        steering = steering_of(self.problems, self.model)
        changes = [change and change.identity for change in (steering, self.ablation)]
        identity = self.model.identity.with_settings(layers=layers, steering=changes)
        keys = {
            row: digest([answer.start.tolist(), answer.lead, answer.spellings, answer.after])
            for row, answer in forced.items()
        }
        by_key = {key: forced[row] for row, key in keys.items()}
        work = partial(_score, self.model, steering, self.ablation, layers, by_key)
        scores = {
            key: AnswerScore(np.array(log_p), np.array(rank), spelling)
            for key, (log_p, rank, spelling) in stored.map(
                work, by_key, identity, "problems"
            ).items()
        }
        return {row: scores[key] for row, key in keys.items() if key in scores}


def _score(
    model: ModelHandle,
    steering: Intervention | None,
    ablation: Ablation | None,
    layers: list[str],
    forced: dict[str, Forced],
    keys: list[str],
) -> Iterator[tuple[str, tuple]]:
    with model.under(steering), model.under(ablation):
        for at, score in score_answers(model, [forced[key] for key in keys], layers):
            yield keys[at], (score.log_p, score.rank, score.spelling)


@dataclass(frozen=True)
class _Layers:
    """All layers are read, whichever are shown, so that where an answer settles is the same."""

    read: list[str]
    shown: list[str]
    blocks: int

    @classmethod
    def of(cls, model: Model, spec: LayerSpec) -> "_Layers":
        available = model.anatomy.layers
        blocks = len(available) - 2
        shown = list(dict.fromkeys([*select_layers(spec, available, blocks), "final"]))
        layers = cls(available, shown, blocks)
        return replace(layers, read=shown) if shown == ["final"] and _has_no_lens(model) else layers


def _has_no_lens(model: Model) -> bool:
    with suppress(NoHead):
        return find_head(model).last_steps is None
    return True


def _by_layer(problems: Problems, scores: dict[int, AnswerScore], layers: _Layers) -> pd.DataFrame:
    shown = [layers.read.index(layer) for layer in layers.shown]
    ids = pd.Series(problems.ids, dtype=object)[list(scores)]
    return pd.DataFrame(
        {
            "id": ids.repeat(len(shown)).to_numpy(),
            "layer": layers.shown * len(scores),
            "depth": [depth_of(layer, layers.blocks) for layer in layers.shown] * len(scores),
            "logp": np.concatenate([score.log_p[shown] for score in scores.values()]),
            "rank": np.concatenate([score.rank[shown] for score in scores.values()]),
        }
    )


def _by_problem(
    problems: Problems, scores: dict[int, AnswerScore], layers: _Layers, cue: CheckedCue
) -> pd.DataFrame:
    can_tell = len(layers.read) > 1 and cue.fits is not False
    points = [settled_from(score.rank) if can_tell else None for score in scores.values()]
    settled = [None if at is None else layers.read[at] for at in points]
    rows, ids, texts = list(scores), problems.ids, problems.texts
    table = pd.DataFrame(
        {
            "id": pd.Series([ids[row] for row in rows], dtype=object),
            "settled_layer": pd.Series(settled, dtype=object),
            "settled_depth": [
                depth_of(layer, layers.blocks) if layer else np.nan for layer in settled
            ],
            "answer_logp": [score.log_p[-1] for score in scores.values()],
            "answer_rank": [score.rank[-1] for score in scores.values()],
            "spelling": [score.spelling for score in scores.values()],
            "problem": [texts[row] for row in rows],
            "family": families(problems)[rows],
        }
    )
    if any(originals := originals_of(problems)):
        named = [original and original.id for original in originals]
        table["original_id"] = pd.Series([named[row] for row in rows], dtype=object)
    return table


@styled
def lens_figure(table: pd.DataFrame, problems: pd.DataFrame, cue: CheckedCue | None) -> Figure:
    """`table` has the layers of each of `problems` in turn."""
    layers = table.drop_duplicates("layer")
    x = layers["depth"].to_numpy(float)
    known = (problems["answer_rank"] == 1).to_numpy()
    groups = (("ranked first in the end", known, BLUE), ("not ranked first", ~known, GREY))
    figure, panels = new_figure(1, 2, size=(3.5, 2.8))
    for axes, column in zip(panels, ("logp", "rank"), strict=True):
        values = table[column].to_numpy(float).reshape(len(problems), len(layers))
        for name, chosen, colour in groups:
            if chosen.any():
                low, median, high = np.quantile(values[chosen], [0.25, 0.5, 0.75], axis=0)
                axes.plot(x, median, "o-", color=colour, label=f"{name} ({chosen.sum():,})")
                axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
        depth_ticks(axes, layers, most=8)
        axes.grid(axis="y", alpha=0.25)
    panels[0].set(ylabel="log-probability of the answer")
    panels[1].set(ylabel="rank of the answer", yscale="log")
    panels[1].invert_yaxis()
    title = "Median and middle half of the problems whose answer is"
    handles, names = panels[0].get_legend_handles_labels()
    figure.legend(handles, names, title=title, loc="outside lower center", ncols=2)
    reporting.mark_misfit(figure, cue)
    return figure
