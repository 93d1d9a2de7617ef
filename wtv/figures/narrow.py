"""A figure laid out again for a phone's screen."""

from copy import deepcopy

from wtv.figures.style import Figure, styled

PHONE_WIDTH = 4.2  # inches; a phone shows this at about nine tenths of its size
PANEL_HEIGHT = 2.3  # inches, the least for a panel that had neighbours at its side
LEGEND_LINE = 0.17  # inches


@styled
def narrowed(figure: Figure) -> Figure:
    """Return a copy that is `PHONE_WIDTH` wide, with the panels of a grid below each other."""
    figure = deepcopy(figure)
    height = figure.get_figheight()
    panels = [(axes, spec) for axes in figure.axes if (spec := axes.get_subplotspec())]
    grids = {spec.get_gridspec() for _, spec in panels}
    if len(grids) == 1 and (grid := grids.pop()).ncols > 1:
        column = figure.add_gridspec(len(panels))
        for row, (axes, _) in enumerate(panels):
            axes.set_subplotspec(column[row])
            axes.tick_params(labelleft=True)  # its left neighbour may have held the labels
        height = len(panels) * max(0.85 * height / grid.nrows, PANEL_HEIGHT)
    else:  # the cells of a heat map become narrower, and the text in them must follow
        for text in (text for axes in figure.axes if axes.images for text in axes.texts):
            text.set_fontsize(float(text.get_fontsize()) * PHONE_WIDTH / figure.get_figwidth())
    legends, figure.legends = figure.legends, []
    for legend in legends:
        handles = [handle for handle in legend.legend_handles if handle]
        names, title = [text.get_text() for text in legend.texts], legend.get_title().get_text()
        figure.legend(handles, names, title=title, loc="outside lower center")
        height += LEGEND_LINE * len(names)
    for text in [*figure.texts, *(axes.title for axes in figure.axes)]:
        text.set_wrap(True)
    figure.set_size_inches(PHONE_WIDTH, height)
    return figure
