"""Figures of the table that `wtv.analysis.accuracy.accuracy` returns."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from wtv.figures.intervals import MOST_GROUPS, draw_intervals, ending, interval_legend, rows_height
from wtv.figures.style import PAPER_WIDTH, heat_map, short, styled
from wtv.labels.groups import GRID

MOST_COLUMNS = 5  # of a heat map whose cells hold text


@styled
def accuracy_figure(table: pd.DataFrame) -> Figure:
    """Each breakdown with the models side by side, then each model's heat map, if it is there."""
    models = list(dict.fromkeys(table["model"]))
    parts = {str(by): part for by, part in table.groupby("by", sort=False)}
    grid = parts.pop(GRID, table[:0])
    grids = {str(model): part for model, part in grid.groupby("model", sort=False)}
    heights = [0.3 + rows_height(part["group"].nunique(), len(models)) for part in parts.values()]
    legend = 0.8 + 0.05 * len(models)
    maps = [0.7 + 0.42 * min(part["domain"].nunique(), MOST_GROUPS) for part in grids.values()]
    sections = [sum(heights) + legend, *maps]
    figure = Figure(figsize=(PAPER_WIDTH, sum(sections)), layout="constrained")
    top, *lower = figure.subfigures(len(sections), height_ratios=sections, squeeze=False)[:, 0]

    panels = top.subplots(len(parts), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for axes, (by, part) in zip(panels, parts.items(), strict=True):
        _breakdown(axes, by, part, models)
    panels[-1].set(xlabel="accuracy", xlim=(-0.02, 1.02))
    panels[-1].xaxis.set_major_formatter(PercentFormatter(1))
    interval_legend(top, models, has_open=(table["at_most"] > table["at_least"]).any())
    levels = table.loc[table["by"] == "difficulty", "group"].tolist()
    for section, (model, part) in zip(lower, grids.items(), strict=True):
        _grid(section.subplots(), model, part, levels)
    return figure


def _breakdown(axes: Any, by: str, part: pd.DataFrame, models: list[str]) -> None:
    rows = part.rename(columns={"accuracy": "value", "ci_low": "low", "ci_high": "high"})
    draw_intervals(axes, rows.assign(n=rows["problems"]) if by == "samples" else rows, models)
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
        return f"{row.n:,} open"
    text = f"{row.accuracy:.0%}, n = {row.n:,}\n{row.ci_low:.0%} to {row.ci_high:.0%}"
    still_open = round((row.at_most - row.at_least) * row.n)
    return text + (f"\n{still_open:,} open" if still_open else "")
