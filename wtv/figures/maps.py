"""The figure of `wtv map`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from wtv.figures.colours import GREY
from wtv.figures.scatter import scatter
from wtv.figures.style import new_figure, styled
from wtv.labels.variables import Variable

MOST_PATHS = 60  # more lines would hide each other and the dots


@styled
def map_figure(
    places: np.ndarray,
    variable: Variable | None,
    *,
    title: str,
    axis_labels: Sequence[str],
    rows: np.ndarray | None = None,
    paths: Sequence[np.ndarray] = (),
) -> Figure:
    """`places` (n, 2 or 3) as dots. `rows` (n,) says which of the variable's values each has.

    Each of `paths` lists places to join by a line, in order, such as the steps of a solution.
    """
    is_solid = places.shape[1] == 3
    size = (7, 5.8) if is_solid else (7, 4.6)
    figure, (axes,) = new_figure(size=size, projection="3d" if is_solid else None)
    scatter(axes, places, variable, rows=rows)
    if len(paths):
        title += "\n" + _draw_paths(axes, places, paths)
    axes.set(**dict(zip(("xlabel", "ylabel", "zlabel"), axis_labels, strict=False)))
    axes.set_title(title)
    if is_solid:
        axes.set_box_aspect(None, zoom=0.9)
    return figure


def _draw_paths(axes: Any, places: np.ndarray, paths: Sequence[np.ndarray]) -> str:
    """Draw the paths, or an even sample of them, and return the words that explain them."""
    shown = np.linspace(0, len(paths) - 1, min(len(paths), MOST_PATHS)).astype(int)
    for index in shown:
        axes.plot(*places[paths[index]].T, color=GREY, linewidth=0.5, alpha=0.7, zorder=0)
    ends = places[[paths[index][-1] for index in shown]]
    axes.plot(*ends.T, "o", markersize=6, markerfacecolor="none", color="black", mew=0.5)
    return f"Lines follow {len(shown):,} of {len(paths):,} responses, each to its end in a ring"
