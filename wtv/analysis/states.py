"""The vectors that an analysis works on: which pool, which layer, which rows."""

import logging

import numpy as np
import pandas as pd

from wtv.errors import WtvError
from wtv.geometry.sampling import sample_rows
from wtv.problems.tokens import PROBLEM, RESPONSE
from wtv.store.reader import Dump
from wtv.store.whole import blocks_of

log = logging.getLogger(__name__)


def problem_pool(dump: Dump, pool: str | None = None) -> str:
    """A pool with one vector a problem: the one asked for, else `mean`, else the dump's first."""
    if pool == "tokens":
        raise WtvError("This needs one vector a problem. Choose --pool mean or --pool last.")
    if pool is None:
        pool = "mean" if {"mean", "tokens"} & set(dump.pools) else dump.pools[0]
    if pool != "mean" or "tokens" not in dump.pools:
        dump.array(dump.layers[0], pool)  # refuses a pool that is not there
    return pool


def middle_layer(layers: list[str]) -> str:
    blocks = [name for name in layers if name.isdigit()] or layers
    return blocks[len(blocks) // 2]


def one_layer(dump: Dump, layer: str | int | None) -> str:
    return middle_layer(dump.layers) if layer is None else dump.layer(layer)


def sample_problems(rows: np.ndarray, most: int, seed: int) -> np.ndarray:
    """`rows`, or a seeded sample of them, which is then stated."""
    if len(rows) > most:
        log.info(f"Using a sample of {most:,} of {len(rows):,} problems (--sample, --seed {seed}).")
    return rows[sample_rows(len(rows), most, seed)]


def problem_states(dump: Dump, layer: str, pool: str, rows: np.ndarray) -> np.ndarray:
    """(rows, width) float32. A dump without `mean` gets it from its token states."""
    if pool in dump.pools:
        return dump.states(layer, pool, rows)
    means = []
    for row in rows:
        states = dump.states(layer, "tokens", [row])
        roles = dump.roles[dump.token_rows([row])]
        own = (roles == PROBLEM) & ~dump.sinks(layer, [row])
        means.append(states[own].mean(axis=0) if own.any() else states[roles != RESPONSE][-1])
    return np.array(means)


def token_states(dump: Dump, layer: str, *row_sets: np.ndarray) -> list[np.ndarray]:
    """(rows, width) float32 for each set of ascending rows of `dump.tokens`, in one pass."""
    array = dump.array(layer, "tokens")
    problems = np.unique(np.searchsorted(dump.offsets, np.concatenate(row_sets), "right") - 1)
    outs = [np.empty((len(rows), array.shape[1]), np.float32) for rows in row_sets]
    for block in blocks_of(problems, array.nbytes * len(problems) // len(dump)):
        states, held = dump.states(layer, "tokens", block), dump.token_rows(block)
        for rows, out in zip(row_sets, outs, strict=True):
            start, stop = np.searchsorted(rows, [held[0], held[-1] + 1])
            out[start:stop] = states[np.searchsorted(held, rows[start:stop])]
    return outs


def token_inputs(dump: Dump, causal: bool) -> np.ndarray:
    """(tokens,): equal for tokens whose states the model computed from the same input.

    Such states are duplicates even where batching in bfloat16 has moved them by a few percent.
    """
    sums, lengths = _running_hash(dump, True), np.diff(dump.offsets)
    prefixes = sums[1:] - np.repeat(sums[dump.offsets[:-1]], lengths)
    whole = pd.util.hash_array(np.diff(sums[dump.offsets]))
    return prefixes if causal else prefixes + np.repeat(whole, lengths)


def problem_inputs(dump: Dump, pool: str) -> np.ndarray:
    """(problems,): equal for problems whose pooled states come from the same tokens."""
    if not len(dump.ids):  # imported vectors: only their values can tell
        return np.arange(len(dump))
    counted = pool.startswith("response") | (dump.roles != RESPONSE)
    return np.diff(_running_hash(dump, counted)[dump.offsets])


def _running_hash(dump: Dump, counted: np.ndarray | bool) -> np.ndarray:
    """(tokens + 1,): sums, modulo 2⁶⁴, of a hash of each counted token and its position."""
    positions = np.arange(len(dump.ids)) - np.repeat(dump.offsets[:-1], np.diff(dump.offsets))
    hashes = pd.util.hash_array((dump.ids.astype(np.int64) << 32) + positions + 1) * counted
    return np.concatenate([np.zeros(1, np.uint64), np.cumsum(hashes, dtype=np.uint64)])
