"""The figures of `wtv isotropy`, `topology` and `compare`, and that of the maps' quality."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from wtv.figures.colours import GREY, colour
from wtv.figures.sites import by_site, in_site_order, titled
from wtv.figures.style import heat_map, layer_curves, new_figure, styled
from wtv.geometry.topology import Homology

CENTRINGS = {"": "raw", "_centred": "centred", "_clustered": "centred in each cluster"}
HOMOLOGY_TITLES = ("Components (dimension 0)", "Loops (dimension 1)")


@styled
def isotropy_figure(table: pd.DataFrame) -> Figure:
    """A panel for each kind of measure that the table holds, and each kind of layer."""
    between = "token types" if table["pool"].iloc[0] == "tokens" else "problems"
    wanted = {
        f"cosine between {between}": _centrings("inter_cosine"),
        "cosine within a token type": _centrings("intra_cosine"),
        "intrinsic dimension": {"lid": "maximum likelihood", "twonn": "TwoNN"},
        "clusters": {"clusters": ""},
    }
    known, panels = set(table.dropna(axis=1, how="all")), []
    for site, rows in by_site(table).items():
        for label, curves in wanted.items():
            if drawn := {column: name for column, name in curves.items() if column in known}:
                panels.append((site, rows, label, drawn))
    figure, grid = new_figure(max(1, (len(panels) + 1) // 2), 2, (5, 3))
    for axes, (site, rows, label, drawn) in zip(grid, panels, strict=False):
        layer_curves(axes, rows, drawn, label)
        axes.set_title(site)
        if label == "clusters":
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        if not label.startswith("cosine"):
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    for axes in grid[len(panels) :]:
        axes.remove()
    return figure


def _centrings(measure: str) -> dict[str, str]:
    return {measure + ending: name for ending, name in CENTRINGS.items()}


@styled
def quality_figure(table: pd.DataFrame) -> Figure:
    """How far each layer's map can be trusted."""
    sites = by_site(table.assign(x=table["length_x"].abs(), y=table["length_y"].abs()))
    figure, panels = new_figure(len(sites), 2, (5, 3.2))
    curves = {"trustworthiness": "trustworthiness", "neighbours_kept": "neighbours kept"}
    for (site, rows), kept, length in zip(sites.items(), panels[::2], panels[1::2], strict=True):
        layer_curves(kept, rows, curves, "faithfulness of the map")
        layer_curves(length, rows, {"x": "x", "y": "y"}, "|rank correlation| with length")
        for axes in (kept, length):
            axes.set(title=site, ylim=(0, 1.02))
    return figure


@styled
def topology_figure(table: pd.DataFrame, bars: dict[str, list[Homology]]) -> Figure:
    """The bars of one layer, or the longest bar of each of several."""
    sites = by_site(table.assign(ratio=table["longest"] / table["null_longest"]))
    figure, panels = new_figure(len(sites), 2, (5, 3.6))
    places = [(site, dimension) for site in sites for dimension in (0, 1)]
    for axes, (site, dimension) in zip(panels, places, strict=True):
        rows = sites[site][sites[site]["dimension"] == dimension]
        axes.set_title(titled(HOMOLOGY_TITLES[dimension], site))
        if len(bars) == 1:
            _lifetimes(axes, bars[rows["layer"].iloc[0]][dimension], dimension)
        else:
            layer_curves(axes, rows, {"ratio": ""}, "longest bar over a Gaussian's")
            axes.axhline(1, color=GREY)
    return figure


def _lifetimes(axes: Any, homology: Homology, dimension: int) -> None:
    def draw(bars: np.ndarray, **look: Any) -> Any:
        lengths = np.diff(bars)[:, 0]
        if dimension == 0:  # all components are born at 0, so they go by rank
            return axes.plot(np.arange(len(bars)) + 1, np.sort(lengths)[::-1], ".-", **look)[0]
        return axes.plot(bars[:, 0], lengths, ".", **look)[0]

    null = [draw(bars, color="#C8C8C8", rasterized=True) for bars in homology.null_bars]
    data = draw(homology.bars, color=colour(0))
    line = axes.axhline(homology.threshold, color=colour(3), linestyle="--")
    axes.set(xlabel="born at distance", ylabel="length of the bar", ylim=(0, None))
    if dimension == 0:
        axes.set(xlabel="rank", xscale="log")
        names = ["problems", "Gaussian clouds", "long from here"]
        axes.figure.legend([data, null[0], line], names, loc="outside lower center", ncols=3)


@styled
def cka_figure(matrix: pd.DataFrame) -> Figure:
    """`matrix` has layers for its rows and columns, and the names of its two axes."""
    figure, (axes,) = new_figure(size=(6.4, 5.4))
    matrix = matrix.loc[in_site_order(matrix.index), in_site_order(matrix.columns)]
    cells = matrix.map("{:.2f}".format, na_action="ignore") if max(matrix.shape) <= 10 else None
    heat_map(axes, matrix, "debiased CKA", limits=(0, 1), cells=cells)
    axes.tick_params(labelsize=7)
    return figure
