"""Write in one go: a dump from arrays that already exist, and scores into a finished dump."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from wtv.errors import WtvError
from wtv.io.files import PathLike, check_writable
from wtv.io.lock import Lock
from wtv.problems.table import Problems
from wtv.problems.tokens import Tokens
from wtv.store import schema
from wtv.store.create import Layout, drafted, is_full_disk
from wtv.store.reader import Dump, released
from wtv.store.schema import ArraySpec
from wtv.store.tables import put_table, table_digest
from wtv.store.writer import Writer

BLOCK_BYTES = 64 << 20


def write_dump(
    path: PathLike,
    problems: Problems,
    states: Mapping[str, Mapping[str, Any]],
    *,
    model: str,
    tokens: Tokens | None = None,
    vocabulary: Mapping[int, str] | None = None,
    sinks: Mapping[str, np.ndarray] | None = None,
    attrs: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    lock: Lock | None = None,
) -> None:
    """Write `states[pool][layer]`, each (problems, width), or (tokens, width) for "tokens".

    An array may be anything that slices, such as a memory map. It keeps its type: float16,
    float32, float64, or uint16 for the bits of bfloat16. Token states without `sinks` have none.
    A caller that holds the dump's lock already gives it as `lock`.
    """
    if tokens is None:
        tokens = Tokens.join([np.empty(0, np.int32)] * len(problems))
    names = {raw: name for name, raw in schema.RAW.items()}
    sources: dict[ArraySpec, Any] = {}
    for pool, layers in states.items():
        for layer, values in layers.items():
            dtype = names[np.dtype(values.dtype)]
            sources[ArraySpec(f"states/{pool}/{layer}", dtype, values.shape[1])] = values
            if pool == "tokens":
                flags = sinks[layer] if sinks else np.zeros(values.shape[0])
                sources[ArraySpec(f"sinks/{layer}", "uint8")] = flags.astype(np.uint8)
    identity = {"input": table_digest(problems.table), "model": model}
    layout = Layout(
        problems,
        tokens,
        list(sources),
        identity,
        {"model": model, **(attrs or {})},
        vocabulary or {},
    )
    for spec, values in sources.items():
        if values.shape[0] != layout.rows(spec):
            raise WtvError(f"{spec.path} has {values.shape[0]:,} rows, not {layout.rows(spec):,}.")
    path = check_writable(path, overwrite)
    with Lock(path) if lock is None else nullcontext(lock) as held:
        check_writable(path, overwrite)  # another run may have finished meanwhile
        with drafted(path, layout) as draft, Writer(draft, held.check) as writer:
            for block in blocks_of(np.arange(len(problems)), layout.nbytes):
                rows = {spec.path: _finite(spec, sources[spec], layout, block) for spec in sources}
                writer.write(block, rows)


def blocks_of(problems: np.ndarray, nbytes: int) -> list[np.ndarray]:
    """Split problems that hold `nbytes` in all into parts that fit in memory."""
    parts = np.array_split(problems, nbytes // BLOCK_BYTES + 1)
    return [part for part in parts if len(part)]


def _finite(spec: ArraySpec, values: Any, layout: Layout, block: np.ndarray) -> np.ndarray:
    start, stop = layout.offsets[spec.pool][[block[0], block[-1] + 1]].tolist()
    raw = np.asarray(values[start:stop])
    with np.errstate(over="ignore"):
        bad = np.argwhere(~np.isfinite(schema.to_float32(raw)))
    if len(bad):
        raise WtvError(f"Row {start + bad[0][0]} (from 0) of {spec.path} holds NaN or infinity.")
    return raw


def check_scores_fit(path: PathLike, rows: int, overwrite: bool = False) -> None:
    """Refuse, before any score is computed, a dump that could not take so many of them."""
    with Lock(Path(path)):
        _require_place(Path(path), rows, overwrite)


def _require_place(path: Path, rows: int, overwrite: bool) -> None:
    with Dump(path) as dump:
        if rows != len(dump):
            raise WtvError(f"{path} holds {len(dump):,} problems, not {rows:,}.")
        if not overwrite and dump.scores is not None:
            raise WtvError(f"{path} has scores already. Replace them with --overwrite.")
    try:
        with _for_writing(path):
            pass
    except OSError as error:
        raise WtvError(
            f"Scores cannot be added to {path}: it is read-only, or open through h5py ({error})."
        ) from error


@contextmanager
def _for_writing(path: Path) -> Iterator[h5py.File]:
    with (
        released(path),
        h5py.File(path, "r+", libver="earliest", locking=False, rdcc_nbytes=0) as file,
    ):
        yield file


def store_scores(path: PathLike, scores: pd.DataFrame, overwrite: bool = False) -> None:
    """Keep a table with one row a problem in a finished dump, as `Dump.scores`."""
    with Lock(Path(path)):
        _require_place(Path(path), len(scores), overwrite)
        # Only the group /scores changes, so a kill here cannot reach the states.
        try:
            _replace_scores(Path(path), scores)
        except (OSError, RuntimeError) as error:
            if not is_full_disk(error):
                raise
            raise WtvError(
                f"There is no room for the scores in {path}. Make room, and run the command again."
            ) from error


def _replace_scores(path: Path, scores: pd.DataFrame) -> None:
    # HDF5 cannot undo a write that fails half way, so the room is taken first.
    with io.BytesIO() as trial:
        with h5py.File(trial, "w", libver="earliest") as file:
            put_table(file, scores)
        needed = 2 * trial.getbuffer().nbytes
    with path.open("ab") as raw:
        raw.write(bytes(needed))
    with _for_writing(path) as file:
        group = file["scores"]
        group.pop("names", None)
        group.clear()
        put_table(group, scores)
