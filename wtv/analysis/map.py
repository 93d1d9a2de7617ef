"""`wtv map`: the problems, or the steps of their solutions, in two or three dimensions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd

from wtv.analysis.project import causal_space
from wtv.analysis.result import Outputs, Result
from wtv.analysis.states import (
    DumpLike,
    one_layer,
    opened,
    sample_problems,
    states_at,
)
from wtv.figures.colours import GREY
from wtv.figures.scatter import scatter
from wtv.figures.sites import by_site
from wtv.figures.style import Figure, layer_curves, new_figure, styled
from wtv.geometry.concepts import unit
from wtv.geometry.maps import METHODS, Map, is_quadratic, make_map
from wtv.geometry.scores import rank_correlation
from wtv.io.files import PathLike
from wtv.kernels.backend import Backend
from wtv.kernels.device import select_backend
from wtv.keywords import public
from wtv.labels.load import Labels, LabelSource, as_sources, load_labels
from wtv.labels.variables import Variable
from wtv.options import Device, Distance, MapMethod, PoolName, Range
from wtv.problems.tokens import ranges
from wtv.store.directions import load_directions
from wtv.store.pooled import chosen_pool
from wtv.store.reader import Dump

AXES = ("x", "y", "z")
QUADRATIC_SAMPLE = 3000
MOST_STEPS = 50_000  # of a marked pool, which may have hundreds of rows for each problem
FAITHFUL = 0.5  # with this share of the neighbours kept, dots that touch mean something
MOSTLY_LENGTH = 0.7

MOST_PATHS = 60  # more lines would hide each other and the dots


@dataclass(frozen=True)
class MapOptions:
    method: str = "pca"
    distance: str = "euclidean"
    dimensions: int = 2
    neighbours: int = 15
    sample: int | None = None  # None: all problems, unless the method is quadratic
    seed: int = 0

    def rows(self, dump: Dump) -> np.ndarray:
        """The problems to show."""
        usual = QUADRATIC_SAMPLE if is_quadratic(self.method, self.distance) else len(dump)
        return sample_problems(np.arange(len(dump)), self.sample or usual, self.seed)


@dataclass(frozen=True)
class Dots:
    """The points of a map: problems, or the rows of a marked pool."""

    pool: str
    rows: np.ndarray  # (n,) of the pool's states
    problems: np.ndarray  # (n,) whose state each is
    lengths: np.ndarray  # (n,) the tokens that each has read
    places: pd.DataFrame | None = None  # for a marked pool: each dot's position and share

    @classmethod
    def choose(cls, dump: Dump, labels: Labels, pool: str, options: MapOptions) -> "Dots":
        if not dump.is_marked(pool):
            rows = options.rows(dump)
            return cls(pool, rows, rows, labels.behind(pool)[1][rows])
        offsets = dump.row_offsets(pool)
        counts = np.diff(offsets)
        present = np.flatnonzero(counts)
        most = QUADRATIC_SAMPLE if is_quadratic(options.method, options.distance) else MOST_STEPS
        usual = max(1, most * len(present) // max(counts.sum(), 1))  # a response is drawn whole
        shown = sample_problems(present, options.sample or usual, options.seed)
        rows = ranges(offsets[shown], counts[shown])
        places = dump.places(pool).iloc[rows].reset_index(drop=True)
        problems, positions = places.pop("problem").to_numpy(), places["position"].to_numpy()
        return cls(pool, rows, problems, positions, places)

    @property
    def paths(self) -> list[np.ndarray]:
        """The dots of each response that has several, in order."""
        runs = np.split(np.arange(len(self.rows)), np.flatnonzero(np.diff(self.problems)) + 1)
        return [run for run in runs if len(run) > 1]


@dataclass(frozen=True)
class LayerMap:
    layer: str
    options: MapOptions
    dots: Dots
    map: Map

    @classmethod
    def of(
        cls, layer: str, states: np.ndarray, dots: Dots, options: MapOptions, backend: Backend
    ) -> "LayerMap":
        """Map one layer. For the causal distance, `states` are already in its space."""
        distance = "euclidean" if options.distance == "causal" else options.distance
        found = make_map(
            states,
            options.method,
            distance,
            dimensions=options.dimensions,
            neighbours=options.neighbours,
            seed=options.seed,
            backend=backend,
        )
        return cls(layer, options, dots, found)

    def turned_like(self, other: "LayerMap") -> "LayerMap":
        """The same map, mirrored and turned to lie as another map of the same dots does.

        Principal components stay on the axes, so they only change signs and places.
        """
        ours, theirs = (m.map.coordinates - m.map.coordinates.mean(axis=0) for m in (self, other))
        shares = self.map.shares
        if self.options.method != "pca":
            left, _, right = np.linalg.svd(ours.T @ theirs)
            coordinates = self.map.coordinates @ left @ right
        else:
            agreement = unit(ours.T) @ unit(theirs.T).T
            axes = list(range(len(agreement)))
            order = list(max(permutations(axes), key=lambda own: abs(agreement[own, axes]).sum()))
            signs = np.where(agreement[order, axes] < 0, -1, 1)
            coordinates = self.map.coordinates[:, order] * signs
            shares = None if shares is None else shares[order]
        return replace(self, map=replace(self.map, coordinates=coordinates, shares=shares))

    @property
    def rows(self) -> np.ndarray:
        """The problem of each dot."""
        return self.dots.problems

    @property
    def length_correlations(self) -> list[float]:
        return [rank_correlation(axis, self.dots.lengths) for axis in self.map.coordinates.T]

    @property
    def _length(self) -> str:
        return "length" if self.dots.places is None else "position"

    @property
    def _counted(self) -> str:
        if self.dots.places is None:
            return f"{len(self.rows):,} problems"
        return f"{len(self.rows):,} places in {len(np.unique(self.rows)):,} responses"

    @property
    def title(self) -> str:
        method, distance = METHODS[self.options.method], self.options.distance
        return f"Layer {self.layer}, {self.dots.pool} states, {method}, {distance} distance"

    @property
    def axis_labels(self) -> list[str]:
        labels = []
        for axis, correlation in enumerate(self.length_correlations):
            facts = [] if self.map.shares is None else [f"{self.map.shares[axis]:.0%} of variance"]
            if np.isfinite(correlation):
                facts.append(f"correlation with {self._length} {abs(correlation):.2f}")
            labels.append(f"{AXES[axis]}: {', '.join(facts)}" if facts else AXES[axis])
        return labels

    @property
    def caption(self) -> str:
        if np.isnan(self.map.neighbours_kept):
            return self._counted
        return (
            f"{self._counted}; {self.map.neighbours_kept:.0%} of neighbours kept, "
            f"trustworthiness {self.map.trustworthiness:.2f}"
        )

    @property
    def findings(self) -> list[str]:
        found = self.map
        main = f"The {METHODS[self.options.method]} map of layer {self.layer} shows {self._counted}"
        if found.shares is not None:
            main += f", and its axes hold {found.shares.sum():.0%} of the states' variance"
        findings = [f"{main}."]
        if np.isfinite(found.neighbours_kept):
            sentence = (
                f"Of a dot's nearest neighbours on the map, {found.neighbours_kept:.0%} are also "
                f"its nearest in the model. The map's trustworthiness is "
                f"{found.trustworthiness:.2f}, where 1 is faithful and 0.5 is random."
            )
            if found.neighbours_kept < FAITHFUL:
                sentence += " Read its regions, and not which dots touch."
            findings.append(sentence)
        for axis, correlation in zip(AXES, self.length_correlations, strict=False):
            if abs(correlation) >= MOSTLY_LENGTH:
                findings.append(
                    f"The {axis} axis shows little but {self._length}: their rank correlation is "
                    f"{abs(correlation):.2f}, where 1 would be the same order."
                )
        return findings

    @property
    def quality(self) -> dict[str, Any]:
        record: dict[str, Any] = {
            "layer": self.layer,
            "pool": self.dots.pool,
            "problems": len(np.unique(self.rows)),
            "neighbours_kept": self.map.neighbours_kept,
            "trustworthiness": self.map.trustworthiness,
        }
        shares = [] if self.map.shares is None else self.map.shares.tolist()
        for name, values in (("length", self.length_correlations), ("variance", shares)):
            record |= {f"{name}_{axis}": value for axis, value in zip(AXES, values, strict=False)}
        return record

    def table(self, labels: Labels) -> pd.DataFrame:
        """id, x, y and perhaps z of each dot, in input order."""
        ids = labels.problems.ids
        columns: dict[str, Any] = {"id": [ids[row] for row in self.rows]}
        if self.dots.places is not None:
            if "sample" in labels:  # the samples of a problem share its id
                columns["sample"] = labels.table["sample"].to_numpy()[self.rows]
            columns |= dict(self.dots.places.items())
        return pd.DataFrame(columns | dict(zip(AXES, self.map.coordinates.T, strict=False)))


def aligned(maps: Sequence[LayerMap], start: str) -> list[LayerMap]:
    """Each map turned like its neighbour, from the layer `start` outwards, so that none flips."""
    found = list(maps)
    first = next((at for at, each in enumerate(found) if each.layer == start), 0)
    for at in [*range(first + 1, len(found)), *range(first - 1, -1, -1)]:
        found[at] = found[at].turned_like(found[at - 1 if at > first else at + 1])
    return found


@dataclass(frozen=True, repr=False, eq=False)
class MapResult(Result):
    """`table` holds the coordinates or, with `quality=True`, the map's quality."""

    drawn: LayerMap
    labels: Labels
    colour: str  # the column that colours the figure

    @property
    def quality(self) -> pd.DataFrame:
        return pd.DataFrame([self.drawn.quality])

    def figure(self) -> Figure:
        drawn = self.drawn
        return map_figure(
            drawn.map.coordinates,
            self.labels.variable(self.colour),
            title=f"{drawn.title}\n{drawn.caption}",
            axis_labels=drawn.axis_labels,
            rows=drawn.rows,
            paths=drawn.dots.paths,
        )


@dataclass(frozen=True, repr=False, eq=False)
class MapQuality(Result):
    """`table` has one row for each layer's map."""

    @classmethod
    def of(cls, maps: Sequence[LayerMap]) -> "MapQuality":
        table = pd.DataFrame([each.quality for each in maps])
        kept, findings = table["neighbours_kept"], []
        if kept.notna().any():
            share = f"{kept.min():.0%} to {kept.max():.0%}" if len(maps) > 1 else f"{kept[0]:.0%}"
            findings.append(
                f"Of a dot's nearest neighbours on a map, {share} are its nearest in the model."
            )
        else:
            findings.append("There are too few problems to judge the maps.")
        follows_length = table[["length_x", "length_y"]].abs().max(axis=1) >= MOSTLY_LENGTH
        if follows_length.any():
            findings.append(
                f"At {follows_length.sum()} of {len(maps)} layers an axis shows little but length, "
                f"with a rank correlation of {MOSTLY_LENGTH} or more."
            )
        return cls(table, findings)

    def summary(self) -> pd.DataFrame:
        return self.table.drop(columns=["pool", "problems"])

    def figure(self) -> Figure:
        return quality_figure(self.table)


@public
def map(
    dump: DumpLike,
    *,
    layer: str | int | None = None,
    pool: PoolName | None = None,
    method: MapMethod = "pca",
    distance: Distance | Literal["causal"] = "euclidean",
    directions: PathLike | None = None,
    dimensions: Annotated[int, Range(2, 3)] = 2,
    neighbours: Annotated[int, Range(2, 1000)] = 15,
    sample: int | None = None,
    labels: LabelSource | Sequence[LabelSource] = (),
    colour: str | None = None,
    plot: PathLike | None = None,
    out: PathLike | None = None,
    quality: bool = False,
    seed: int = 0,
    device: Device = "auto",
    overwrite: bool = False,
) -> MapResult:
    """Place the problems in two or three dimensions.

    Each map says how well it keeps neighbours, and how much each axis follows length. With the pool
    steps, a solution is a path.

    Args:
        method: How to place the dots.
        directions (FILE.npz): A file from `wtv concepts`. It gives the causal distance at the final
            layer, and a column for each concept.
        dimensions: The number of axes.
        neighbours: The neighbours for UMAP, Isomap and geodesics. t-SNE's perplexity is twice this.
        sample: The most problems to show. Default: all; 3000 for Isomap and geodesics.
        out (FILE): Save the coordinates as .csv, .parquet or .jsonl.
        quality: Give the map's quality in place of its coordinates.
    """
    outputs, backend = Outputs(plot, out, overwrite), select_backend(device)
    options = MapOptions(method, distance, dimensions, neighbours, sample, seed)
    sources = as_sources(labels)
    if distance == "causal" and layer is None:
        layer = "final"
    with opened(dump) as dump:
        layer, pool = one_layer(dump, layer), chosen_pool(dump, pool)
        known = load_labels(dump, [*sources, directions] if directions else sources)
        column = known.column(colour or known.usual_colour)
        dots = Dots.choose(dump, known, pool, options)
        states = states_at(dump, layer, pool, dots.rows)
        if distance == "causal":
            saved = load_directions(directions) if directions else None
            states = causal_space(saved, dump, layer).colour(states)
    drawn = LayerMap.of(layer, states, dots, options, backend)
    coordinates = drawn.table(known)
    if colour:
        name = f"{column}_label" if column in coordinates else column
        coordinates[name] = known.variable(column).take(drawn.rows).values
    table = pd.DataFrame([drawn.quality]) if quality else coordinates
    result = MapResult(table, [*drawn.findings, *known.notes], drawn, known, column)
    outputs.save(coordinates, result.figure)
    return result


@styled
def map_figure(
    coordinates: np.ndarray,
    variable: Variable | None,
    *,
    title: str,
    axis_labels: Sequence[str],
    rows: np.ndarray | None = None,
    paths: Sequence[np.ndarray] = (),
) -> Figure:
    """`coordinates` (n, 2 or 3) as dots. `rows` (n,) says which of the variable's values each has.

    Each of `paths` lists coordinates to join by a line, in order, such as the steps of a solution.
    """
    is_solid = coordinates.shape[1] == 3
    size = (7, 5.8) if is_solid else (7, 4.6)
    figure, (axes,) = new_figure(size=size, projection="3d" if is_solid else None)
    scatter(axes, coordinates, variable, rows=rows)
    if len(paths):
        title += "\n" + _draw_paths(axes, coordinates, paths)
    axes.set(**dict(zip(("xlabel", "ylabel", "zlabel"), axis_labels, strict=False)))
    axes.set_title(title)
    if is_solid:
        axes.set_box_aspect(None, zoom=0.9)
    return figure


def _draw_paths(axes: Any, coordinates: np.ndarray, paths: Sequence[np.ndarray]) -> str:
    """Draw the paths, or an even sample of them, and return the words that explain them."""
    shown = np.linspace(0, len(paths) - 1, min(len(paths), MOST_PATHS)).astype(int)
    for index in shown:
        axes.plot(*coordinates[paths[index]].T, color=GREY, linewidth=0.5, alpha=0.7, zorder=0)
    ends = coordinates[[paths[index][-1] for index in shown]]
    axes.plot(*ends.T, "o", markersize=6, markerfacecolor="none", color="black", mew=0.5)
    return f"Lines follow {len(shown):,} of {len(paths):,} responses, each to its end in a ring"


@styled
def quality_figure(table: pd.DataFrame) -> Figure:
    """How far each layer's map can be trusted."""
    sites = by_site(table.assign(x=table["length_x"].abs(), y=table["length_y"].abs()))
    figure, panels = new_figure(len(sites), 2, (5, 3.2))
    curves = {"trustworthiness": "trustworthiness", "neighbours_kept": "neighbours kept"}
    for (site, rows), kept, length in zip(sites.items(), panels[::2], panels[1::2], strict=True):
        layer_curves(kept, rows, curves, "faithfulness of the map")
        layer_curves(length, rows, {"x": "x", "y": "y"}, "|rank correlation| with length")
        for axes in (kept, length):
            axes.set(title=site, ylim=(0, 1.02))
    return figure
