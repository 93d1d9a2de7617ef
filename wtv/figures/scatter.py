"""Points in two or three dimensions, coloured by a number or by classes."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from wtv.analysis.maps import LayerMap
from wtv.figures.style import GREY, PALETTE, new_figure, short, styled
from wtv.labels.variables import Variable, as_variable

NO_VALUE = "#D4D4D4"
# The same meaning has the same colour in every picture, however the counts fall.
MEANINGS = {
    "correct": PALETTE[0],
    "true": PALETTE[0],
    "wrong": PALETTE[3],
    "false": PALETTE[3],
    "mixed": PALETTE[4],
    "undecided": PALETTE[1],
}
_IN_THE_CORNER = {"bbox_to_anchor": (-0.17, 1.02), "fontsize": 7, "title_fontsize": 8}


def class_colours(variable: Variable) -> dict[str, str]:
    """Each class's colour, the largest first. Those past the palette's end share grey."""
    names = list(variable.counts)
    if set(names) <= set(MEANINGS) and len({MEANINGS[name] for name in names}) == len(names):
        return {name: MEANINGS[name] for name in names}
    return {name: PALETTE[n] if n < len(PALETTE) else GREY for n, name in enumerate(names)}


def is_skewed(numbers: np.ndarray) -> bool:
    """Whether a few large values would squeeze the rest into one colour of a linear scale."""
    known = numbers[np.isfinite(numbers)]
    return bool(len(known) and known.min() > 0 and known.max() > 5 * np.median(known))


@styled
def scatter(axes: Any, places: np.ndarray, variable: Variable | None, size: float = 0) -> None:
    """Draw `places` (n, 2 or 3) in a shuffled order, so that no class hides the others."""
    order = np.random.default_rng(0).permutation(len(places))
    places = places[order]
    size = size or float(np.clip(25_000 / len(places), 3, 40))
    look: dict[str, Any] = {"linewidths": 0, "rasterized": len(places) > 5000}
    look |= {"depthshade": False} if places.shape[1] == 3 else {}
    if variable is None:
        axes.scatter(*places.T, s=size, color=PALETTE[0], **look)
    elif variable.numbers is None:
        _by_class(axes, places, variable.take(order), size, look)
    else:
        numbers = variable.numbers[order]
        known = np.isfinite(numbers)
        axes.scatter(*places[~known].T, s=size, color=NO_VALUE, **look)
        scale = LogNorm() if is_skewed(numbers) else None
        dots = axes.scatter(*places[known].T, s=size, c=numbers[known], norm=scale, **look)
        if places.shape[1] == 2:
            axes.figure.colorbar(dots, ax=axes, label=short(variable.name), shrink=0.7, pad=0.02)
        else:  # in a corner that the box leaves free: the layout cannot place it beside 3-D axes
            corner = axes.inset_axes((0, 0.95, 0.3, 0.02), in_layout=False)
            bar = axes.figure.colorbar(dots, cax=corner, orientation="horizontal")
            bar.set_label(short(variable.name), fontsize=8)
            corner.tick_params(labelsize=7)


def _by_class(
    axes: Any, places: np.ndarray, variable: Variable, size: float, look: dict[str, Any]
) -> None:
    """A problem with several classes is a dot with rings."""
    colours, sets = class_colours(variable), variable.classes or []
    rings = [
        (row, colours.get(name, NO_VALUE), size * (1 - ring / max(len(names), 1)) ** 1.5)
        for row, names in enumerate(sets)
        for ring, name in enumerate(names or [""])
    ]
    rows, inks, sizes = map(list, zip(*rings, strict=True))
    axes.scatter(*places[rows].T, s=sizes, c=inks, **look)
    counts = variable.counts
    entries = [(f"{short(n, 28)} ({counts[n]:,})", c) for n, c in colours.items() if c != GREY]
    if len(colours) > len(entries):
        entries.append((f"{len(colours) - len(entries):,} more", GREY))
    if empty := sum(not names for names in sets):
        entries.append((f"no value ({empty:,})", NO_VALUE))
    axes.legend(
        [Line2D([], [], marker="o", markersize=6, linestyle="", color=c) for _, c in entries],
        [text for text, _ in entries],
        title=short(variable.name),
        alignment="left",
        loc="upper left",
        **({"bbox_to_anchor": (1, 1)} if places.shape[1] == 2 else _IN_THE_CORNER),
    ).set_in_layout(places.shape[1] == 2)


@styled
def map_figure(drawn: LayerMap, variable: Variable | None) -> Figure:
    """`variable` has a value for every problem of the dump."""
    places = drawn.map.coordinates
    solid = places.shape[1] == 3
    figure, (axes,) = new_figure(
        size=(8, 6.4 if solid else 5.4), projection="3d" if solid else None
    )
    scatter(axes, places, variable and variable.take(drawn.rows))
    axes.set(**dict(zip(("xlabel", "ylabel", "zlabel"), drawn.axis_labels, strict=False)))
    axes.set_title(f"{drawn.title}\n{drawn.caption}")
    if solid:
        axes.set_box_aspect(None, zoom=0.9)
    return figure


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
    sinks = bool(view["sink"].any())
    count = len(columns) + sinks
    rows = 2 if count == 4 else 1
    figure, panels = new_figure(rows, count // rows, (5.2, 4.2), projection="3d")
    for axes, column in zip(panels, columns, strict=False):
        token_space(axes, view, column)
        axes.set_title(f"Layer {layer} by {column}" + ", without sinks" * sinks)
    if sinks:
        kinds = as_variable("token", np.where(view["sink"], "sink", "other"))
        scatter(panels[-1], view[["x", "y", "z"]].to_numpy(), kinds, size=8)
        _principal_labels(panels[-1])
        panels[-1].set_title("The sinks, on the same axes")
    return figure


def _principal_labels(axes: Any) -> None:
    axes.set(xlabel="PC 1", ylabel="PC 2", zlabel="PC 3")
    axes.locator_params(nbins=4)
    axes.tick_params(labelsize=7, pad=0)
    axes.set_box_aspect(None, zoom=0.92)
