"""Debiased CKA between the layers of one dump, or of two dumps joined by problem."""

import logging

import numpy as np
import pandas as pd

from wtv.analysis.states import problem_pool, problem_states, sample_problems
from wtv.errors import WtvError
from wtv.geometry.cka import cka, signature
from wtv.kernels.backend import CPU, Backend
from wtv.labels.joining import text_key
from wtv.layers import LayerSpec
from wtv.store.reader import Dump

log = logging.getLogger(__name__)


def compare_layers(
    dump: Dump,
    other: Dump | None = None,
    *,
    layers: LayerSpec = "all",
    other_layers: LayerSpec | None = None,
    pool: str | None = None,
    other_pool: str | None = None,
    sample: int = 2000,
    seed: int = 0,
    backend: Backend = CPU,
) -> tuple[pd.DataFrame, int]:
    """CKA with a row for each layer of `dump` and a column for each of `other`, and its n.

    A repeated problem counts once: its copies would agree in any two models, and bring back
    the bias that the estimator removes.
    """
    second = dump if other is None else other
    left_pool = problem_pool(dump, pool)
    right_pool = problem_pool(second, other_pool or pool)
    left = dump.select_layers(layers)
    right = second.select_layers(layers if other_layers is None else other_layers)
    pairs = _shared_problems(dump, second)
    pairs = pairs[sample_problems(np.arange(len(pairs)), sample, seed)]
    log.info(f"Comparing {left_pool} states with {right_pool} states of {len(pairs):,} problems.")

    def signatures(source: Dump, names: list[str], pool: str, rows: np.ndarray) -> list[np.ndarray]:
        return [signature(problem_states(source, name, pool, rows), backend) for name in names]

    ours = theirs = signatures(dump, left, left_pool, pairs[:, 0])
    if (second, right, right_pool) != (dump, left, left_pool):
        theirs = signatures(second, right, right_pool, pairs[:, 1])
    return pd.DataFrame(cka(ours, theirs), index=left, columns=right), len(pairs)


def as_records(matrix: pd.DataFrame, problems: int) -> pd.DataFrame:
    records = [
        (layer, other, value, problems)
        for layer, row in matrix.iterrows()
        for other, value in row.items()
    ]
    return pd.DataFrame(records, columns=["layer", "other_layer", "cka", "problems"])


def _shared_problems(dump: Dump, other: Dump) -> np.ndarray:
    """(shared, 2): the first row, in each dump, of each text that both have."""
    ours, theirs = _first_rows(dump), _first_rows(other)
    pairs = [(row, theirs[text]) for text, row in ours.items() if text in theirs]
    if not pairs:
        raise WtvError(f"{dump.path} and {other.path} share no problem, by its text.")
    for source, rows in ((dump, ours), (other, theirs)):
        if len(rows) > len(pairs):
            left = len(rows) - len(pairs)
            log.warning(f"{left:,} problems are only in {source.path}, and are left out.")
    return np.array(pairs)


def _first_rows(dump: Dump) -> dict[str, int]:
    rows: dict[str, int] = {}
    for row, text in enumerate(dump.problem_set.texts):
        rows.setdefault(text_key(text), row)
    return rows
