"""Which rows of another table belong to which problems."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import pandas as pd

from wtv.errors import WtvError, listing
from wtv.problems.fields import is_missing
from wtv.problems.names import ROLES, same
from wtv.problems.table import Problems

log = logging.getLogger(__name__)


def text_key(value: Any) -> str:
    """A problem without the spacing that editors and spreadsheets change."""
    return "" if is_missing(value) else " ".join(str(value).split())


def id_key(value: Any) -> str:
    """7, 7.0 and " 7" are one id."""
    return text_key(int(value) if isinstance(value, float) and value.is_integer() else value)


def match_rows(problems: Problems, rows: pd.DataFrame, source: str) -> list[list[int]]:
    """For each problem, the positions of its rows. What does not match is reported.

    The text decides where the rows have it, because two files can number different problems
    alike. Ids then only tell the copies of a repeated problem apart.
    """
    text_column = _text_column(problems, rows, set(map(text_key, problems.texts)))
    id_column = next(iter(_candidates(problems, rows, "id")), None)
    if text_column:
        texts, row_texts = _text_keys(problems.texts, rows[text_column])
        matches = pair_up(*_told_apart(problems, rows, texts, row_texts, id_column))
    elif id_column:
        row_ids = [id_key(name) for name in rows[id_column]]
        if "id" not in problems.roles:
            _check_positions(row_ids, len(problems), source)
        matches = pair_up([id_key(name) for name in problems.ids], row_ids)
    else:
        raise WtvError(
            f"{source} needs a column `problem` or `id` that says which problem a row is about. "
            f"Its columns are {listing(rows.columns, 30)}."
        )
    _report(matches, rows[text_column or id_column], source)
    return matches


def _text_keys(*sides: Iterable[Any]) -> list[list[tuple[str, bool]]]:
    """Spacing counts only for a text that both sides have exactly: a variant may differ in it."""
    texts = [["" if is_missing(text) else str(text).strip() for text in side] for side in sides]
    exact = set.intersection(*map(set, texts))
    return [[(t, True) if t in exact else (text_key(t), False) for t in side] for side in texts]


def _told_apart(
    problems: Problems,
    rows: pd.DataFrame,
    ours: list[Any],
    theirs: list[Any],
    id_column: str | None,
) -> tuple[list[Any], list[Any]]:
    """Both sides' keys, with each numbering added that both sides agree on."""
    own = {"problem_index": range(len(problems)), **problems.table, id_column: problems.ids}
    for name in ("sample", id_column, "problem_index"):
        if name in own and name in rows:
            keys = list(zip(ours, map(id_key, own[name]), strict=True))
            row_keys = list(zip(theirs, map(id_key, rows[name]), strict=True))
            known = set(ours)
            # A dump of responses may hold some samples only. The others' verdicts are not its own.
            if name == "sample" or {key for key in row_keys if key[0] in known} <= set(keys):
                ours, theirs = keys, row_keys
    return ours, theirs


def pair_up(keys: Sequence[Hashable], row_keys: Sequence[Hashable]) -> list[list[int]]:
    """The rows with each key. Copies of a key take one row each, in order, if the counts agree."""
    rows_of, places_of = defaultdict(list), defaultdict(list)
    for row, key in enumerate(row_keys):
        rows_of[key].append(row)
    for place, key in enumerate(keys):
        places_of[key].append(place)
    matches: list[list[int]] = [[] for _ in keys]
    for key, places in places_of.items():
        rows = rows_of[key]
        for copy, place in enumerate(places):
            matches[place] = [rows[copy]] if len(rows) == len(places) else rows
    return matches


def _candidates(problems: Problems, rows: pd.DataFrame, role: str) -> list[str]:
    known = [problems.roles[role]] if role in problems.roles else []
    return [name for wanted in known + ROLES[role] for name in rows.columns if same(name, wanted)]


def _text_column(problems: Problems, rows: pd.DataFrame, texts: set[str]) -> str | None:
    names = _candidates(problems, rows, "problem")
    hits = {name: sum(text_key(value) in texts for value in rows[name]) for name in names}
    if any(hits.values()):
        return max(hits, key=hits.__getitem__)
    # `text` or `input` may be a note, but a `problem` that matches nothing is another data set.
    sure = (problems.roles["problem"], "problem", "question")
    worded = [name for name in names if not all(id_key(v).isdigit() for v in rows[name])]
    return next((name for name in worded if any(same(name, s) for s in sure)), None)


def _check_positions(row_ids: list[str], count: int, source: str) -> None:
    if str(count) in row_ids and "0" not in row_ids:
        raise WtvError(
            f"The ids in {source} seem to count from 1. These problems have no id column, so "
            "they count from 0. Subtract 1, or add a `problem` column with the text."
        )
    log.info(f"{source}: the problems have no id column, so an id is a position, from 0.")


def _report(matches: list[list[int]], keys: pd.Series, source: str) -> None:
    used = {row for rows in matches for row in rows}
    left = [f"{row + 1} ({id_key(key)[:30]!r})" for row, key in enumerate(keys) if row not in used]
    if not used:
        raise WtvError(
            f"No row of {source} matches a problem by its column {keys.name!r}: see rows "
            f"{listing(left, 3)}. Is it about other problems?"
        )
    if left:
        log.warning(
            f"{source}: {len(left):,} of {len(keys):,} rows match no problem by {keys.name!r} "
            f"and are left out: rows {listing(left, 5)}."
        )
    found = sum(map(bool, matches))
    log.info(f"{source}: {found:,} of {len(matches):,} problems have a row, by {keys.name!r}.")
