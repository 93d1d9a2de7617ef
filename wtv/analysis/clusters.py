"""Clusters of problems at one layer: what they hold, and which labels they follow."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_mutual_info_score, adjusted_rand_score

from wtv.analysis.states import problem_states, sample_problems
from wtv.errors import WtvError
from wtv.geometry import clusters
from wtv.geometry.clusters import NOISE, Clusters
from wtv.geometry.sampling import require_spread
from wtv.geometry.spaces import distance_matrix, transformed
from wtv.kernels.backend import CPU, Backend
from wtv.labels.joining import text_key
from wtv.labels.load import Labels
from wtv.labels.variables import Variable
from wtv.store.reader import Dump

log = logging.getLogger(__name__)

USUAL_COLUMNS = ("domain", "difficulty", "correct", "length")
NO_GAPS = 0.25  # k-means reaches this silhouette by cutting one long cloud in half


@dataclass(frozen=True)
class Clustering:
    layer: str
    labels: Labels
    rows: np.ndarray  # the problems clustered
    points: np.ndarray  # (rows, width) in the space of the distance
    found: Clusters
    variables: list[Variable]  # what to compare with, for those rows

    @property
    def caption(self) -> str:
        found = self.found
        text = f"{len(self.rows):,} problems at layer {self.layer}: {found.count} clusters"
        if noise := int((found.labels == NOISE).sum()):
            text += f", {noise:,} problems in none"
        if np.isfinite(found.silhouette):
            text += f", silhouette {found.silhouette:.2f}"
        if found.silhouette < NO_GAPS:
            text += ". They are more like slices of one cloud than separate groups"
        return text + "."

    def members(self) -> pd.DataFrame:
        ids = self.labels.problems.ids
        return pd.DataFrame({"id": [ids[row] for row in self.rows], "cluster": self.found.labels})

    def summary(self) -> pd.DataFrame:
        """One row a cluster: its size, each number's mean and each category's commonest class."""
        records = []
        for cluster in sorted(set(self.found.labels.tolist()), key=lambda c: (c == NOISE, c)):
            inside = np.flatnonzero(self.found.labels == cluster)
            record: dict[str, Any] = {"cluster": cluster, "size": len(inside)}
            for variable in self.variables:
                name = variable.name + "_label" * (variable.name in record)
                part = variable.take(inside)
                if part.numbers is not None:
                    record[name] = pd.Series(part.numbers).mean()
                else:
                    top, count = next(iter(part.counts.items()), (None, np.nan))
                    labelled = sum(map(bool, part.classes or []))
                    record |= {name: top, f"{name}_share": count / max(labelled, 1)}
            records.append(record)
        return pd.DataFrame(records)

    def typical(self, most: int = 3) -> pd.DataFrame:
        """The different problems nearest to each cluster's mean."""
        ids, texts = self.labels.problems.ids, self.labels.problems.texts
        records = []
        for cluster in range(self.found.count):
            nearest: dict[str, int] = {}
            for row in self.rows[clusters.most_typical(self.points, self.found.labels, cluster)]:
                if len(nearest) < most:
                    nearest.setdefault(text_key(texts[row]), row)
            records += [(cluster, ids[row], texts[row]) for row in nearest.values()]
        return pd.DataFrame(records, columns=["cluster", "id", "problem"])

    def agreement(self) -> pd.DataFrame:
        """One row a column and measure. Each is 0 by chance and 1 at most. Noise is left out."""
        records = []
        inside = np.flatnonzero(self.found.labels != NOISE)
        found = self.found.labels[inside]
        for variable in (each.take(inside) for each in self.variables):
            if variable.numbers is not None:
                known = np.isfinite(variable.numbers)
                value = clusters.rank_variance_explained(variable.numbers[known], found[known])
                records.append((variable.name, "variance_explained", value, int(known.sum())))
            elif len(variable.counts) > 1:
                sets = variable.classes or []
                names = [name for names in sets for name in names]
                each, count = np.repeat(found, list(map(len, sets))), sum(map(bool, sets))
                records.append(
                    (variable.name, "ami", adjusted_mutual_info_score(names, each), count)
                )
                records.append((variable.name, "ari", adjusted_rand_score(names, each), count))
        return pd.DataFrame(records, columns=["column", "measure", "agreement", "problems"])

    def records(self, most: int) -> list[dict[str, Any]]:
        """All three tables as one record a cluster. What holds for the whole is in each."""
        typical, agreement = self.typical(most), self.agreement().to_dict("records")
        whole = {"layer": self.layer, "silhouette": self.found.silhouette, "agreement": agreement}
        records = self.summary().to_dict("records")
        for record in records:
            own = typical[typical["cluster"] == record["cluster"]]
            record |= {"typical": own[["id", "problem"]].to_dict("records"), **whole}
        return records


def cluster_layer(
    dump: Dump,
    labels: Labels,
    layer: str,
    pool: str,
    *,
    method: str = "kmeans",
    k: int | None = None,
    distance: str = "euclidean",
    smallest: int | None = None,
    against: tuple[str, ...] = (),
    sample: int = 3000,
    seed: int = 0,
    backend: Backend = CPU,
) -> Clustering:
    """k-means clusters every problem. HDBSCAN and the tree, being quadratic, cluster a sample."""
    _check(method, k, distance, smallest)
    names = [*map(labels.column, against), *(name for name in USUAL_COLUMNS if name in labels)]
    rows = np.arange(len(dump))
    rows = rows if method == "kmeans" else sample_problems(rows, sample, seed)
    states = problem_states(dump, layer, pool, rows)
    require_spread(states)
    points = transformed(states, distance, backend)
    if method == "kmeans":
        if len(rows) > sample:
            log.info(f"Silhouettes are of a sample of {sample:,} (--sample, --seed {seed}).")
        found = clusters.k_means(points, k, sample, seed, backend)
    else:
        between = "geodesic" if distance == "geodesic" else "euclidean"
        gaps = distance_matrix(points, between, backend=backend)
        if method == "hdbscan":
            found = clusters.hdbscan(gaps, smallest or max(5, len(rows) // 100))
        else:
            found = clusters.ward(gaps, k)
    # As a number, the mean of `correct` is each cluster's accuracy.
    kinds = {name: "number" if labels.graded and name == "correct" else "auto" for name in names}
    variables = [labels.variable(name, kind).take(rows) for name, kind in kinds.items()]
    return Clustering(layer, labels, rows, points, found, variables)


def _check(method: str, k: int | None, distance: str, smallest: int | None) -> None:
    if method not in ("kmeans", "hdbscan", "hierarchical"):
        raise WtvError(f"The method must be kmeans, hdbscan or hierarchical, not {method!r}.")
    if method == "kmeans" and distance == "geodesic":
        raise WtvError("k-means has no geodesic form. Use --method hierarchical or hdbscan.")
    if method == "hdbscan" and k:
        raise WtvError("HDBSCAN finds the number of clusters itself. Use --min-size, not -k.")
    if method != "hdbscan" and smallest:
        raise WtvError("--min-size is for --method hdbscan. Use -k for the number of clusters.")
