"""The figure of `wtv recall`."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure

from wtv.figures.colours import GREY, RED
from wtv.figures.style import layer_curves, layer_ticks, new_figure, styled


@styled
def recall_figure(table: pd.DataFrame, signals: Sequence[str]) -> Figure:
    """A panel for each of six signals. The rows of `table` that have no layer are baselines."""
    inside = table["layer"].notna()
    baseline = table.loc[table["auroc"][~inside].idxmax()]
    layers = pd.DataFrame({"layer": table["layer"][inside].unique()})
    figure, panels = new_figure(2, 3, size=(3.1, 2.3), ylim=(0, 1.02))
    for axes, name in zip(panels, signals, strict=True):
        curve = layers.merge(table[table["signal"] == name], how="left")
        layer_curves(axes, curve, {"auroc": name}, "AUROC", bands={"auroc": ("low", "high")})
        axes.axhline(0.5, color=GREY, linewidth=1)
        line = axes.axhline(baseline["auroc"], color=RED, linestyle="--", linewidth=1)
        axes.set_title(name.replace("_", " "))
        layer_ticks(axes.xaxis, layers["layer"].tolist(), most=5)
    figure.legend([line], [f"best baseline: {baseline['signal']}"], loc="outside lower center")
    return figure
