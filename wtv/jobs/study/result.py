"""A finished study, opened from its folder."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from wtv.analysis.brittleness import Brittleness
from wtv.analysis.result import Result
from wtv.errors import WtvError
from wtv.figures.style import Figure
from wtv.io.files import PathLike
from wtv.jobs.audit.result import Audit
from wtv.jobs.forcing.curves import Trace
from wtv.jobs.lens import Lens
from wtv.jobs.study import folder as files
from wtv.jobs.study.evidence import Evidence
from wtv.jobs.study.page import place_counts
from wtv.jobs.study.summary import summary


@dataclass(frozen=True, repr=False, eq=False)
class Study(Result):
    """`table` has each problem's place, and `findings` the page's first screen.

    The result of a stage that was left out is None.
    """

    brittleness: Brittleness
    audit: Audit | None
    trace: Trace | None
    lens: Lens | None

    @classmethod
    def open(cls, folder: PathLike) -> "Study":
        """Read the folder that `wtv study` wrote. No model is loaded, and no file is changed."""
        path = Path(folder)
        if not all((path / name).exists() for name in (files.SETTINGS, files.PLACES)):
            raise WtvError(f"{path} holds no finished study. `wtv study` writes or resumes one.")
        evidence = Evidence(path)
        first_screen = summary(evidence)
        rows = [f"{heading}: {text}" for heading, text in first_screen.rows.items()]
        return cls(
            table=evidence.places,
            findings=[first_screen.answer, *rows],
            brittleness=evidence.brittleness,
            audit=evidence.audit,
            trace=None if evidence.trace is None else Trace.of(evidence.trace, evidence.cue),
            lens=evidence.lens,
        )

    def summary(self) -> pd.DataFrame:
        return place_counts(self.table)

    def figure(self) -> Figure:
        return self.brittleness.figure()
