"""The exposure of a study's problems, by their places."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from wtv.figures.colours import BLACK, MEANINGS
from wtv.figures.style import new_figure, styled

PANELS = {"text_exposure": "has it seen the text?", "answer_exposure": "does it know the answer?"}
MOST_VECTOR_DOTS = 2000


@styled
def exposure_figure(places: pd.DataFrame, order: Sequence[str]) -> Figure:
    """A dot for each problem, in a row for each `place`."""
    names = [name for name in order if (places["place"] == name).any()]
    columns = [column for column in PANELS if column in places]
    figure, panels = new_figure(1, len(columns), size=(7 / len(columns), 1 + 0.45 * len(names)))
    for axes, column in zip(panels, columns, strict=True):
        jitter = np.random.default_rng(0)
        for y, name in enumerate(names):
            x = places.loc[places["place"] == name, column].astype(float).dropna()
            axes.scatter(
                x,
                y + jitter.uniform(-0.25, 0.25, len(x)),
                s=12,
                color=MEANINGS.get(name, BLACK),
                alpha=0.7,
                linewidths=0,
                rasterized=len(x) > MOST_VECTOR_DOTS,
            )
            axes.vlines(x.median(), y - 0.38, y + 0.38, color=BLACK, linewidth=1.2)
        axes.set_yticks(range(len(names)), names)
        axes.tick_params(labelleft=axes is panels[0])
        label = column.replace("_", " ")
        axes.set(xlabel=label, title=PANELS[column].capitalize(), ylim=(-0.6, len(names) - 0.4))
    return figure
