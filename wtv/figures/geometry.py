"""The figures of `wtv isotropy`, `cluster`, `topology`, `compare` and `probe`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.cluster.hierarchy import dendrogram

from wtv.analysis.clusters import Clustering
from wtv.analysis.probes import Probes
from wtv.figures.scatter import scatter
from wtv.figures.style import GREY, colour, heat_map, layer_curves, new_figure, short, styled
from wtv.geometry.clusters import NOISE
from wtv.geometry.spaces import principal_axes
from wtv.geometry.topology import Homology
from wtv.labels.variables import as_variable

CENTRINGS = {"": "raw", "_centred": "centred", "_clustered": "centred in each cluster"}
METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced": "balanced accuracy",
    "auroc": "AUROC",
    "spearman": "rank correlation",
}
LEAVES = 40


@styled
def isotropy_figure(table: pd.DataFrame) -> Figure:
    """A panel for each kind of measure that the table holds."""
    between = "token types" if table["pool"].iloc[0] == "tokens" else "problems"
    wanted = {
        f"cosine between {between}": {f"inter_cosine{k}": v for k, v in CENTRINGS.items()},
        "cosine within a token type": {f"intra_cosine{k}": v for k, v in CENTRINGS.items()},
        "clusters": {"clusters": ""},
        "intrinsic dimension": {"lid": "maximum likelihood", "twonn": "TwoNN"},
    }
    known = set(table.dropna(axis=1, how="all"))
    panels = {y: {c: v for c, v in curves.items() if c in known} for y, curves in wanted.items()}
    panels = {ylabel: curves for ylabel, curves in panels.items() if curves}
    rows = 2 if len(panels) == 4 else 1
    figure, axes = new_figure(rows, max(len(panels) // rows, 1), (5, 3.2))
    for panel, (ylabel, curves) in zip(axes, panels.items(), strict=False):
        layer_curves(panel, table, curves, ylabel)
        if ylabel == "clusters":
            panel.yaxis.set_major_locator(MaxNLocator(integer=True))
        if not ylabel.startswith("cosine"):
            panel.set_ylim(0, 1.05 * panel.get_ylim()[1])
    return figure


@styled
def quality_figure(table: pd.DataFrame) -> Figure:
    """How far each layer's map can be trusted."""
    figure, (kept, length) = new_figure(1, 2, (5, 3.2))
    curves = {"trustworthiness": "trustworthiness", "neighbours_kept": "neighbours kept"}
    layer_curves(kept, table, curves, "faithfulness of the map")
    sizes = table.assign(length_x=table["length_x"].abs(), length_y=table["length_y"].abs())
    layer_curves(
        length, sizes, {"length_x": "x", "length_y": "y"}, "|rank correlation| with length"
    )
    for axes in (kept, length):
        axes.set_ylim(0, 1.02)
    return figure


@styled
def cluster_figure(clustering: Clustering) -> Figure:
    """The clusters on two principal axes, the classes in each, and the tree if there is one."""
    found = clustering.found
    classes = next((v for v in clustering.variables if len(v.counts) > 1), None)
    figure, axes = new_figure(1, 1 + (classes is not None) + (found.tree is not None), (5.2, 4))
    names = [None if label == NOISE else label for label in found.labels]
    places = principal_axes(clustering.points, 2).project(clustering.points)
    scatter(axes[0], places, as_variable("cluster", names, "category"))
    axes[0].set(xlabel="PC 1", ylabel="PC 2", title=f"Layer {clustering.layer}")
    if classes is not None:
        top = list(classes.counts)[:12]
        member = pd.DataFrame(
            [{n: float(n in own) for n in top if own} for own in classes.classes or []]
        )
        shares = member.groupby(found.labels).mean().set_axis([short(n, 22) for n in top], axis=1)
        shares = shares.rename(index={NOISE: "noise"}).rename_axis("cluster").T
        cells = shares.map("{:.0%}".format) if shares.shape[1] <= 10 else None
        heat_map(axes[1], shares, "share of the cluster", limits=(0, 1), cells=cells)
        axes[1].set_title(short(classes.name))
    if found.tree is not None:
        _tree(axes[-1], found.tree, found.count)
    return figure


def _tree(axes: Any, tree: np.ndarray, count: int) -> None:
    dendrogram(
        tree,
        p=LEAVES,
        truncate_mode="lastp",
        ax=axes,
        link_color_func=lambda _: "#444444",
        leaf_label_func=lambda n: str(int(tree[n - len(tree) - 1, 3])) if n > len(tree) else "1",
        leaf_rotation=90,
        leaf_font_size=6,
    )
    if 1 < count <= len(tree):
        axes.axhline(tree[[-count, 1 - count], 2].mean(), color=colour(3), linestyle="--")
    axes.set(xlabel="problems in the branch", ylabel="Ward distance", title=f"Cut into {count}")


@styled
def topology_figure(table: pd.DataFrame, found: dict[str, list[Homology]]) -> Figure:
    """The bars of one layer, or the longest bar of each of several."""
    figure, panels = new_figure(1, 2, (5, 3.6))
    for dimension, axes in enumerate(panels):
        axes.set_title(("Components", "Loops")[dimension] + f" (dimension {dimension})")
        if len(found) == 1:
            _lifetimes(axes, next(iter(found.values()))[dimension], dimension)
            continue
        rows = table[table["dimension"] == dimension]
        rows = rows.assign(ratio=rows["longest"] / rows["null_longest"])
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
    if dimension == 0:
        names = ["problems", "Gaussian clouds", "long from here"]
        axes.figure.legend([data, null[0], line], names, loc="outside lower center", ncols=3)
    axes.set(ylabel="length of the bar", xlabel="born at distance" if dimension else "rank")
    axes.set(xscale="linear" if dimension else "log", ylim=(0, None))


@styled
def cka_figure(matrix: pd.DataFrame, rows: str = "layer", columns: str = "layer") -> Figure:
    figure, (axes,) = new_figure(size=(6.4, 5.4))
    cells = matrix.map("{:.2f}".format, na_action="ignore") if max(matrix.shape) <= 10 else None
    named = matrix.rename_axis(index=rows, columns=columns)
    heat_map(axes, named, "debiased CKA", limits=(0, 1), cells=cells)
    axes.tick_params(labelsize=7)
    return figure


@styled
def probe_figure(probes: Probes) -> Figure:
    """The scores beside their baselines, and the paired gain over TF-IDF."""
    table, metric = probes.table, METRIC_NAMES[probes.table["metric"].iloc[0]]
    figure, (scores, gains) = new_figure(1, 2, (5, 3.6))
    curves = {
        "score": "hidden states",
        "text_baseline": "TF-IDF",
        "length_baseline": "length",
        "shuffled": "shuffled labels",
    }
    layer_curves(scores, table, curves, metric, bands={"score": ("low", "high")})
    scores.get_legend().remove()  # it would cover a curve, since those span the panel
    figure.legend(scores.lines, curves.values(), loc="outside lower left", ncols=len(curves))
    scores.set_title(f"Predicting {short(probes.target)}")
    interval = {"difference": ("difference_low", "difference_high")}
    layer_curves(gains, table, {"difference": ""}, f"{metric} minus TF-IDF's", bands=interval)
    gains.axhline(0, color=GREY)
    gains.set_title("Paired difference, with its 95% interval")
    return figure
