"""`wtv pca`: the principal components of one layer, and the files that hold them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd

from wtv.analysis.matrices import Matrices, open_matrices
from wtv.analysis.result import Outputs, Result
from wtv.analysis.states import DumpLike, one_layer
from wtv.errors import WtvError
from wtv.figures.colours import colour
from wtv.figures.style import Figure, new_figure, styled
from wtv.io.export import SUFFIXES
from wtv.io.files import PathLike, check_writable, replacing
from wtv.kernels import svd
from wtv.kernels.rows import Rows
from wtv.keywords import public
from wtv.messages import log
from wtv.options import DEFAULT_ROLES, Device, PoolName, Positive, Range, SvdMethod
from wtv.store.reader import Dump


@dataclass(frozen=True, repr=False, eq=False)
class Components(Result):
    """`table` has one row a component."""

    components: np.ndarray  # (k, width)
    mean: np.ndarray  # (width,)
    scores: pd.DataFrame  # one row a state: what it belongs to, then pc1, pc2 and so on

    def figure(self) -> Figure:
        return components_figure(self.table)


@public
def pca(
    dump: DumpLike,
    *,
    k: Positive,
    out: PathLike | None = None,
    layer: str | int | None = None,
    keep_sinks: bool = False,
    steps: Annotated[int, Range(1, 100)] = 4,
    plot: PathLike | None = None,
    pool: PoolName | None = None,
    roles: str | Sequence[str] = DEFAULT_ROLES,
    method: SvdMethod = "auto",
    seed: int = 0,
    device: Device = "auto",
    overwrite: bool = False,
) -> Components:
    """Find the principal components of a layer.

    Args:
        dump: A dump or a .npy matrix.
        k: The number of components.
        out (FILE): A .npz file gets components, variances, shares, mean and scores, and each
            score's row and problem. A .csv, .parquet or .jsonl file gets the scores.
        keep_sinks: Keep sink tokens, which dominate the variance.
        steps: The power iterations of the randomized method.
        pool (POOL): The states to take. Default: tokens where the dump has them, else mean.
        method: How to decompose the matrix. auto chooses by cost.
    """
    archive = _archive(out, overwrite)
    outputs = Outputs(plot, None if archive else out, overwrite)
    with open_matrices(dump, pool, roles) as matrices:
        layer = _layer(matrices, layer)
        rows = matrices.rows(layer)
        log.info(f"Layer {layer}: {matrices.describe()}.")
        if rows.sinks is not None and rows.sinks.any() and not keep_sinks:
            log.info(f"Leaving out {rows.sinks.sum():,} sinks (--keep-sinks keeps them).")
            rows = rows.where(~rows.sinks)
        found = svd.pca(rows, k, method=method, steps=steps, seed=seed, device=device)
        scores = _scores(found, matrices, rows)
        problems = matrices.problems(rows.stored)
        about = {
            "rows": rows.stored,
            "problems": problems,
            "pool": matrices.pool or "",
            "layer": layer,
        }
    table = pd.DataFrame(
        {
            "layer": layer,
            "pool": matrices.pool,
            "component": np.arange(1, k + 1),
            "variance": found.variances,
            "share": found.shares,
            "cumulative_share": found.shares.cumsum(),
        }
    )
    result = Components(table, _findings(found, layer), found.Vt, found.mean, scores)
    save = partial(_write_archive, archive, found, about, overwrite) if archive else None
    outputs.save(scores, result.figure, save)
    return result


def _archive(out: PathLike | None, overwrite: bool) -> Path | None:
    """`out`, if it names a .npz file."""
    if out is None or Path(out).suffix.lower() in SUFFIXES:
        return None
    if Path(out).suffix.lower() != ".npz":
        raise WtvError(f"End {out} in .npz, or for the scores alone in {', '.join(SUFFIXES)}.")
    return check_writable(out, overwrite)


def _layer(matrices: Matrices, layer: str | int | None) -> str:
    if isinstance(matrices.source, Dump):
        return one_layer(matrices.dump, layer)
    return matrices.layers("all" if layer is None else layer)[0]


def _write_archive(
    path: Path, found: svd.Decomposition, about: dict[str, Any], overwrite: bool
) -> None:
    with replacing(path, overwrite) as draft, draft.open("wb") as file:
        np.savez(
            file,
            components=found.Vt,
            variances=found.variances,
            shares=found.shares,
            mean=found.mean,
            scores=found.scores,
            residual=found.residual,
            **about,
        )


def _scores(found: svd.Decomposition, matrices: Matrices, rows: Rows) -> pd.DataFrame:
    names = [f"pc{number + 1}" for number in range(len(found.S))]
    scores = pd.DataFrame(found.scores, columns=names, copy=False)
    if not isinstance(matrices.source, Dump):
        return scores
    dump = matrices.dump
    problems = matrices.problems(rows.stored)
    about = {"id": np.array(dump.problem_set.ids, dtype=object)[problems]}
    if matrices.tokens is not None:
        tokens = matrices.tokens[rows.stored]
        about["position"] = tokens - dump.offsets[problems]
        about["token"] = dump.vocabulary[dump.ids[tokens]]
    return pd.concat([pd.DataFrame(about), scores], axis=1)


def _findings(found: svd.Decomposition, layer: str) -> list[str]:
    main = f"At layer {layer}, the first component holds {found.shares[0]:.1%} of the variance"
    if len(found.S) > 1:
        main += f", and the first {len(found.S):,} hold {found.shares.sum():.1%}"
    method = (
        f"Method: {found.method}. The largest relative residual, 0 for an exact result, is "
        f"{found.residual:.1e}."
    )
    return [f"{main}.", method]


@styled
def components_figure(table: pd.DataFrame) -> Figure:
    """Each component's share of the variance, and their running sum."""
    figure, (axes,) = new_figure()
    axes.bar(table["component"], table["share"], color=colour(0), label="each component")
    total = table["cumulative_share"]
    axes.plot(table["component"], total, color=colour(1), marker="o", label="all so far")
    axes.set(xlabel="component", ylabel="share of the variance", ylim=(0, None))
    axes.set_title(f"Layer {table['layer'].iloc[0]}")
    axes.locator_params(axis="x", integer=True)
    axes.legend()
    return figure
