"""`wtv cluster`: clusters of problems at one layer, what they hold and which labels they follow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd

from wtv.analysis.result import Outputs, Result
from wtv.analysis.states import DumpLike, one_layer, opened, sample_problems
from wtv.analysis.wording import in_prose
from wtv.errors import WtvError
from wtv.figures.colours import colour
from wtv.figures.scatter import scatter
from wtv.figures.style import Figure, heat_map, new_figure, short, styled
from wtv.geometry import clusters
from wtv.geometry.clusters import NOISE, Clusters
from wtv.geometry.sampling import require_spread, sample_rows
from wtv.geometry.spaces import distance_matrix, principal_axes, transformed
from wtv.io.files import PathLike
from wtv.kernels.backend import CPU, Backend
from wtv.kernels.device import select_backend
from wtv.keywords import public
from wtv.labels.families import families
from wtv.labels.load import Labels, LabelSource, load_labels
from wtv.labels.variables import Variable, as_variable
from wtv.messages import log
from wtv.options import Device, Distance, PoolName, Positive, Range, as_list
from wtv.problems.keys import text_key
from wtv.store.pooled import problem_pool, problem_states

USUAL_COLUMNS = ("domain", "difficulty", "correct", "length")
NO_GAPS = 0.25  # k-means reaches this silhouette by cutting one long cloud in half
METHODS = {"kmeans": "k-means", "hdbscan": "HDBSCAN", "hierarchical": "Ward's tree"}
MEASURES = ("ami", "variance_explained")  # those that the findings quote
ONE_WORDING = 0.8  # with this share of them from their cluster's largest family, it is no finding

MOST_CLASSES = 12
MOST_WITH_NUMBERS = 15  # clusters; more leave no room for a number in each cell
LEAVES = 40


@dataclass(frozen=True)
class ClusterOptions:
    method: str = "kmeans"
    k: int | None = None
    min_size: int | None = None
    distance: str = "euclidean"
    sample: int = 3000
    against: Sequence[str] = ()
    typical: int = 3
    seed: int = 0
    backend: Backend = CPU

    def __post_init__(self) -> None:
        if self.method == "kmeans" and self.distance == "geodesic":
            raise WtvError("k-means has no geodesic form. Use --method hierarchical or hdbscan.")
        if self.method == "hdbscan" and self.k:
            raise WtvError("HDBSCAN finds the number of clusters itself. Use --min-size, not -k.")
        if self.method != "hdbscan" and self.min_size:
            raise WtvError("--min-size is for --method hdbscan. Use -k for the number of clusters.")


@dataclass(frozen=True, repr=False, eq=False)
class Clustering(Result):
    """`table` has one row a cluster. It holds the three tables below, and what is true of all."""

    contents: pd.DataFrame  # each cluster's size, each number's mean, each commonest class
    agreement: pd.DataFrame  # one row a column and measure: 0 by chance and 1 at most
    typical: pd.DataFrame  # the different problems nearest to each cluster's mean
    members: pd.DataFrame  # each clustered problem's id and cluster
    layer: str
    variable: Variable  # the cluster of every problem of the dump
    found: Clusters
    rows: np.ndarray  # the problems clustered
    points: np.ndarray  # (rows, width) in the space of the distance
    compared: list[Variable]  # for those rows
    is_wordings: bool  # whether a cluster is, as a rule, just one family of near copies

    def summary(self) -> pd.DataFrame:
        return self.contents

    def figure(self) -> Figure:
        places = principal_axes(self.points, 2).scores
        classes = next((each for each in self.compared if len(each.counts) > 1), None)
        return cluster_figure(places, self.found, classes, self.layer)


@public
def cluster(
    dump: DumpLike,
    *,
    layer: str | int | None = None,
    pool: PoolName | None = None,
    method: Literal["kmeans", "hdbscan", "hierarchical"] = "kmeans",
    k: Annotated[int, Range(2)] | None = None,
    min_size: Annotated[int, Range(2)] | None = None,
    distance: Distance = "euclidean",
    sample: int = 3000,
    labels: LabelSource | Sequence[LabelSource] = (),
    against: str | Sequence[str] = (),
    typical: Positive = 3,
    plot: PathLike | None = None,
    out: PathLike | None = None,
    seed: int = 0,
    device: Device = "auto",
    overwrite: bool = False,
) -> Clustering:
    """Cluster the problems, and compare the clusters with labels.

    k-means clusters every problem. HDBSCAN and the tree, being quadratic, cluster a sample, and
    HDBSCAN's noise is cluster -1. Agreement with a label is 0 by chance and 1 at most.

    Args:
        method: The clustering method.
        min_size: HDBSCAN's smallest cluster. Default: 1% of the problems, at least 5.
        sample: The most problems for HDBSCAN, the tree and silhouettes.
        against (COLUMN): Compare the clusters with this column, besides domain and difficulty.
        typical: The number of problems to show of each cluster.
        out (FILE): Save each problem's cluster. The file serves as `labels`.
    """
    outputs = Outputs(plot, out, overwrite)
    options = ClusterOptions(
        method=method,
        k=k,
        min_size=min_size,
        distance=distance,
        sample=sample,
        against=as_list(against),
        typical=typical,
        seed=seed,
        backend=select_backend(device),
    )
    with opened(dump) as dump:
        layer, pool = one_layer(dump, layer), problem_pool(dump, pool)
        known, rows = load_labels(dump, labels), np.arange(len(dump))
        if method != "kmeans":
            rows = sample_problems(rows, sample, seed)
        states = problem_states(dump, layer, pool, rows)
    result = cluster_states(layer, states, rows, known, options)
    outputs.save(result.members, result.figure)
    return result


def cluster_states(
    layer: str, states: np.ndarray, rows: np.ndarray, labels: Labels, options: ClusterOptions
) -> Clustering:
    """`states` are those of the problems `rows`."""
    compared = [each.take(rows) for each in _compared(labels, options.against)]
    require_spread(states)
    points = transformed(states, options.distance, options.backend)
    found = _find(points, options)
    contents, agreement = _contents(found, compared), _agreement(found, compared)
    typical = _typical(found, points, rows, labels, options.typical)
    nearest = [typical[typical["cluster"] == each] for each in contents["cluster"]]
    table = contents.assign(
        typical=[own[["id", "problem"]].to_dict("records") for own in nearest],
        layer=layer,
        silhouette=found.silhouette,
        agreement=[agreement.to_dict("records")] * len(contents),
    )
    wordings = _wordings(found, rows, labels, options)
    ids, of_all = labels.problems.ids, np.full(len(labels.table), NOISE)
    of_all[rows] = found.labels
    return Clustering(
        table=table,
        findings=[*_findings(layer, found, agreement, wordings, options), *labels.notes],
        contents=contents,
        agreement=agreement,
        typical=typical,
        members=pd.DataFrame({"id": [ids[row] for row in rows], "cluster": found.labels}),
        layer=layer,
        variable=cluster_variable(f"cluster at layer {layer}", of_all),
        found=found,
        rows=rows,
        points=points,
        compared=compared,
        is_wordings=wordings is not None,
    )


def cluster_variable(name: str, labels: np.ndarray) -> Variable:
    return as_variable(name, [None if each == NOISE else each for each in labels], "category")


def _compared(labels: Labels, against: Sequence[str]) -> list[Variable]:
    names = [*map(labels.column, against), *(name for name in USUAL_COLUMNS if name in labels)]
    # As a number, the mean of `correct` is each cluster's accuracy.
    kinds = {name: "number" if labels.graded and name == "correct" else "auto" for name in names}
    return [labels.variable(name, kind) for name, kind in kinds.items()]


def _find(points: np.ndarray, options: ClusterOptions) -> Clusters:
    sample, seed = options.sample, options.seed
    if options.method == "kmeans":
        if len(points) > sample:
            log.info(f"Silhouettes are of a sample of {sample:,} (--sample, --seed {seed}).")
        return clusters.k_means(points, options.k, sample, seed, options.backend)
    between = "geodesic" if options.distance == "geodesic" else "euclidean"
    gaps = distance_matrix(points, between, backend=options.backend)
    if options.method == "hdbscan":
        return clusters.hdbscan(gaps, options.min_size or max(5, len(points) // 100))
    return clusters.ward(gaps, options.k)


def _contents(found: Clusters, compared: list[Variable]) -> pd.DataFrame:
    records = []
    for number in [*range(found.count), NOISE]:
        inside = np.flatnonzero(found.labels == number)
        if not len(inside):
            continue
        record: dict[str, Any] = {"cluster": number, "size": len(inside)}
        for variable in compared:
            name = f"{variable.name}_label" if variable.name in record else variable.name
            part = variable.take(inside)
            if part.classes is None:
                record[name] = pd.Series(part.numbers).mean()
            else:
                top, count = next(iter(part.counts.items()), (None, np.nan))
                labelled = sum(map(bool, part.classes))
                record |= {name: top, f"{name}_share": count / max(labelled, 1)}
        records.append(record)
    return pd.DataFrame(records)


def _typical(
    found: Clusters, points: np.ndarray, rows: np.ndarray, labels: Labels, most: int
) -> pd.DataFrame:
    ids, texts, records = labels.problems.ids, labels.problems.texts, []
    for number in range(found.count):
        nearest: dict[str, int] = {}
        for row in rows[clusters.most_typical(points, found.labels, number)]:
            nearest.setdefault(text_key(texts[row]), row)
            if len(nearest) == most:
                break
        records += [(number, ids[row], texts[row]) for row in nearest.values()]
    return pd.DataFrame(records, columns=["cluster", "id", "problem"])


def _agreement(found: Clusters, compared: list[Variable]) -> pd.DataFrame:
    """Noise is left out."""
    from sklearn import metrics  # it takes a second to import

    inside, records = np.flatnonzero(found.labels != NOISE), []
    numbers = found.labels[inside]
    for variable in (each.take(inside) for each in compared):
        if variable.classes is None:
            values = np.asarray(variable.numbers)
            known = np.isfinite(values)
            share = clusters.rank_variance_explained(values[known], numbers[known])
            records.append((variable.name, "variance_explained", share, int(known.sum())))
        elif len(variable.counts) > 1:
            names = [name for own in variable.classes for name in own]
            repeated = np.repeat(numbers, [len(own) for own in variable.classes])
            labelled = sum(map(bool, variable.classes))
            information = metrics.adjusted_mutual_info_score(names, repeated)
            rand_index = metrics.adjusted_rand_score(names, repeated)
            records.append((variable.name, "ami", information, labelled))
            records.append((variable.name, "ari", rand_index, labelled))
    return pd.DataFrame(records, columns=["column", "measure", "agreement", "problems"])


def _wordings(
    found: Clusters, rows: np.ndarray, labels: Labels, options: ClusterOptions
) -> float | None:
    """The share of problems in their cluster's largest family, if the clusters are just those."""
    inside = np.flatnonzero(found.labels != NOISE)
    inside = inside[sample_rows(len(inside), options.sample, options.seed)]
    if len(inside) < 2 * found.count or not len(inside):
        return None
    family = families(labels.as_problems.take(rows[inside]), wordings=True)
    sizes = pd.DataFrame({"cluster": found.labels[inside], "family": family}).value_counts()
    share = sizes.groupby("cluster").max().sum() / len(inside)
    # Clusters that cut one wording up have found something else.
    are_whole = sizes.groupby("family").max().sum() / len(inside) >= ONE_WORDING
    return float(share) if share >= ONE_WORDING and are_whole else None


def _findings(
    layer: str,
    found: Clusters,
    agreement: pd.DataFrame,
    wordings: float | None,
    options: ClusterOptions,
) -> list[str]:
    method = METHODS[options.method]
    main = f"{method} puts {len(found.labels):,} problems into {found.count} clusters"
    if noise := np.count_nonzero(found.labels == NOISE):
        main += f" and leaves {noise:,} in none"
    findings = [f"At layer {layer}, {main}."]
    if wordings is not None:
        findings = [
            f"The clusters at layer {layer} only repeat the problems' wordings, which says little "
            f"about the model: {main}, and {wordings:.0%} of the problems have their cluster's "
            "usual template, or are copies or variants of its usual problem."
        ]
    elif found.silhouette < NO_GAPS:
        findings[0] += " They are more like slices of one cloud than separate groups."
    if np.isfinite(found.silhouette):
        findings.append(
            f"Their separation (the silhouette) is {found.silhouette:.2f}, where 0 means that they "
            "touch and 1 that wide gaps lie between them."
        )
    measured = agreement[agreement["measure"].isin(MEASURES)].dropna()
    if len(measured):
        each = [
            f"{row.agreement:z.2f} with {row.column}"
            for row in measured.sort_values("agreement", ascending=False).itertuples()
        ]
        findings.append(
            f"Their agreement with the labels, which is 0 by chance and 1 at most, is "
            f"{in_prose(each)}."
        )
    if found.searched:
        sentence = (
            f"From 2 to {found.searched} clusters were tried, and {found.count} separate best."
        )
        if found.count == found.searched == clusters.LAST_CEILING:
            sentence += " The search ends there, so more may do better: try -k."
        findings.append(sentence)
    return findings


@styled
def cluster_figure(
    coordinates: np.ndarray, found: Clusters, classes: Variable | None, layer: str
) -> Figure:
    """The clusters on two principal axes, the `classes` in each, and the tree if there is one."""
    count = 1 + sum(each is not None for each in (classes, found.tree))
    figure, _ = new_figure(size=(7, 0.8 + 3.2 * count))
    figure.clear()  # a grid of its own gives each panel its own margin for a legend or a colour bar
    grid = figure.add_gridspec(count)
    panels = [figure.add_subplot(grid[row].subgridspec(1, 1)[0]) for row in range(count)]
    numbers = [None if label == NOISE else label for label in found.labels]
    scatter(panels[0], coordinates, as_variable("cluster", numbers, "category"))
    if found.count > MOST_WITH_NUMBERS:  # a legend could not tell so many colours apart
        _number_clusters(panels[0], coordinates, found)
    panels[0].set(
        xlabel="first principal component",
        ylabel="second principal component",
        title=f"Layer {layer}",
    )
    if classes is not None:
        _classes(panels[1], found.labels, classes)
    if found.tree is not None:
        _tree(panels[-1], found.tree, found.count)
    return figure


def _number_clusters(axes: Any, coordinates: np.ndarray, found: Clusters) -> None:
    axes.get_legend().remove()
    for number in range(min(found.count, LEAVES)):
        centre = np.median(coordinates[found.labels == number], axis=0)
        axes.annotate(str(number), centre, (4, 4), textcoords="offset points", fontsize=7)


def _classes(axes: Any, labels: np.ndarray, classes: Variable) -> None:
    top = list(classes.counts)[:MOST_CLASSES]
    is_member = pd.DataFrame(
        [{name: float(name in own) for name in top if own} for own in classes.classes or []]
    )
    shares = is_member.groupby(labels).mean().rename(columns=lambda name: short(name, 22))
    shares = shares.rename(index={NOISE: "noise"}).rename_axis("cluster").T
    cells = shares.map("{:.0%}".format) if shares.shape[1] <= MOST_WITH_NUMBERS else None
    heat_map(axes, shares, "share of the cluster", limits=(0, 1), cells=cells)
    axes.set_title(short(classes.name))


def _tree(axes: Any, tree: np.ndarray, count: int) -> None:
    from scipy.cluster.hierarchy import dendrogram

    points = len(tree) + 1

    def size_of(node: int) -> str:
        return str(int(tree[node - points, 3])) if node >= points else "1"

    dendrogram(
        tree,
        p=LEAVES,
        truncate_mode="lastp",
        ax=axes,
        link_color_func=lambda _: "#444444",
        leaf_label_func=size_of,
        leaf_rotation=90,
        leaf_font_size=6,
    )
    if 1 < count < points:
        axes.axhline(tree[[-count, 1 - count], 2].mean(), color=colour(3), linestyle="--")
    axes.set(xlabel="problems in the branch", ylabel="Ward distance", title=f"Cut into {count}")
