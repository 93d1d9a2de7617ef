"""One vector for each problem: which pool gives it, and its states."""

from typing import cast

import numpy as np

from wtv.errors import WtvError
from wtv.options import PoolName
from wtv.problems.tokens import PROBLEM, RESPONSE
from wtv.store.reader import Dump


def chosen_pool(dump: Dump, pool: str | None = None) -> PoolName:
    """The pool asked for, else `mean`, else the dump's first. It may be a marked one."""
    if pool is None:
        if {"mean", "tokens"} & set(dump.pools):
            return "mean"
        return cast(PoolName, min(dump.pools, key=dump.is_marked))
    pool = pool.lower()
    if pool == "tokens":
        raise WtvError("This needs one vector a problem. Choose --pool mean or --pool last.")
    if pool != "mean" or "tokens" not in dump.pools:
        dump.array(dump.layers[0], pool)  # refuses a pool that is not there
    return cast(PoolName, pool)


def problem_pool(dump: Dump, pool: str | None = None) -> PoolName:
    """`chosen_pool`, where it has one vector a problem."""
    pool = chosen_pool(dump, pool)
    if dump.is_marked(pool):
        raise WtvError(
            f"This needs one vector a problem, and the pool {pool} has any number. Choose "
            "another --pool, or use `wtv dim`, `wtv pca`, `wtv map` or `wtv probe`."
        )
    return pool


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
