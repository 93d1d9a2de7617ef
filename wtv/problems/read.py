"""Any input to `Problems`: load it, find the roles, check the rows and give them keys."""

import os
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import pandas as pd

from wtv.errors import WtvError, listing
from wtv.io.formats import Source
from wtv.io.raw import DamagedRow, RawTable, Spoiled
from wtv.messages import log
from wtv.options import as_list
from wtv.problems.derive import Choice, final_answers
from wtv.problems.fields import is_missing
from wtv.problems.keys import assign_keys, id_key
from wtv.problems.loading import as_frame, read_raw
from wtv.problems.names import ROLES, TEXT_ROLES, key, role_of
from wtv.problems.roles import assign_roles, is_a_run
from wtv.problems.selection import (
    LEFT_OUT_LINES,
    Where,
    parse_where,
    selected_rows,
    with_way_around,
)
from wtv.problems.table import Problems

_OF_TRAINING = ("response", "completion", "output", "assistant")  # how training sets name a reply
_INVISIBLE = {
    "a no-break or zero-width space": re.compile("[\xa0\u200b\ufeff]"),
    "an accent as a separate character": re.compile("[\u0300-\u036f]"),
    r"a control character (in JSON, \frac must be written \\frac)": re.compile(
        r"[\x00-\x08\x0b\x0c\x1b]|\t(?:imes|heta|ext)\b|\right[)\]]"
    ),
}


def read_problems(
    input: Source | Problems,
    *,
    column: Sequence[str] | Mapping[str, str] = (),
    where: Where | None = None,
    limit: int | None = None,
    shuffle: int | None = None,
    adapt: Callable[[RawTable], RawTable] | None = None,
) -> Problems:
    """Read a file, a folder, a DataFrame, or a list of strings or of dicts.

    `column` gives roles as `["problem=NAME"]` or `{"problem": "NAME"}`. `where` selects rows, and
    is None for a command without that option. Of those, `limit` keeps the first or, with the seed
    `shuffle`, a random choice in input order. `adapt` rearranges a file of answers before its
    roles are looked for. A file's chosen columns are logged.
    """
    given = parse_columns(column)
    if limit is not None and limit < 1:
        raise WtvError(f"The limit must be 1 or more, not {limit}.")
    if shuffle is not None and limit is None:
        raise WtvError("--shuffle chooses the problems that --limit takes. Give --limit too.")
    conditions = parse_where(where or ())
    skipped = conditions.pop(LEFT_OUT_LINES, [])
    first = limit if shuffle is None and not where else None  # the rows that must be read
    if isinstance(input, Iterator):
        input = list(islice(input, first))  # it may be read twice
    if not isinstance(input, Problems):
        try:
            problems = _read(input, given, first, adapt, skipped)
        except DamagedRow as error:
            raise error if where is None else with_way_around(error) from None
    elif given:
        problems = replace(_read(input.table, input.roles | given, None, adapt), name=input.name)
    else:
        problems = input
    if conditions:
        problems = problems.take(selected_rows(problems, conditions))
    return problems.take(chosen_positions(len(problems), limit, shuffle))


def chosen_positions(total: int, limit: int | None, shuffle: int | None) -> list[int]:
    """The rows that a limit keeps, ascending. A larger limit keeps those of a smaller one."""
    positions = list(range(total))
    if shuffle is not None:
        random.Random(shuffle).shuffle(positions)
    return sorted(positions[:limit])


def _read(
    source: Source,
    given: dict[str, str],
    limit: int | None,
    adapt: Callable[[RawTable], RawTable] | None,
    skipped: Sequence[str] = (),
) -> Problems:
    are_answers, adapt = adapt is not None, adapt or (lambda raw: raw)
    raw = adapt(read_raw(source, given.values(), limit, skipped))
    # How answers name their options, such as by an index from 1, may show only further down.
    if limit and "options" in assign_roles(raw, given | {"answer": ""}):
        raw = adapt(read_raw(source, given.values()))
    chosen = assign_roles(raw, given)
    if "response" not in given and "response" in chosen and not is_a_run(raw):
        _check_response(raw, chosen, may_be_solution=not are_answers and "answer" not in given)
    _check_problems(raw, chosen["problem"])
    _check_spoiled(raw, chosen)
    _assign_keys(raw, chosen, given)
    is_file = isinstance(source, str | os.PathLike)
    if is_file:
        log.info(f"{raw.source}: {len(raw):,} rows; {_describe(chosen)}")
        _mention_invisible(raw, chosen["problem"])
    return Problems(*_with_derived_columns(raw, chosen), _name(raw.source) if is_file else "")


def _name(source: str) -> str:
    """A file's name without its folder, or a data set's whole name."""
    return Path(source).resolve().name if Path(source.partition(":")[0]).exists() else source


def parse_columns(column: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    if isinstance(column, Mapping):
        column = [f"{role}={name}" for role, name in column.items()]
    given: dict[str, str] = {}
    for item in as_list(column):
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
    }
    for fault, has in faults.items():
        if rows := [row for row, value in enumerate(problem.values) if has(value)]:
            raise DamagedRow(
                f"{raw.source}, {listing(map(raw.place, rows))}: the problem is {fault} "
                f"(column {problem.origin}). Mend or remove the row, or name another column with "
                "--column problem=NAME.",
                *(raw.places[row] for row in rows),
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
                raise DamagedRow(
                    f"{raw.source}, {raw.place(row)}: the spreadsheet turned the {role} into "
                    f"{value}. Format the column as text, and type the cell again.",
                    raw.places[row],
                )


def _check_response(raw: RawTable, chosen: dict[str, Choice], may_be_solution: bool) -> None:
    """Outside a model's run, `code` or `output` may be a note, and a reply a worked solution."""
    response = chosen["response"]
    name = key(response.origin.removesuffix("[0]")).rpartition("_")[2]
    has_gaps = any(map(is_missing, response.values))
    if key(response.origin).startswith("model_"):
        return
    if name == "code" or (name == "output" and has_gaps):
        log.info(f"If {response.origin} holds a model's responses, add --column response={name}.")
        del chosen["response"]
    elif may_be_solution and name in _OF_TRAINING and not {"answer", "solution"} & set(chosen):
        finals = final_answers(response.values) or []
        if 2 * sum(map(bool, finals)) > len(raw):
            chosen["solution"] = response
            chosen["answer"] = Choice(f"{response.origin} (its final answer)", finals)


def _assign_keys(raw: RawTable, chosen: dict[str, Choice], given: dict[str, str]) -> None:
    """Leave the role `id` to values that name one problem each. Without it, positions do."""
    if "id" not in chosen and "id" not in given and {"problem_index", "sample"} <= set(raw.columns):
        chosen["id"] = Choice("problem_index", raw.columns["problem_index"])
    if "id" not in chosen:
        return
    ids = chosen["id"]
    keys = assign_keys(ids.values, chosen["problem"].values)
    changed = [row for row, name in enumerate(ids.values) if id_key(name) != keys[row]]
    if not changed:
        return
    fault = (
        f"{raw.source}, {listing(map(raw.place, changed), 3)}: {ids.origin} is blank, or names "
        "more than one problem."
    )
    if "id" in given:
        raise WtvError(f"{fault} Mend it, or leave out --column id=.")
    log.warning(f"{fault} Such problems get their position as well, as in {keys[changed[0]]}.")
    chosen["id"] = Choice(f"{ids.origin} (made unique)", keys)


def _describe(chosen: dict[str, Choice]) -> str:
    parts = []
    for role, choice in chosen.items():
        others = f" (not {listing(choice.passed_over)})" if choice.passed_over else ""
        parts.append(f"{role}={choice.origin}{others}")
    return ", ".join(parts)


def _with_derived_columns(
    raw: RawTable, chosen: dict[str, Choice]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The input's columns and one for each derived role, and the column of every role."""
    columns = dict(raw.columns)
    roles = {}
    for role, choice in chosen.items():
        is_own_column = choice.values is raw.columns.get(choice.origin)
        # An earlier command may have derived the same values.
        twins = [n for n in columns if role_of(n) == role and columns[n] == choice.values]
        if is_own_column and not raw.headerless:
            roles[role] = choice.origin
        elif twins:
            roles[role] = twins[0]
        else:
            if is_own_column:  # a column without a name takes its role's
                columns.pop(choice.origin, None)
            roles[role] = _free_name(role, columns)
            columns[roles[role]] = choice.values
    texts = {name for role, name in roles.items() if role in TEXT_ROLES}
    texts |= {name for name in columns if role_of(name) in TEXT_ROLES} - set(roles.values())
    texts |= columns.keys() - raw.columns.keys()
    ids = [roles["id"]] if "id" in roles else []
    return as_frame(replace(raw, columns=columns), texts, ids), roles


def _free_name(role: str, columns: Iterable[str]) -> str:
    """A known name if one is free, so that the table reads the same way when written out."""
    taken = set(map(key, columns))
    names = chain(ROLES[role][:2], (f"{role}_{number}" for number in count(2)))
    return next(name for name in names if name not in taken)
