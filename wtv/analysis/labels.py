"""All that is known of each problem: its own columns, `--labels` files and derived columns."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from wtv.analysis.joining import id_key, match_rows
from wtv.analysis.variables import Variable, as_numbers, as_variable
from wtv.errors import WtvError, listing
from wtv.files import PathLike
from wtv.problems.derive import unwrapped
from wtv.problems.export import plain
from wtv.problems.fields import difficulty_value, domain_labels, is_missing
from wtv.problems.formats import read_table
from wtv.problems.names import ROLES, role_of, same
from wtv.problems.table import Problems
from wtv.problems.tokens import PROBLEM
from wtv.store.reader import Dump

log = logging.getLogger(__name__)

LabelSource: TypeAlias = PathLike | pd.DataFrame
Columns = dict[str, list[Any]]

_VERDICTS = {"true": 1.0, "1": 1.0, "yes": 1.0, "false": 0.0, "0": 0.0, "no": 0.0}
_UNDECIDED = {"", "null", "none", "na", "n/a", "nan", "undecided"}


@dataclass(frozen=True)
class Labels:
    """`table` has one row a problem, in input order.

    Beside the input's and the files' columns it has `length`, and where they can be derived
    `domain` (a list), `subdomain`, `difficulty` (a number), `correct` and `verdict`.
    """

    problems: Problems
    table: pd.DataFrame
    lengths: np.ndarray  # (problems,) each problem's own tokens, or characters if there are none
    graded: dict[str, pd.DataFrame]  # by name of the run: the graded rows that match a problem

    def __contains__(self, name: str) -> bool:
        return name in self.table.columns

    @property
    def usual_colour(self) -> str:
        return next(name for name in ("verdict", "domain", "difficulty", "length") if name in self)

    def column(self, name: str) -> str:
        """The column that a user means, in any letter case or by its role."""
        found = [name] if name in self else [c for c in self.table.columns if same(c, name)]
        if not found and name.lower() not in self.problems.roles:
            raise WtvError(
                f"There is no column {name!r}. The columns are {listing(self.table.columns, 40)}. "
                "Add more with --labels FILE."
            )
        return found[0] if found else self.problems.roles[name.lower()]

    def variable(self, name: str, kind: str = "auto") -> Variable:
        """A column as numbers or as classes. `kind` is "auto", "number" or "category"."""
        name = self.column(name)
        variable = as_variable(name, self.table[name], kind)
        if kind == "number" and variable.numbers is None:
            raise WtvError(f"The column {name!r} does not hold numbers. Take it as a category.")
        return variable


def load_labels(dump: Dump, sources: LabelSource | Sequence[LabelSource] = ()) -> Labels:
    """The labels of a dump's problems, with any number of files or tables joined by problem."""
    problems = dump.problem_set
    columns: Columns = {name: plain(cells.tolist()) for name, cells in problems.table.items()}
    if dump.scores is not None:
        columns = {name: cells.tolist() for name, cells in dump.scores.items()} | columns
    graded: dict[str, pd.DataFrame] = {}
    for source in [sources] if isinstance(sources, str | os.PathLike | pd.DataFrame) else sources:
        _join(columns, graded, problems, source)
    _derive(columns, problems)
    own = np.r_[0, np.cumsum(dump.roles == PROBLEM)][dump.offsets]
    lengths = np.diff(own) if own[-1] else np.array([len(text) for text in problems.texts])
    columns.setdefault("length", lengths.tolist())
    table = pd.DataFrame({name: pd.Series(cells, dtype=object) for name, cells in columns.items()})
    return Labels(problems, table.infer_objects(), lengths, graded)


def _join(
    columns: Columns, graded: dict[str, pd.DataFrame], problems: Problems, source: LabelSource
) -> None:
    name = "labels" if isinstance(source, pd.DataFrame) else os.fspath(source)
    rows = read_table(source)
    rows = rows.rename(columns={c: "correct" for c in rows.columns if same(c, "correct")})
    for run, part in _runs(rows, Path(name).stem):
        matches = match_rows(problems, part, name)
        new: Columns = {}
        for column in part.columns:
            cells = plain(part[column].tolist())
            if column == "correct":
                new |= _correctness(cells, matches, name)
            else:
                new[column] = [_merged([cells[row] for row in rows]) for rows in matches]
        run = _unused(run, graded)
        if "correct" in new:
            graded[run] = part.iloc[sorted({row for rows in matches for row in rows})]
        for column, cells in new.items():
            _add(columns, column, cells, run, problems)


def _runs(rows: pd.DataFrame, stem: str) -> Iterator[tuple[str, pd.DataFrame]]:
    """A graded file model by model: an average over different models would mean nothing."""
    if not {"correct", "model"} <= set(rows.columns):
        yield stem, rows
        return
    for model, part in rows.groupby(rows["model"].map(id_key), sort=False):
        yield str(model) or stem, part.reset_index(drop=True)


def _unused(name: str, taken: dict[str, Any]) -> str:
    names = [name, *(f"{name} {copy}" for copy in range(2, len(taken) + 3))]
    return next(name for name in names if name not in taken)


def _merged(values: list[Any]) -> Any:
    """One cell from a problem's rows: the common value, the mean of numbers, or else a list."""
    values = [value for value in values if not is_missing(value)]
    if all(value == values[0] for value in values):
        return values[0] if values else None
    if all(isinstance(value, int | float) for value in values):
        return float(np.mean(values))
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def _correctness(cells: list[Any], matches: list[list[int]], source: str) -> Columns:
    """`correct` is true or false, or the share of the decided samples if some problem has both."""
    words = [id_key(unwrapped(cell)).lower() for cell in cells]
    if unknown := set(words) - set(_VERDICTS) - _UNDECIDED:
        raise WtvError(
            f"{source}: `correct` must be true, false or empty, not {listing(sorted(unknown), 3)}. "
            "Mend those rows, or rename the column."
        )
    decided = [[_VERDICTS[words[r]] for r in rows if words[r] in _VERDICTS] for rows in matches]
    shares = [sum(samples) / len(samples) if samples else None for samples in decided]
    names = {1.0: "correct", 0.0: "wrong", None: "undecided"}
    verdicts = [
        names.get(share, "mixed") if rows else None
        for share, rows in zip(shares, matches, strict=True)
    ]
    if "mixed" in verdicts:
        return {"correct": shares, "verdict": verdicts}
    return {"correct": [None if s is None else bool(s) for s in shares], "verdict": verdicts}


def _add(columns: Columns, name: str, cells: list[Any], run: str, problems: Problems) -> None:
    """Add a column. One that is there already is never changed, only completed."""
    old = next((column for column in columns if column == name or same(column, name)), None)
    if old is None:
        columns[name] = cells
        return
    pairs = list(zip(columns[old], cells, strict=True))
    clash = any(_differ(a, b) for a, b in pairs)
    if clash or name in ("correct", "verdict"):
        columns[other := _unused(f"{name} ({run})", columns)] = cells
        if old in problems.table.columns and role_of(name) != "id":
            log.warning(f"{run} has another {old!r} than the dump. Its own is called {other!r}.")
    else:
        columns[old] = [b if is_missing(a) else a for a, b in pairs]


def _differ(one: Any, other: Any) -> bool:
    if is_missing(one) or is_missing(other) or one == other:
        return False
    if isinstance(one, list) or isinstance(other, list):  # the same list, once saved as text
        return set(domain_labels(one, 99)) != set(domain_labels(other, 99))
    return id_key(one) != id_key(other)


def _cells(columns: Columns, problems: Problems, role: str) -> list[Any] | None:
    """The cells of a joined column called `role`, of the input's for that role, or of a synonym."""
    joined = [name for name in columns if name not in problems.table.columns]
    names = [name for name in joined if same(name, role)]
    names += [problems.roles[role]] if role in problems.roles else []
    names += [name for known in ROLES[role] for name in joined if same(name, known)]
    return columns[names[0]] if names else None


def _derive(columns: Columns, problems: Problems) -> None:
    if paths := _cells(columns, problems, "domain"):
        columns["domain"] = [domain_labels(path) for path in paths]
        deeper = [domain_labels(path, 2) for path in paths]
        if deeper != columns["domain"]:
            columns.setdefault("subdomain", deeper)
    if levels := _cells(columns, problems, "difficulty"):
        numbers = as_numbers(levels)
        if numbers is None:
            numbers = np.array([difficulty_value(level) for level in levels])
        unread = [v for v, n in zip(levels, numbers, strict=True) if n != n and not is_missing(v)]
        if len(unread) > np.isfinite(numbers).sum():  # names such as "olympiad" are classes
            columns["difficulty"] = levels
            return
        if unread:
            examples = listing(dict.fromkeys(map(str, unread)), 3)
            log.warning(f"{len(unread):,} difficulties are no number ({examples}): left out.")
        columns["difficulty"] = numbers.tolist()
