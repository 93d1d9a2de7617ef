"""`wtv topology`: components and loops of the problems' cloud, by layer."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pandas as pd

from wtv.analysis.result import Outputs, Result
from wtv.analysis.states import (
    DumpLike,
    middle_layer,
    opened,
    over_layers,
    problem_inputs,
    sample_problems,
)
from wtv.errors import listing
from wtv.figures.colours import GREY, colour
from wtv.figures.sites import by_site, titled
from wtv.figures.style import Figure, layer_curves, new_figure, styled
from wtv.geometry.sampling import TooLittleData, attempt, first_of_each
from wtv.geometry.topology import CLEARLY_LONGER, Homology, persistence
from wtv.io.files import PathLike
from wtv.kernels.device import select_backend
from wtv.keywords import public
from wtv.layers import LayerSpec
from wtv.options import Device, Distance, PoolName, Positive, Range
from wtv.store.pooled import problem_pool, problem_states

FEATURES = ("gap", "loop")  # of the dimensions 0 and 1
HOMOLOGY_TITLES = ("Components (dimension 0)", "Loops (dimension 1)")


@dataclass(frozen=True, repr=False, eq=False)
class Topology(Result):
    """`table` has one row a layer and dimension, and `bars` the bars behind each."""

    bars: dict[str, list[Homology]]

    def figure(self) -> Figure:
        return topology_figure(self.table, self.bars)


@public
def topology(
    dump: DumpLike,
    *,
    layers: LayerSpec | None = None,
    pool: PoolName | None = None,
    distance: Distance = "euclidean",
    nulls: Positive = 19,
    sample: Annotated[int, Range(10, 5000)] = 400,
    plot: PathLike | None = None,
    seed: int = 0,
    device: Device = "auto",
    overwrite: bool = False,
) -> Topology:
    """Look for gaps and loops that a Gaussian cloud lacks.

    This is persistent homology in dimensions 0 (components) and 1 (loops). A bar is long if it is
    1.5 times the longest in any of the Gaussian clouds, which have the problems' covariance.

    Args:
        layers: The layers to take: all, or a list such as 0,5-8,final. Default: the middle one.
        nulls: The number of Gaussian clouds to compare with.
    """
    outputs, backend = Outputs(plot, overwrite=overwrite), select_backend(device)
    with opened(dump) as source:
        names = source.select_layers(middle_layer(source.layers) if layers is None else layers)
        chosen = problem_pool(source, pool)
        rows = sample_problems(first_of_each(problem_inputs(source, chosen)), sample, seed)

        def measure(layer: str) -> tuple[list[Homology], int] | TooLittleData:
            points = problem_states(source, layer, chosen, rows)
            return attempt(persistence, points, distance, nulls, seed, backend)

        found = over_layers(measure, source, names, len(rows), backend)
    bars, records, left_out = {}, [], []
    for layer, each in zip(names, found, strict=True):
        if isinstance(each, TooLittleData):
            left_out.append(f"Layer {layer} is left out. {each}")
            continue
        bars[layer], points = each
        about = {"layer": layer, "pool": chosen, "points": points}
        records += [about | _record(*pair) for pair in enumerate(bars[layer])]
    if not bars:
        raise TooLittleData(str(found[-1]))
    table = pd.DataFrame(records)
    result = Topology(table, [*_findings(table, nulls), *left_out], bars)
    outputs.save(table, result.figure)
    return result


def _record(dimension: int, homology: Homology) -> dict[str, Any]:
    return {
        "dimension": dimension,
        "bars": len(homology.bars),
        "long_bars": homology.long,
        "longest": homology.longest,
        "null_longest": float(np.median(homology.null_longest)),
        "p_value": homology.p_value,
    }


def _findings(table: pd.DataFrame, nulls: int) -> list[str]:
    findings = []
    for dimension in (1, 0):
        rows, feature = table[table["dimension"] == dimension], FEATURES[dimension]
        long = rows[rows["long_bars"] > 0]
        if long.empty:
            where = f"layer {rows['layer'].iloc[0]}" if len(rows) == 1 else "any of these layers"
            findings.append(f"The problems form no clear {feature} at {where}.")
        else:
            counts = listing(f"{row.long_bars} at layer {row.layer}" for row in long.itertuples())
            findings.append(f"The problems form clear {feature}s: {counts}.")
    limits = (
        f"A loop or a gap is clear (a long bar) if it is {CLEARLY_LONGER} times as large as any in "
        f"{nulls} random clouds with the same spread as the {table['points'].max():,} problems. "
        "One far outlier is enough for a gap."
    )
    return [*findings, limits]


@styled
def topology_figure(table: pd.DataFrame, bars: dict[str, list[Homology]]) -> Figure:
    """The bars of one layer, or the longest bar of each of several."""
    sites = by_site(table.assign(ratio=table["longest"] / table["null_longest"]))
    figure, panels = new_figure(len(sites), 2, (5, 3.6))
    places = [(site, dimension) for site in sites for dimension in (0, 1)]
    for axes, (site, dimension) in zip(panels, places, strict=True):
        rows = sites[site][sites[site]["dimension"] == dimension]
        axes.set_title(titled(HOMOLOGY_TITLES[dimension], site))
        if len(bars) == 1:
            _lifetimes(axes, bars[rows["layer"].iloc[0]][dimension], dimension)
        else:
            layer_curves(axes, rows, {"ratio": ""}, "longest bar over a Gaussian's")
            axes.axhline(1, color=GREY)
    return figure


def _lifetimes(axes: Any, homology: Homology, dimension: int) -> None:
    def draw(bars: np.ndarray, **look: Any) -> Any:
        lengths = np.diff(bars)[:, 0]
        if dimension == 0:  # all components are born at 0, so they go by rank
            return axes.plot(np.arange(len(bars)) + 1, np.sort(lengths)[::-1], ".-", **look)[0]
        return axes.plot(bars[:, 0], lengths, ".", **look)[0]

    null = [draw(bars, color="#C8C8C8", rasterized=True) for bars in homology.null_bars]
    data = draw(homology.bars, color=colour(0))
    line = axes.axhline(homology.threshold, color=colour(3), linestyle="--")
    axes.set(xlabel="born at distance", ylabel="length of the bar", ylim=(0, None))
    if dimension == 0:
        axes.set(xlabel="rank", xscale="log")
        names = ["problems", "Gaussian clouds", "long from here"]
        axes.figure.legend([data, null[0], line], names, loc="outside lower center", ncols=3)
