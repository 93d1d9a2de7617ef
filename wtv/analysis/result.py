"""The result of an analysis: a table, its findings in words, and a figure."""

import html
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import pandas as pd

from wtv.errors import WtvError
from wtv.figures.style import Figure, check_figure_path, render
from wtv.io.export import check_table_path, write_table
from wtv.io.files import PathLike, replacing
from wtv.messages import for_caller

SHOWN_ROWS = 40


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """A subclass adds what its figure needs, and overrides `figure`."""

    table: pd.DataFrame  # the records that the command prints with --json
    findings: list[str]  # conclusions and limits as full sentences, the main one first

    def __post_init__(self) -> None:
        object.__setattr__(self, "findings", [for_caller(each) for each in self.findings])

    def figure(self) -> Figure:
        """The figure that the command's --plot saves."""
        raise WtvError("This result has no figure.")

    def summary(self) -> pd.DataFrame:
        """The table as a terminal shows it. A subclass may narrow or shorten it."""
        return self.table

    def __repr__(self) -> str:
        table = self.summary().to_string(index=False, max_rows=SHOWN_ROWS)
        return "\n".join([*self.findings, "", table])

    def _repr_html_(self) -> str:
        """How a notebook shows the result."""
        findings = "".join(f"<p>{html.escape(finding)}</p>" for finding in self.findings)
        table = self.summary().to_html(index=False, max_rows=SHOWN_ROWS)
        # These classes stop Jupyter from typesetting what stands between dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{findings}{table}</div>'


@dataclass(frozen=True)
class Outputs:
    """The files of --plot and --out. Make it before the work: a bad name is refused at once."""

    plot: PathLike | None = None
    out: PathLike | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.plot:
            check_figure_path(self.plot, self.overwrite)
        if self.out:
            check_table_path(self.out, self.overwrite)

    def save(
        self,
        table: pd.DataFrame,
        draw: Callable[[], Figure],
        also: Callable[[], object] | None = None,
    ) -> None:
        """Write those of the two files that were asked for. `also` writes a file of another kind.

        The figure is made first and named last, so a failure leaves nothing to block the rerun.
        """
        with ExitStack() as stack:
            if self.plot:
                draft = stack.enter_context(replacing(self.plot, self.overwrite))
                draft.write_bytes(render(draw(), draft.suffix[1:].lower()))
            if self.out:
                write_table(table, self.out, self.overwrite)
            if also:
                also()
