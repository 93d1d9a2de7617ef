"""`wtv steer --ablate`: what a model loses with a direction, beside random ones of its layer."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from wtv.analysis.result import Result
from wtv.analysis.wording import counted
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError
from wtv.intervals import Interval, average, paired
from wtv.jobs.concepts.figures import ablation_figure
from wtv.jobs.forcing import reporting
from wtv.jobs.forcing.cues import CheckedCue, Given, cue_for
from wtv.jobs.forcing.responses import Asked
from wtv.jobs.forcing.scores import score_answers, steering_of, under
from wtv.jobs.intervention import RANDOM, Ablation
from wtv.jobs.scoring import Scorer
from wtv.labels.families import families
from wtv.problems.table import Problems
from wtv.progress import progress
from wtv.store.directions import Directions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NOTHING = "none"  # the name of the run in which nothing is removed


def with_controls(
    directions: Directions, concept: str | None, count: int, seed: int
) -> list[Ablation]:
    """The ablation, then `count` random ones. Each is named by its --random-direction."""
    return [Ablation.of(directions, concept)] + [
        replace(Ablation.of(directions, concept, number), name=f"{RANDOM} {number}")
        for number in range(seed, seed + count)
    ]


@dataclass(frozen=True, repr=False, eq=False)
class AblatedAnswers(Result):
    """`table` has a row for each `direction` and problem: none, the given one, the random ones."""

    cue: CheckedCue

    def summary(self) -> pd.DataFrame:
        log_p, is_first, family = _by_run(self.table)
        records = [
            (name, is_first[run].mean(), *average(log_p[run] - log_p[0], family)[:3])
            for run, name in enumerate(self.table["direction"][:: len(family)])
        ]
        return pd.DataFrame(
            records, columns=["direction", "ranked_first", "logp_change", "low", "high"]
        )

    def figure(self) -> "Figure":
        figure = ablation_figure(self.summary()[1:], "logp_change")
        reporting.mark_misfit(figure, self.cue)
        return figure


def ablate_answers(
    scorer: Scorer, problems: Problems, ablations: list[Ablation], style: PromptStyle, given: Given
) -> AblatedAnswers:
    """Force each reference at once, with nothing removed and under each ablation."""
    asked = Asked.of(problems, scorer.tokenizer, style)
    cue = cue_for(scorer, problems, asked.sequences, style, given)
    forced, distinct = asked.forced(cue.cue), asked.sequences.problems
    rows, ids, family = list(forced), distinct.ids, families(distinct)
    records = []
    with (
        under(steering_of(problems, scorer), scorer),
        progress(len(rows) * (1 + len(ablations)), "answers") as advance,
    ):
        for ablation in (None, *ablations):
            scores = {}
            with under(ablation, scorer):
                for at, score in score_answers(scorer, list(forced.values())):
                    scores[rows[at]] = score
                    advance(1)
            name = ablation.name if ablation else NOTHING
            records += [
                (ids[row], name, scores[row].log_p[0], scores[row].rank[0], family[row])
                for row in sorted(scores)
            ]
    if not records:
        raise WtvError("The model's context has no room for the cue behind any problem.")
    table = pd.DataFrame(records, columns=["id", "direction", "logp", "rank", "family"])
    findings = reporting.with_cue(_answer_findings(table, ablations[0]), cue)
    return AblatedAnswers(table, findings + reporting.other_models(problems, scorer), cue)


def _by_run(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Log-probabilities and whether they rank first, (runs, problems); and (problems,) families."""
    count = int((table["direction"] == NOTHING).cumprod().sum())
    log_p, rank = (table[name].to_numpy(float).reshape(-1, count) for name in ("logp", "rank"))
    return log_p, (rank == 1).astype(float), table["family"].to_numpy()[:count]


def _answer_findings(table: pd.DataFrame, own: Ablation) -> list[str]:
    log_p, is_first, family = _by_run(table)
    shares, changes = is_first.mean(axis=1), log_p - log_p[0]
    moved = paired(is_first[1] - is_first[0], family)
    beyond = average(changes[1] - changes[2:].mean(axis=0), family)
    spread = " to ".join(dict.fromkeys(f"{end(shares[2:]):.0%}" for end in (min, max)))
    is_used = beyond.high < 0 and changes[1].mean() < changes[2:].mean(axis=1).min()
    return [
        f"Forced to answer at once, the model ranks the reference first for {shares[0]:.0%} of "
        f"{counted(len(family), 'problem')}. With '{own.name}' removed from layer "
        f"{own.directions.layer} on, it does so for {shares[1]:.0%}, a change of "
        f"{100 * moved.value:+.0f} points (95% interval {100 * moved.low:+.0f} to "
        f"{100 * moved.high:+.0f}). Removing a random direction instead leaves {spread} "
        f"({counted(len(shares) - 2, 'draw')}).",
        f"The reference's log-probability changes by {changes[1].mean():+.2f} nats, and by "
        f"{changes[2:].mean():+.2f} for the average random direction. The difference is "
        f"{_nats(beyond)}.",
        "So the answer depends on this direction more than on a random one. That can also come "
        "from its size: removing a direction in which all states are large harms any prediction."
        if is_used
        else "That is no evidence that the answer depends on this direction more than on a random "
        "one.",
    ]


def _nats(mean: Interval) -> str:
    interval = f" (95% interval {mean.low:+.2f} to {mean.high:+.2f})" if mean.families > 1 else ""
    return f"{mean.value:+.2f} nats{interval}"
