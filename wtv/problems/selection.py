"""`--where`: which rows of a table a command takes."""

import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from wtv.errors import WtvError, listing
from wtv.io.export import plain
from wtv.io.raw import DamagedRow
from wtv.messages import log
from wtv.options import as_list
from wtv.problems.fields import difficulty_value, domain_labels
from wtv.problems.keys import id_key
from wtv.problems.names import key, role_of
from wtv.problems.roles import lookup
from wtv.problems.table import Problems

Where: TypeAlias = str | Sequence[str] | Mapping[str, Any]
Conditions: TypeAlias = dict[
    tuple[str, bool], list[Any]
]  # values, by column and if they are wanted

LEFT_OUT_LINES = ("line", False)  # `line!=150` names a row by its place, so that it is never read
_CONDITION = re.compile(r"([^<>=]*[^<>=!])(!=|==?)(.*)", re.S)
_TRUTH = {"true": "1", "false": "0"}
MOST_DAMAGED = 10  # more such rows have a common cause, which is to be mended


def parse_where(where: Where) -> Conditions:
    """From texts such as `year=2024` and `id!=7`, or from a mapping to a value or a list."""
    conditions: Conditions = defaultdict(list)
    if isinstance(where, Mapping):
        for name, values in plain(where).items():
            is_several = isinstance(values, list | set | range)
            conditions[name.casefold(), True] += values if is_several else [values]
        return conditions
    for text in as_list(where):
        if not (parts := _CONDITION.fullmatch(text)):
            raise WtvError(
                f"--where {text}: write COLUMN=VALUE or COLUMN!=VALUE. For several values, repeat "
                "the option."
            )
        conditions[parts[1].strip().casefold(), parts[2] != "!="].append(parts[3].strip())
    return conditions


def selected_rows(problems: Problems, conditions: Conditions) -> list[int]:
    """The rows that have one of the wanted values in each column, and none of the others."""
    kept, source = set(range(len(problems))), problems.name or "the input"
    for (name, is_wanted), values in conditions.items():
        cells, role = _column(problems, name, source)
        spellings = [_spellings(cell, role) for cell in cells]
        found: set[int] = set()
        for value in values:
            wanted = _spellings(value, role if role == "difficulty" else None)
            rows = {row for row, own in enumerate(spellings) if own & wanted}
            if is_wanted and not rows:
                raise WtvError(
                    f"--where {name}={value}: no row of {source} has that value. The column has "
                    f"{listing(_values(cells, role), 50)}."
                )
            found |= rows
        kept = kept & found if is_wanted else kept - found
    if not kept:
        raise WtvError(f"No row of {source} meets all that --where asks for.")
    log.info(f"{source}: --where keeps {len(kept):,} of {len(problems):,} rows.")
    return sorted(kept)


def selected_records(records: Sequence[Mapping[str, Any]], where: Where, source: str) -> np.ndarray:
    """(records,) bool: the rows of answers that `where` takes. Their reader has left out lines."""
    conditions = parse_where(where)
    conditions.pop(LEFT_OUT_LINES, None)
    if not conditions:
        return np.ones(len(records), bool)
    rows = selected_rows(Problems(pd.DataFrame(records, dtype=object), {}, source), conditions)
    return np.isin(np.arange(len(records)), rows)


def with_way_around(error: DamagedRow) -> WtvError:
    """The refusal of a few damaged rows, with the options that leave them out."""
    places = dict.fromkeys(error.places)
    options = " ".join(f"--where {shlex.quote(f'line!={place}')}" for place in places)
    advice = f" To go on without {'it' if len(places) == 1 else 'them'}, add {options}"
    return WtvError(f"{error}{advice}") if len(places) <= MOST_DAMAGED else error


def _column(problems: Problems, name: str, source: str) -> tuple[list[Any], str | None]:
    """The cells of a column, a nested field or a role, and the role that they have."""
    columns = {str(name): cells.tolist() for name, cells in problems.table.items()}
    if choice := lookup(columns, name) or lookup(columns, problems.roles.get(key(name), "")):
        return choice.values, role_of(choice.origin) or role_of(name)
    raise WtvError(
        f"--where {name}: {source} has no such column. Its columns are {listing(columns, 30)}."
    )


def _spellings(cell: Any, role: str | None) -> set[str]:
    """All the values that select a cell: `Level 5` is also 5, and a path each of its steps."""
    items = cell if isinstance(cell, list) and cell else [cell]
    if role == "domain":
        paths = [path for depth in (1, 2, 99) for path in domain_labels(cell, depth)]
        items = [*items, *paths, *(step for path in paths for step in path.split(" -> "))]
    if role == "difficulty":
        items = [*items, *filter(id_key, map(difficulty_value, items))]
    texts = (unicodedata.normalize("NFKC", id_key(item)).casefold() for item in items)
    return {_TRUTH.get(text, text.removesuffix(".0")) for text in texts}


def _values(cells: list[Any], role: str | None) -> list[str]:
    if role == "domain":
        cells = [label for cell in cells for label in domain_labels(cell)]
    return sorted({id_key(cell)[:40] or "an empty cell" for cell in cells})
