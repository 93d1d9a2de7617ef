"""The one join: which rows of another table belong to which problems."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import pandas as pd

from wtv.errors import WtvError, listing
from wtv.messages import log
from wtv.problems.fields import is_missing
from wtv.problems.keys import MARK, POSITION_COLUMNS, id_key, text_key
from wtv.problems.names import ROLES, role_of, same
from wtv.problems.table import ORIGINAL, Problems, kinds_of

Matches = list[list[int]]  # for each problem, the positions of its rows


def match_rows(problems: Problems, rows: pd.DataFrame, source: str) -> Matches:
    """For each problem, the positions of its rows. What does not match is reported.

    The text decides where the rows have it, because two files can number different problems
    alike. Keys then only tell the copies of a repeated problem apart.
    """
    id_column = next(iter(_columns_for("id", problems, rows)), None)
    if found := _text_columns(problems, rows):
        texts, column = found
        ours, theirs = _comparable_texts(texts, rows[column])
    elif id_column:
        column = id_column
        ours, theirs = _comparable_ids(problems.ids, rows[column].tolist())
        _check_ids(problems, ours, rows[column], source)
    else:
        raise WtvError(
            f"{source} needs a column `problem` or `id` that says which problem a row is about. "
            f"Its columns are {listing(rows.columns, 30)}."
        )
    matches = _pair_up(*_told_apart(problems, rows, ours, theirs, id_column))
    _check_one_problem_each(matches, problems.texts, source)
    _report(matches, rows[column], kinds_of(problems), source)
    return matches


def without_others(
    problems: Problems, others: Problems, rows: pd.DataFrame, source: str
) -> pd.DataFrame:
    """The rows, less those that are about `others` only. An id must not stand for two texts."""
    by_text = [_text_columns(each, rows) for each in (problems, others)]
    id_column = next(iter(_columns_for("id", problems, rows)), None)
    ours: Matches
    theirs: Matches
    if any(by_text):
        unmatched: Matches = [[]] * len(rows)
        ours, theirs = (
            match_texts(rows[found[1]], found[0]) if found else unmatched for found in by_text
        )
    elif id_column:
        *sides, keys = _comparable_ids(problems.ids, others.ids, rows[id_column].tolist())
        ours, theirs = ([at[key] for key in keys] for at in map(_positions, sides))
        texts, other_texts = problems.texts, others.texts
        for key, own, other in zip(keys, ours, theirs, strict=True):
            if own and other and text_key(texts[own[0]]) != text_key(other_texts[other[0]]):
                raise WtvError(
                    f"{source}: the id {key} names another problem in each of the two dumps. "
                    "Add a `problem` column with the text."
                )
    else:
        return rows
    is_kept = [bool(own) or not other for own, other in zip(ours, theirs, strict=True)]
    is_ours = any(ours) or not any(theirs)
    return rows[is_kept].reset_index(drop=True) if is_ours else rows[:0]


def match_texts(texts: Iterable[Any], others: Iterable[Any]) -> Matches:
    """For each text, the positions of all the others that are the same problem."""
    ours, theirs = _comparable_texts(texts, others)
    positions = _positions(theirs)
    return [list(positions[text]) if text[0] else [] for text in ours]


def _positions(keys: Iterable[Hashable]) -> dict[Hashable, list[int]]:
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    return positions


def _comparable_texts(*sides: Iterable[Any]) -> list[list[Any]]:
    """Spacing counts only for a text that both sides have exactly: a variant may differ in it."""
    texts = [["" if is_missing(text) else str(text).strip() for text in side] for side in sides]
    exact = set.intersection(*map(set, texts))
    return [[(t, True) if t in exact else (text_key(t), False) for t in side] for side in texts]


def _comparable_ids(*sides: Sequence[Any]) -> list[list[Any]]:
    """Ids are text. But a side that holds the float 3.2 has lost whether it was `3.20`."""
    has_floats = any(isinstance(i, float) and i % 1 > 0 for side in sides for i in side)
    keys = [list(map(id_key, side)) for side in sides]
    exact = set() if has_floats else set.intersection(*map(set, keys))

    def comparable(key: str) -> str:
        whole, _, decimals = key.partition(".")
        if key in exact or not (whole + decimals).isdecimal():
            return key
        return id_key(float(key)) if has_floats and decimals else key.removesuffix(".0")

    return [list(map(comparable, side)) for side in keys]


def _check_ids(problems: Problems, ours: list[str], cells: pd.Series, source: str) -> None:
    """Refuse ids that could put a row on the wrong problem."""
    advice = "Add a `problem` column with the text."
    _, theirs = _comparable_ids(problems.ids, cells.tolist())
    for keys, names in ((ours, problems.ids), (theirs, cells)):
        spelled: dict[str, str] = {}
        for key, name in zip(keys, map(id_key, names), strict=True):
            if spelled.setdefault(key, name).removesuffix(".0") != name.removesuffix(".0"):
                raise WtvError(
                    f"{source}: the ids {spelled[key]} and {name} cannot be told apart, because "
                    f"one side holds its ids as numbers. {advice}"
                )
    shared = {key.rpartition(MARK)[0] for key in ours if MARK in key} - {"", *ours}
    if clashing := shared.intersection(theirs):
        raise WtvError(f"{source}: the id {min(clashing)} names several problems. {advice}")
    if "id" not in problems.roles and "id" in map(role_of, problems.table.columns):
        raise WtvError(
            f"The ids in {source} could be positions, or those of the problems' own id column, "
            f"which did not name each problem when it was read. {advice}"
        )
    if problems.roles.get("id") in (None, *POSITION_COLUMNS) and all(map(str.isdecimal, ours)):
        past_the_end = str(max(map(int, ours)) + 1)
        if past_the_end in theirs and "0" not in theirs:
            raise WtvError(
                f"The ids in {source} seem to count from 1. These problems have no id column, so "
                "they count from 0. Subtract 1, or add a `problem` column with the text."
            )
        log.info(f"{source}: the problems have no id column, so an id is a position, from 0.")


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
        if name not in own or name not in rows:
            continue
        numbers, row_numbers = _comparable_ids(list(own[name]), list(rows[name]))
        keys = list(zip(ours, numbers, strict=True))
        row_keys = list(zip(theirs, row_numbers, strict=True))
        known = set(ours)
        is_agreed = {key for key in row_keys if key[0] in known} <= set(keys)
        # A dump of responses may hold some samples only. The others' verdicts are not its own.
        if is_agreed or name == "sample":
            ours, theirs = keys, row_keys
    return ours, theirs


def _pair_up(keys: Sequence[Hashable], row_keys: Sequence[Hashable]) -> Matches:
    """The rows with each key. Copies of a key take one row each, in order, if the counts agree."""
    rows_of = _positions(row_keys)
    matches: Matches = [[] for _ in keys]
    for key, places in _positions(keys).items():
        rows = rows_of[key]
        for copy, place in enumerate(places):
            matches[place] = [rows[copy]] if len(rows) == len(places) else rows
    return matches


def _columns_for(role: str, problems: Problems, rows: pd.DataFrame) -> list[str]:
    own = [problems.roles[role]] if role in problems.roles else []
    return [name for wanted in own + ROLES[role] for name in rows.columns if same(name, wanted)]


def _text_columns(problems: Problems, rows: pd.DataFrame) -> tuple[list[Any], str] | None:
    """The problems' texts and the rows' column that agree best, if the rows have the text.

    Rows may have the whole text, or only the question that a passage and options were added to.
    """
    if not any(problems.texts):  # some files of verdicts have ids alone
        return None
    wordings = [problems.texts]
    wordings += [
        cells.tolist()
        for name, cells in problems.table.items()
        if role_of(str(name).removeprefix("input_")) == "problem"
        and name != problems.roles["problem"]
        and _is_part_of(cells.tolist(), problems.texts)
    ]
    names = _columns_for("problem", problems, rows)
    pairs = [(texts, name) for texts in wordings for name in names]
    hits = [sum(map(bool, match_texts(rows[name], texts))) for texts, name in pairs]
    if any(hits):
        return pairs[hits.index(max(hits))]
    # `text` or `input` may be a note, but a `problem` that matches nothing is another data set.
    for name in names:
        is_sure = any(same(name, s) for s in (problems.roles["problem"], "problem", "question"))
        if is_sure and not all(id_key(cell).isdigit() for cell in rows[name]):
            return problems.texts, name
    return None


def _is_part_of(parts: list[Any], texts: list[str]) -> bool:
    pairs = zip(parts, texts, strict=True)
    return all(isinstance(part, str) and part.strip() in text for part, text in pairs)


def _check_one_problem_each(matches: Matches, texts: list[str], source: str) -> None:
    """Problems with other options can share their question, which then names none of them."""
    text_of: dict[int, str] = {}
    for rows, text in zip(matches, map(text_key, texts), strict=True):
        for row in rows:
            if text_of.setdefault(row, text) != text:
                raise WtvError(
                    f"{source}: row {row + 1} fits several problems, such as {text[:60]!r}. "
                    "Add an `id` column that says which one it is about."
                )


def _report(matches: Matches, keys: pd.Series, kinds: list[str], source: str) -> None:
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
    found, originals = sum(map(bool, matches)), kinds.count(ORIGINAL)
    counted = f"{len(matches):,} problems"
    if originals < len(kinds) and {k for k, rows in zip(kinds, matches, strict=True) if rows} == {
        ORIGINAL
    }:
        counted = f"{originals:,} original problems"  # the file is not about their variants
    log.info(f"{source}: {found:,} of {counted} have a row, by {keys.name!r}.")
