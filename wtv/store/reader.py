"""Read a dump. Whatever is returned has passed its checksum."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import h5py
import numpy as np

from wtv.errors import WtvError, listing
from wtv.io.files import PathLike
from wtv.keywords import public
from wtv.layers import LayerSpec, select_layers
from wtv.problems.table import Problems
from wtv.problems.tokens import MARKS, RESPONSE, ROLE_NAMES, ranges
from wtv.store import schema
from wtv.store.schema import ArraySpec
from wtv.store.tables import damaged, get, get_table

if TYPE_CHECKING:  # importing pandas takes longer than `wtv dim` needs for a small dump
    import pandas as pd

JSON_ATTRIBUTES = ("versions", "identity", "pools", "layers", "column_roles", "options")
VERIFY_BYTES = 64 << 20

_opened: "WeakSet[Dump]" = WeakSet()


class Dump:
    """An open dump. With `partial`, an unfinished one opens and its finished problems read.

    Its tables are handed out as copies and its shared arrays read-only, so that nothing which a
    program does to them can pair a row with another row's states.
    """

    def __init__(self, path: PathLike, *, partial: bool = False) -> None:
        self.path = Path(path)
        if not self.path.is_file():
            raise WtvError(f"There is no dump at {path}. wtv-extract writes one.")
        if not h5py.is_hdf5(path):
            raise WtvError(f"{path} is not a wtv dump: it is not an HDF5 file.")
        with self.reading():
            self.file = _read_only(path)
            try:
                self.attrs = self._attributes()
                self.done: np.ndarray = self.file["done"][()] == 1  # (problems,)
                if not partial and not self.done.all():
                    raise self.unfinished()
            except BaseException:
                self.file.close()
                raise
        self.layers: list[str] = self.attrs["layers"]
        self.pools: list[str] = self.attrs["pools"]
        self._real_path = self.path.resolve()
        _opened.add(self)

    def __enter__(self) -> "Dump":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self.done)

    def close(self) -> None:
        self.file.close()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """h5py reports broken structures by many kinds of exception."""
        if not getattr(self, "file", True):
            raise WtvError(f"{self.path} is closed. Read it inside its `with` block.")
        try:
            yield
        except (WtvError, PermissionError):
            raise
        except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
            if "locking flag" in str(error):
                raise WtvError(
                    f"This program has {self.path} open through h5py. Close it."
                ) from error
            raise damaged(self.path, str(error)) from error

    def unfinished(self) -> WtvError:
        return WtvError(
            f"{self.path} is unfinished: {self.done.sum():,} of {len(self):,} problems are done. "
            "To resume, run the same wtv-extract command again, without --overwrite."
        )

    def _attributes(self) -> dict[str, Any]:
        attrs = {
            k: v.item() if isinstance(v, np.generic) else v for k, v in self.file.attrs.items()
        }
        if str(attrs.get("format")) != schema.FORMAT:
            raise WtvError(f"{self.path} is not a wtv dump. `wtv import` makes one from vectors.")
        if attrs["format_version"] > schema.FORMAT_VERSION:
            raise WtvError(
                f"{self.path} has format version {attrs['format_version']}, and this wtv reads "
                f"up to {schema.FORMAT_VERSION}. Upgrade wtv."
            )
        if attrs.pop("crc32") != schema.attribute_checksum(attrs):
            raise damaged(self.path, "its attributes fail their checksum")
        return {k: json.loads(v) if k in JSON_ATTRIBUTES else v for k, v in attrs.items()}

    def _get(self, name: str) -> np.ndarray:
        with self.reading():
            values = get(self.file, name)
        values.flags.writeable = False
        return values

    @property
    def problems(self) -> "pd.DataFrame":
        """Every input column, in input order."""
        return self._problems.copy()

    @cached_property
    def _problems(self) -> "pd.DataFrame":
        with self.reading():
            return get_table(self.file["problems"])

    @property
    def problem_set(self) -> Problems:
        """`problems`, with the role of each column."""
        return Problems(self.problems, self.attrs["column_roles"], self.attrs.get("input_name", ""))

    @property
    def scores(self) -> "pd.DataFrame | None":
        """The table that `wtv memorization` stored, one row a problem."""
        with self.reading():
            return get_table(self.file["scores"]) if "names" in self.file["scores"] else None

    @cached_property
    def offsets(self) -> np.ndarray:
        """(problems + 1,): problem i's tokens are rows `offsets[i]:offsets[i + 1]`."""
        return self._get("tokens/offsets")

    @cached_property
    def ids(self) -> np.ndarray:
        """(tokens,): all token ids, end to end."""
        return self._get("tokens/ids")

    @cached_property
    def roles(self) -> np.ndarray:
        """(tokens,): 0 for template, 1 for problem, 2 for response."""
        return self._get("tokens/role")

    @cached_property
    def is_reasoning(self) -> np.ndarray:
        """(tokens,) bool: the tokens of a response's reasoning, with its markers."""
        with self.reading():
            stored = "reasoning" in self.file["tokens"]
        if stored:
            return self._get("tokens/reasoning").view(bool)
        return np.broadcast_to(False, len(self.ids))

    @cached_property
    def vocabulary(self) -> np.ndarray:
        """The text of each token id that occurs, indexed by id."""
        return self._get("tokens/vocabulary")

    @property
    def tokens(self) -> "pd.DataFrame":
        """One row a token: problem, position, id, text, role, reasoning."""
        return self._tokens.copy()

    @cached_property
    def _tokens(self) -> "pd.DataFrame":
        import pandas as pd

        problem = np.repeat(np.arange(len(self)), np.diff(self.offsets))
        return pd.DataFrame(
            {
                "problem": problem,
                "position": np.arange(len(problem)) - self.offsets[problem],
                "id": self.ids,
                "text": self.vocabulary[self.ids],
                "role": pd.Categorical.from_codes(self.roles, ROLE_NAMES),
                "reasoning": self.is_reasoning,
            }
        )

    def is_marked(self, pool: str) -> bool:
        """Whether a pool holds chosen tokens, and so any number of rows a problem."""
        return pool in MARKS

    def places(self, pool: str) -> "pd.DataFrame":
        """One row for each row of a marked pool's states: problem, position, share.

        `share` is the part of the response that the model has read there, from 0 to 1.
        """
        import pandas as pd

        self.array(self.layers[0], pool)
        if not self.is_marked(pool):
            raise WtvError(f"The pools with places are {listing(MARKS)}, not {pool}.")
        problem, position = (
            self._get(f"places/{pool}/problem"),
            self._get(f"places/{pool}/position"),
        )
        counts = np.concatenate([[0], np.cumsum(self.roles == RESPONSE)])
        start, stop = self.offsets[problem], self.offsets[problem + 1]
        read, length = counts[start + position + 1] - counts[start], counts[stop] - counts[start]
        share = read / np.maximum(length, 1)
        return pd.DataFrame({"problem": problem, "position": position, "share": share})

    def row_offsets(self, pool: str) -> np.ndarray:
        """(problems + 1,): problem i's states are rows `offsets[i]:offsets[i + 1]` of the pool."""
        if pool == "tokens":
            return self.offsets
        each = np.arange(len(self) + 1)
        if self.is_marked(pool):
            return np.searchsorted(self._get(f"places/{pool}/problem"), each)
        return each

    def token_ids(self, problem: int) -> np.ndarray:
        """The token ids that the model saw for one problem."""
        (problem,) = self.positions([problem])
        return self.ids[self.offsets[problem] : self.offsets[problem + 1]].copy()

    def positions(self, problems: Sequence[int] | np.ndarray | None) -> np.ndarray:
        """Positions from 0, given positions, negative positions or a mask. None is all."""
        if problems is None:
            return np.arange(len(self))
        try:
            return np.arange(len(self))[np.asarray(problems) if len(problems) else []]
        except IndexError as error:
            raise WtvError(f"{self.path} holds problems 0 to {len(self) - 1}: {error}") from error

    def select_layers(self, spec: LayerSpec = "all") -> list[str]:
        """The stored layers that a `--layers` value names."""
        numbered = [int(name) + 1 for name in self.layers if name.isdigit()]
        return select_layers(spec, self.layers, self.attrs.get("blocks", max(numbered, default=0)))

    def layer(self, spec: str | int) -> str:
        """The name of one stored layer, given as a name or a number."""
        names = [spec] if spec in self.layers else self.select_layers(spec)
        if len(names) != 1:
            raise WtvError(f"Name one layer, not {spec!r}.")
        return str(names[0])

    def array(self, layer: str | int, pool: str) -> "StoredArray":
        """The states as stored, for streaming."""
        if pool not in self.pools:
            raise WtvError(
                f"{self.path} has no pool {pool!r}, only {listing(self.pools)}. "
                f"Choose one of those, or extract with --pool {pool}."
            )
        return StoredArray(self, f"states/{pool}/{self.layer(layer)}")

    def arrays(self) -> list["StoredArray"]:
        """Every array that is filled problem by problem."""
        states = [self.array(layer, pool) for pool in self.pools for layer in self.layers]
        flagged = self.layers if "tokens" in self.pools else []
        return states + [StoredArray(self, f"sinks/{layer}") for layer in flagged]

    def states(
        self,
        layer: str | int,
        pool: str = "last",
        problems: Sequence[int] | np.ndarray | None = None,
    ) -> np.ndarray:
        """float32 (problems, width). The pool "tokens" and the marked pools have a row a token."""
        return schema.to_float32(self.array(layer, pool).take(self.positions(problems)))

    def sinks(
        self, layer: str | int, problems: Sequence[int] | np.ndarray | None = None
    ) -> np.ndarray:
        """(tokens,) bool: which tokens are sinks at this layer. Needs the pool "tokens"."""
        self.array(layer, "tokens")
        return StoredArray(self, f"sinks/{self.layer(layer)}").take(self.positions(problems)) != 0

    def token_rows(self, problems: Sequence[int] | np.ndarray) -> np.ndarray:
        """The rows of `tokens` that belong to these problems, in their order."""
        chosen = self.positions(problems)
        return ranges(self.offsets[chosen], np.diff(self.offsets)[chosen])

    def verify(self) -> None:
        """Read all that is finished, and raise at the first damage."""
        for name in ("problems", "scores", "offsets", "ids", "roles", "is_reasoning", "vocabulary"):
            getattr(self, name)
        for pool in filter(self.is_marked, self.pools):
            self.places(pool)
        done = np.flatnonzero(self.done)
        for array in self.arrays():
            for part in np.array_split(done, array.nbytes // VERIFY_BYTES + 1):
                array.take(part)


class StoredArray:
    """Raw rows of one array: `dtype` is a name, and "bfloat16" comes as its uint16 bits."""

    def __init__(self, dump: Dump, path: str) -> None:
        self._dump = dump
        with dump.reading():
            self._file, self._opened = dump.file, dump.file[path]
            self.spec = ArraySpec.of(self._dataset)
            self.raw_dtype = schema.RAW[self.spec.dtype]
        self.shape: tuple[int, ...] = self._dataset.shape
        self.dtype = self.spec.dtype
        self.nbytes = self.shape[0] * self.spec.row_bytes

    @property
    def _dataset(self) -> h5py.Dataset:
        if self._file is not self._dump.file:  # it was opened anew, for scores to be stored
            self._file, self._opened = self._dump.file, self._dump.file[self.spec.path]
        return self._opened

    @cached_property
    def _bounds(self) -> np.ndarray:
        return self._dump.row_offsets(self.spec.pool)

    @cached_property
    def _checksums(self) -> np.ndarray:
        return self._dump.file[f"checksums/{self.spec.path}"][()]

    def take(self, problems: np.ndarray) -> np.ndarray:
        """The rows of these problems, in their order."""
        edges = np.r_[0, np.cumsum(self._bounds[problems + 1] - self._bounds[problems])]
        out = np.empty(self.spec.shape(edges[-1]), self.raw_dtype)
        for a, b in schema.runs(problems):
            self._fill(problems[a], problems[b - 1] + 1, out[edges[a] : edges[b]])
        return out

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        """Rows `start:stop`, into the first rows of the contiguous array `out` if it is given."""
        stop = min(stop, self.shape[0])
        if out is None:
            out = np.empty(self.spec.shape(stop - start), self.raw_dtype)
        out, row, bounds = out[: stop - start], start, self._bounds
        if out.dtype != self.raw_dtype or out.shape != self.spec.shape(stop - start):
            raise TypeError(f"out is {out.dtype}{out.shape}, which does not fit {self.spec}")
        while row < stop:
            first, last = np.searchsorted(bounds, [row, stop], side="right") - 1
            if bounds[first] == row and last > first:
                end = bounds[last]
                self._fill(first, last, out[row - start : end - start])
            else:  # part of a problem, whose checksum covers all of its rows
                end = min(stop, bounds[first + 1])
                whole = self.take(np.array([first]))
                out[row - start : end - start] = whole[row - bounds[first] : end - bounds[first]]
            row = end
        return out

    def _fill(self, first: int, last: int, out: np.ndarray) -> None:
        """Read problems `first:last` into `out`, and check them."""
        if not self._dump.done[first:last].all():
            raise self._dump.unfinished()
        bounds = self._bounds[first : last + 1]
        if not len(out):
            return
        with self._dump.reading():
            space = self._dataset.id.get_space()
            space.select_hyperslab((bounds[0], 0)[: out.ndim], out.shape)
            # The file's own type as the memory type: no conversion, which is slow for bfloat16.
            self._dataset.id.read(
                h5py.h5s.create_simple(out.shape), space, out, self._dataset.id.get_type()
            )
            bad = schema.row_checksums(out, bounds - bounds[0]) != self._checksums[first:last]
        if bad.any():
            which = listing(first + np.flatnonzero(bad))
            raise damaged(
                self._dump.path, f"/{self.spec.path} fails its checksum at problem {which}"
            )


def _read_only(path: PathLike) -> h5py.File:
    return h5py.File(path, "r", locking=False, rdcc_nbytes=0)


@contextmanager
def released(path: Path) -> Iterator[None]:
    """HDF5 writes to no file that the program is reading. Its open dumps let go for this block."""
    readers = [dump for dump in _opened if dump.file and dump._real_path == path.resolve()]
    for dump in readers:
        dump.file.close()
    try:
        yield
    finally:
        for dump in readers:
            dump.file = _read_only(path)


@public
def open(path: PathLike, *, partial: bool = False) -> Dump:
    """Open a dump for reading.

    Args:
        path: The dump's file.
        partial: Open it even if it is unfinished.
    """
    return Dump(path, partial=partial)
