"""The figure of `wtv cluster`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.cluster.hierarchy import dendrogram

from wtv.figures.colours import colour
from wtv.figures.scatter import scatter
from wtv.figures.style import heat_map, new_figure, short, styled
from wtv.geometry.clusters import NOISE, Clusters
from wtv.labels.variables import Variable, as_variable

MOST_CLASSES = 12
MOST_WITH_NUMBERS = 15  # clusters; more leave no room for a number in each cell
LEAVES = 40


@styled
def cluster_figure(
    places: np.ndarray, found: Clusters, classes: Variable | None, layer: str
) -> Figure:
    """The clusters on two principal axes, the `classes` in each, and the tree if there is one."""
    count = 1 + sum(each is not None for each in (classes, found.tree))
    figure, _ = new_figure(size=(7, 0.8 + 3.2 * count))
    figure.clear()  # a grid of its own gives each panel its own margin for a legend or a colour bar
    grid = figure.add_gridspec(count)
    panels = [figure.add_subplot(grid[row].subgridspec(1, 1)[0]) for row in range(count)]
    numbers = [None if label == NOISE else label for label in found.labels]
    scatter(panels[0], places, as_variable("cluster", numbers, "category"))
    panels[0].set(xlabel="PC 1", ylabel="PC 2", title=f"Layer {layer}")
    if classes is not None:
        _classes(panels[1], found.labels, classes)
    if found.tree is not None:
        _tree(panels[-1], found.tree, found.count)
    return figure


def _classes(axes: Any, labels: np.ndarray, classes: Variable) -> None:
    top = list(classes.counts)[:MOST_CLASSES]
    is_member = pd.DataFrame(
        [{name: float(name in own) for name in top if own} for own in classes.classes or []]
    )
    shares = is_member.groupby(labels).mean().rename(columns=lambda name: short(name, 22))
    shares = shares.rename(index={NOISE: "noise"}).rename_axis("cluster").T
    cells = shares.map("{:.0%}".format) if shares.shape[1] <= MOST_WITH_NUMBERS else None
    heat_map(axes, shares, "share of the cluster", limits=(0, 1), cells=cells)
    axes.set_title(short(classes.name))


def _tree(axes: Any, tree: np.ndarray, count: int) -> None:
    points = len(tree) + 1

    def size_of(node: int) -> str:
        return str(int(tree[node - points, 3])) if node >= points else "1"

    dendrogram(
        tree,
        p=LEAVES,
        truncate_mode="lastp",
        ax=axes,
        link_color_func=lambda _: "#444444",
        leaf_label_func=size_of,
        leaf_rotation=90,
        leaf_font_size=6,
    )
    if 1 < count < points:
        axes.axhline(tree[[-count, 1 - count], 2].mean(), color=colour(3), linestyle="--")
    axes.set(xlabel="problems in the branch", ylabel="Ward distance", title=f"Cut into {count}")
