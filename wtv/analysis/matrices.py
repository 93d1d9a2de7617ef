"""A dump or a .npy file as one streamed matrix a layer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from wtv.analysis.states import DumpLike, opened, problem_inputs, token_inputs
from wtv.errors import WtvError, listing
from wtv.geometry.sampling import distinct_rows, shadow_of
from wtv.kernels.backend import CPU
from wtv.kernels.products import decode
from wtv.kernels.rows import Rows, as_rows, check_shape, float_type
from wtv.layers import LayerSpec, split_spec
from wtv.options import DEFAULT_ROLES
from wtv.problems.tokens import RESPONSE, ROLE_NAMES
from wtv.store.reader import Dump

ROLES = (*ROLE_NAMES, "reasoning", "final")  # the last two are the parts of a response
MOST_COMPARED = 100_000  # rows that are searched for copies by their values


class NpyMatrix:
    """Maps the file anew for each block, so that the pages that were read do not stay resident."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            array = np.load(path, mmap_mode="r")
        except (ValueError, EOFError) as error:
            raise WtvError(f"{path} is not a whole .npy file of numbers. Save it again.") from error
        if getattr(array, "ndim", None) in (None, 3):
            raise WtvError(f"{path} holds several matrices. `wtv import` makes a dump of them.")
        check_shape(array.shape, str(path))
        self.shape, self.raw_dtype = array.shape, float_type(array.dtype, str(path))

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        out[:] = np.load(self.path, mmap_mode="r")[start:stop]


class Matrices:
    """The rows to analyse. A .npy file has the one layer "0", and no pool."""

    def __init__(
        self, source: Dump | NpyMatrix, pool: str | None, roles: str | Sequence[str]
    ) -> None:
        self.source, self.pool, self.roles = source, pool and pool.lower(), split_spec(roles)
        if not self.roles or not set(self.roles) <= set(ROLES):
            raise WtvError(f"--roles takes some of {listing(ROLES)}, not {roles!r}.")
        if isinstance(source, Dump):
            preferred = [name for name in ("tokens", "mean") if name in source.pools]
            self.pool = self.pool or (preferred or source.pools)[0]
            source.array(source.layers[0], self.pool)  # refuses a pool that is not there
        elif pool:
            raise WtvError(f"{source.path} is a plain matrix, and has no pools. Leave out --pool.")
        if self.tokens is None and self.roles != split_spec(DEFAULT_ROLES):
            raise WtvError("--roles chooses among token states. Use it with --pool tokens.")

    @property
    def dump(self) -> Dump:
        if not isinstance(self.source, Dump):
            raise WtvError(f"{self.source.path} has no columns. `wtv import` makes a dump of it.")
        return self.source

    def layers(self, spec: LayerSpec) -> list[str]:
        if isinstance(self.source, Dump):
            return self.source.select_layers(spec)
        if split_spec(spec) not in (["all"], ["0"]):
            raise WtvError(f"{self.source.path} is one matrix, and has no layer {spec}.")
        return ["0"]

    @cached_property
    def tokens(self) -> np.ndarray | None:
        """The token index of each stored row, or None for a pool with one vector a problem."""
        if self.pool == "tokens":
            return np.arange(len(self.dump.ids))
        if self.pool is None or not self.dump.is_marked(self.pool):
            return None
        places = self.dump.places(self.pool)
        return self.dump.offsets[places["problem"]] + places["position"].to_numpy()

    @cached_property
    def stored(self) -> np.ndarray:
        """The stored rows that are in use."""
        if isinstance(self.source, NpyMatrix):
            return np.arange(self.source.shape[0])
        if self.tokens is None:
            return np.arange(len(self.source))
        has_role = np.any([self._has_role(role) for role in self.roles], axis=0)
        return np.flatnonzero(has_role[self.tokens])

    def _has_role(self, role: str) -> np.ndarray:
        if role == "reasoning":
            return self.dump.is_reasoning
        if role == "final":
            return (self.dump.roles == RESPONSE) & ~self.dump.is_reasoning
        return self.dump.roles == ROLE_NAMES.index(role)

    def problems(self, stored: np.ndarray) -> np.ndarray:
        """The position of the problem that each of these stored rows belongs to."""
        if self.tokens is None:
            return stored
        return np.searchsorted(self.dump.row_offsets(str(self.pool)), stored, side="right") - 1

    def rows(self, layer: str, index: np.ndarray | None = None) -> Rows:
        """One layer's rows in use, or its stored rows `index`. Tokens come with their sinks."""
        if isinstance(self.source, NpyMatrix):
            return as_rows(self.source, str(self.source.path))
        array = self.dump.array(layer, str(self.pool))
        index = self.stored if index is None else index
        sinks = self.dump.sinks(layer)[index] if self.pool == "tokens" else None
        return Rows(array, array.raw_dtype, f"layer {layer} of {self.dump.path}", index, sinks)

    @cached_property
    def _inputs(self) -> np.ndarray | None:
        """A code for each stored row, equal where the model saw the same tokens."""
        dump = self.source
        if not isinstance(dump, Dump) or not len(dump.ids) or "imported_from" in dump.attrs:
            return None
        if self.tokens is None:
            hashes = problem_inputs(dump, str(self.pool))
        else:
            hashes = token_inputs(dump)[self.tokens]
        return pd.factorize(hashes)[0]

    def distinct(self, rows: Rows) -> int:
        """How many of the rows are different: by their input, or else by their values."""
        if self._inputs is not None:
            return int(np.count_nonzero(np.bincount(self._inputs[rows.stored])))
        if not 1 < len(rows) <= MOST_COMPARED:
            return len(rows)
        blocks = CPU.blocks(rows, rows.block_rows)
        shadow = np.concatenate([shadow_of(decode(np, block)) for block in blocks])
        # What is not finite is refused, with its row, once the rows are measured.
        return len(distinct_rows(shadow)) if np.isfinite(shadow).all() else len(rows)

    def describe(self) -> str:
        """Describe the rows for the log."""
        if isinstance(self.source, NpyMatrix):
            return "{:,} rows of width {:,}".format(*self.source.shape)
        count, width = self.dump.array(self.dump.layers[0], str(self.pool)).shape
        kind = "token" if self.pool == "tokens" else self.pool
        what = f"{len(self.stored):,} {kind} states of width {width:,}"
        if others := count - len(self.stored):
            what += f", without {others:,} tokens of other roles than {' and '.join(self.roles)}"
        return what


@contextmanager
def open_matrices(
    source: DumpLike, pool: str | None = None, roles: str | Sequence[str] = DEFAULT_ROLES
) -> Iterator[Matrices]:
    """Open a dump or a .npy file. The default pool is `tokens` if it is there, else `mean`."""
    if not isinstance(source, Dump) and Path(source).suffix.lower() == ".npy":
        yield Matrices(NpyMatrix(Path(source)), pool, roles)
    else:
        with opened(source) as dump:
            yield Matrices(dump, pool, roles)
