"""What all figures share: one style, a size for papers, two stock plots and saving.

Draw inside `@styled` functions, on a `new_figure`. pyplot is never used, so no window opens
and no global setting changes. Mathtext is off: a `$` in a label is a dollar sign.
Matplotlib is slow to import, so each function that draws imports what it needs.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np
import pandas as pd

from wtv.errors import WtvError
from wtv.figures.colours import PALETTE, SEQUENTIAL, colour
from wtv.figures.fonts import add_missing_fonts
from wtv.io.files import PathLike, check_writable, replacing
from wtv.layers import block_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure
else:  # for annotations, so that a command which draws nothing need not import matplotlib
    Figure = Any

P = ParamSpec("P")
R = TypeVar("R")

MARKERS = ("o", "s", "^", "D", "v", "P", "X")
FORMATS = ("png", "svg", "pdf")
LONGEST_LABEL = 40
PAPER_WIDTH = 7.0  # inches across both columns of a journal's page

STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.prop_cycle": f"cycler(color={list(PALETTE)})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "figure.titlesize": 9,
    "font.size": 8,
    "image.cmap": SEQUENTIAL,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3,
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "savefig.dpi": 300,
    "svg.hashsalt": "wtv",  # the same figure gives the same bytes
}
_NO_DATE: dict[str, Any] = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}


def styled(draw: Callable[P, R]) -> Callable[P, R]:
    """Run a drawing function under wtv's style."""

    @wraps(draw)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        import matplotlib as mpl
        from matplotlib.figure import Figure

        with mpl.rc_context(STYLE):
            drawn = draw(*args, **kwargs)
            if isinstance(drawn, Figure):
                add_missing_fonts(drawn)
            return drawn

    return wrapper


@styled
def new_figure(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (5.5, 3.4), **subplot: Any
) -> tuple[Figure, list[Any]]:
    """A figure and a flat list of its axes. `size` is that of one panel, in inches.

    A figure wider than a paper's page is narrowed to it, so that its text prints at full size.
    """
    from matplotlib.figure import Figure

    width, height = size[0] * columns, size[1] * rows
    if width > PAPER_WIDTH:
        height *= (PAPER_WIDTH / width) ** 0.5  # by less than the width: labels need their room
        width = PAPER_WIDTH
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, subplot_kw=subplot).flat)


def marker(index: int) -> str:
    return MARKERS[index % len(MARKERS)]


def short(label: object, most: int = LONGEST_LABEL) -> str:
    """A user's value as one line that fits an axis or a legend."""
    text = " ".join("".join(c if c.isprintable() else " " for c in str(label)).split())
    return text if len(text) <= most else text[: most - 1] + "…"


def layer_ticks(axis: Any, layers: Sequence[str], most: int = 7) -> None:
    """Name the layers at 0, 1, ... of an axis. A site that all share is in the panel's title."""
    names = [str(layer) for layer in layers]
    if len({name.removeprefix(block_of(name)) for name in names}) == 1:
        names = [block_of(name) for name in names]
    _even_ticks(axis, names, most)


def _even_ticks(axis: Any, names: Sequence[str], most: int) -> None:
    """The first, the last, and evenly between."""
    step = -(-len(names) // most)
    last = len(names) - 1
    ticks = [tick for tick in range(0, last, step) if last - tick >= step] + [last]
    axis.set_ticks(ticks, [names[tick] for tick in ticks])


@styled
def layer_curves(
    axes: Any,
    table: pd.DataFrame,
    curves: Mapping[str, str],
    ylabel: str = "",
    *,
    bands: Mapping[str, tuple[str, str]] | None = None,
    log: bool = False,
) -> None:
    """Draw columns of a table that has one row a `layer`.

    `curves` maps a column to its legend entry, `bands` a column to those of its interval.
    """
    x = np.arange(len(table))
    lines = []
    for index, column in enumerate(curves):
        values = table[column].to_numpy(float, na_value=np.nan)
        lines += axes.plot(x, values, color=colour(index), marker=marker(index))
        if bands and column in bands:
            low, high = (table[name].to_numpy(float, na_value=np.nan) for name in bands[column])
            if len(table) == 1:  # a band over one point has no width
                axes.vlines(x, low, high, color=colour(index))
            axes.fill_between(x, low, high, color=colour(index), alpha=0.2, linewidth=0)
    layer_ticks(axes.xaxis, table["layer"].tolist())
    axes.set(xlabel="layer", ylabel=ylabel, yscale="log" if log else "linear")
    axes.grid(axis="y", alpha=0.25)
    if len(lines) > 1:
        axes.legend(lines, [short(label) for label in curves.values()])


@styled
def heat_map(
    axes: Any,
    values: pd.DataFrame,
    label: str = "",
    *,
    limits: tuple[float, float] | None = None,
    cells: pd.DataFrame | None = None,
) -> None:
    """Draw a table as colours. `cells`, of the same shape, is the text to write in each cell."""
    low, high = limits or (None, None)
    numbers = values.to_numpy(float, na_value=np.nan)
    image = axes.imshow(numbers, vmin=low, vmax=high, cmap=SEQUENTIAL, aspect="auto")
    axes.figure.colorbar(image, ax=axes, label=label)
    _even_ticks(axes.yaxis, [short(name) for name in values.index], most=40)
    _even_ticks(axes.xaxis, [short(name) for name in values.columns], most=40)
    if sum(len(short(name)) + 2 for name in values.columns) > 50:
        for tick in axes.get_xticklabels():
            tick.set(rotation=60, horizontalalignment="right", rotation_mode="anchor")
    axes.set(xlabel=short(values.columns.name or ""), ylabel=short(values.index.name or ""))
    axes.spines[:].set_visible(False)
    if cells is None:
        return
    for (row, column), number in np.ndenumerate(numbers):
        red, green, blue, opacity = image.to_rgba(np.ma.masked_invalid([number]))[0]
        dark = opacity > 0 and 0.3 * red + 0.59 * green + 0.11 * blue < 0.5
        text, ink = cells.iat[row, column], "white" if dark else "black"
        if pd.notna(text):
            axes.text(column, row, text, ha="center", va="center", fontsize=7, color=ink)


def check_figure_path(path: PathLike, overwrite: bool) -> Path:
    """Refuse an unknown format or an existing file. Call it before the work starts."""
    if Path(path).suffix[1:].lower() not in FORMATS:
        raise WtvError(f"Cannot draw into {path}. End its name with .png, .svg or .pdf.")
    return check_writable(path, overwrite)


@styled
def render(figure: Figure, kind: str) -> bytes:
    """A figure as the bytes of a PNG, SVG or PDF file."""
    from matplotlib.axes import Axes
    from matplotlib.text import Text
    from matplotlib.ticker import LogFormatter, NullFormatter, StrMethodFormatter

    for axes in figure.findobj(Axes):
        for axis in (axes.xaxis, axes.yaxis):
            if isinstance(axis.get_major_formatter(), LogFormatter):  # it would write mathtext
                axis.set_major_formatter(StrMethodFormatter("{x:g}"))
                low, high = sorted(axis.get_view_interval())
                few = high < 10 * low
                axis.set_minor_formatter(StrMethodFormatter("{x:g}") if few else NullFormatter())
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    add_missing_fonts(figure)
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, metadata=_NO_DATE[kind])
    return buffer.getvalue()


def save_figure(figure: Figure, path: PathLike, overwrite: bool) -> None:
    """Write a figure as PNG, SVG or PDF, by the name's ending."""
    path = check_figure_path(path, overwrite)
    with replacing(path, overwrite) as draft:
        draft.write_bytes(render(figure, path.suffix[1:].lower()))
