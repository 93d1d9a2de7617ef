"""`wtv isotropy`: the measures of Cai et al. 2021 for each layer of a dump."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd

from wtv.analysis.result import Outputs, Result
from wtv.analysis.states import (
    DumpLike,
    opened,
    over_layers,
    problem_inputs,
    some_of,
    states_at,
    token_inputs,
)
from wtv.analysis.wording import span_by_layer
from wtv.errors import WtvError
from wtv.figures.scatter import view_figure
from wtv.figures.sites import by_site
from wtv.figures.style import Figure, layer_curves, new_figure, styled
from wtv.geometry.clusters import Clusters, k_means
from wtv.geometry.cosines import cluster_cosines, type_cosines
from wtv.geometry.intrinsic import intrinsic_dimension
from wtv.geometry.sampling import TooLittleData, sample_rows
from wtv.geometry.spaces import principal_axes
from wtv.io.files import PathLike
from wtv.kernels.backend import CPU, Backend
from wtv.kernels.device import select_backend
from wtv.keywords import public
from wtv.layers import LayerSpec
from wtv.options import Device, PoolName, Range, as_list
from wtv.problems.tokens import TEMPLATE
from wtv.store.pooled import problem_pool
from wtv.store.reader import Dump

DRAWN_POINTS, FITTED_POINTS = 8000, 20_000
# As in the paper: up to 15 clusters are tried, and under this silhouette there is one.
MOST_CLUSTERS, WEAK_SILHOUETTE = 15, 0.1

CENTRINGS = {"": "raw", "_centred": "centred", "_clustered": "centred in each cluster"}


@dataclass(frozen=True)
class Cloud:
    """One layer's points. With a pooled state, each problem is a type of its own."""

    rows: np.ndarray  # (n,) of dump.tokens, or of dump.problems
    points: np.ndarray  # (n, width)
    types: np.ndarray  # (n,)
    sink_rows: np.ndarray
    sinks: np.ndarray  # (sinks, width)

    @classmethod
    def pooled(cls, rows: np.ndarray, points: np.ndarray) -> "Cloud":
        return cls(rows, points, rows, rows[:0], points[:0])


@dataclass(frozen=True)
class Measures:
    """The settings of the measures. `rows` bounds the points read, `sample` the quadratic steps."""

    dump: Dump
    pool: str
    rows: int = 100_000
    sample: int = 2000
    neighbours: int = 100
    keep_sinks: bool = False
    keep_template: bool = False
    seed: int = 0
    backend: Backend = CPU

    @cached_property
    def chosen_rows(self) -> np.ndarray:
        if self.pool != "tokens":
            return sample_rows(len(self.dump), self.rows, self.seed)
        offered = np.flatnonzero((self.dump.roles != TEMPLATE) | self.keep_template)
        return offered[sample_rows(len(offered), self.rows, self.seed)]

    @cached_property
    def _inputs(self) -> np.ndarray:
        """A hash for each row, equal for states that were computed from the same input."""
        if self.pool == "tokens":
            return token_inputs(self.dump)
        return problem_inputs(self.dump, self.pool)

    def cloud(self, layer: str) -> Cloud:
        rows = self.chosen_rows
        if self.pool != "tokens":
            return Cloud.pooled(rows, states_at(self.dump, layer, self.pool, rows))
        is_sink = self.dump.sinks(layer)[rows]
        states = states_at(self.dump, layer, "tokens", rows)
        kept = np.flatnonzero(~is_sink | self.keep_sinks)
        if len(kept) < 2:
            raise TooLittleData(f"Layer {layer} has under two tokens that are not sinks.")
        points, types = some_of(states, kept), self.dump.ids[rows[kept]]
        return Cloud(rows[kept], points, types, rows[is_sink], states[is_sink])

    def clusters(self, cloud: Cloud) -> Clusters:
        """k-means at the best silhouette, or one cluster if even that is weak."""
        try:
            return k_means(
                cloud.points,
                sample=self.sample,
                seed=self.seed,
                backend=self.backend,
                most=MOST_CLUSTERS,
                weakest=WEAK_SILHOUETTE,
            )
        except TooLittleData:
            return Clusters(np.zeros(len(cloud.rows), int), np.nan)

    def record(self, layer: str, cloud: Cloud, found: Clusters | None) -> dict[str, Any]:
        """One row of the table. Without the clusters `found`, it lacks what needs them."""
        points, types = cloud.points, cloud.types
        cosines = {
            "": type_cosines(points, types),
            "_centred": type_cosines(points, types, centre=True),
        }
        if found and found.count > 1:
            cosines["_clustered"] = cluster_cosines(points, types, found.labels)
        elif found:
            cosines["_clustered"] = cosines["_centred"]
        dimension = intrinsic_dimension(
            points, self.neighbours, self.sample, self.seed, self.backend, self._inputs[cloud.rows]
        )
        record: dict[str, Any] = {"layer": layer, "pool": self.pool, "points": len(points)}
        record |= {f"inter_cosine{kind}": each.inter for kind, each in cosines.items()}
        record |= {f"intra_cosine{kind}": each.intra for kind, each in cosines.items()}
        if found:
            record |= {"clusters": found.count, "silhouette": found.silhouette}
        record |= {"lid": dimension.lid, "twonn": dimension.twonn}
        record["duplicates"] = len(points) - dimension.distinct
        return record | _about_sinks(cloud) if self.pool == "tokens" else record

    def view(self, layer: str) -> pd.DataFrame:
        """Points on the first three principal axes, with their cluster, position and frequency.

        The axes are those of the measured points. Sinks are placed on them, and flagged.
        """
        cloud = self.cloud(layer)
        fitted = sample_rows(len(cloud.rows), FITTED_POINTS, self.seed)
        axes = principal_axes(cloud.points[fitted], 3, self.backend)
        shown = sample_rows(len(cloud.rows), DRAWN_POINTS, self.seed)
        shown = shown[~np.isin(cloud.rows[shown], cloud.sink_rows)]
        sinks = sample_rows(len(cloud.sinks), DRAWN_POINTS // 8, self.seed)
        places = axes.project(np.concatenate([cloud.points[shown], cloud.sinks[sinks]]))
        view = pd.DataFrame(places, columns=["x", "y", "z"])
        view["sink"] = np.arange(len(view)) >= len(shown)
        view["cluster"] = np.r_[self.clusters(cloud).labels[shown], np.full(len(sinks), -1)]
        if self.pool == "tokens":
            tokens = self.dump.tokens.iloc[np.r_[cloud.rows[shown], cloud.sink_rows[sinks]]]
            view["position"] = tokens["position"].to_numpy()
            view["frequency"] = np.bincount(self.dump.ids)[tokens["id"]]
        return view


@dataclass(frozen=True, repr=False, eq=False)
class Isotropy(Result):
    """`table` has one row a layer."""

    @classmethod
    def of(cls, records: Sequence[dict[str, Any]], measures: Measures) -> "Isotropy":
        table = pd.DataFrame(records)
        return cls(table, _findings(table, measures))

    def summary(self) -> pd.DataFrame:
        return self.table.drop(columns="pool").dropna(axis=1, how="all")

    def figure(self) -> Figure:
        return isotropy_figure(self.table)


@public
def isotropy(
    dump: DumpLike,
    *,
    layers: LayerSpec = "all",
    pool: PoolName | None = None,
    rows: Annotated[int, Range(10)] = 100_000,
    sample: int = 2000,
    neighbours: Annotated[int, Range(3, 1000)] = 100,
    keep_sinks: bool = False,
    keep_template: bool = False,
    plot: PathLike | None = None,
    view: PathLike | None = None,
    colour: Literal["cluster", "position", "frequency"] | Sequence[str] = (),
    seed: int = 0,
    device: Device = "auto",
    overwrite: bool = False,
) -> Isotropy:
    """Measure cones, clusters and intrinsic dimension by layer.

    The measures are those of Cai et al. 2021, with TwoNN beside them. Sinks are counted apart.

    Args:
        pool (POOL): The states to take. Default: tokens where the dump has them, else mean.
        rows: The most points to read of a layer.
        sample: The number of points at which silhouettes and dimensions are taken.
        neighbours: The neighbours of a point that its intrinsic dimension is estimated from.
        keep_sinks: Measure sinks with the other tokens.
        keep_template: Measure the template's tokens too.
        view (FILE): Save a 3-D view of the last of the layers.
        colour: Colour the view by this. Default: a panel for each.
    """
    outputs, views = Outputs(plot, overwrite=overwrite), Outputs(view, overwrite=overwrite)
    if colour and not view:
        raise WtvError("--colour is for the 3-D view. Name its file with --view FILE.")
    with opened(dump) as source:
        measures = Measures(
            source,
            _chosen_pool(source, pool),
            rows=rows,
            sample=sample,
            neighbours=neighbours,
            keep_sinks=keep_sinks,
            keep_template=keep_template,
            seed=seed,
            backend=select_backend(device),
        )
        names, columns = source.select_layers(layers), _view_columns(colour, measures.pool)

        def measure(layer: str) -> dict[str, Any]:
            cloud = measures.cloud(layer)
            return measures.record(layer, cloud, measures.clusters(cloud))

        records = over_layers(measure, source, names, len(measures.chosen_rows), measures.backend)
        result = Isotropy.of(records, measures)
        draw_view = partial(_view_figure, measures, names[-1], columns)
        outputs.save(result.table, result.figure, lambda: views.save(result.table, draw_view))
    return result


def _chosen_pool(dump: Dump, pool: str | None) -> str:
    if pool is None and "tokens" in dump.pools:
        return "tokens"
    if pool and pool.lower() == "tokens":
        dump.array(dump.layers[0], "tokens")  # refuses, and says how to get them
        return "tokens"
    return problem_pool(dump, pool)


def _view_columns(colour: str | Sequence[str], pool: str) -> list[str]:
    usable = ["cluster", "position", "frequency"] if pool == "tokens" else ["cluster"]
    wanted = list(dict.fromkeys(as_list(colour)))
    if set(wanted) - set(usable):
        raise WtvError(
            "A view is coloured by cluster, position or frequency, and only tokens have the last "
            "two. Extract with --pool tokens."
        )
    return wanted or usable


def _view_figure(measures: Measures, layer: str, columns: list[str]) -> Figure:
    return view_figure(measures.view(layer), layer, columns)


def _about_sinks(cloud: Cloud) -> dict[str, Any]:
    """How many sinks there are, and their median length over that of the measured points."""
    if not len(cloud.sinks):
        return {"sinks": 0, "sink_norm": np.nan}
    sink, usual = (np.median(np.vecdot(each, each)) for each in (cloud.sinks, cloud.points))
    return {"sinks": len(cloud.sinks), "sink_norm": float(np.sqrt(sink / usual))}


def _findings(table: pd.DataFrame, measures: Measures) -> list[str]:
    between = "token types" if measures.pool == "tokens" else "problems"
    findings = []
    if cosines := span_by_layer(table, "inter_cosine", ".2f"):
        sentence = (
            f"The mean cosine between the states of two {between} is {cosines}, where 1 means "
            "the same direction and 0 unrelated ones."
        )
        if table["inter_cosine_centred"].notna().any():
            largest = table["inter_cosine_centred"].abs().max()
            sentence += f" Once the mean is taken off, it is within {largest:.3f} of 0."
        findings.append(sentence)
    if dimensions := span_by_layer(table, "lid", ".1f"):
        findings.append(
            "The number of directions in which a state has close neighbours (its intrinsic "
            f"dimension) is {dimensions}. It rises with the number of points, so compare it only "
            "at an equal number."
        )
    if "clusters" in table:
        findings.append(
            f"{(table['clusters'] > 1).sum()} of {len(table)} layers have clusters whose "
            f"separation (the silhouette, from 0 to 1) is {WEAK_SILHOUETTE} or more."
        )
    unit = "token" if measures.pool == "tokens" else measures.pool
    points = table["points"].max()
    limits = f"A layer has up to {points:,} {unit} states."
    if points > measures.sample:
        sampled = "Separations and dimensions" if "clusters" in table else "Dimensions"
        limits += f" {sampled} are taken at {measures.sample:,} of them."
    return [*findings, limits]


@styled
def isotropy_figure(table: pd.DataFrame) -> Figure:
    """A panel for each kind of measure that the table holds, and each kind of layer."""
    from matplotlib.ticker import MaxNLocator

    between = "token types" if table["pool"].iloc[0] == "tokens" else "problems"
    wanted = {
        f"cosine between {between}": _centrings("inter_cosine"),
        "cosine within a token type": _centrings("intra_cosine"),
        "intrinsic dimension": {"lid": "maximum likelihood", "twonn": "TwoNN"},
        "clusters": {"clusters": ""},
    }
    known, panels = set(table.dropna(axis=1, how="all")), []
    for site, rows in by_site(table).items():
        for label, curves in wanted.items():
            if drawn := {column: name for column, name in curves.items() if column in known}:
                panels.append((site, rows, label, drawn))
    figure, grid = new_figure(max(1, (len(panels) + 1) // 2), 2, (5, 3))
    for axes, (site, rows, label, drawn) in zip(grid, panels, strict=False):
        layer_curves(axes, rows, drawn, label)
        axes.set_title(site)
        if label == "clusters":
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        if not label.startswith("cosine"):
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    for axes in grid[len(panels) :]:
        axes.remove()
    return figure


def _centrings(measure: str) -> dict[str, str]:
    return {measure + ending: name for ending, name in CENTRINGS.items()}
