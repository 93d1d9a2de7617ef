"""The one table that every input becomes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from wtv.problems.fields import is_missing
from wtv.problems.keys import KEY_COLUMN, id_key
from wtv.problems.names import same

KIND = "perturbation_type"  # the column's name in GSM-Plus too
ORIGINAL = "original"


@dataclass(frozen=True)
class Problems:
    """Every input column in input order, and which column plays which role.

    `roles` maps a role (problem, answer, solution, domain, difficulty, id, ...) to a column
    of `table`; `problem` is always there. A role that had to be derived, such as an answer
    nested in another column, gets a column of its own. Input columns are never changed.
    """

    table: pd.DataFrame
    roles: dict[str, str]
    name: str = ""  # of the file or the data set

    def __len__(self) -> int:
        return len(self.table)

    def column(self, role: str) -> "pd.Series | None":
        return self.table[self.roles[role]] if role in self.roles else None

    def cells(self, role: str) -> list[Any]:
        """A role's values, with None for a blank cell, and for all if no column has the role."""
        column = self.column(role)
        if column is None:
            return [None] * len(self)
        return [None if is_missing(cell) else cell for cell in column.tolist()]

    @property
    def texts(self) -> list[str]:
        """All that a model sees of each problem: its passage, question and lettered options."""
        return self.table[self.roles["problem"]].tolist()

    @property
    def ids(self) -> list[Any]:
        """The keys as the input has them, numbers as numbers. These are for printing."""
        ids = self.column("id")
        if ids is None:
            return list(range(len(self)))
        return [int(i) if isinstance(i, float) and i.is_integer() else i for i in ids.tolist()]

    @property
    def keys(self) -> list[str]:
        """Each problem's id as text, or else its position in the whole input, from 0."""
        return list(map(id_key, self.ids))

    def take(self, rows: "Sequence[int] | np.ndarray") -> "Problems":
        """The problems at these positions. Each keeps its key."""
        table, roles = self.table, self.roles
        if "id" not in roles and list(rows) != list(range(len(rows))):
            table = table.assign(**{KEY_COLUMN: range(len(self))})
            roles = roles | {"id": KEY_COLUMN}
        return replace(self, table=table.iloc[list(rows)].reset_index(drop=True), roles=roles)


def kinds_of(problems: Problems) -> list[str]:
    """Each row's kind of change. A row that names no other text as its original is one."""
    named = [name for name in problems.table.columns if same(name, KIND)]
    cells = problems.table[named[0]].tolist() if named else [None] * len(problems)
    kinds = ["variant" if is_missing(cell) else str(cell) for cell in cells]
    rows = zip(kinds, problems.texts, problems.cells("original"), strict=True)
    return [ORIGINAL if source in (None, text) else kind for kind, text, source in rows]
