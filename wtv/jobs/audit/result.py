"""The result of an audit, and its figure."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from wtv.analysis.result import Result
from wtv.errors import WtvError
from wtv.figures.colours import BLACK, BLUE, GREY, RED
from wtv.figures.style import new_figure, styled
from wtv.jobs.audit.control import BLIND, SHIFT, STAND_OUT
from wtv.jobs.audit.twins import COMMONER, REFERENCE_TWINS, TWINS
from wtv.jobs.audit.worth import Worth

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BINS = 30
MEASURES = {
    BLIND: "text alone tells the sets apart",
    SHIFT: "pairs above the control",
    STAND_OUT: "excess in the control's top 5%",
    TWINS: "likelier than its twin",
    COMMONER: "its numbers are commoner",
    REFERENCE_TWINS: "likelier to the reference model",
}


@dataclass(frozen=True, repr=False, eq=False)
class Audit(Result):
    """`table` has a row for each test."""

    verdict: str  # "seen", "no evidence" or "cannot tell"
    problems: pd.DataFrame  # a row for each, with its scores and, against a control, its p-value
    control: pd.DataFrame | None = None  # the same scores
    score: str = "exposure"  # the column of both that the verdict rests on
    least_share: float | None = None  # of the problems that was seen, with 95% confidence
    smallest_found: float | None = None  # the least seen share that the tests would have found
    worth: Worth | None = None

    def summary(self) -> pd.DataFrame:
        return self.table.dropna(axis=1, how="all")

    @styled
    def figure(self) -> "Figure":
        """The scores beside the control's, and each test beside what it had to pass."""
        if self.problems.empty:
            raise WtvError("Only the first worker has the audit's figure.")
        figure, axes = new_figure(columns=1 + bool(len(self.table)), size=(3.5, 2.5))
        self._draw_scores(axes[0])
        if len(self.table):
            _draw_tests(axes[1], self.table)
        figure.suptitle(f"Verdict: {self.verdict}", x=0.01, ha="left", fontweight="bold")
        return figure

    def _draw_scores(self, axes: Any) -> None:
        score = self.score
        sets = {"problems": (self.problems, RED)}
        if self.control is not None:
            sets["control"] = (self.control, BLUE)
        values = {name: own[score].dropna().to_numpy(float) for name, (own, _) in sets.items()}
        pooled = np.concatenate(list(values.values()))
        edges = np.histogram_bin_edges(pooled, min(BINS, 2 * int(len(pooled) ** 0.5) + 1))
        for name, own in values.items():
            weights = np.full(len(own), 100 / max(len(own), 1))
            label = f"{name} ({len(own):,})"
            axes.hist(own, edges, weights=weights, color=sets[name][1], alpha=0.55, label=label)
        if score.endswith("twin_gap"):
            axes.axvline(0, color=BLACK, linewidth=0.8)
            label = "log p of a problem less that of its twin (nats)"
        else:
            unit = "" if self.control is None else " (standard deviations of the control)"
            label = score.replace("_", " ") + unit
        axes.set(xlabel=label, ylabel="% of the set")
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)


def _draw_tests(axes: Any, table: pd.DataFrame) -> None:
    lines = np.arange(len(table))
    colours = [RED if passed is True else GREY for passed in table["passed"].tolist()]
    axes.hlines(lines, table["low"], table["high"], colors=colours)
    axes.scatter(table["value"], lines, c=colours, s=16, zorder=3)
    axes.plot(table["threshold"], lines, "|", color=BLACK, markersize=11, label="threshold")
    axes.plot([], [], "o-", color=GREY, label="95% interval")
    names = [MEASURES[row.test] + _form(str(row.score)) for row in table.itertuples()]
    axes.set_yticks(lines, names, fontsize=7)
    axes.set(xlim=(-0.03, 1.03), ylim=(len(table) - 0.5, -0.5), xlabel="share")
    axes.grid(axis="x", alpha=0.25)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)


def _form(score: str) -> str:
    words = [word for word in ("solution", "chat") if word in score]
    return f"\n({', '.join(words)})" if words else ""
