"""The vectors that an analysis works on: which dump, pool, layer and rows."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeAlias, TypeVar

import numpy as np
import pandas as pd

from wtv.errors import WtvError
from wtv.geometry.sampling import sample_rows
from wtv.io.files import PathLike
from wtv.kernels.backend import Backend
from wtv.kernels.parallel import Advance, for_each, threads_for
from wtv.messages import log
from wtv.problems.tokens import RESPONSE, ranges
from wtv.progress import progress
from wtv.store.pooled import problem_states
from wtv.store.reader import Dump
from wtv.store.whole import blocks_of

DumpLike: TypeAlias = PathLike | Dump
Found = TypeVar("Found")

MEMORY = 3 << 30  # for all layers that are analysed at once
COPIES = 8  # an analysis holds at most about so many copies of its states


@contextmanager
def opened(dump: DumpLike) -> Iterator[Dump]:
    """The dump at a path, for the length of the block. One that is open already stays open."""
    if isinstance(dump, Dump):
        yield dump
    else:
        with Dump(dump) as own:
            yield own


def one_or_several(dumps: DumpLike | Sequence[DumpLike]) -> list[DumpLike]:
    if isinstance(dumps, str | os.PathLike | Dump):
        return [dumps]
    if not dumps:
        raise WtvError("Name at least one dump.")
    return list(dumps)


@contextmanager
def all_opened(dumps: DumpLike | Sequence[DumpLike]) -> Iterator[list[Dump]]:
    with ExitStack() as stack:
        yield [stack.enter_context(opened(dump)) for dump in one_or_several(dumps)]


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


def over_layers(
    measure: Callable[[str], Found], dump: Dump, layers: Sequence[str], rows: int, backend: Backend
) -> list[Found]:
    """`measure` for each layer, with progress, and on a CPU with a layer for each core.

    `rows` is how many states the measure holds, which limits the layers in memory at once.
    """
    width = max(dump.array(layer, dump.pools[0]).shape[1] for layer in layers)
    threads = threads_for(len(layers), COPIES * 4 * rows * width, backend, MEMORY)

    def job(layer: str, advance: Advance) -> Found:
        found = measure(layer)
        advance(1)
        return found

    with progress(len(layers), "layers") as advance:
        return for_each(job, layers, threads, advance)


def states_at(dump: Dump, layer: str, pool: str, rows: np.ndarray) -> np.ndarray:
    """(rows, width) float32, for rising rows of any pool. Only their problems are read."""
    if pool != "tokens" and not dump.is_marked(pool):
        return problem_states(dump, layer, pool, rows)
    array, offsets = dump.array(layer, pool), dump.row_offsets(pool)
    problems = np.unique(np.searchsorted(offsets, rows, "right") - 1)
    states = np.empty((len(rows), array.shape[1]), np.float32)
    for block in blocks_of(problems, array.nbytes * len(problems) // len(dump)):
        held = ranges(offsets[block], np.diff(offsets)[block])
        start, stop = np.searchsorted(rows, [held[0], held[-1] + 1])
        wanted = np.searchsorted(held, rows[start:stop])
        states[start:stop] = dump.states(layer, pool, block)[wanted]
    return states


def some_of(states: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The states at rising `positions`, without a copy if those are all of them."""
    return states if len(positions) == len(states) else states[positions]


def token_inputs(dump: Dump) -> np.ndarray:
    """(tokens,): equal for tokens whose states the model computed from the same input.

    Such states are duplicates even where batching in bfloat16 has moved them by a few percent.
    """
    sums, lengths = _running_hash(dump, True), np.diff(dump.offsets)
    prefixes = sums[1:] - np.repeat(sums[dump.offsets[:-1]], lengths)
    if dump.attrs.get("causal"):
        return prefixes
    whole = pd.util.hash_array(np.diff(sums[dump.offsets]))
    return prefixes + np.repeat(whole, lengths)


def problem_inputs(dump: Dump, pool: str) -> np.ndarray:
    """(problems,): equal for problems whose pooled states come from the same tokens."""
    if not len(dump.ids):  # imported vectors: only their values can tell
        return np.arange(len(dump))
    counted = True if pool.startswith("response") else dump.roles != RESPONSE
    return np.diff(_running_hash(dump, counted)[dump.offsets])


def _running_hash(dump: Dump, counted: np.ndarray | bool) -> np.ndarray:
    """(tokens + 1,): sums, modulo 2⁶⁴, of a hash of each counted token and its position."""
    positions = np.arange(len(dump.ids)) - np.repeat(dump.offsets[:-1], np.diff(dump.offsets))
    id_and_position = (dump.ids.astype(np.int64) << 32) + positions + 1
    hashes = np.where(counted, pd.util.hash_array(id_and_position), 0)
    return np.concatenate([np.zeros(1, np.uint64), np.cumsum(hashes, dtype=np.uint64)])
