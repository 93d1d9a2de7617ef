"""Rows to the groups of an accuracy table: by label, by difficulty and by token count."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wtv.errors import WtvError
from wtv.labels.numbers import read_numbers
from wtv.problems.fields import difficulty_value, domain_labels, is_missing
from wtv.problems.keys import text_key
from wtv.problems.names import key, same

Records = Sequence[Mapping[str, Any]]

GRID = "domain_difficulty"
NONE = "(none)"
OMNI_EDGES = (1.0, 3.0, 5.0, 8.0, 10.0)
TOKEN_QUANTILES = 5
MOST_GROUPS = 2000
MOST_VALUES = 10  # a column with more fractions is banded


@dataclass(frozen=True)
class Groups:
    name: str
    members: dict[Any, list[int]]  # in the order to show. A row may be in several groups.


def groups_by(rows: Records, name: str, depth: int, bands: str | int) -> Groups | None:
    """The groups that `--by NAME` asks for, or None if the rows have nothing to group by."""
    kind = key(name)
    if kind == "difficulty":
        return difficulty_groups(rows, bands)
    if kind == "tokens":
        return token_groups(rows, ["reasoning_tokens", "completion_tokens"])
    if kind in ("reasoning_tokens", "completion_tokens"):
        return token_groups(rows, [kind])
    if kind == GRID:
        return _crossed(label_groups(rows, "domain", depth), difficulty_groups(rows, bands))
    known = dict.fromkeys(column for row in rows for column in row)
    column = name if name in known else next((c for c in known if same(c, name)), name)
    return number_groups(rows, column, bands) or label_groups(rows, column, depth)


def _crossed(domains: Groups | None, levels: Groups | None) -> Groups | None:
    if not domains or not levels:
        return None
    cells: dict[Any, list[int]] = {
        (domain, level): sorted(set(ours) & set(theirs))
        for domain, ours in domains.members.items()
        for level, theirs in levels.members.items()
        if NONE not in (domain, level)
    }
    return Groups(GRID, cells)


def number_groups(rows: Records, column: str, bands: str | int = "auto") -> Groups | None:
    """Bands of a column of many numbers, such as a score: fifths, unless `bands` gives others."""
    numbers = read_numbers([row.get(column) for row in rows])
    if None in numbers:
        return None
    values = np.array(numbers, float)
    known = values[np.isfinite(values)]
    if len(np.unique(known)) <= (MOST_VALUES if (known % 1).any() else MOST_GROUPS):
        return None
    bands = str(bands).strip().lower()
    if bands == "values":
        return None
    return Groups(
        column, _banded(values, _edges(known, "5" if bands in ("auto", "omni") else bands))
    )


def label_groups(rows: Records, column: str, depth: int = 1) -> Groups | None:
    """Largest first. Labels that differ only in letter case or spacing are one group."""
    members: dict[str, list[int]] = defaultdict(list)
    spelling: dict[str, str] = {}
    names: dict[str, set[str]] = {}  # of each distinct cell
    for at, row in enumerate(rows):
        cell = row.get(column)
        if (written := repr(cell)) not in names:
            labels = domain_labels(cell, depth) or [NONE]
            names[written] = {spelling.setdefault(text_key(x).casefold(), x) for x in labels}
        for name in names[written]:
            members[name].append(at)
    if len(members) > MOST_GROUPS:
        raise WtvError(f"--by {column} makes {len(members):,} groups, over {MOST_GROUPS:,}.")
    order = sorted(members, key=lambda name: (name == NONE, -len(members[name]), name))
    return None if order == [NONE] else Groups(column, {name: members[name] for name in order})


def difficulty_groups(rows: Records, bands: str | int = "auto") -> Groups | None:
    """`bands` is auto, omni, values, a number of quantiles, or edges such as "1,4,10"."""
    cells = [row.get("difficulty") for row in rows]
    values = np.array([difficulty_value(cell) for cell in cells])
    known, bands = values[np.isfinite(values)], str(bands).strip().lower()
    if 2 * len(known) <= sum(not is_missing(cell) for cell in cells):
        return label_groups(rows, "difficulty")  # names such as "olympiad"
    if bands == "auto":
        bands = _usual_bands(rows[0], cells, known)
    if bands == "values":
        names = {value: _name(cell, value) for cell, value in zip(cells, values, strict=True)}
        members = {names[v]: np.flatnonzero(values == v).tolist() for v in np.unique(known)}
        return Groups("difficulty", members | _unknown(values))
    return Groups("difficulty", _banded(values, _edges(known, bands)))


def _usual_bands(names: Iterable[str], cells: list[Any], known: np.ndarray) -> str:
    # MATH's levels and words such as "easy" are scales of their own, not Omni-MATH's.
    has_levels = any(same(name, "level") for name in names)
    has_words = any(isinstance(cell, str) and cell[:1].isalpha() for cell in cells)
    if not has_levels and not has_words and np.mean((known >= 1) & (known <= 10)) > 0.9:
        return "omni"
    return "values" if len(set(known)) <= 10 else "4"


def _name(cell: Any, value: float) -> str:
    return cell.strip() if isinstance(cell, str) else f"{value:g}"


def _edges(known: np.ndarray, bands: str) -> Sequence[float]:
    if bands == "omni":
        return OMNI_EDGES
    if re.fullmatch(r"[1-9]\d{0,2}", bands):
        return _quantiles(known, int(bands))
    edges = [difficulty_value(edge) for edge in bands.split(",")]
    if len(edges) < 2 or not (np.diff(edges) > 0).all():
        raise WtvError(
            f"--bands {bands}: give auto, omni, values, a number of quantiles, or rising edges "
            "such as 1,4,10."
        )
    return edges


def _quantiles(known: np.ndarray, count: int) -> list[float]:
    """Edges are values that occur, and equal values are never split."""
    tops = np.quantile(known, np.arange(1, count + 1) / count, method="inverted_cdf")
    return [known.min(), *np.unique(tops)]


def _banded(values: np.ndarray, edges: Sequence[float]) -> dict[str, list[int]]:
    """[a, b], (b, c], ... and whatever falls outside, so that no row is lost."""
    ends = _distinct_names(edges)
    masks = {f"below {ends[0]}": values < edges[0]}
    for at in range(len(edges) - 1):
        is_first = at == 0
        above = values >= edges[at] if is_first else values > edges[at]
        bracket = "[" if is_first else "("
        masks[f"{bracket}{ends[at]}, {ends[at + 1]}]"] = above & (values <= edges[at + 1])
    masks[f"above {ends[-1]}"] = values > edges[-1]
    members = {name: np.flatnonzero(mask).tolist() for name, mask in masks.items() if mask.any()}
    return members | _unknown(values)


def _distinct_names(edges: Sequence[float]) -> list[str]:
    """With as few digits as tell them apart, and whole numbers in full."""
    for digits in range(3, 18):
        names = [f"{edge:.{digits}g}" if edge % 1 else f"{edge:.0f}" for edge in edges]
        if len(set(names)) == len(set(edges)):
            break
    return names


def _unknown(values: np.ndarray) -> dict[str, list[int]]:
    missing = np.flatnonzero(np.isnan(values)).tolist()
    return {NONE: missing} if missing else {}


def token_groups(rows: Records, columns: Sequence[str]) -> Groups | None:
    """Quantiles of the first of `columns` that counts any tokens."""
    for column in columns:
        values = np.array([difficulty_value(row.get(column)) for row in rows])
        known = values[np.isfinite(values)]
        if known.any():
            return Groups(column, _banded(values, _quantiles(known, TOKEN_QUANTILES)))
    return None
