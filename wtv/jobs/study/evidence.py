"""All that a study has measured, as its page reads it."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from wtv.analysis.accuracy.result import Accuracy
from wtv.analysis.brittleness import Brittleness
from wtv.analysis.recall import Recall
from wtv.answers.answer import Answer, Record
from wtv.jobs.audit.result import Audit
from wtv.jobs.forcing.cues import CheckedCue
from wtv.problems.variants import Variants

LEFT_OUT = (
    "A server gives no hidden states, so this study leaves out the lens, the map and the probes."
)


@dataclass(frozen=True)
class Inside:
    """What takes the model's states."""

    lens: pd.DataFrame  # by original or variant, and layer
    depths: pd.DataFrame  # by original or variant
    recall: Recall | str  # or why there is none


@dataclass(frozen=True)
class Evidence:
    made: Variants
    answers: list[Answer]
    accuracy: Accuracy
    brittleness: Brittleness
    audit: Audit
    places: pd.DataFrame  # one row an original, with its exposure and its settling depth
    cue: CheckedCue
    trace: pd.DataFrame
    inside: Inside | None  # None at a server

    @cached_property
    def answers_by_id(self) -> dict[str, list[Answer]]:
        found = defaultdict(list)
        for answer in self.answers:
            found[str(answer.record["id"])].append(answer)
        return found

    @cached_property
    def versions(self) -> dict[str, list[Record]]:
        """By an original's id, its own row and then those of its variants."""
        found: dict[str, list[Record]] = defaultdict(list)
        for row in self.made.table.to_dict("records"):
            found[str(row["original_id"])].append({str(name): row[name] for name in row})
        return found
