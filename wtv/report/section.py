"""A part of the page, as its callers describe it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
from matplotlib.figure import Figure

from wtv.report.dossiers import Dossier


@dataclass(frozen=True)
class Section:
    """A part of the page. Every field is plain text or data, never markup.

    In a table, a column `problem` is typeset and shortened. A `titled` table is folded.
    """

    title: str
    reading: str  # how to read it, with its terms explained
    table: pd.DataFrame | Sequence[pd.DataFrame] | None = None
    figure: Figure | None = None
    note: str = ""  # what this run left out
    findings: Sequence[str] = ()  # what it found, the main sentence first
    headline: bool = True  # whether the first finding also stands on the page's first screen
    caption: str = ""  # of the figure; without one, the first finding and `reading` serve
    dossiers: Sequence[Dossier] = ()  # opened from the tables' column `id`, and from the map

    @property
    def tables(self) -> list[pd.DataFrame]:
        if self.table is None:
            return []
        given = [self.table] if isinstance(self.table, pd.DataFrame) else self.table
        return [table for table in given if len(table)]


@dataclass(frozen=True)
class Summary:
    """A first screen that answers one question, in place of the sections' headlines."""

    question: str
    answer: str
    rows: Mapping[str, str]  # such as how sure it is, by heading

    def __str__(self) -> str:
        """The same screen for a terminal."""
        rows = (f"{heading}: {text}" for heading, text in self.rows.items())
        return "\n".join([f"{self.question} {self.answer}", *rows])


def titled(table: pd.DataFrame, title: str) -> pd.DataFrame:
    """The same table, for the page to fold under `title`."""
    table = table.copy(deep=False)
    table.attrs["title"] = title
    return table
