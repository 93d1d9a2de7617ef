"""`wtv lens`: the forced answer's log-probability and rank at each layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from wtv.analysis.result import Outputs, Result
from wtv.engine.model.source import ModelLike, ModelSource, open_model
from wtv.engine.text.cue import Cue, Question, forced_tokens
from wtv.engine.text.encoding import check_context
from wtv.engine.text.prompts import PromptStyle
from wtv.engine.text.reasoning import markers_of
from wtv.errors import WtvError
from wtv.figures.colours import BLUE, GREY
from wtv.figures.style import layer_ticks, new_figure, styled
from wtv.grading.statistics import wilson
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.io.guard import guarded
from wtv.jobs.references import stated_answers
from wtv.jobs.sequences import Sequences, problem_sequences
from wtv.layers import LayerSpec, select_layers
from wtv.options import ModelOptions
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.progress import progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure


SETTLED_WITHIN = 1.0  # nats a scored token


@dataclass(frozen=True, repr=False, eq=False)
class Lens(Result):
    """`table` has a row for each problem and layer.

    `problems` has one row a problem. It is what --out saves, and it serves as labels.
    """

    problems: pd.DataFrame

    def summary(self) -> pd.DataFrame:
        by_layer = self.table.groupby("layer", sort=False)
        summary = {
            "median_logp": by_layer["logp"].median(),
            "median_rank": by_layer["rank"].median(),
            "ranked_first": by_layer["rank"].agg(lambda ranks: (ranks == 1).mean()),
        }
        return pd.DataFrame(summary).reset_index()

    def figure(self) -> "Figure":
        return lens_figure(self.table, self.problems)


def settling_point(log_p: np.ndarray, tokens: int) -> int:
    """The first entry from which the log-probabilities stay close to the last one."""
    far = np.flatnonzero(np.abs(log_p - log_p[-1]) > SETTLED_WITHIN * tokens)
    return int(far[-1]) + 1 if len(far) else 0


def depth_of(layer: str, blocks: int) -> float:
    """The share of the model's blocks that have run by this layer."""
    if layer in ("embed", "final"):
        return float(layer == "final")
    return (int(layer) + 1) / blocks


def lens_findings(problems: pd.DataFrame, left_out: int) -> list[str]:
    known = problems["answer_rank"] == 1
    low, high = wilson(known.mean(), len(known))
    findings = [
        f"Forced to answer at once, the model ranks the reference first for {known.sum():,} of "
        f"{len(known):,} problems ({known.mean():.0%}, 95% interval {low:.0%} to {high:.0%})."
    ]
    groups = (("it ranks first", problems[known]), ("it does not rank first", problems[~known]))
    for name, group in groups:
        if len(group):
            middle = group.sort_values("settled_depth").iloc[len(group) // 2]
            findings.append(
                f"The median answer that {name} settles at layer {middle['settled_layer']}, "
                f"after {middle['settled_depth']:.0%} of the blocks."
            )
    if left_out:
        findings.append(f"{left_out:,} problems have no reference answer, and are left out.")
    findings.append(
        "The head was trained on the last layer only, so an earlier layer may hold an answer "
        "that the lens cannot read. An easy problem is answered at once without any recall."
    )
    return findings


@guarded
def lens(
    input: Source | Problems,
    *,
    model: ModelLike,
    layers: LayerSpec = "all",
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
    plot: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Lens:
    """Force each problem's reference answer, and read it out of every layer.

    `out` saves the result's `problems`, which serves as labels. The keywords are the options of
    `wtv lens`.
    """
    outputs = Outputs(plot, out, overwrite)
    forcing = Cue.from_option(cue)
    style = PromptStyle.from_options(prompt, system, template, template_args)
    problems = read_problems(input, column=column, limit=limit, shuffle=shuffle)
    has_answer = [answer is not None for answer in stated_answers(problems)]
    if not any(has_answer):
        raise WtvError("The lens needs reference answers. Name them with --column answer=NAME.")
    source = open_model(model, ModelOptions(revision, device, dtype, trust_remote_code, plain))
    sequences = prompts_alone(problems.take(np.flatnonzero(has_answer)), source.tokenizer, style)
    table, by_problem = _read_layers(source, sequences, forcing, layers)
    found = Lens(table, lens_findings(by_problem, has_answer.count(False)), by_problem)
    outputs.save(found.problems, found.figure)
    return found


def _read_layers(
    source: ModelSource, sequences: Sequences, cue: Cue, spec: LayerSpec
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table with a row for each problem and layer, and one with a row a problem."""
    problems, markers = sequences.problems, markers_of(source.tokenizer)
    questions = [
        Question(sequences.tokens[row], cue.lead(sequences.prompts[row], "", markers), answer)
        for row, answer in enumerate(stated_answers(problems))
        if answer is not None
    ]
    tokens, first_scored = forced_tokens(source.tokenizer, cue, questions)
    model = source.load()
    check_context(tokens, model.context, "Leave those problems out.")

    from wtv.engine.forcing import score_answers  # torch

    available = model.anatomy.layers
    blocks = len(available) - 2
    layers = list(dict.fromkeys([*select_layers(spec, available, blocks), "final"]))
    log_p = np.empty((len(problems), len(layers)))
    rank = np.empty(log_p.shape, int)
    with progress(len(problems), "problems") as advance:
        for row, score in score_answers(model, cue, tokens, first_scored, layers):
            log_p[row], rank[row] = score.log_p, score.rank
            advance(1)

    scored_tokens = tokens.lengths - first_scored
    settled = [layers[at] for at in map(settling_point, log_p, scored_tokens)]
    ids = pd.Series(problems.ids, dtype=object)
    by_layer = {
        "id": ids.repeat(len(layers)).to_numpy(),
        "layer": layers * len(problems),
        "logp": log_p.ravel(),
        "rank": rank.ravel(),
    }
    by_problem = {
        "id": ids,
        "settled_layer": settled,
        "settled_depth": [depth_of(layer, blocks) for layer in settled],
        "answer_logp": log_p[:, -1],
        "answer_rank": rank[:, -1],
        "problem": problems.texts,
    }
    return pd.DataFrame(by_layer), pd.DataFrame(by_problem)


def prompts_alone(problems: Problems, tokenizer: Any, style: PromptStyle) -> Sequences:
    """The problems' prompts, without the responses that an answers file holds."""
    roles = {role: name for role, name in problems.roles.items() if role != "response"}
    return problem_sequences(replace(problems, roles=roles), tokenizer, style)


@styled
def lens_figure(table: pd.DataFrame, problems: pd.DataFrame) -> "Figure":
    """`table` has the layers of each of `problems` in turn."""
    layers = table["layer"].unique().tolist()
    x = np.arange(len(layers))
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
        layer_ticks(axes.xaxis, layers, most=7)
        axes.set(xlabel="layer")
        axes.grid(axis="y", alpha=0.25)
    panels[0].set(ylabel="log-probability of the answer")
    panels[1].set(ylabel="rank of the answer", yscale="log")
    panels[1].invert_yaxis()
    title = "Median and middle half of the problems whose answer is"
    handles, names = panels[0].get_legend_handles_labels()
    figure.legend(handles, names, title=title, loc="outside lower center", ncols=2)
    return figure
