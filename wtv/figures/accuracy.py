"""Figures of the table that `wtv.analysis.accuracy.accuracy` returns."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from wtv.analysis.accuracy import GRID
from wtv.figures.style import GREY, colour, heat_map, marker, short, styled

MOST_GROUPS = 25
MOST_COLUMNS = 10  # of a heat map whose cells hold text
INCHES_A_ROW, INCHES_A_LETTER = 0.24, 0.075
LONGEST_NAME = 40


@styled
def accuracy_figure(table: pd.DataFrame) -> Figure:
    """Each breakdown with the models side by side, then each model's heat map, if it is there."""
    models = list(dict.fromkeys(table["model"]))
    parts = {str(by): part for by, part in table.groupby("by", sort=False)}
    grid = parts.pop(GRID, table[:0])
    grids = {str(model): part for model, part in grid.groupby("model", sort=False)}
    spacing = INCHES_A_ROW * max(1, 0.55 * len(models))
    heights = [0.45 + spacing * min(p["group"].nunique(), MOST_GROUPS) for p in parts.values()]
    legend = 1.1 + 0.1 * len(models)
    maps = [1 + 0.46 * min(part["domain"].nunique(), MOST_GROUPS) for part in grids.values()]
    height = max(sum(heights) + legend, sum(maps))
    names = INCHES_A_LETTER * min(table["group"][table["by"] != GRID].str.len().max(), LONGEST_NAME)
    columns = min(grid["difficulty"].nunique(), MOST_COLUMNS) if grids else 0
    widths = [max(names + 5, 6.5), *([names + 2 + 0.9 * columns] if grids else [])]
    figure = Figure(figsize=(sum(widths), height), layout="constrained")
    halves: Any = figure.subfigures(1, 2, width_ratios=widths) if grids else (figure, figure)
    left, right = halves

    panels = left.subplots(len(parts), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for axes, (by, part) in zip(panels, parts.items(), strict=True):
        _breakdown(axes, by, part, models)
    panels[-1].set(xlabel="accuracy", xlim=(-0.02, 1.02))
    panels[-1].xaxis.set_major_formatter(PercentFormatter(1))
    handles = [Line2D([], [], color=colour(n), marker=marker(n), ls="") for n in range(len(models))]
    left.legend(
        [*handles, Line2D([], [], color=GREY), Patch(color=GREY, alpha=0.3, linewidth=0)],
        [*map(_ending, models), "95% interval", "left open by undecided, cut-off and failed rows"],
        loc="outside lower center",
        ncols=2 if len(models) > 1 else 1,
    )
    if grids:
        spare = max(height - 1.3 * sum(maps), 0.01)
        cells = right.add_gridspec(len(maps) + 1, 1, height_ratios=[*maps, spare])
        levels = table.loc[table["by"] == "difficulty", "group"].tolist()
        for place, (model, part) in enumerate(grids.items()):
            _grid(right.add_subplot(cells[place]), model, part, levels)
    return figure


def _ending(label: str) -> str:
    """Paths and domains differ at their ends."""
    return short(label if len(label) <= LONGEST_NAME else "…" + label[1 - LONGEST_NAME :])


def _breakdown(axes: Any, by: str, part: pd.DataFrame, models: list[str]) -> None:
    groups = list(dict.fromkeys(part["group"]))
    rest = f" (the first {MOST_GROUPS} of {len(groups)})" if len(groups) > MOST_GROUPS else ""
    places = {group: place for place, group in enumerate(groups[:MOST_GROUPS])}
    step = 0.8 / len(models)
    for number, model in enumerate(models):
        own = part[(part["model"] == model) & part["group"].isin(places)]
        y = own["group"].map(places).to_numpy(float) + (number - (len(models) - 1) / 2) * step
        width = own["at_most"] - own["at_least"]
        axes.barh(y, width, 0.8 * step, own["at_least"], color=colour(number), alpha=0.25)
        axes.hlines(y, own["ci_low"], own["ci_high"], color=colour(number), linewidth=1.2)
        axes.plot(own["accuracy"], y, ls="", color=colour(number), marker=marker(number))
        edge = axes.get_yaxis_transform()
        for place, n in zip(y, own["problems" if by == "samples" else "n"], strict=True):
            axes.text(1.01, place, f"n = {n:,}", transform=edge, va="center", fontsize=7)
    axes.set_yticks(np.arange(len(places)), list(map(_ending, places)))
    axes.set_ylim(len(places) - 0.5, -0.5)
    axes.set_title(short(by.replace("_", " ")) + rest, loc="left")
    axes.grid(axis="x", alpha=0.25)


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
        .rename(index=_ending)
        for name in ("accuracy", "text")
    )
    heat_map(
        axes, values, "accuracy", limits=(0, 1), cells=cells if len(order) <= MOST_COLUMNS else None
    )
    axes.set_title(_ending(model), loc="left")


def _cell(row: Any) -> str:
    if pd.isna(row.accuracy):
        return f"{row.n:,} failed"
    text = f"{row.accuracy:.0%}, n = {row.n:,}\n{row.ci_low:.0%} to {row.ci_high:.0%}"
    still_open = round((row.at_most - row.at_least) * row.n)
    return text + (f"\n{still_open:,} open" if still_open else "")
