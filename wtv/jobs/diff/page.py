"""The page of a diff."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from wtv.jobs.diff.figures import layer_figure, loss_figure, swap_figure
from wtv.jobs.diff.result import LEARNT, LIMITS, PROBLEMS, STATES, WHERE, Diff
from wtv.jobs.diff.tables import PREFIXES
from wtv.problems.table import Problems
from wtv.report.page import write_page
from wtv.report.section import Section, Summary, titled

MOST_PROBLEMS = 2000
EXPLANATIONS = {
    LEARNT: "The loss is the model's mean surprise at a token, in nats. A question is read as "
    "plain text, and a solution as the model's reply. The gap is how much further one group's "
    "loss fell. An AUROC of 0.5 is chance, and 1 tells the groups apart without error.",
    WHERE: "A swap puts the parent's weights back into some blocks. It places the gap if it "
    "removes much of it and does the other group little harm, which is the rise in its loss. "
    "Lines are 95% intervals, and a cross marks damage. Blocks work together, so their shares "
    "need not add up to 100%.",
    STATES: "The change is the distance between the two models' states for one token, over the "
    "length of the parent's. States move for all problems, so distance alone shows no leak.",
    PROBLEMS: "A change is the model's loss less its parent's, and a ratio the one over the other. "
    "The lowest ratios come first.",
}


def write_diff_page(path: Path, diff: Diff, problems: Problems, facts: Mapping[str, str]) -> None:
    """Of the input's own columns it shows only the group, since a page may be published."""
    shown = pd.DataFrame({"id": problems.ids, "group": diff.groups, "problem": problems.texts})
    shown = shown.join(diff.problems.filter(regex="^(solution_)?loss_(change|ratio)$"))
    shown = shown.sort_values(f"{PREFIXES[diff.table['text'][0]]}loss_ratio", kind="stable")
    evidence = {
        LEARNT: (
            titled(diff.table, "The table"),
            loss_figure(diff.table, diff.problems, diff.groups),
        ),
        STATES: (titled(diff.layers, "Every layer"), layer_figure(diff.table, diff.layers)),
        PROBLEMS: (shown.dropna(axis=1, how="all").head(MOST_PROBLEMS), None),
    }
    if WHERE in diff.answers:
        evidence[WHERE] = titled(diff.swaps, "Every swap"), swap_figure(diff.swaps)
    # The short answers stand on the first screen alone.
    sections = [
        Section(
            title, EXPLANATIONS[title], *evidence[title], findings=findings[title != PROBLEMS :]
        )
        for title, findings in diff.answers.items()
        if title in evidence
    ]
    answer, *figures = diff.answers[LEARNT]
    rows = {"How sure": figures[0]} if figures else {}
    rows |= {title: diff.answers[title][0] for title in (WHERE, STATES) if title in diff.answers}
    rows |= {LIMITS: " ".join(diff.answers[LIMITS])} if LIMITS in diff.answers else {}
    summary = Summary("What did training change?", answer, rows)
    title = f"{Path(facts['Model']).name} beside {Path(facts['Parent']).name}"
    source = f"{facts['Model']} beside its parent {facts['Parent']}, on {facts['Problems']}."
    write_page(path, title, sections, facts=facts, source=source, summary=summary)
