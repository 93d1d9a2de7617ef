"""`--where`: which rows of a table a command takes."""

import logging
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from wtv.errors import WtvError, listing
from wtv.io.export import plain
from wtv.io.raw import DamagedRow
from wtv.options import as_list
from wtv.problems.fields import difficulty_value, domain_labels
from wtv.problems.keys import id_key
from wtv.problems.names import key, role_of
from wtv.problems.roles import lookup
from wtv.problems.table import Problems

log = logging.getLogger(__name__)

Where: TypeAlias = str | Sequence[str] | Mapping[str, Any]

_CONDITION = re.compile(r"([^<>=]*[^<>=!])(!=|==?)(.*)", re.S)
_TRUTH = {"true": "1", "false": "0"}
MOST_DAMAGED = 10  # more such rows have a common cause, which is to be mended


@dataclass(frozen=True)
class Selection:
    """A row must have one of the values asked for in each column, and none of those left out."""

    conditions: dict[tuple[str, bool], list[Any]]  # the values, by column and whether they are kept
    skipped: list[str]  # the places, as messages name them, of rows that are not even read

    @classmethod
    def parse(cls, where: Where) -> "Selection":
        """From texts such as `year=2024` and `id!=7`, or from a mapping to a value or a list."""
        conditions: dict[tuple[str, bool], list[Any]] = defaultdict(list)
        if isinstance(where, Mapping):
            for name, values in plain(where).items():
                is_several = isinstance(values, list | set | range)
                conditions[name.casefold(), True] += values if is_several else [values]
            return cls(conditions, [])
        for text in as_list(where):
            if not (parts := _CONDITION.fullmatch(text)):
                raise WtvError(
                    f"--where {text}: write COLUMN=VALUE or COLUMN!=VALUE. For several values, "
                    "repeat the option."
                )
            conditions[parts[1].strip().casefold(), parts[2] != "!="].append(parts[3].strip())
        return cls(conditions, conditions.pop(("line", False), []))

    def rows(self, problems: Problems, source: str) -> list[int]:
        """The positions of the selected rows. A value that no row has is refused."""
        kept = set(range(len(problems)))
        for (name, is_wanted), values in self.conditions.items():
            cells, role = _column(problems, name, source)
            spellings = [_spellings(cell, role) for cell in cells]
            found: set[int] = set()
            for value in values:
                wanted = _spellings(value, "difficulty" if role == "difficulty" else None)
                rows = {row for row, own in enumerate(spellings) if own & wanted}
                if is_wanted and not rows:
                    raise WtvError(
                        f"--where {name}={value}: no row of {source} has that value. The column "
                        f"has {listing(_values(cells, role), 50)}."
                    )
                found |= rows
            kept = kept & found if is_wanted else kept - found
        if not kept:
            raise WtvError(f"No row of {source} meets all that --where asks for.")
        log.info(f"{source}: --where keeps {len(kept):,} of {len(problems):,} rows.")
        return sorted(kept)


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
    counts = Counter(id_key(cell)[:40] or "an empty cell" for cell in cells)
    return [value for value, _ in counts.most_common()] if len(counts) > 50 else sorted(counts)
