"""The figures of a diff."""

from typing import Any

import numpy as np
import pandas as pd

from wtv.figures.colours import BLACK, BLUE, GREY, RED
from wtv.figures.style import Figure, layer_curves, new_figure, styled
from wtv.jobs.diff.tables import PREFIXES


@styled
def loss_figure(texts: pd.DataFrame, problems: pd.DataFrame, groups: pd.Series | None) -> Figure:
    figure, panels = new_figure(1, len(texts), size=(3.4, 2.4))
    names = pd.Series("all problems", problems.index) if groups is None else groups
    for axes, text in zip(panels, texts["text"], strict=True):
        change = problems[f"{PREFIXES[text]}loss_change"].dropna()
        edges = np.histogram_bin_edges(change, min(30, 2 * int(len(change) ** 0.5) + 1))
        for name, changes in change.groupby(names):
            ink = RED if name == texts.get("learnt", [None])[0] else BLUE
            axes.hist(changes, edges, color=ink, alpha=0.55, label=f" {name!s:.24}")
        axes.axvline(0, color=BLACK, linewidth=0.8)
        axes.set(xlabel=f"change in the {text}'s loss (nats a token)", ylabel="problems")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


@styled
def swap_figure(swaps: pd.DataFrame) -> Figure:
    by_text = swaps.groupby("text", sort=False)
    size = (2.1, 1 + 0.18 * by_text.size().max())
    figure, panels = new_figure(by_text.ngroups, 2, size=size)
    for (text, rows), removed, harm in zip(by_text, panels[::2], panels[1::2], strict=True):
        _draw_swaps(removed, rows, "removed", 100, f"% of the {text}s'\ngap removed")
        _draw_swaps(harm, rows, "harm", 1, "harm to the other\ngroup (nats a token)")
        removed.axvline(100, color=GREY, linewidth=0.6, linestyle=":")
        names = rows["first"].astype(str) + "–" + rows["last"].astype(str)
        removed.set_yticks(range(len(rows)), names + (" " + rows["part"]).replace(" both", ""))
        removed.set_ylabel("blocks from the parent")
    return figure


def _draw_swaps(axes: Any, rows: pd.DataFrame, column: str, scale: float, label: str) -> None:
    y, ink = np.arange(len(rows)), RED if column == "removed" else BLUE
    axes.axvline(0, color=GREY, linewidth=0.6)
    axes.hlines(y, scale * rows[f"{column}_low"], scale * rows[f"{column}_high"], color=ink)
    for shown, marker in ((~rows["damage"], "o"), (rows["damage"], "x")):
        axes.plot(scale * rows[column][shown], y[shown], marker, color=ink, markersize=4)
    axes.set(xlabel=label, ylim=(len(rows) - 0.5, -0.5), yticks=[])


@styled
def layer_figure(texts: pd.DataFrame, layers: pd.DataFrame) -> Figure:
    figure, (axes,) = new_figure(size=(5, 2.8))
    curves = {"change": "all problems"}
    if "difference" in layers:
        curves = {f"{side}_change": f" {texts[side][0]}" for side in ("other", "learnt")}
    bands = {name: (f"{name}_low", f"{name}_high") for name in curves}
    layer_curves(axes, layers, curves, "relative change in the states", bands=bands)
    return figure
