"""The figure of `wtv trace`."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from wtv.figures.colours import colour
from wtv.figures.style import marker, new_figure, styled


@styled
def trace_figure(curves: pd.DataFrame) -> Figure:
    """`curves` has a row for each `answer` and share `kept`."""
    figure, (likelihood, first) = new_figure(1, 2, size=(3.5, 2.8))
    for index, (name, curve) in enumerate(curves.groupby("answer", sort=False)):
        look = {"color": colour(index), "marker": marker(index)}
        likelihood.plot(curve["kept"], curve["median_logp"], label=name, **look)
        first.plot(curve["kept"], curve["ranked_first"], **look)
        first.fill_between(
            curve["kept"], curve["low"], curve["high"], color=colour(index), alpha=0.15, linewidth=0
        )
    likelihood.set(ylabel="median log-probability")
    first.set(ylabel="ranked first, with 95% interval", ylim=(-0.02, 1.02))
    first.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (likelihood, first):
        axes.set(xlabel="share of the response kept")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="y", alpha=0.25)
    figure.legend(*likelihood.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure
