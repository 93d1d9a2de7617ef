"""The figure of `wtv lens`."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from wtv.figures.colours import BLUE, GREY
from wtv.figures.style import layer_ticks, new_figure, styled


@styled
def lens_figure(table: pd.DataFrame, problems: pd.DataFrame) -> Figure:
    """`table` has the layers of each of `problems` in turn."""
    layers = table["layer"].unique().tolist()
    x = np.arange(len(layers))
    known = (problems["answer_rank"] == 1).to_numpy()
    groups = (("ranked first in the end", known, BLUE), ("not ranked first", ~known, GREY))
    figure, panels = new_figure(1, 2, size=(3.5, 2.8))
    for axes, column in zip(panels, ("logp", "rank"), strict=True):
        values = table[column].to_numpy(float).reshape(len(problems), len(layers))
        for name, chosen, colour in groups:
            if chosen.any():
                low, median, high = np.quantile(values[chosen], [0.25, 0.5, 0.75], axis=0)
                axes.plot(x, median, "o-", color=colour, label=f"{name} ({chosen.sum():,})")
                axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
        layer_ticks(axes.xaxis, layers, most=7)
        axes.set(xlabel="layer")
        axes.grid(axis="y", alpha=0.25)
    panels[0].set(ylabel="log-probability of the answer")
    panels[1].set(ylabel="rank of the answer", yscale="log")
    panels[1].invert_yaxis()
    title = "Median and middle half of the problems whose answer is"
    handles, names = panels[0].get_legend_handles_labels()
    figure.legend(handles, names, title=title, loc="outside lower center", ncols=2)
    return figure
