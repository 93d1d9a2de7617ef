"""All that a study has measured, read from its folder when it is first needed."""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from wtv.analysis.accuracy.command import measure_accuracy
from wtv.analysis.accuracy.result import Accuracy
from wtv.analysis.audit.conclusion import RECALL
from wtv.analysis.audit.twins import LEAD
from wtv.analysis.brittleness import Brittleness, measure_brittleness
from wtv.analysis.places import MECHANISMS, RECALLED, UNSOLVED
from wtv.analysis.recall import MECHANISM, Recall, recall
from wtv.answers.answer import Answer, Record
from wtv.answers.read import read_answers
from wtv.geometry.sampling import TooLittleData
from wtv.jobs.audit.result import Audit
from wtv.jobs.forcing.cues import CheckedCue
from wtv.jobs.lens import Lens
from wtv.jobs.study import folder as files
from wtv.labels.joining import match_texts
from wtv.options import Device
from wtv.problems.loading import read_table
from wtv.problems.names import role_of
from wtv.problems.table import KIND, ORIGINAL


@dataclass(frozen=True)
class Evidence:
    """The result of a stage that was left out is None."""

    folder: Path

    @cached_property
    def settings(self) -> dict[str, Any]:
        return files.stored_settings(self.folder)

    @cached_property
    def variants(self) -> pd.DataFrame:
        return read_table(self.folder / files.VARIANTS)

    @cached_property
    def versions(self) -> dict[str, list[Record]]:
        """By an original's id, its own row and then those of its variants."""
        found: dict[str, list[Record]] = defaultdict(list)
        for row in self.variants.to_dict("records"):
            found[str(row["original_id"])].append({str(name): row[name] for name in row})
        return found

    @cached_property
    def answers(self) -> list[Answer]:
        return read_answers(self.folder / files.GRADED).answers

    @cached_property
    def answers_by_id(self) -> dict[str, list[Answer]]:
        found = defaultdict(list)
        for answer in self.answers:
            found[str(answer.record["id"])].append(answer)
        return found

    @cached_property
    def solved(self) -> list[str]:
        """The ids of the originals that are right in at least half of their samples."""
        verdicts = {key: [own.verdict for own in self.answers_by_id[key]] for key in self.versions}
        return [key for key, own in verdicts.items() if 2 * own.count(True) >= len(own)]

    @cached_property
    def accuracy(self) -> Accuracy:
        return measure_accuracy(self.folder / files.GRADED, by="overall")

    @cached_property
    def brittleness(self) -> Brittleness:
        return measure_brittleness(self.folder / files.GRADED)

    @cached_property
    def audit(self) -> Audit | None:
        if not (self.folder / files.SCORES).exists():
            return None
        return Audit.open(self.folder / files.AUDIT)

    @cached_property
    def recall_tests(self) -> pd.DataFrame:
        """The audit's tests for answers known by heart: cut problems, and the lead over twins."""
        tests = self.audit.table if self.audit else pd.DataFrame()
        tests = tests.reindex(columns=["score", "n", "value", "p_value", "passed"])
        return tests[tests["score"].isin([signal.score for signal in (*RECALL.values(), LEAD)])]

    @cached_property
    def cue(self) -> CheckedCue | None:
        path = self.folder / files.CUE
        return CheckedCue.from_record(json.loads(path.read_bytes())) if path.exists() else None

    @cached_property
    def trace(self) -> pd.DataFrame | None:
        return self._table(files.TRACE)

    @cached_property
    def lens_by_layer(self) -> pd.DataFrame | None:
        """Of the originals and of twins."""
        return self._table(files.LENS)

    @cached_property
    def lens(self) -> Lens | None:
        """Of the originals."""
        if self.lens_by_layer is None:
            return None
        table, depths = (
            rows[rows["id"].astype(str).isin(self.versions)]
            for rows in (self.lens_by_layer, read_table(self.folder / files.DEPTHS))
        )
        return Lens.of(table, depths, self.cue)

    def _table(self, name: str) -> pd.DataFrame | None:
        return read_table(self.folder / name) if (self.folder / name).exists() else None

    @cached_property
    def places(self) -> pd.DataFrame:
        """One row an original, with the audit's scores, its settling depth and its own columns."""
        places = self.brittleness.places
        if self.audit:
            given = [*self.variants.columns.drop("problem"), "solution"]
            places = _with_columns(places, self.audit.problems.drop(columns=given, errors="ignore"))
            places = with_cut_problems(places, self.recall_tests)
        if self.lens and self.cue and self.cue.fits is not False:
            places = _with_columns(places, self.lens.problems.drop(columns=["cue", "cue_fits"]))
        originals = self.variants[self.variants[KIND] == ORIGINAL]
        own = [name for name in originals if not role_of(name) and name != KIND]
        own = [name for name in own if not str(name).startswith("original_")]
        return _with_columns(places, originals[["problem", *own]])

    def recall(self, device: Device) -> Recall | str:
        """Recall against method or, with too few, brittle against robust. Else, why neither."""
        dump = self.folder / files.VARIANT_STATES
        labels = self.places[self.places["place"] != UNSOLVED].drop(columns="id")
        seed, reasons = self.settings["seed"], []
        for target in (MECHANISM, "brittle") if dump.exists() else ():
            try:
                return recall(dump, labels=labels, target=target, seed=seed, device=device)
            except TooLittleData as error:
                reasons.append(str(error))
        return reasons[0] if reasons else "The model solved none."


def with_cut_problems(places: pd.DataFrame, tests: pd.DataFrame) -> pd.DataFrame:
    """A solved problem is also recalled if its cut problem gets its answer.

    One such answer may be a guess, so it counts only where the set as a whole has passed its test.
    """
    places, is_solved = places.copy(), places["place"] != UNSOLVED
    tests = tests[tests["score"] != LEAD.score]  # which names no single problem
    for column, has_passed in zip(tests["score"], tests["passed"].eq(True), strict=True):
        places[column] = [None if pd.isna(hit) else bool(hit) for hit in places[column]]
        is_asked = is_solved & places[column].notna()
        places.loc[is_asked & places["recalled"].isna(), "recalled"] = False
        is_recalled = is_solved & places[column].eq(True) & has_passed
        places.loc[is_recalled, ["place", "recalled"]] = RECALLED, True
        places.loc[is_recalled, MECHANISM] = MECHANISMS[RECALLED]
    return places


def _with_columns(places: pd.DataFrame, other: pd.DataFrame) -> pd.DataFrame:
    """Add the new columns of each problem's row in `other`. They stay empty if it has none."""
    matches = match_texts(places["problem"], other["problem"])
    new = other.drop(columns=list(places), errors="ignore").reset_index(drop=True)
    rows = new.reindex([own[0] if own else -1 for own in matches])
    return pd.concat([places, rows.reset_index(drop=True)], axis=1)
