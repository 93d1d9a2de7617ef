"""The one table that every input becomes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Problems:
    """Every input column in input order, and which column plays which role.

    `roles` maps a role (problem, answer, solution, domain, difficulty, id, ...) to a column
    of `table`; `problem` is always there. A role that had to be derived, such as an answer
    nested in another column, gets a column of its own. Input columns are never changed.
    """

    table: "pd.DataFrame"
    roles: dict[str, str]

    def __len__(self) -> int:
        return len(self.table)

    def column(self, role: str) -> "pd.Series | None":
        return self.table[self.roles[role]] if role in self.roles else None

    @property
    def texts(self) -> list[str]:
        return self.table[self.roles["problem"]].tolist()

    @property
    def ids(self) -> list[Any]:
        """The id column, or else each problem's position from 0."""
        ids = self.column("id")
        if ids is None:
            return list(range(len(self)))
        # pandas and spreadsheets write the id 12 as 12.0.
        return [int(i) if isinstance(i, float) and i.is_integer() else i for i in ids.tolist()]
