"""`wtv compare`: debiased CKA between the layers of one dump, or of two dumps."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import pandas as pd
from numpy.linalg import norm

from wtv.analysis.pairing import paired_rows, shared_problems
from wtv.analysis.result import Outputs, Result
from wtv.analysis.states import DumpLike, opened, over_layers, sample_problems
from wtv.figures.sites import in_site_order
from wtv.figures.style import Figure, heat_map, new_figure, styled
from wtv.geometry.cka import cka, signature
from wtv.io.files import PathLike
from wtv.kernels.backend import Backend
from wtv.kernels.device import select_backend
from wtv.keywords import public
from wtv.layers import LayerSpec, is_part
from wtv.options import Device, PoolName
from wtv.store.pooled import problem_pool, problem_states
from wtv.store.reader import Dump

SAMPLE = 2000
ROUNDING = 1e-4  # states that differ by less than this share of their length are identical


@dataclass(frozen=True)
class Side:
    """The layers of one dump and pool, each as its signature."""

    name: str
    layers: Sequence[str]
    signatures: Sequence[np.ndarray]


@dataclass(frozen=True, repr=False, eq=False)
class Similarity(Result):
    """`table` has one row for each pair of layers, and `matrix` the same values as a square."""

    matrix: pd.DataFrame
    identical_through: str | None = None  # the last layer up to which two dumps have equal states

    @classmethod
    def of(cls, one: Side, other: Side, problems: int, identical: int = 0) -> "Similarity":
        """`identical` counts the first layers, in which both sides have the same states."""
        values = cka(one.signatures, other.signatures)
        records = [
            (one.layers[row], other.layers[column], value, problems)
            for (row, column), value in np.ndenumerate(values)
        ]
        table = pd.DataFrame(records, columns=["layer", "other_layer", "cka", "problems"])
        matrix = pd.DataFrame(values, index=list(one.layers), columns=list(other.layers))
        if one is other:
            findings = _within(matrix)
            matrix = matrix.rename_axis(index="layer", columns="layer")
        else:
            if identical or (len(one.layers) > 1 and one.layers == other.layers):
                findings = _layer_by_layer(table.dropna(), one.layers, identical)
            else:
                findings = _between(table.dropna(), one.name, other.name)
            matrix = matrix.rename_axis(index=one.name, columns=other.name)
        limits = (
            f"The similarity is centred kernel alignment (CKA): 1 for the same arrangement of the "
            f"{problems:,} different problems, and 0 for an unrelated one."
        )
        last = one.layers[identical - 1] if identical else None
        return cls(table, [*findings, limits], matrix, last)

    def summary(self) -> pd.DataFrame:
        return self.matrix.round(3).rename_axis(columns=None).reset_index(names="layer")

    def figure(self) -> Figure:
        return cka_figure(self.matrix)


@public
def compare(
    dump: DumpLike,
    other: DumpLike | None = None,
    *,
    layers: LayerSpec = "all",
    other_layers: LayerSpec | None = None,
    pool: PoolName | None = None,
    other_pool: PoolName | None = None,
    sample: int = 2000,
    plot: PathLike | None = None,
    seed: int = 0,
    device: Device = "auto",
    overwrite: bool = False,
) -> Similarity:
    """Compare layers, in one dump or between two, by debiased CKA.

    1 means the same arrangement of the problems, and 0 an unrelated one.

    Args:
        other: A second dump. The two are joined by the problems' text, in any order.
        other_layers: The second dump's layers. Default: as `layers`.
        other_pool (POOL): The second dump's pool. Default: as `pool`.
    """
    outputs, backend = Outputs(plot, overwrite=overwrite), select_backend(device)
    with opened(dump) as first, nullcontext(first) if other is None else opened(other) as second:
        first_pool = problem_pool(first, pool)
        second_pool = problem_pool(second, other_pool or pool)
        first_layers = first.select_layers(layers)
        second_layers = second.select_layers(layers if other_layers is None else other_layers)
        first_rows, second_rows = compared_rows([first, second], sample, seed)
        left = right = _side(first, first_layers, first_pool, first_rows, backend)
        identical = []

        def is_identical(layer: str) -> bool:
            ours = problem_states(first, layer, first_pool, first_rows)
            theirs = problem_states(second, layer, second_pool, second_rows)
            return ours.shape == theirs.shape and norm(ours - theirs) <= ROUNDING * norm(ours)

        if (second, second_layers, second_pool) != (first, first_layers, first_pool):
            right = _side(second, second_layers, second_pool, second_rows, backend)
            if first_layers == second_layers:
                identical = list(takewhile(is_identical, first_layers))
    result = Similarity.of(left, right, len(first_rows), len(identical))
    outputs.save(result.table, result.figure)
    return result


def compared_rows(dumps: Sequence[Dump], sample: int, seed: int) -> list[np.ndarray]:
    """Each dump's rows of the same problems.

    A repeated problem counts once: its copies would agree in any two models, and bring back
    the bias that the estimator removes.
    """
    rows = paired_rows(shared_problems(dumps), most=1)
    chosen = sample_problems(np.arange(len(rows[0])), sample, seed)
    return [own[chosen] for own in rows]


def _side(dump: Dump, layers: list[str], pool: str, rows: np.ndarray, backend: Backend) -> Side:
    def measure(layer: str) -> np.ndarray:
        return signature(problem_states(dump, layer, pool, rows), backend)

    signatures = over_layers(measure, dump, layers, len(rows), backend)
    return Side(f"{dump.path.name} ({pool})", layers, signatures)


def _within(matrix: pd.DataFrame) -> list[str]:
    varying = [layer for layer in matrix.index if np.isfinite(matrix.at[layer, layer])]
    # A block's parts are no steps on the way from one layer to the next.
    layers = [layer for layer in varying if not is_part(layer)] or varying
    steps = {pair: matrix.at[pair] for pair in zip(layers, layers[1:], strict=False)}
    if not steps:
        return ["There are no two layers with varying states to compare."]
    before, after = min(steps, key=steps.__getitem__)
    if len(steps) == 1:
        return [f"Layers {before} and {after} have a similarity of {steps[before, after]:.2f}."]
    return [
        f"The arrangement of the problems changes most from layer {before} to layer {after}, with "
        f"a similarity of {steps[before, after]:.2f} out of 1. The median of all steps is "
        f"{np.median(list(steps.values())):.2f}."
    ]


def _layer_by_layer(table: pd.DataFrame, layers: Sequence[str], identical: int) -> list[str]:
    """For two sides with the same layers, such as a model before and after its tuning."""
    if identical == len(layers):
        return ["The states are identical in every layer that was compared."]
    findings = []
    if identical:
        findings.append(
            f"The states are identical through layer {layers[identical - 1]}, and differ from "
            f"layer {layers[identical]} on."
        )
    same = table[table["layer"] == table["other_layer"]].set_index("layer")["cka"]
    if len(same):
        findings.append(
            f"Layer for layer, the two are least alike at layer {same.idxmin()}, with a similarity "
            f"of {same.min():.2f} out of 1. The median of all layers is {same.median():.2f}."
        )
    return findings


def _between(table: pd.DataFrame, name: str, other_name: str) -> list[str]:
    if table.empty:
        return ["There are no two layers with varying states to compare."]
    best = table.loc[table["cka"].idxmax()]
    findings = [
        f"Layer {best['layer']} of {name} and layer {best['other_layer']} of {other_name} are the "
        f"most alike, with a similarity of {best['cka']:.2f} out of 1."
    ]
    closest = table.groupby("layer", sort=False)["cka"].max()
    if len(closest) > 1:
        findings.append(
            f"Layer {closest.idxmin()} of {name} has the poorest match: "
            f"{closest.min():.2f} at best."
        )
    return findings


@styled
def cka_figure(matrix: pd.DataFrame) -> Figure:
    """`matrix` has layers for its rows and columns, and the names of its two axes."""
    figure, (axes,) = new_figure(size=(6.4, 5.4))
    matrix = matrix.loc[in_site_order(matrix.index), in_site_order(matrix.columns)]
    cells = matrix.map("{:.2f}".format, na_action="ignore") if max(matrix.shape) <= 10 else None
    heat_map(axes, matrix, "debiased CKA", limits=(0, 1), cells=cells)
    axes.tick_params(labelsize=7)
    return figure
