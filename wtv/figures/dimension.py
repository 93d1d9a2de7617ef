"""The effective dimension by layer, and the spectra behind it."""

from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from wtv.analysis.dimension import Dimensions, LayerSpectrum
from wtv.figures.style import (
    SEQUENTIAL,
    colour,
    layer_curves,
    layer_ticks,
    new_figure,
    short,
    styled,
)

FLOOR = 1e-9  # of the variance; below it a spectrum shows only rounding


@styled
def dimension_figure(result: Dimensions) -> Figure:
    """d(eps) by layer, where there are several, beside the eigenvalues."""
    layers = list(dict.fromkeys(each.layer for each in result.spectra))
    figure, axes = new_figure(1, 1 + (len(layers) > 1), size=(5.2, 3.6))
    if len(layers) > 1:
        _curves(axes[0], result, layers)
    if result.spectra[0].group is None:
        _spectra_by_layer(axes[-1], result.spectra)
    else:
        _spectra_by_group(axes[-1], result.spectra, layers[len(layers) // 2])
    axes[-1].set(xscale="log", yscale="log", xlabel="component", ylabel="share of the variance")
    rows = f"{result.spectra[0].whole.count:,} rows"
    figure.suptitle(f"pool {result.pool}, {rows}" if result.pool else rows, fontsize=10)
    return figure


def _curves(axes: Any, result: Dimensions, layers: list[str]) -> None:
    table = pd.DataFrame(result.records)
    grouped, tokens = "group" in table, result.pool == "tokens"
    kinds = {"dim": "with sinks", "dim_without_sinks": "without sinks"} if tokens else {"dim": ""}
    if grouped:  # one curve a group is all that can be read
        kinds = {"dim_without_sinks" if tokens else "dim": ""}
        table = table[table["eps"] == result.eps[0]]
    several = table["eps"].nunique() > 1
    curves: dict[str, np.ndarray] = {}
    for key, part in table.groupby("group" if grouped else "eps", sort=False):
        name = str(key) if grouped else f"d({key:g})" * several
        curves |= {f"{name} {kind}".strip(): part[c].to_numpy() for c, kind in kinds.items()}
    label = "d(eps)" if several else f"d({result.eps[0]:g})"
    numbered = pd.DataFrame({str(n): values for n, values in enumerate(curves.values())})
    legend = dict(zip(numbered.columns, curves, strict=True))
    suffix = " without sinks" * (grouped and tokens)
    layer_curves(axes, numbered.assign(layer=layers), legend, label + suffix)
    axes.set_ylim(bottom=0)
    axes.locator_params(axis="y", integer=True)


def _line(axes: Any, each: LayerSpectrum, ink: Any) -> Any:
    shares = (each.without_sinks or each.whole).shares
    shares = shares[shares > FLOOR]
    dot = "o" if len(shares) == 1 else ""
    return axes.plot(np.arange(len(shares)) + 1, shares, color=ink, linewidth=1, marker=dot)[0]


def _spectra_by_layer(axes: Any, spectra: list[LayerSpectrum]) -> None:
    scale = mpl.cm.ScalarMappable(mpl.colors.Normalize(0, max(len(spectra) - 1, 1)), SEQUENTIAL)
    for number, each in enumerate(spectra):
        _line(axes, each, scale.to_rgba(np.array(number)))
    if len(spectra) > 1:
        bar = axes.figure.colorbar(scale, ax=axes, label="layer")
        layer_ticks(bar.ax.yaxis, [each.layer for each in spectra])
    axes.set_title("spectrum without sinks" if spectra[0].without_sinks else "spectrum")


def _spectra_by_group(axes: Any, spectra: list[LayerSpectrum], layer: str) -> None:
    shown = [each for each in spectra if each.layer == layer]
    lines = [_line(axes, each, colour(number)) for number, each in enumerate(shown)]
    axes.legend(lines, [short(each.group) for each in shown])
    axes.set_title(f"spectrum of layer {layer}" + " without sinks" * bool(shown[0].without_sinks))
