"""The figure of `wtv probe`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from wtv.figures.colours import GREY, colour
from wtv.figures.sites import by_site, titled
from wtv.figures.style import heat_map, layer_ticks, marker, new_figure, short, styled
from wtv.geometry.scores import METRIC_NAMES

CURVES = {
    "score": "hidden states",
    "text_baseline": "TF-IDF",
    "length_baseline": "length",
    "shuffled": "shuffled labels",
    "difficulty_baseline": "difficulty",
    "position_baseline": "position",
    "within": "states, within problems",
}
BANDS = {
    "score": ("low", "high"),
    "difference": ("difference_low", "difference_high"),
    "within": ("within_low", "within_high"),
    "change": ("change_low", "change_high"),
}


@styled
def probe_figure(table: pd.DataFrame, target: str) -> Figure:
    """Scores on the left. On the right, a paired difference or all layers along the response."""
    sites = by_site(table)
    figure, panels = new_figure(len(sites), 2, (5, 3.6))
    draw: Callable[..., dict[str, Any]] = _along_response if _is_curve(table) else _layers
    if "dump" in table:
        draw = _dumps
    metric = METRIC_NAMES[table["metric"].iloc[0]]
    legend: dict[str, Any] = {}
    for (site, rows), left, right in zip(sites.items(), panels[::2], panels[1::2], strict=True):
        legend |= draw(left, right, rows, metric)
        left.set_ylabel(metric)
        left.set_title(titled(f"Predicting {short(target)}{left.get_title()}", site))
    # Below the panels, since the curves span them.
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=min(len(legend), 4))
    return figure


def _is_curve(table: pd.DataFrame) -> bool:
    return "share" in table and table["share"].nunique() > 1


def _line(axes: Any, x: Any, rows: pd.DataFrame, column: str, index: int) -> Any:
    """One column, with its interval if it has one."""
    ink = colour(index)
    (line,) = axes.plot(x, rows[column].to_numpy(float), color=ink, marker=marker(index))
    if column in BANDS:
        low, high = (rows[name].to_numpy(float) for name in BANDS[column])
        if len(rows) == 1:  # a band over one point has no width
            axes.vlines(x, low, high, color=ink)
        axes.fill_between(x, low, high, color=ink, alpha=0.2, linewidth=0)
    axes.grid(axis="y", alpha=0.25)
    return line


def _beside_baselines(axes: Any, x: Any, rows: pd.DataFrame) -> dict[str, Any]:
    drawn = set(rows.dropna(axis=1, how="all"))
    if rows["metric"].iloc[0] != "auroc":  # the score within problems is always an AUROC
        drawn.discard("within")
    return {
        name: _line(axes, x, rows, column, index)
        for index, (column, name) in enumerate(CURVES.items())
        if column in drawn
    }


def _name_layers(axes: Any, layers: list[str]) -> None:
    layer_ticks(axes.xaxis, layers, most=8)
    axes.set_xlabel("layer")


def _layers(scores: Any, gains: Any, rows: pd.DataFrame, metric: str) -> dict[str, Any]:
    x = np.arange(len(rows))
    legend = _beside_baselines(scores, x, rows)
    _line(gains, x, rows, "difference", 0)
    gains.axhline(0, color=GREY)
    gains.set(title="Paired difference, with its 95% interval", ylabel=f"{metric} minus TF-IDF's")
    for axes in (scores, gains):
        _name_layers(axes, rows["layer"].tolist())
    return legend


def _along_response(curve: Any, grid: Any, rows: pd.DataFrame, metric: str) -> dict[str, Any]:
    layer = rows.loc[rows["score"].idxmax(), "layer"]
    own = rows[rows["layer"] == layer]
    legend = _beside_baselines(curve, own["share"], own)
    curve.set(title=f" at layer {layer}", xlabel="share of the response")
    if rows["layer"].nunique() == 1:
        _line(grid, own["share"], own, "difference", 0)
        grid.axhline(0, color=GREY)
        grid.set(xlabel="share of the response", ylabel=f"{metric} minus TF-IDF's")
        grid.set_title("Paired difference, with its 95% interval")
        return legend
    scores = rows.pivot(index="layer", columns="share", values="score").loc[rows["layer"].unique()]
    heat_map(grid, scores.rename_axis(columns="share of the response"), metric)
    layer_ticks(grid.yaxis, scores.index.tolist(), most=12)
    grid.set_title("Every layer")
    return legend


def _dumps(scores: Any, changes: Any, rows: pd.DataFrame, metric: str) -> dict[str, Any]:
    """By the first dump's layers or, for a marked pool, along the response at its best layer."""
    first = rows[rows["dump"] == rows["dump"].iloc[0]]
    layers = first["layer"].tolist()
    paired = rows.get("first_layer", rows["layer"])
    rows = rows.assign(layer=paired.where(rows["dump"] != first["dump"].iloc[0], rows["layer"]))
    if _is_curve(rows):
        layers = [first.loc[first["score"].idxmax(), "layer"]]
        scores.set_title(f" at layer {layers[0]}")
    legend = {}
    for index, (name, own) in enumerate(rows.groupby("dump", sort=False)):
        own = own[own["layer"].isin(layers)]
        x = own["share"] if _is_curve(rows) else own["layer"].map(layers.index).astype(float)
        legend[short(name)] = _line(scores, x, own, "score", index)
        if index and "change" in own:
            _line(changes, x, own, "change", index)
    changes.axhline(0, color=GREY)
    changes.set_title("Paired difference, with its 95% interval")
    changes.set_ylabel(f"{metric} minus that of {short(first['dump'].iloc[0], 20)}")
    for axes in (scores, changes):
        if _is_curve(rows):
            axes.set_xlabel("share of the response")
        else:
            _name_layers(axes, layers)
    return legend
