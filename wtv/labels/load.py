"""All that is known of each problem: its own columns, `--labels` files and derived columns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np
import pandas as pd

from wtv.answers.columns import PLANNED_PROBLEMS, PLANNED_SAMPLES
from wtv.errors import WtvError, listing
from wtv.io.export import plain
from wtv.io.files import PathLike
from wtv.labels import verdicts
from wtv.labels.joining import match_rows, without_others
from wtv.labels.numbers import is_mostly_numbers, read_numbers
from wtv.labels.projections import check_dump, pool_for, project_states
from wtv.labels.variables import Variable, as_variable
from wtv.messages import log
from wtv.problems.fields import difficulty_value, domain_labels, is_missing
from wtv.problems.keys import id_key, text_key
from wtv.problems.names import ROLES, TEXT_ROLES, role_of, same
from wtv.problems.table import Problems
from wtv.problems.tokens import PROBLEM, RESPONSE
from wtv.store.directions import is_directions, load_directions
from wtv.store.origin import Origin
from wtv.store.reader import Dump

LabelSource: TypeAlias = PathLike | pd.DataFrame
Columns = dict[str, list[Any]]
Graded = dict[str, tuple[pd.DataFrame, list[list[int]]]]  # a run's rows, and each problem's
_POSITION = "\0position"  # a column name that no input has


@dataclass(frozen=True)
class Labels:
    """`table` has one row a problem, in input order.

    Beside the input's and the files' columns it has `length`, and where they can be derived
    `domain` (a list), `subdomain`, `difficulty` (a number), `correct` and `verdict`.
    """

    problems: Problems
    table: pd.DataFrame
    lengths: np.ndarray  # (problems,) each problem's own tokens, or characters if there are none
    response_lengths: np.ndarray
    graded: dict[str, pd.DataFrame]  # by name of the run: the graded rows that match a problem
    notes: list[str] = field(default_factory=list)  # on what comes from another model; warned of

    def __contains__(self, name: str) -> bool:
        return name in self.table.columns

    @property
    def as_problems(self) -> Problems:
        """The problems with every joined column, which may say which of them are related."""
        return replace(self.problems, table=self.table)

    @property
    def usual_colour(self) -> str:
        return next(name for name in ("verdict", "domain", "difficulty", "length") if name in self)

    def behind(self, pool: str) -> tuple[list[str], np.ndarray]:
        """The text that a pool's states have seen and the length that they pool, for baselines."""
        if not pool.startswith("response") or not self.response_lengths.any():
            return self.problems.texts, self.lengths
        both = zip(self.problems.texts, _responses(self.problems), strict=True)
        return [f"{problem}\n{response}" for problem, response in both], self.response_lengths

    def has(self, name: str) -> bool:
        """Whether `column` finds one."""
        return any(same(c, name) for c in self.table.columns) or name.lower() in self.problems.roles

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


def as_sources(sources: LabelSource | Sequence[LabelSource] | None) -> list[LabelSource]:
    """One source or several as a list. The folder of a study or an audit stands for its table."""
    is_one = isinstance(sources, str | os.PathLike | pd.DataFrame)
    return list(map(_table_in, cast(Any, [sources] if is_one else sources or ())))


def _table_in(source: LabelSource) -> LabelSource:
    tables = {"study.json": "places.jsonl", "audit.json": "scores.jsonl"}
    if isinstance(source, pd.DataFrame):
        return source
    found = (
        Path(source, name) for summary, name in tables.items() if Path(source, summary).exists()
    )
    return next(found, source)


def load_labels(
    dump: Dump, sources: LabelSource | Sequence[LabelSource] | None = (), beside: Dump | None = None
) -> Labels:
    """The labels of a dump's problems, with any number of files or tables joined by problem.

    `beside` is a dump of other problems that gets the same files, each of which may be about one.
    """
    problems = dump.problem_set
    columns: Columns = {name: plain(cells.tolist()) for name, cells in problems.table.items()}
    if dump.scores is not None:
        columns = {name: cells.tolist() for name, cells in dump.scores.items()} | columns
    graded: Graded = {}
    origins: list[Origin] = []
    others = None if beside is None else beside.problem_set
    for source in as_sources(sources):
        if isinstance(source, pd.DataFrame) or not is_directions(source):
            origins += _join(columns, graded, problems, source, others)
            continue
        directions = load_directions(source)
        check_dump(directions, dump)
        for name, cells in project_states(directions, dump, pool_for(directions, dump)).items():
            _add(columns, name, cells, Path(source).stem, problems)
    if not graded:
        _own_verdicts(columns, graded, problems, dump.path.stem)
        if graded:
            origins += Origin.of_rows(problems.table, "the dump's own verdicts")
    notes = [note for origin in origins for note in origin.note(Origin.of_dump(dump))]
    _derive(columns, problems)
    lengths = _lengths(dump, PROBLEM, problems.texts)
    response_lengths = _lengths(dump, RESPONSE, _responses(problems))
    columns.setdefault("length", lengths.tolist())
    if response_lengths.any():
        columns.setdefault("response_length", response_lengths.tolist())
    table = pd.DataFrame({name: pd.Series(cells, dtype=object) for name, cells in columns.items()})
    runs = {name: _completed(*run, table, problems) for name, run in graded.items()}
    return Labels(problems, table.infer_objects(), lengths, response_lengths, runs, notes)


def joined_columns(
    problems: Problems, sources: LabelSource | Sequence[LabelSource]
) -> tuple[Columns, list[Origin]]:
    """For problems without a dump: the columns that files add or complete, and whose they are."""
    own: Columns = {name: cells.tolist() for name, cells in problems.table.items()}
    columns, origins = dict(own), []
    for source in as_sources(sources):
        if not isinstance(source, pd.DataFrame) and is_directions(source):
            raise WtvError(f"{source} holds directions. Give the file of `wtv project --out`.")
        origins += _join(columns, {}, problems, source, None)
    return {name: cells for name, cells in columns.items() if cells is not own.get(name)}, origins


def _responses(problems: Problems) -> list[str]:
    return list(map(text_key, problems.cells("response")))


def _lengths(dump: Dump, role: int, texts: list[str]) -> np.ndarray:
    if not len(dump.roles):
        return np.array([len(text) for text in texts])
    counted_before = np.concatenate([[0], np.cumsum(dump.roles == role)])
    return np.diff(counted_before[dump.offsets])


def _own_verdicts(columns: Columns, graded: Graded, problems: Problems, name: str) -> None:
    """A dump that was extracted from a graded file has its verdicts with it."""
    own = verdicts.own_verdicts(problems.table)
    if own is None:
        return
    count = len(problems)
    columns |= verdicts.correctness(own.tolist(), [[row] for row in range(count)])
    # The dump may hold any part of its run, so the run's plan says nothing about it.
    table = problems.table.drop(columns=[PLANNED_PROBLEMS, PLANNED_SAMPLES], errors="ignore")
    table = table.assign(correct=own.to_numpy(), **{_POSITION: range(count)})
    for run, rows in verdicts.runs(table, name):
        row_of = {position: [row] for row, position in enumerate(rows[_POSITION])}
        graded[run] = rows.drop(columns=_POSITION), [row_of.get(at, []) for at in range(count)]


def _join(
    columns: Columns,
    graded: Graded,
    problems: Problems,
    source: LabelSource,
    beside: Problems | None,
) -> list[Origin]:
    """Add one file's columns and runs. Returns the models that it names."""
    name = "labels" if isinstance(source, pd.DataFrame) else os.fspath(source)
    table = verdicts.read_labels(source, name)
    if beside is not None:
        table = without_others(problems, beside, table, name)
        if table.empty:
            return []
    for run, rows in verdicts.runs(table, Path(name).stem):
        matches, run = match_rows(problems, rows, name), _unused(run, graded)
        skipped = ("correct", *verdicts.BOOKKEEPING) if "correct" in rows else ()
        new = {
            str(column): _by_problem(str(column), plain(cells.tolist()), matches)
            for column, cells in rows.items()
            if column not in skipped
        }
        if "correct" in rows:
            if not graded:  # the input's may be an answer's letter, or an older grader's verdict
                for taken in [c for c in columns if same(c, "correct") or same(c, "verdict")]:
                    columns[f"input_{taken}"] = columns.pop(taken)
            new |= verdicts.correctness(rows["correct"].tolist(), matches)
            graded[run] = rows, matches
        known = len(columns)
        for column, cells in new.items():
            _add(columns, column, cells, run, problems)
        if len(columns) == known and "correct" not in rows:
            _warn_if_not_a_selection(new, problems, name)
    kind = "verdicts" if "correct" in table else "values"
    return Origin.of_rows(table, f"the {kind} in {Path(name).name}")


def _warn_if_not_a_selection(new: Columns, problems: Problems, source: str) -> None:
    """A file that only repeats some of a column's values was probably meant to pick those rows."""
    for name, cells in new.items():
        own = next((problems.table[c] for c in problems.table if same(c, name)), None)
        if own is None or role_of(name) in (*TEXT_ROLES, "id"):
            continue
        pairs = zip(own, cells, strict=True)
        if more := sum(is_missing(given) and not is_missing(ours) for ours, given in pairs):
            log.warning(
                f"{source} has no {name!r} for {more:,} problems, which keep their own. To use "
                "only the file's values, give its column another name."
            )


def _completed(
    rows: pd.DataFrame, matches: list[list[int]], table: pd.DataFrame, problems: Problems
) -> pd.DataFrame:
    """The rows that match a problem, with what they lack for a breakdown of accuracy."""
    problem_of = dict(sorted((row, at) for at, own in enumerate(matches) for row in own))
    known = {"problem": problems.roles["problem"], "domain": "domain", "difficulty": "difficulty"}
    lacking = {
        role: table[name].iloc[list(problem_of.values())].tolist()
        for role, name in known.items()
        if name in table and role not in map(role_of, rows.columns)
    }
    return rows.iloc[list(problem_of)].assign(**lacking)


def _unused(name: str, taken: dict[str, Any]) -> str:
    names = [name, *(f"{name} {copy}" for copy in range(2, len(taken) + 3))]
    return next(name for name in names if name not in taken)


def _by_problem(name: str, cells: list[Any], matches: list[list[int]]) -> list[Any]:
    has_several = any(len(rows) > 1 for rows in matches)
    if has_several and role_of(name) not in (*TEXT_ROLES, "id") and str in map(type, cells):
        numbers = read_numbers(cells)  # one cell such as `1,200.5` has left them all as text
        if None not in numbers or is_mostly_numbers(numbers):
            cells = [cell if n is None else n for cell, n in zip(cells, numbers, strict=True)]
    return [_merged([cells[row] for row in rows]) for rows in matches]


def _merged(values: list[Any]) -> Any:
    """One cell from a problem's rows: the common value, the mean of numbers, or else a list."""
    values = [value for value in values if not is_missing(value)]
    if all(value == values[0] for value in values):
        return values[0] if values else None
    if all(isinstance(value, int | float) for value in values):
        return float(np.mean(values))
    items: list[Any] = []
    for value in values:
        items += value if isinstance(value, list) else [value]
    return items


def _add(columns: Columns, name: str, cells: list[Any], run: str, problems: Problems) -> None:
    """Add a column. One that is there already is never changed, only completed."""
    old = next((column for column in columns if column == name or same(column, name)), None)
    if old is None:
        columns[name] = cells
        return
    pairs = list(zip(columns[old], cells, strict=True))
    another_run = name in ("correct", "verdict") and columns[old] != cells
    if another_run or any(_differ(a, b) for a, b in pairs):
        other = _unused(f"{name} ({run})", columns)
        columns[other] = cells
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
        columns["difficulty"] = _difficulties(levels)


def _difficulties(levels: list[Any]) -> list[Any]:
    """Numbers, unless most are names such as "olympiad", which stay classes."""
    numbers, unread = [], []
    for level, number in zip(levels, read_numbers(levels), strict=True):
        numbers.append(difficulty_value(level) if number is None else number)
        if number is None and np.isnan(numbers[-1]):
            unread.append(str(level))
    if len(unread) > np.isfinite(numbers).sum():
        return levels
    if unread:
        examples = listing(dict.fromkeys(unread), 3)
        log.warning(f"{len(unread):,} difficulties are no number ({examples}): left out.")
    return numbers
