"""The result of an audit, its files and its figure."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wtv.analysis.audit.verdict import COLUMNS, Verdict
from wtv.analysis.audit.worth import Worth
from wtv.analysis.result import Result
from wtv.errors import WtvError
from wtv.figures.colours import BLACK, BLUE, GREY, PINK, RED
from wtv.figures.style import Figure, new_figure, styled
from wtv.io.export import plain
from wtv.io.files import PathLike

SUMMARY, SCORES, CONTROL = "audit.json", "scores.jsonl", "control.jsonl"
BINS = 30
AXES = {
    "exposure": "how familiar the question is",
    "reply_exposure": "how familiar the solution is",
    "solution_exposure": "how familiar the solution is",
    "confidence": "how sure the model is of its reply",
    "twin_gap": "log p of a problem less that of its twin (nats)",
}


@dataclass(frozen=True, repr=False, eq=False)
class Audit(Result):
    """The verdict on one model and one set of problems. `table` has a row for each test."""

    verdict: Verdict
    problems: pd.DataFrame  # a row for each, with its scores and, against a control, its p-value
    control: pd.DataFrame | None = None  # the same scores
    score: str = "exposure"  # the column that the verdict rests on
    least_share: float | None = None  # of the problems that was seen, with 95% confidence
    smallest_found: float | None = None  # a leak in a smaller share would probably be missed
    worth: Worth | None = None
    screen: dict[str, str] = field(default_factory=dict)  # the main findings, by heading

    @classmethod
    def open(cls, folder: PathLike) -> "Audit":
        """Read the finished audit in `folder`."""
        path = Path(folder)
        if not ((path / SUMMARY).exists() and (path / SCORES).exists()):
            raise WtvError(f"{path} holds no finished audit.")
        saved = json.loads((path / SUMMARY).read_bytes())
        rows = saved["worth"]
        return cls(
            table=pd.DataFrame(saved["tests"], columns=COLUMNS).astype({"control_n": "Int64"}),
            findings=saved["findings"],
            verdict=saved["verdict"],
            problems=_read(path / SCORES),
            control=_read(path / CONTROL) if (path / CONTROL).exists() else None,
            score=saved.get("score", "exposure"),
            least_share=saved["least_share"],
            smallest_found=saved["smallest_found"],
            worth=rows and Worth(pd.DataFrame(rows), saved.get("worth_findings", [])),
            screen=saved.get("screen", {}),
        )

    def record(self) -> dict[str, Any]:
        """What `audit.json` holds of the result."""
        named = ("verdict", "findings", "screen", "score", "least_share", "smallest_found")
        record = {name: getattr(self, name) for name in named}
        record["tests"] = self.table.to_dict("records")
        record["worth"] = self.worth and self.worth.table.to_dict("records")
        record["worth_findings"] = self.worth and self.worth.findings
        return plain(record)

    def summary(self) -> pd.DataFrame:
        table = self.table.drop(columns="score").dropna(axis=1, how="all")
        return table.rename(columns={"threshold": "allowed", "p_value": "corrected_p"})

    @property
    def drawn_score(self) -> str | None:
        """The verdict's score if it is a number, and else the exposure, if there is one."""
        is_number = self.score.removeprefix("chat_") in AXES
        names = [self.score] * is_number + ["exposure"]
        return next((name for name in names if name in self.problems), None)

    @styled
    def figure(self) -> Figure:
        """Each test beside what a clean model may reach, and the scores beside the control's."""
        panels = [self._draw_tests] * bool(len(self.table))
        panels += [self._draw_scores] * bool(self.drawn_score)
        if not panels:
            raise WtvError("This audit has no test and no score to draw.")
        height = max(2.5, 0.9 + 0.24 * len(self.table))
        figure, axes = new_figure(columns=len(panels), size=(3.7, height))
        for draw, own in zip(panels, axes, strict=False):
            draw(own)
        return figure

    def _draw_scores(self, axes: Any) -> None:
        score = str(self.drawn_score)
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
        axes.set(xlabel=AXES[score.removeprefix("chat_")], ylabel="% of the set")
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)

    def _draw_tests(self, axes: Any) -> None:
        table, lines = self.table, np.arange(len(self.table))
        colours = [PINK if passed is True else GREY for passed in table["passed"].tolist()]
        value, low, high, allowed = (
            100 * table[name].astype(float) for name in ("value", "low", "high", "threshold")
        )
        axes.hlines(lines, low, high, colors=colours)
        axes.scatter(value, lines, c=colours, s=18, zorder=3)
        axes.plot([], [], "o", color=PINK, label="shows a leak")
        axes.plot(allowed, lines, "|", color=BLACK, markersize=11, label="allowed")
        axes.set_yticks(lines, [name.replace(", in", ",\nin") for name in table["test"]], size=7)
        axes.set(xlim=(min(0, value.min()) - 3, 103), ylim=(len(table) - 0.5, -0.5))
        axes.set(xlabel="found (%), with its 95% interval")
        axes.grid(axis="x", alpha=0.25)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)


def _read(path: Path) -> pd.DataFrame:
    return pd.read_json(path, lines=True, dtype=False, precise_float=True)
