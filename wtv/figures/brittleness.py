"""The figure of `wtv brittleness`."""

import pandas as pd
from matplotlib.figure import Figure

from wtv.figures.colours import GREY
from wtv.figures.intervals import draw_intervals, interval_legend, rows_height
from wtv.figures.style import PAPER_WIDTH, new_figure, styled


@styled
def drop_figure(table: pd.DataFrame) -> Figure:
    """Each kind of change with its drop in accuracy, the models side by side."""
    models = list(dict.fromkeys(table["model"]))
    height = 1.1 + rows_height(table["kind"].nunique(), len(models))
    figure, (axes,) = new_figure(size=(PAPER_WIDTH, height))
    names = {"drop": "value", "drop_low": "low", "drop_high": "high"}
    names |= {"drop_at_least": "at_least", "drop_at_most": "at_most"}
    points = 100 * table[list(names)].rename(columns=names)
    rows = points.assign(model=table["model"], group=table["kind"], n=table["problems"])
    draw_intervals(axes, rows, models)
    axes.axvline(0, color=GREY, linewidth=1)
    axes.set_xlabel("drop in accuracy, percentage points")
    interval_legend(figure, models, has_open=(rows["at_most"] > rows["at_least"]).any())
    return figure
