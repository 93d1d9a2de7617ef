"""The principal components of one layer, and the files that hold them."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wtv.analysis.matrices import DEFAULT_ROLES, Matrices, open_matrices
from wtv.analysis.states import one_layer
from wtv.errors import WtvError
from wtv.io.export import SUFFIXES, write_table
from wtv.io.files import PathLike, check_writable, replacing
from wtv.kernels.rows import Rows
from wtv.kernels.svd import Decomposition, pca
from wtv.store.reader import Dump

log = logging.getLogger(__name__)


def write_components(
    source: PathLike,
    out: PathLike,
    k: int,
    *,
    layer: str | None = None,
    pool: str | None = None,
    roles: str = DEFAULT_ROLES,
    keep_sinks: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> list[dict[str, Any]]:
    """Do `wtv pca`, and return one record a component. `options` go to `kernels.svd.pca`."""
    suffix = Path(out).suffix.lower()
    if suffix not in (".npz", *SUFFIXES):
        raise WtvError(f"End {out} in .npz, or for the scores alone in {', '.join(SUFFIXES)}.")
    check_writable(out, overwrite)
    with open_matrices(source, pool, roles) as matrices:
        layer = _layer(matrices, layer)
        rows = matrices.rows(layer)
        log.info(f"Layer {layer}: {matrices.describe(rows)}.")
        if rows.sinks is not None and rows.sinks.any() and not keep_sinks:
            log.info(f"Leaving out {rows.sinks.sum():,} sinks (--keep-sinks keeps them).")
            rows = rows.where(~rows.sinks)
        found = pca(rows, k, **options)
        log.info(f"Method: {found.method}. Largest relative residual: {found.residual:.1e}.")
        if suffix == ".npz":
            with replacing(out, overwrite) as draft, draft.open("wb") as file:
                np.savez(file, **_arrays(found, matrices, rows), layer=layer)
        else:
            write_table(_scores(found, matrices, rows), out, overwrite)
    about = {"layer": layer, "pool": matrices.pool}
    columns = zip(found.variances, found.shares, found.shares.cumsum(), strict=True)
    return [
        about | {"component": n, "variance": variance, "share": share, "cumulative_share": total}
        for n, (variance, share, total) in enumerate(columns, 1)
    ]


def _layer(matrices: Matrices, layer: str | None) -> str:
    if isinstance(matrices.source, Dump):
        return one_layer(matrices.dump, layer)
    return matrices.layers(layer or "all")[0]


def _arrays(found: Decomposition, matrices: Matrices, rows: Rows) -> dict[str, Any]:
    return {
        "components": found.Vt,
        "variances": found.variances,
        "shares": found.shares,
        "mean": found.mean,
        "scores": found.scores,
        "rows": rows.stored,
        "problems": matrices.problems(rows),
        "residual": found.residual,
        "pool": matrices.pool or "",
    }


def _scores(found: Decomposition, matrices: Matrices, rows: Rows) -> pd.DataFrame:
    scores = pd.DataFrame(found.scores, columns=[f"pc{n + 1}" for n in range(len(found.S))])
    if not isinstance(matrices.source, Dump):
        return scores
    ids = np.array(matrices.dump.problem_set.ids, dtype=object)
    about = pd.DataFrame({"id": ids[matrices.problems(rows)]})
    if matrices.pool == "tokens":
        tokens = matrices.dump.tokens.iloc[rows.stored]
        about = about.assign(
            position=tokens["position"].to_numpy(), token=tokens["text"].to_numpy()
        )
    return pd.concat([about, scores], axis=1)
