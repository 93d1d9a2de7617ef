"""Points in two or three dimensions, coloured by a number or by classes."""

from typing import Any

import numpy as np
import pandas as pd

from wtv.figures.colours import BLUE, NO_VALUE, class_colours, is_skewed
from wtv.figures.style import Figure, new_figure, short, styled
from wtv.labels.variables import Variable, as_variable

MOST_IN_LEGEND = 20
MOST_AS_VECTORS = 1000  # more dots are stored as a picture, which keeps an SVG or PDF small
_IN_THE_CORNER = {"bbox_to_anchor": (-0.17, 1.02), "fontsize": 7, "title_fontsize": 8}


@styled
def scatter(
    axes: Any,
    coordinates: np.ndarray,
    variable: Variable | None,
    size: float = 0,
    rows: np.ndarray | None = None,
) -> None:
    """Draw `coordinates` (n, 2 or 3) in a shuffled order, so that no class hides the others.

    `rows` (n,) says which of the variable's values each place has. Colours are chosen from all
    of its values, so a sample is coloured as the whole is.
    """
    from matplotlib.colors import LogNorm, Normalize

    order = np.random.default_rng(0).permutation(len(coordinates))
    coordinates = coordinates[order]
    rows = order if rows is None else rows[order]
    size = size or float(np.clip(15_000 / len(coordinates), 2, 25))
    look: dict[str, Any] = {"linewidths": 0, "rasterized": len(coordinates) > MOST_AS_VECTORS}
    if coordinates.shape[1] == 3:
        look["depthshade"] = False
    if variable is None:
        axes.scatter(*coordinates.T, s=size, color=BLUE, **look)
    elif variable.numbers is None:
        colours, shown = class_colours(variable), variable.take(rows)
        _by_class(axes, coordinates, shown, colours, size, look)
        _legend(axes, shown, colours, is_flat=coordinates.shape[1] == 2)
    else:
        numbers = variable.numbers[rows]
        known = np.isfinite(numbers)
        scale = LogNorm() if is_skewed(variable.numbers) else Normalize()
        scale.autoscale(variable.numbers[np.isfinite(variable.numbers)])
        axes.scatter(*coordinates[~known].T, s=size, color=NO_VALUE, **look)
        dots = axes.scatter(*coordinates[known].T, s=size, c=numbers[known], norm=scale, **look)
        _colour_bar(axes, dots, short(variable.name), is_flat=coordinates.shape[1] == 2)


def _by_class(
    axes: Any,
    coordinates: np.ndarray,
    variable: Variable,
    colours: dict[str, str],
    size: float,
    look: dict[str, Any],
) -> None:
    """A problem with several classes is a dot with rings."""
    from matplotlib.colors import to_rgba_array

    rows, inks, sizes = [], [], []
    for row, names in enumerate(variable.classes or []):
        own_inks = [colours[name] for name in names] or [NO_VALUE]
        for ring, ink in enumerate(own_inks):
            rows.append(row)
            inks.append(ink)
            sizes.append(size * (1 - ring / len(own_inks)) ** 1.5)
    distinct, index = np.unique(inks, return_inverse=True)  # parsing a colour is slow
    order = np.argsort(np.array(inks) != NO_VALUE, kind="stable")  # no value lies underneath
    faces = to_rgba_array(distinct)[index]
    axes.scatter(*coordinates[rows][order].T, s=np.array(sizes)[order], c=faces[order], **look)


def _legend(axes: Any, variable: Variable, colours: dict[str, str], is_flat: bool) -> None:
    from matplotlib.lines import Line2D

    counts = variable.counts
    names = [name for name in colours if name in counts]
    entries = [(f"{short(name, 28)} ({counts[name]:,})", colours[name]) for name in names]
    if len(entries) > MOST_IN_LEGEND:
        entries[MOST_IN_LEGEND:] = [(f"and {len(entries) - MOST_IN_LEGEND:,} more", "none")]
    if empty := sum(not own for own in variable.classes or []):
        entries.append((f"no value ({empty:,})", NO_VALUE))
    is_tall = len(entries) > 4 * axes.figure.get_figheight()  # about four entries fit an inch
    legend = axes.legend(
        [Line2D([], [], marker="o", markersize=5, linestyle="", color=ink) for _, ink in entries],
        [text for text, _ in entries],
        title=short(variable.name),
        alignment="left",
        loc="upper left",
        ncols=2 if is_tall else 1,
        handletextpad=0.1,
        columnspacing=0.4,
        **({"bbox_to_anchor": (1, 1)} if is_flat else _IN_THE_CORNER),
    )
    legend.set_in_layout(is_flat)


def _colour_bar(axes: Any, dots: Any, label: str, is_flat: bool) -> None:
    if is_flat:
        axes.figure.colorbar(dots, ax=axes, label=label, shrink=0.7, pad=0.02)
        return
    # In a corner that the box leaves free: the layout cannot place it beside 3-D axes.
    corner = axes.inset_axes((0, 0.95, 0.3, 0.02), in_layout=False)
    axes.figure.colorbar(dots, cax=corner, orientation="horizontal", label=label)
    corner.tick_params(labelsize=7)


@styled
def token_space(axes: Any, view: pd.DataFrame, column: str) -> None:
    """One 3-D panel of the points of `Isotropy.view` that are not sinks."""
    view = view[~view["sink"]]
    variable = as_variable(column, view[column], "category" if column == "cluster" else "number")
    scatter(axes, view[["x", "y", "z"]].to_numpy(), variable)
    _principal_labels(axes)


@styled
def view_figure(view: pd.DataFrame, layer: str, columns: list[str]) -> Figure:
    """A panel for each colouring, and one from further away that shows the sinks."""
    has_sinks = bool(view["sink"].any())
    count = len(columns) + 1 if has_sinks else len(columns)
    across = min(count, 2)
    figure, panels = new_figure(-(-count // across), across, (3.5, 3.3), projection="3d")
    for axes, column in zip(panels, columns, strict=False):
        token_space(axes, view, column)
        title = f"Layer {layer} by {column}"
        axes.set_title(f"{title}, without sinks" if has_sinks else title)
    if has_sinks:
        axes = panels[count - 1]
        kinds = as_variable("token", np.where(view["sink"], "sink", "other"))
        scatter(axes, view[["x", "y", "z"]].to_numpy(), kinds, size=8)
        _principal_labels(axes)
        axes.set_title("The sinks, on the same axes")
    for spare in panels[count:]:
        spare.remove()
    return figure


def _principal_labels(axes: Any) -> None:
    axes.set(xlabel="PC 1", ylabel="PC 2", zlabel="PC 3")
    axes.locator_params(nbins=4)
    axes.tick_params(labelsize=7, pad=0)
    axes.set_box_aspect(None, zoom=0.88)
