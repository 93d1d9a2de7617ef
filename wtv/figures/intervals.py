"""Figures with their intervals, one group a line and the models side by side."""

from typing import Any

import numpy as np
import pandas as pd

from wtv.figures.colours import GREY, colour
from wtv.figures.style import marker, short

MOST_GROUPS = 25
INCHES_A_ROW = 0.2
LONGEST_NAME = 40


def rows_height(groups: int, models: int) -> float:
    """In inches."""
    return INCHES_A_ROW * max(1, 0.65 * models) * min(groups, MOST_GROUPS)


def ending(label: str) -> str:
    """Paths and domains differ at their ends."""
    return short(label if len(label) <= LONGEST_NAME else "…" + label[1 - LONGEST_NAME :])


def draw_intervals(axes: Any, rows: pd.DataFrame, models: list[str]) -> None:
    """`rows` has model, group, n, value, the interval low to high, and at_least to at_most."""
    groups = list(dict.fromkeys(rows["group"]))[:MOST_GROUPS]
    lines = {group: line for line, group in enumerate(groups)}
    step = 0.8 / len(models)
    for number, model in enumerate(models):
        own = rows[(rows["model"] == model) & rows["group"].isin(lines)]
        y = own["group"].map(lines).to_numpy(float) + (number - (len(models) - 1) / 2) * step
        width = own["at_most"] - own["at_least"]
        axes.barh(y, width, 0.8 * step, own["at_least"], color=colour(number), alpha=0.25)
        axes.hlines(y, own["low"], own["high"], color=colour(number), linewidth=1.2)
        axes.plot(own["value"], y, ls="", color=colour(number), marker=marker(number))
        edge = axes.get_yaxis_transform()
        for line, n in zip(y, own["n"], strict=True):
            axes.text(1.01, line, f"n = {n:,}", transform=edge, va="center", fontsize=7)
    axes.use_sticky_edges = False
    axes.set_yticks(np.arange(len(groups)), list(map(ending, groups)))
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.grid(axis="x", alpha=0.25)


def interval_legend(figure: Any, models: list[str], has_open: bool) -> None:
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    entries: list[tuple[Any, str]] = [
        (Line2D([], [], color=colour(number), marker=marker(number), ls=""), ending(model))
        for number, model in enumerate(models)
    ]
    entries.append((Line2D([], [], color=GREY), "95% interval"))
    if has_open:
        entries.append((Patch(color=GREY, alpha=0.3, linewidth=0), "what it could still be"))
    figure.legend(*zip(*entries, strict=True), loc="outside lower center", ncols=3)
