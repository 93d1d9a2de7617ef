"""The measures of Cai et al. 2021 for each layer of a dump."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from wtv.analysis.states import (
    problem_inputs,
    problem_pool,
    problem_states,
    token_inputs,
    token_states,
)
from wtv.geometry.clusters import WEAK_SILHOUETTE, Clusters, k_means
from wtv.geometry.cosines import cluster_cosines, type_cosines
from wtv.geometry.intrinsic import intrinsic_dimension
from wtv.geometry.sampling import TooLittleData, sample_rows
from wtv.geometry.spaces import principal_axes
from wtv.kernels.backend import CPU, Backend
from wtv.layers import LayerSpec
from wtv.problems.tokens import TEMPLATE
from wtv.progress import progress
from wtv.store.reader import Dump

log = logging.getLogger(__name__)

DRAWN_POINTS = 8000


@dataclass(frozen=True)
class Cloud:
    """One layer's points. With a pooled state, each problem is a type of its own."""

    rows: np.ndarray  # (n,) of dump.tokens, or of dump.problems
    points: np.ndarray  # (n, width)
    types: np.ndarray  # (n,)
    inputs: np.ndarray  # (n,) equal for points computed from the same input
    sink_rows: np.ndarray
    sinks: np.ndarray  # (sinks, width)


@dataclass(frozen=True)
class Isotropy:
    """The settings of the measures. `rows` bounds the points read, `sample` the quadratic steps."""

    dump: Dump
    pool: str | None = None
    rows: int = 100_000
    sample: int = 2000
    neighbours: int = 100
    keep_sinks: bool = False
    keep_template: bool = False
    seed: int = 0
    backend: Backend = CPU

    @property
    def chosen_pool(self) -> str:
        if "tokens" in self.dump.pools and self.pool in (None, "tokens"):
            return "tokens"
        if self.pool == "tokens":
            self.dump.array(self.dump.layers[0], "tokens")  # refuses, and says how to get them
        return problem_pool(self.dump, self.pool)

    def table(self, layers: LayerSpec = "all", *, clustered: bool = True) -> pd.DataFrame:
        """One row a layer. Without `clustered` it lacks what needs k-means, the slowest step."""
        names, records = self.dump.select_layers(layers), []
        with progress(len(names), "layers") as advance:
            for name in names:
                records.append({"layer": name, **self._measures(self.cloud(name), clustered)})
                advance(1)
        table = pd.DataFrame(records)
        unit = "token states" if self.chosen_pool == "tokens" else f"{self.chosen_pool} states"
        log.info(
            f"Up to {table['points'].max():,} {unit} a layer (--rows). Silhouettes and dimensions "
            f"are taken at up to {self.sample:,} of them (--sample, --seed {self.seed})."
        )
        return table

    def cloud(self, layer: str) -> Cloud:
        dump, pool = self.dump, self.chosen_pool
        if pool != "tokens":
            rows = sample_rows(len(dump), self.rows, self.seed)
            points = problem_states(dump, layer, pool, rows)
            return Cloud(rows, points, rows, problem_inputs(dump, pool)[rows], rows[:0], points[:0])
        flags = dump.sinks(layer)
        pooled = np.flatnonzero((dump.roles != TEMPLATE) | self.keep_template)
        rows = pooled[sample_rows(len(pooled), self.rows, self.seed)]
        sink_rows = rows[flags[rows]]
        rows = rows if self.keep_sinks else rows[~flags[rows]]
        if len(rows) < 2:
            raise TooLittleData(f"Layer {layer} has under two tokens that are not sinks.")
        inputs = token_inputs(dump, bool(dump.attrs.get("causal")))[rows]
        points, sinks = token_states(dump, layer, rows, sink_rows)
        return Cloud(rows, points, dump.ids[rows], inputs, sink_rows, sinks)

    def clusters(self, cloud: Cloud) -> Clusters:
        """k-means at the best silhouette, or one cluster if even that is weak."""
        try:
            return k_means(
                cloud.points, None, self.sample, self.seed, self.backend, WEAK_SILHOUETTE
            )
        except TooLittleData:
            return Clusters(np.zeros(len(cloud.rows), int), np.nan)

    def _measures(self, cloud: Cloud, clustered: bool) -> dict[str, Any]:
        points, types = cloud.points, cloud.types
        cosines = {
            "": type_cosines(points, types),
            "_centred": type_cosines(points, types, centre=True),
        }
        record: dict[str, Any] = {}
        if clustered:
            found = self.clusters(cloud)
            record = {"clusters": found.count, "silhouette": found.silhouette}
            cosines["_clustered"] = (
                cluster_cosines(points, types, found.labels)
                if found.count > 1
                else cosines["_centred"]
            )
        dimension = intrinsic_dimension(
            points, self.neighbours, self.sample, self.seed, self.backend, cloud.inputs
        )
        return {
            "pool": self.chosen_pool,
            "points": len(points),
            **{f"inter_cosine{kind}": each.inter for kind, each in cosines.items()},
            **{f"intra_cosine{kind}": each.intra for kind, each in cosines.items()},
            **record,
            "lid": dimension.lid,
            "twonn": dimension.twonn,
            "duplicates": len(points) - dimension.distinct,
            **(_about_sinks(cloud) if self.chosen_pool == "tokens" else {}),
        }

    def view(self, layer: str) -> pd.DataFrame:
        """Points on the first three principal axes, with their cluster, position and frequency.

        The axes are those of the measured points. Sinks are placed on them, and flagged.
        """
        cloud = self.cloud(layer)
        axes = principal_axes(cloud.points[sample_rows(len(cloud.rows), 20_000, self.seed)], 3)
        shown = sample_rows(len(cloud.rows), DRAWN_POINTS, self.seed)
        shown = shown[~np.isin(cloud.rows[shown], cloud.sink_rows)]
        sinks = sample_rows(len(cloud.sinks), DRAWN_POINTS // 8, self.seed)
        places = axes.project(np.concatenate([cloud.points[shown], cloud.sinks[sinks]]))
        view = pd.DataFrame(places, columns=["x", "y", "z"])
        view["sink"] = np.arange(len(view)) >= len(shown)
        view["cluster"] = np.r_[self.clusters(cloud).labels[shown], np.full(len(sinks), -1)]
        if self.chosen_pool == "tokens":
            tokens = self.dump.tokens.iloc[np.r_[cloud.rows[shown], cloud.sink_rows[sinks]]]
            view["position"] = tokens["position"].to_numpy()
            view["frequency"] = np.bincount(self.dump.ids)[tokens["id"]]
        return view


def _about_sinks(cloud: Cloud) -> dict[str, Any]:
    """How many sinks there are, and their median length over that of the measured points."""
    if not len(cloud.sinks):
        return {"sinks": 0, "sink_norm": np.nan}
    sink, usual = (np.median(np.einsum("ij,ij->i", x, x)) for x in (cloud.sinks, cloud.points))
    return {"sinks": len(cloud.sinks), "sink_norm": float(np.sqrt(sink / usual))}
