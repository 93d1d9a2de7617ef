"""The figure of `wtv patch`."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from wtv.figures.colours import BLUE, GREY
from wtv.figures.style import layer_ticks, new_figure, styled

LINES = (("restored", "the original's states", BLUE), ("control", "an unrelated problem's", GREY))


@styled
def patch_figure(means: pd.DataFrame, titles: Mapping[str, str]) -> Figure:
    """`means` has a row for each place (`where`) and layer."""
    places = means.groupby("where", sort=False)
    figure, panels = new_figure(1, places.ngroups, size=(2.6, 2.8))
    for axes, (where, rows) in zip(panels, places, strict=True):
        x = np.arange(len(rows))
        for column, name, colour in LINES:
            axes.plot(x, rows[column], "o-", color=colour, label=name)
            low, high = rows[f"{column}_low"], rows[f"{column}_high"]
            axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
        for level in (0, 1):
            axes.axhline(level, color=GREY, linewidth=0.6, linestyle=":")
        layer_ticks(axes.xaxis, rows["layer"].tolist(), most=6)
        axes.set(xlabel="layer", title=titles[str(where)])
    for axes in panels[1:]:
        axes.sharey(panels[0])
    panels[0].autoscale()
    panels[0].set(ylabel="original's answer restored")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
