"""Any input to `Problems`: load it, find the roles, check the rows."""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from wtv.errors import WtvError, listing
from wtv.io.formats import Source, load
from wtv.io.raw import RawTable, Spoiled
from wtv.problems.fields import is_missing
from wtv.problems.names import ROLES, TEXT_ROLES, key, role_of
from wtv.problems.roles import Choice, assign_roles
from wtv.problems.table import Problems

log = logging.getLogger(__name__)

_SURROGATE = re.compile("[\ud800-\udfff]")
_INVISIBLE = {
    "a no-break or zero-width space": re.compile("[\xa0\u200b\ufeff]"),
    "an accent as a separate character": re.compile("[\u0300-\u036f]"),
    r"a control character (in JSON, \frac must be written \\frac)": re.compile(
        r"[\x00-\x08\x0b\x0c\x1b]|\t(?:imes|heta|ext)\b|\right[)\]]"
    ),
}


def read_problems(
    source: Source | Problems,
    *,
    column: Sequence[str] | Mapping[str, str] = (),
    limit: int | None = None,
) -> Problems:
    """Read a file, a folder, a DataFrame, or a list of strings or of dicts.

    `column` gives roles as `["problem=NAME"]` or `{"problem": "NAME"}`. `limit` keeps the
    first rows. A file's chosen columns are logged.
    """
    given = _parse_columns(column)
    if limit is not None and limit < 1:
        raise WtvError(f"The limit must be 1 or more, not {limit}.")
    if isinstance(source, Problems):
        if not given:
            return replace(source, table=source.table.iloc[:limit])
        source, given = source.table, source.roles | given
    raw = load(source, [part for name in given.values() for part in name.split("+") if part], limit)
    chosen = assign_roles(raw, given)
    _check_problems(raw, chosen["problem"])
    _check_spoiled(raw, chosen)
    if "id" in chosen and (fault := _id_fault(raw, chosen["id"], chosen["problem"])):
        if "id" in given:
            raise WtvError(f"{fault} Mend it, or leave out --column id=.")
        log.warning(f"{fault} Problems are numbered by position instead.")
        del chosen["id"]
    if isinstance(source, str | os.PathLike):
        log.info(f"{raw.source}: {len(raw):,} rows; {_describe(chosen)}")
        _mention_invisible(raw, chosen["problem"])
    return _with_derived_columns(raw, chosen)


def _parse_columns(column: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    if isinstance(column, Mapping):
        column = [f"{role}={name}" for role, name in column.items()]
    given: dict[str, str] = {}
    for item in [column] if isinstance(column, str) else column:
        role, equals, name = item.partition("=")
        if not equals or key(role) not in ROLES:
            raise WtvError(f"--column {item}: write ROLE=NAME. The roles are {listing(ROLES, 20)}.")
        if given.setdefault(key(role), name.strip()) != name.strip():
            raise WtvError(f"--column gives the role {key(role)} twice. Keep one.")
    return given


def _check_problems(raw: RawTable, problem: Choice) -> None:
    faults: dict[str, Callable[[Any], object]] = {
        "empty": is_missing,
        "not text": lambda value: not isinstance(value, str),
        "not valid Unicode (half of a surrogate pair)": _SURROGATE.search,
    }
    for fault, has in faults.items():
        if rows := [row for row, value in enumerate(problem.values) if has(value)]:
            raise WtvError(
                f"{raw.source}, {listing(map(raw.place, rows))}: the problem is {fault} "
                f"(column {problem.origin}). Mend or remove the row, or name another column with "
                "--column problem=NAME."
            )


def _mention_invisible(raw: RawTable, problem: Choice) -> None:
    """Such characters change the tokens. They stay, as exposure is about the exact text."""
    for kind, pattern in _INVISIBLE.items():
        if rows := [row for row, text in enumerate(problem.values) if pattern.search(text)]:
            places = listing(map(raw.place, rows), 3)
            log.info(f"{raw.source}, {places}: the problem holds {kind}, which the model will see.")


def _check_spoiled(raw: RawTable, chosen: dict[str, Choice]) -> None:
    for role in ("problem", "answer", "original_answer"):
        for row, value in enumerate(chosen[role].values if role in chosen else ()):
            if isinstance(value, Spoiled):
                raise WtvError(
                    f"{raw.source}, {raw.place(row)}: the spreadsheet turned the {role} into "
                    f"{value}. Format the column as text, and type the cell again."
                )


def _id_fault(raw: RawTable, ids: Choice, problem: Choice) -> str | None:
    """Why a column cannot name the problems. Samples of one problem may share an id."""
    texts: dict[str, str] = {}
    for row, (name, text) in enumerate(zip(ids.values, problem.values, strict=True)):
        if is_missing(name) or isinstance(name, list | dict):
            return f"{raw.source}, {raw.place(row)}: {ids.origin} holds no id."
        if texts.setdefault(str(name), text) != text:
            return f"{raw.source}, {raw.place(row)}: {ids.origin} {name} names a second problem."
    return None


def _describe(chosen: dict[str, Choice]) -> str:
    return ", ".join(
        f"{role}={choice.origin}"
        + (f" (not {listing(choice.passed_over)})" if choice.passed_over else "")
        for role, choice in chosen.items()
    )


def _with_derived_columns(raw: RawTable, chosen: dict[str, Choice]) -> Problems:
    columns: dict[str, list[Any]] = dict(raw.columns)
    roles = {}
    for role, choice in chosen.items():
        if choice.values is raw.columns.get(choice.origin):
            if not raw.headerless:
                roles[role] = choice.origin
                continue
            columns.pop(choice.origin, None)  # a column without a name takes its role's
        elif twins := [n for n in columns if role_of(n) == role and columns[n] == choice.values]:
            roles[role] = twins[0]  # derived by an earlier command
            continue
        # Known names come first, so that the table reads the same way when written out.
        taken = set(map(key, columns))
        name = next((name for name in ROLES[role][:2] if name not in taken), None)
        roles[role] = name or next(f"{role}_{n}" for n in count(2) if f"{role}_{n}" not in taken)
        columns[roles[role]] = choice.values
    as_typed = {name for role, name in roles.items() if role in TEXT_ROLES}
    as_typed |= {name for name in columns if role_of(name) in TEXT_ROLES} - set(roles.values())
    as_typed |= columns.keys() - raw.columns.keys()
    return Problems(replace(raw, columns=columns).frame(as_typed), roles)
