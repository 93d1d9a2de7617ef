"""The table of accuracies, as a terminal and a figure show it."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isnan
from typing import Any

import pandas as pd

from wtv.analysis.result import Result
from wtv.answers.answer import Record
from wtv.figures.intervals import MOST_GROUPS, draw_intervals, ending, interval_legend, rows_height
from wtv.figures.style import PAPER_WIDTH, Figure, heat_map, short, styled
from wtv.labels.groups import GRID

MOST_COLUMNS = 5  # of a heat map whose cells hold text


@dataclass(frozen=True, repr=False, eq=False)
class Accuracy(Result):
    """`table` has one row a model and group. Each model's overall row comes first."""

    shows_grid: bool = False  # whether the summary has domain by difficulty, too

    def summary(self) -> pd.DataFrame:
        rows = self.table if self.shows_grid else self.table[self.table["by"] != GRID]
        shown = pd.DataFrame(list(map(_readable, rows.to_dict("records"))), dtype=object)
        unused = [name for name in ("missing", "no reference") if not shown[name].any()]
        if shown["range"].isna().all():
            unused.append("range")
        if self.table["model"].nunique() == 1:
            unused.append("model")
        unused += [name for name in ("benchmark", "difference") if shown[name].isna().all()]
        return shown.drop(columns=unused).rename(columns={"range": "could still be"})

    def figure(self) -> Figure:
        return accuracy_figure(self.table)


class AccuracyFrame(pd.DataFrame):
    """The DataFrame of `wtv.accuracy`. A frame that is derived from it is a plain one."""

    _metadata = ["result"]  # noqa: RUF012
    result: Accuracy  # what the command prints, which also has domain by difficulty

    @classmethod
    def of(cls, result: Accuracy) -> "AccuracyFrame":
        table = result.table
        if not result.shows_grid:
            table = table[table["by"] != GRID].drop(
                columns=["domain", "difficulty"], errors="ignore"
            )
        frame = cls(table.reset_index(drop=True))
        frame.result = result
        return frame

    @property
    def findings(self) -> list[str]:
        """The sentences that the command prints, the main one first."""
        return self.result.findings

    def figure(self) -> Figure:
        """The figure that the command's --plot saves."""
        return self.result.figure()


def _readable(record: Mapping[Any, Any]) -> Record:
    """A row in percent, narrow enough for a terminal."""
    is_samples = record["by"] == "samples"
    is_open = record["at_most"] > record["at_least"]
    return {
        "benchmark": record.get("benchmark"),
        "model": record["model"],
        "by": record["by"],
        "group": record["group"],
        "n": record["problems"] if is_samples else record["n"],
        "correct": None if is_samples else record["correct"],
        "accuracy": _percent(record["accuracy"]),
        "95% interval": _percent(record["ci_low"], record["ci_high"]),
        "range": _percent(record["at_least"], record["at_most"]) if is_open else None,
        "difference": _points(record),
        "undecided": record["undecided"],
        "cut off": record["cut_off"],
        "failed": record["failed"],
        "missing": record["missing"],
        "no reference": record["no_reference"],
    }


def _percent(*shares: float) -> str | None:
    if any(map(isnan, shares)):
        return None
    return "-".join(f"{100 * share:.1f}" for share in shares) + "%"


def _points(record: Mapping[Any, Any]) -> str | None:
    if pd.isna(record.get("difference")):
        return None
    value, low, high = (100 * record[f"difference{end}"] for end in ("", "_low", "_high"))
    return f"{value:+.1f} ({low:+.1f} to {high:+.1f})"


@styled
def accuracy_figure(table: pd.DataFrame) -> Figure:
    """Each breakdown with the models side by side, then each model's heat map, if it is there."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    models = list(dict.fromkeys(table["model"]))
    is_grid, on = table["by"] == GRID, table["benchmark"] + ": " if "benchmark" in table else ""
    parts = {str(by): part for by, part in table[~is_grid].groupby(on + table["by"], sort=False)}
    grids = {str(m): part for m, part in table[is_grid].groupby(on + table["model"], sort=False)}
    heights = [0.3 + rows_height(part["group"].nunique(), len(models)) for part in parts.values()]
    legend = 0.8 + 0.05 * len(models)
    maps = [0.7 + 0.42 * min(part["domain"].nunique(), MOST_GROUPS) for part in grids.values()]
    sections = [sum(heights) + legend, *maps]
    figure = Figure(figsize=(PAPER_WIDTH, sum(sections)), layout="constrained")
    top, *lower = figure.subfigures(len(sections), height_ratios=sections, squeeze=False)[:, 0]

    panels = top.subplots(len(parts), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for axes, (by, part) in zip(panels, parts.items(), strict=True):
        _draw_breakdown(axes, by, part, models)
    panels[-1].set(xlabel="accuracy", xlim=(-0.02, 1.02))
    panels[-1].xaxis.set_major_formatter(PercentFormatter(1))
    interval_legend(top, models, has_open=(table["at_most"] > table["at_least"]).any())
    levels = table.loc[table["by"] == "difficulty", "group"].tolist()
    for section, (model, part) in zip(lower, grids.items(), strict=True):
        _grid(section.subplots(), model, part, levels)
    return figure


def _draw_breakdown(axes: Any, by: str, part: pd.DataFrame, models: list[str]) -> None:
    rows = part.rename(columns={"accuracy": "value", "ci_low": "low", "ci_high": "high"})
    draw_intervals(
        axes, rows.assign(n=rows["problems"]) if by.endswith("samples") else rows, models
    )
    groups = part["group"].nunique()
    rest = f" (the first {MOST_GROUPS} of {groups})" if groups > MOST_GROUPS else ""
    axes.set_title(short(by.replace("_", " ")) + rest, loc="left")


def _grid(axes: Any, model: str, part: pd.DataFrame, levels: list[str]) -> None:
    texts = [_cell(row) for row in part.itertuples()]
    domains = list(dict.fromkeys(part["domain"]))[:MOST_GROUPS]
    order = [
        n for n in dict.fromkeys([*levels, *part["difficulty"]]) if n in set(part["difficulty"])
    ]
    values, cells = (
        part.assign(text=texts)
        .pivot(index="domain", columns="difficulty", values=name)
        .reindex(index=domains, columns=order)
        .rename(index=ending)
        for name in ("accuracy", "text")
    )
    heat_map(
        axes, values, "accuracy", limits=(0, 1), cells=cells if len(order) <= MOST_COLUMNS else None
    )
    axes.set_title(ending(model), loc="left")


def _cell(row: Any) -> str:
    if pd.isna(row.accuracy):
        return "no answer"
    text = f"{row.accuracy:.0%}, n = {row.n:,}\n{row.ci_low:.0%} to {row.ci_high:.0%}"
    return text + (f"\nmay reach {row.at_most:.0%}" if row.at_most > row.at_least else "")
