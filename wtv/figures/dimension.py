"""The figures of `wtv dim` and `wtv pca`."""

from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from wtv.figures.colours import SEQUENTIAL, class_colours, colour
from wtv.figures.sites import by_site, titled
from wtv.figures.style import layer_ticks, marker, new_figure, short, styled
from wtv.labels.variables import Variable

FLOOR = 1e-9  # of the variance; below it a spectrum shows only rounding


@styled
def dimension_figure(
    table: pd.DataFrame, spectra: Sequence[np.ndarray], groups: Variable | None
) -> Figure:
    """d(eps) by layer, where there are several, beside the `spectra` of the table's rows."""
    table = table.assign(spectrum=pd.Series(spectra, dtype=object))
    if "dump" in table:  # each dump is drawn at the first one's layers
        is_first = table["dump"] == table["dump"].iloc[0]
        table["layer"] = table["first_layer"].where(~is_first, table["layer"])
        table = table.dropna(subset="layer")
    subjects = [column for column in ("dump", "group") if column in table]
    if subjects:  # one curve for each is all that can be read
        table = table[table["eps"] == table["eps"].iloc[0]]
        table = table.assign(subject=table[subjects].agg(", ".join, axis=1))
    inks = _inks(table, groups)
    sites, columns = by_site(table), 2 if table["layer"].nunique() > 1 else 1
    figure, panels = new_figure(len(sites), columns, size=(5.2, 3.6))
    for number, (site, rows) in enumerate(sites.items()):
        own = panels[number * columns : (number + 1) * columns]
        if columns == 2:
            _curves(own[0], rows, inks)
            own[0].set_title(site)
        _spectra(own[-1], rows, inks, site)
    pool, counted = table["pool"].iloc[0], f"{table['rows'].iloc[0]:,} rows"
    figure.suptitle(f"pool {pool}, {counted}" if pd.notna(pool) else counted)
    return figure


def _inks(table: pd.DataFrame, groups: Variable | None) -> dict[str, str]:
    """The colour of each dump or group. A class has the one that it has in every picture."""
    if "subject" not in table:
        return {}
    if groups is not None and groups.classes is not None and "dump" not in table:
        return class_colours(groups)
    return {name: colour(index) for index, name in enumerate(table["subject"].unique())}


def _curves(axes: Any, rows: pd.DataFrame, inks: dict[str, str]) -> None:
    layers, shares = rows["layer"].unique().tolist(), rows["eps"].unique()
    label = f"d({shares[0]:g})" if len(shares) == 1 else "d(eps)"
    kinds = {"dim": ""}
    if "dim_without_sinks" in rows and inks:
        kinds, label = {"dim_without_sinks": ""}, f"{label} without sinks"
    elif "dim_without_sinks" in rows:
        kinds = {"dim": "with sinks", "dim_without_sinks": "without sinks"}
    lines: dict[str, Any] = {}
    for key, part in rows.groupby("subject" if inks else "eps", sort=False):
        name = str(key) if inks else f"d({key:g})"
        for column, kind in kinds.items():
            x, y = part["layer"].map(layers.index), part[column].to_numpy(float, na_value=np.nan)
            ink = inks.get(name, colour(len(lines)))
            (lines[f"{name} {kind}"],) = axes.plot(x, y, color=ink, marker=marker(len(lines)))
    if len(lines) > 1 and not inks:  # the spectra beside it have the legend of dumps and groups
        axes.legend(lines.values(), map(short, lines))
    layer_ticks(axes.xaxis, layers, most=8)
    axes.set(xlabel="layer", ylabel=label, ylim=(0, 1.05 * axes.get_ylim()[1]))
    axes.grid(axis="y", alpha=0.25)
    axes.locator_params(axis="y", integer=True)


def _spectra(axes: Any, rows: pd.DataFrame, inks: dict[str, str], site: str) -> None:
    """One for each layer or, where dumps or groups are compared, for each at the middle layer."""
    layers, title = rows["layer"].unique().tolist(), "spectrum"
    if inks:
        layer = layers[len(layers) // 2]
        shown, title = rows[rows["layer"] == layer], f"spectrum of layer {layer}"
        lines = [_line(axes, row.spectrum, inks[row.subject]) for row in shown.itertuples()]
        axes.legend(lines, map(short, shown["subject"]))
    else:
        scale = mpl.cm.ScalarMappable(mpl.colors.Normalize(0, max(len(layers) - 1, 1)), SEQUENTIAL)
        for number, shares in enumerate(rows.drop_duplicates("layer")["spectrum"]):
            _line(axes, shares, scale.to_rgba(np.array(number)))
        if len(layers) > 1:
            layer_ticks(axes.figure.colorbar(scale, ax=axes, label="layer").ax.yaxis, layers)
    if "dim_without_sinks" in rows:
        title += " without sinks"
    axes.set_title(titled(title, site))
    axes.set(xscale="log", yscale="log", xlabel="component", ylabel="share of the variance")


def _line(axes: Any, shares: np.ndarray, ink: Any) -> Any:
    shares = shares[shares > FLOOR]
    dot = "o" if len(shares) == 1 else ""
    return axes.plot(np.arange(len(shares)) + 1, shares, color=ink, linewidth=1, marker=dot)[0]


@styled
def components_figure(table: pd.DataFrame) -> Figure:
    """Each component's share of the variance, and their running sum."""
    figure, (axes,) = new_figure()
    axes.bar(table["component"], table["share"], color=colour(0), label="each component")
    total = table["cumulative_share"]
    axes.plot(table["component"], total, color=colour(1), marker="o", label="all so far")
    axes.set(xlabel="component", ylabel="share of the variance", ylim=(0, None))
    axes.set_title(f"Layer {table['layer'].iloc[0]}")
    axes.locator_params(axis="x", integer=True)
    axes.legend()
    return figure
