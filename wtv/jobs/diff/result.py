"""The result of a diff."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from wtv.analysis.result import Result
from wtv.figures.style import Figure
from wtv.jobs.diff import findings
from wtv.jobs.diff.figures import loss_figure, swap_figure
from wtv.jobs.diff.tables import TextScores, layer_table, problem_table, swap_table, text_table
from wtv.problems.table import Problems

LEARNT, WHERE = "What did it learn?", "Where is that stored?"
STATES, PROBLEMS, LIMITS = "Where do the states differ?", "Which problems?", "Limits"


@dataclass(frozen=True, repr=False, eq=False)
class Diff(Result):
    """`table` has a row for the questions and one for the solutions, the clearer result first."""

    problems: pd.DataFrame  # the input, with `loss_change` and `solution_loss_change`
    layers: pd.DataFrame  # the states' relative `change` in each `layer`
    swaps: pd.DataFrame  # the share of the gap that is `removed` by each swap, and its `harm`
    groups: pd.Series | None  # each problem's group
    answers: dict[str, list[str]]  # the findings, by the question that they answer

    def summary(self) -> pd.DataFrame:
        """The swaps, if there is a gap for them to remove."""
        if self.table["found"].any():
            return self.swaps.loc[:, "text":"harm"].assign(damage=self.swaps["damage"]).round(3)
        return self.table.filter(regex="^(text|problems|loss_change.*|gap.*|p_value)$").round(3)

    def figure(self) -> Figure:
        """The swaps, if there is a gap for them to remove, and else the changes in loss."""
        if self.table["found"].any():
            return swap_figure(self.swaps)
        return loss_figure(self.table, self.problems, self.groups)


def diff_result(
    problems: Problems, texts: list[TextScores], groups: pd.Series | None, families: np.ndarray
) -> Diff:
    table, rows = text_table(texts, families), problem_table(problems, texts)
    leading = next(text for text in texts if text.name == table["text"][0])
    layers = layer_table(texts, leading.groups, families)
    swaps = swap_table(texts, table["text"][table["found"]].tolist())
    answers = {
        LEARNT: findings.what_was_learnt(table, getattr(groups, "name", None)),
        WHERE: findings.where_it_lies(swaps),
        STATES: findings.how_states_changed(layers, table),
        PROBLEMS: findings.which_problems(rows, table, groups),
        LIMITS: findings.limits(table),
    }
    if not any(text.change.any() for text in texts):
        same = "Training changed nothing here: both checkpoints give every problem the same loss."
        answers = {LEARNT: [same], STATES: answers[STATES]}
    answers = {question: sentences for question, sentences in answers.items() if sentences}
    said = [finding for sentences in answers.values() for finding in sentences]
    return Diff(table, said, rows, layers, swaps, groups, answers)
