"""`wtv steer PROBLEMS --ablate`: what the forced answers lose, beside the controls."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from wtv.analysis.result import Result
from wtv.analysis.wording import counted
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError
from wtv.figures.style import Figure
from wtv.intervals import Interval, average, paired
from wtv.jobs.concepts.figures import ablation_figure
from wtv.jobs.concepts.steer.controls import Controlled
from wtv.jobs.forcing import reporting
from wtv.jobs.forcing.cues import CheckedCue, Given, cue_for
from wtv.jobs.forcing.responses import Asked
from wtv.jobs.forcing.scores import score_answers, steering_of
from wtv.jobs.handle.base import ModelHandle
from wtv.labels.families import families
from wtv.problems.table import Problems
from wtv.progress import progress

NOTHING = "none"  # the name of the run in which nothing is ablated
LEVEL = 0.025  # one-sided, as the end of a 95% interval is


@dataclass(frozen=True, repr=False, eq=False)
class AblatedAnswers(Result):
    """`table` has a row for each `direction` and problem: none, the given one, the random ones."""

    cue: CheckedCue

    def summary(self) -> pd.DataFrame:
        log_p, is_first, family = _by_run(self.table)
        runs = self.table[:: len(family)].reset_index()
        changes = [average(run - log_p[0], family)[:3] for run in log_p]
        summary = runs[["direction", "harm"]].assign(ranked_first=is_first.mean(axis=1))
        return summary.join(pd.DataFrame(changes, columns=["logp_change", "low", "high"]))

    def figure(self) -> Figure:
        figure = ablation_figure(self.summary()[1:], "logp_change")
        reporting.mark_misfit(figure, self.cue)
        return figure


def ablate_answers(
    model: ModelHandle, problems: Problems, controlled: Controlled, style: PromptStyle, given: Given
) -> AblatedAnswers:
    """Force each reference at once, as the model is and under each ablation."""
    asked = Asked.of(problems, model.tokenizer, style)
    cue = cue_for(model, problems, asked.sequences, style, given)
    forced, distinct = asked.forced(cue.cue), asked.sequences.problems
    rows, ids, family = list(forced), distinct.ids, families(distinct)
    records, ablations = [], controlled.ablations
    with (
        model.under(steering_of(problems, model)),
        progress(len(rows) * (1 + len(ablations)), "answers") as advance,
    ):
        for ablation, harm in zip((None, *ablations), (0.0, *controlled.harms), strict=True):
            scores = {}
            with model.under(ablation):
                for at, score in score_answers(model, list(forced.values())):
                    scores[rows[at]] = score
                    advance(1)
            name = ablation.name if ablation else NOTHING
            records += [
                (ids[row], name, scores[row].log_p[0], scores[row].rank[0], family[row], harm)
                for row in sorted(scores)
            ]
    if not records:
        raise WtvError("The model's context has no room for the cue behind any problem.")
    table = pd.DataFrame(records, columns=["id", "direction", "logp", "rank", "family", "harm"])
    findings = reporting.with_cue(_answer_findings(table, controlled), cue)
    return AblatedAnswers(table, findings + reporting.other_models(problems, model), cue)


def _by_run(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Log-probabilities and whether they rank first, (runs, problems); and (problems,) families."""
    count = int((table["direction"] == NOTHING).cumprod().sum())
    log_p, rank = (table[name].to_numpy(float).reshape(-1, count) for name in ("logp", "rank"))
    return log_p, (rank == 1).astype(float), table["family"].to_numpy()[:count]


def _answer_findings(table: pd.DataFrame, controlled: Controlled) -> list[str]:
    log_p, is_first, family = _by_run(table)
    (ablation, *controls), harms = controlled.ablations, controlled.harms
    shares, changes = is_first.mean(axis=1), log_p - log_p[0]
    moved = paired(is_first[1] - is_first[0], family)
    beyond = average(changes[1] - changes[2:].mean(axis=0), family)
    spread = " to ".join(dict.fromkeys(f"{end(shares[2:]):.0%}" for end in (min, max)))
    verdict = "There is no evidence that the ablation does more than general harm to the answer."
    if beyond.high < 0 and _is_lowest(changes[1].mean(), changes[2:].mean(axis=1)):
        verdict = "The answer depends on what was ablated, more than general harm explains."
        if not controlled.is_matched:
            verdict = "The answer suffers, perhaps from general harm, which no control matches."
    return [
        f"{verdict} Forced to answer at once, the model ranks the reference first for "
        f"{shares[0]:.0%} of {counted(len(family), 'problem')}. "
        f"With {ablation.description}, it does so for "
        f"{shares[1]:.0%}, a change of {100 * moved.value:+z.0f} points (95% interval "
        f"{100 * moved.low:+z.0f} to {100 * moved.high:+z.0f}). The "
        f"{counted(len(controls), 'control leaves', 'controls leave')} {spread}.",
        f"The reference's log-probability changes by {changes[1].mean():+z.2f} nats, and by "
        f"{changes[2:].mean():+z.2f} for the average control. The difference is {_nats(beyond)}. "
        f"A control ablates {counted(controls[0].size or 0, 'random direction')}. That changes the "
        f"loss of ordinary text by {np.mean(harms[1:]):+z.2f} nats a token, and the given "
        f"ablation by {harms[0]:+z.2f}.",
    ]


def _is_lowest(value: float, controls: np.ndarray) -> bool:
    """Whether one more control would hardly lie as low, by Student's prediction interval."""
    count = len(controls)
    if count < 2:
        return False
    margin = stats.t.isf(LEVEL, count - 1) * controls.std(ddof=1) * np.sqrt(1 + 1 / count)
    return bool(value < controls.mean() - margin)


def _nats(mean: Interval) -> str:
    interval = f" (95% interval {mean.low:+z.2f} to {mean.high:+z.2f})" if mean.families > 1 else ""
    return f"{mean.value:+z.2f} nats{interval}"
