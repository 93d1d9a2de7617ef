"""The folder of `wtv study`: its files, and whether a run may go on with them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wtv.io.files import PathLike, replacing
from wtv.io.guard import output_folder
from wtv.io.identity import Identity, stored_parts
from wtv.jobs.audit import command as audit

log = logging.getLogger(__name__)

SETTINGS = "study.json"
PROMPT = "prompt.txt"
VARIANTS = "variants.jsonl"
PROBLEM_STATES = "problems.h5"
VARIANT_STATES = "variants.h5"
ANSWERS = "answers.jsonl"
GRADED = "graded.jsonl"
SCORES = "scores.jsonl"
AUDIT = "audit"  # a folder, which keeps each score under the settings that it depends on
CUE = "cue.json"
LENS = "lens.jsonl"
DEPTHS = "depths.jsonl"
TRACE = "trace.jsonl"
PLACES = "places.jsonl"
REPORT = "report.html"

FORCED = (CUE, LENS, DEPTHS, TRACE)  # the cue is chosen from the answers
RESULTS = (PROBLEM_STATES, VARIANT_STATES, ANSWERS, GRADED, SCORES, *FORCED)
OF_THE_AUDIT = [f"{AUDIT}/{name}" for name in (audit.SUMMARY, *audit.RESULTS)]
FILES = (SETTINGS, PROMPT, VARIANTS, *RESULTS, *OF_THE_AUDIT, PLACES, REPORT)
SAMPLING_SETTINGS = ("samples", "seed", "temperature", "top_k", "max_new_tokens", "stop")
# The results that depend on each part of a study's identity. On any other part, all do.
DEPENDENTS = {
    **dict.fromkeys(SAMPLING_SETTINGS, (ANSWERS, GRADED, *FORCED)),
    **dict.fromkeys(("unseen", "reference_model", "completion_tokens"), (SCORES,)),
    "judge": (GRADED,),
    "cue": FORCED,
    "layers": (PROBLEM_STATES, VARIANT_STATES),
}


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @classmethod
    def at(cls, out: PathLike, inputs: Sequence[Any]) -> "StudyFolder":
        """Refuse a folder in which the study would write over one of its own `inputs`."""
        return cls(output_folder(out, FILES, inputs))

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def require_same(self, identity: Identity) -> None:
        """Refuse the files of another study. A setting may change until a result depends on it."""
        present = [name for name in FILES if (self / name).exists()]
        if not present:
            return
        stored = stored_parts(self / SETTINGS, present, "study")
        own = identity.parts
        for part in {*stored, *own}:
            if not set(DEPENDENTS.get(part, RESULTS)) & set(present):
                stored[part] = own.get(part)
        identity.require_same(stored, self.path)

    def clear(self) -> None:
        for name in (f"{AUDIT}/{audit.JOURNAL}", *reversed(FILES)):
            # The settings go last: no result may outlive them.
            (self / name).unlink(missing_ok=True)

    def write(self, name: str, text: str) -> Path:
        with replacing(self / name, overwrite=True) as draft:
            draft.write_text(text, encoding="utf-8")
        return self / name

    def stage(self, name: str) -> Path:
        """Announce the file that is made next."""
        log.info(f"\n== {self / name}")
        return self / name
