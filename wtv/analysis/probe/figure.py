"""The figure of `wtv probe`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from wtv.figures.colours import GREY, colour
from wtv.figures.sites import by_site, titled
from wtv.figures.style import Figure, heat_map, layer_ticks, marker, new_figure, short, styled
from wtv.geometry.scores import METRIC_NAMES

WITH_INTERVALS = ("score", "difference", "lead", "within", "change", "test")


def interval_names(name: str) -> tuple[str, str]:
    return ("low", "high") if name == "score" else (f"{name}_low", f"{name}_high")


@styled
def probe_figure(table: pd.DataFrame, target: str) -> Figure:
    """Draw the scores, and beside them the difference on which the main finding rests."""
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
    """Draw one column, with its interval if it has one."""
    ink = colour(index)
    (line,) = axes.plot(x, rows[column].to_numpy(float), color=ink, marker=marker(index))
    if column in WITH_INTERVALS:
        low, high = (rows[name].to_numpy(float) for name in interval_names(column))
        if len(rows) == 1:  # a band over one point has no width
            axes.vlines(x, low, high, color=ink)
        axes.fill_between(x, low, high, color=ink, alpha=0.2, linewidth=0)
    axes.grid(axis="y", alpha=0.25)
    return line


def _beside_baselines(axes: Any, x: Any, rows: pd.DataFrame) -> dict[str, Any]:
    drawn = rows.dropna(axis=1, how="all")
    names = {"score": "hidden states", "text_baseline": "the text's words"}
    names |= {"length_baseline": "length", "shuffled": "shuffled labels"}
    names["test"] = "states, on the test dump"
    if rows["metric"].iloc[0] == "auroc":  # the score within problems is always an AUROC
        names["within"] = "states, within problems"
    for column in drawn.filter(regex="^(?!test_|within_).*_baseline$"):
        names.setdefault(column, short(column.removesuffix("_baseline")))
    shown = [column for column in names if column in drawn]
    return {names[column]: _line(axes, x, rows, column, at) for at, column in enumerate(shown)}


def _draw_lead(axes: Any, x: Any, rows: pd.DataFrame, metric: str) -> None:
    _line(axes, x, rows, "lead", 0)
    axes.axhline(0, color=GREY)
    axes.set_title("Better than every baseline where\nthe 95% band lies above 0")
    axes.set_ylabel(f"{metric}\nminus the best baseline's")


def _name_layers(axes: Any, layers: list[str]) -> None:
    layer_ticks(axes.xaxis, layers, most=8)
    axes.set_xlabel("layer")


def _layers(scores: Any, gains: Any, rows: pd.DataFrame, metric: str) -> dict[str, Any]:
    x = np.arange(len(rows))
    legend = _beside_baselines(scores, x, rows)
    _draw_lead(gains, x, rows, metric)
    for axes in (scores, gains):
        _name_layers(axes, rows["layer"].tolist())
    return legend


def _along_response(curve: Any, lead: Any, rows: pd.DataFrame, metric: str) -> dict[str, Any]:
    """Draw the layer that the main finding judges, and the lead there or in every layer."""
    best = rows.loc[rows["score"].idxmax()]
    if best["lead_low"] <= 0 < rows["lead_low"].max():
        best = rows.loc[rows["lead"].idxmax()]
    at_best = rows[rows["layer"] == best["layer"]]
    legend = _beside_baselines(curve, at_best["share"], at_best)
    curve.set(title=f" at layer {best['layer']}", xlabel="share of the response")
    if rows["layer"].nunique() == 1:
        _draw_lead(lead, at_best["share"], at_best, metric)
        lead.set_xlabel("share of the response")
        return legend
    scores, lows = (
        rows.pivot(index="layer", columns="share", values=name).loc[rows["layer"].unique()]
        for name in ("score", "lead_low")
    )
    marks = lows.map(lambda low: "•" if low > 0 else None)
    heat_map(lead, scores.rename_axis(columns="share of the response"), metric, cells=marks)
    layer_ticks(lead.yaxis, scores.index.tolist(), most=12)
    lead.set_title("Every layer. A dot marks a score\nthat beats every baseline")
    return legend


def _dumps(scores: Any, changes: Any, rows: pd.DataFrame, metric: str) -> dict[str, Any]:
    """Draw each dump by the first one's layers or, for a marked pool, along the response."""
    first = rows[rows["dump"] == rows["dump"].iloc[0]]
    layers = first["layer"].tolist()
    paired = rows.get("first_layer", rows["layer"])
    rows = rows.assign(layer=paired.where(rows["dump"] != first["dump"].iloc[0], rows["layer"]))
    if _is_curve(rows):
        layers = [first.loc[first["score"].idxmax(), "layer"]]
        scores.set_title(f" at layer {layers[0]}")
    legend = {}
    for index, (name, curve) in enumerate(rows.groupby("dump", sort=False)):
        curve = curve[curve["layer"].isin(layers)]
        x = curve["share"] if _is_curve(rows) else curve["layer"].map(layers.index).astype(float)
        legend[short(name)] = _line(scores, x, curve, "score", index)
        if index and "change" in curve:
            low, high = (
                curve["change"] - curve["change_margin"],
                curve["change"] + curve["change_margin"],
            )
            _line(changes, x, curve.assign(change_low=low, change_high=high), "change", index)
    changes.axhline(0, color=GREY)
    changes.set_title("Different from the first dump where\nthe 95% band leaves out 0")
    changes.set_ylabel(f"{metric} minus that of {short(first['dump'].iloc[0], 20)}")
    for axes in (scores, changes):
        if _is_curve(rows):
            axes.set_xlabel("share of the response")
        else:
            _name_layers(axes, layers)
    return legend
