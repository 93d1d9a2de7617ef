"""A dump or a .npy file as one streamed matrix a layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np

from wtv.errors import WtvError, listing
from wtv.io.files import PathLike
from wtv.kernels.rows import Rows, as_rows, check_shape, float_type
from wtv.layers import LayerSpec, split_spec
from wtv.problems.tokens import ROLE_NAMES
from wtv.store.reader import Dump

DEFAULT_ROLES = "problem,response"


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

    def __init__(self, source: Dump | NpyMatrix, pool: str | None, roles: str) -> None:
        self.source, self.pool, self.roles = source, pool and pool.lower(), split_spec(roles)
        if not self.roles or not set(self.roles) <= set(ROLE_NAMES):
            raise WtvError(f"--roles takes some of {listing(ROLE_NAMES)}, not {roles!r}.")
        if isinstance(source, Dump):
            preferred = [name for name in ("tokens", "mean") if name in source.pools]
            self.pool = self.pool or (preferred or source.pools)[0]
        elif pool:
            raise WtvError(f"{source.path} is a plain matrix, and has no pools. Leave out --pool.")
        if self.pool != "tokens" and roles != DEFAULT_ROLES:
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
    def index(self) -> np.ndarray | None:
        """The stored rows that are in use. None is all."""
        if self.pool != "tokens":
            return None
        keep = np.isin(np.arange(len(ROLE_NAMES)), [ROLE_NAMES.index(r) for r in self.roles])
        keep = keep[self.dump.roles]
        return None if keep.all() else np.flatnonzero(keep)

    def problems(self, rows: Rows) -> np.ndarray:
        """(len(rows),): the position of the problem that each row belongs to."""
        if self.pool != "tokens":
            return rows.stored
        return np.searchsorted(self.dump.offsets, rows.stored, side="right") - 1

    def rows(self, layer: str, index: np.ndarray | None = None) -> Rows:
        """One layer's rows in use, or its stored rows `index`. Tokens come with their sinks."""
        if isinstance(self.source, NpyMatrix):
            return as_rows(self.source, str(self.source.path))
        array, index = (
            self.dump.array(layer, str(self.pool)),
            self.index if index is None else index,
        )
        sinks = self.dump.sinks(layer) if self.pool == "tokens" else None
        sinks = sinks if sinks is None or index is None else sinks[index]
        return Rows(array, array.raw_dtype, f"layer {layer} of {self.dump.path}", index, sinks)

    def describe(self, rows: Rows) -> str:
        """What the rows are, for a note."""
        kinds = {None: "rows", "tokens": "token states"}
        what = (
            f"{len(rows):,} {kinds.get(self.pool, f'{self.pool} states')} of width {rows.width:,}"
        )
        if self.index is None:
            return what
        others = rows.source.shape[0] - len(self.index)
        return f"{what}, without {others:,} tokens of other roles than {' and '.join(self.roles)}"


@contextmanager
def open_matrices(
    source: PathLike | Dump, pool: str | None = None, roles: str = DEFAULT_ROLES
) -> Iterator[Matrices]:
    """Without `pool`: the token states where the dump has them, else `mean`."""
    if isinstance(source, Dump):
        yield Matrices(source, pool, roles)
    elif Path(source).suffix.lower() == ".npy":
        yield Matrices(NpyMatrix(Path(source)), pool, roles)
    else:
        with Dump(source) as dump:
            yield Matrices(dump, pool, roles)
