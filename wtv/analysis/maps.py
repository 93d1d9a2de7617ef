"""A map of the problems at one layer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from wtv.analysis.projections import causal_space
from wtv.analysis.states import problem_states, sample_problems
from wtv.geometry.maps import METHODS, Map, is_quadratic, make_map, rank_correlation
from wtv.kernels.backend import CPU, Backend
from wtv.labels.load import Labels
from wtv.store.directions import Directions
from wtv.store.reader import Dump

AXES = ("x", "y", "z")
QUADRATIC_SAMPLE = 3000


@dataclass(frozen=True)
class MapOptions:
    method: str = "pca"
    distance: str = "euclidean"
    dimensions: int = 2
    neighbours: int = 15
    sample: int | None = None  # None: all problems, unless the method is quadratic
    seed: int = 0

    def rows(self, dump: Dump) -> np.ndarray:
        usual = QUADRATIC_SAMPLE if is_quadratic(self.method, self.distance) else len(dump)
        return sample_problems(np.arange(len(dump)), self.sample or usual, self.seed)


@dataclass(frozen=True)
class LayerMap:
    layer: str
    pool: str
    options: MapOptions
    rows: np.ndarray  # the problems shown
    map: Map
    length_correlations: list[float]  # one an axis

    @property
    def title(self) -> str:
        method, distance = METHODS[self.options.method], self.options.distance
        return f"Layer {self.layer}, {self.pool} states, {method}, {distance} distance"

    @property
    def axis_labels(self) -> list[str]:
        labels = []
        for axis, correlation in enumerate(self.length_correlations):
            facts = [] if self.map.shares is None else [f"{self.map.shares[axis]:.0%} of variance"]
            if np.isfinite(correlation):
                facts.append(f"|ρ| = {abs(correlation):.2f} with length")
            labels.append(AXES[axis] + (": " if facts else "") + ", ".join(facts))
        return labels

    @property
    def caption(self) -> str:
        if np.isnan(self.map.neighbours_kept):
            return f"{len(self.rows):,} problems"
        return (
            f"{len(self.rows):,} problems; {self.map.neighbours_kept:.0%} of neighbours kept, "
            f"trustworthiness {self.map.trustworthiness:.2f}"
        )

    @property
    def quality(self) -> dict[str, Any]:
        shares = [] if self.map.shares is None else self.map.shares.tolist()
        return {
            "layer": self.layer,
            "pool": self.pool,
            "problems": len(self.rows),
            "neighbours_kept": self.map.neighbours_kept,
            "trustworthiness": self.map.trustworthiness,
            **{f"length_{a}": r for a, r in zip(AXES, self.length_correlations, strict=False)},
            **{f"variance_{a}": share for a, share in zip(AXES, shares, strict=False)},
        }

    def table(self, labels: Labels) -> pd.DataFrame:
        """id, x, y and perhaps z of each problem shown, in input order."""
        ids = labels.problems.ids
        places = dict(zip(AXES, self.map.coordinates.T, strict=False))
        return pd.DataFrame({"id": [ids[row] for row in self.rows], **places})


def map_layer(
    dump: Dump,
    labels: Labels,
    layer: str,
    pool: str,
    rows: np.ndarray,
    options: MapOptions,
    backend: Backend = CPU,
    directions: Directions | None = None,
) -> LayerMap:
    """`directions` bring the covariance that the causal distance needs."""
    states, distance = problem_states(dump, layer, pool, rows), options.distance
    if distance == "causal":
        states, distance = causal_space(directions, dump, layer).colour(states), "euclidean"
    found = make_map(
        states,
        options.method,
        distance,
        options.dimensions,
        options.neighbours,
        options.seed,
        backend,
    )
    _, lengths = labels.behind(pool)
    correlations = [rank_correlation(axis, lengths[rows]) for axis in found.coordinates.T]
    return LayerMap(layer, pool, options, rows, found, correlations)
