"""The files of `wtv study`, and which of them a changed setting puts out of date."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wtv.errors import WtvError, listing
from wtv.io.files import replacing
from wtv.io.folder import OutputFolder
from wtv.io.identity import OPTIONAL
from wtv.io.journal import Journal
from wtv.messages import log
from wtv.problems.table import Problems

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

STATES = (PROBLEM_STATES, VARIANT_STATES)
FORCED = (CUE, LENS, DEPTHS, TRACE)  # the cue is chosen from the answers
FROM_ANSWERS = (GRADED, SCORES, *FORCED)
DERIVED = (*STATES, *FROM_ANSWERS)  # all of these can be made again without a new answer
CONCLUSIONS = (PLACES, REPORT)  # every run writes these again
FILES = (SETTINGS, PROMPT, VARIANTS, ANSWERS, *DERIVED, *CONCLUSIONS)

# The results that depend on each setting. On any other setting, all of DERIVED do.
DEPENDENTS = {
    **dict.fromkeys(("samples", "seed", "max_new_tokens", "stop"), FROM_ANSWERS),
    **dict.fromkeys(("temperature", "top_p", "top_k"), FROM_ANSWERS),
    **dict.fromkeys(("unseen", "reference_model", "completion_tokens", "parts"), (SCORES,)),
    "columns": (GRADED, SCORES, *STATES),
    "judge": (GRADED, SCORES),
    "solved": (VARIANT_STATES, LENS, DEPTHS),
    "cue": (*FORCED, SCORES),
    "layers": STATES,
    "data": (),
}
UNRECORDED = (*OPTIONAL, "solved")  # a study.json without one of these does not differ in it


def stored_settings(folder: Path) -> dict[str, Any]:
    path = folder / SETTINGS
    return json.loads(path.read_bytes()) if path.exists() else {}


def record_settings(folder: OutputFolder, settings: Mapping[str, Any]) -> None:
    """Remove the results that other settings have made, and then store these."""
    stored = stored_settings(folder.path)
    changed = [name for name in {**stored, **settings} if stored.get(name) != settings.get(name)]
    changed = [name for name in changed if name in stored or name not in UNRECORDED]
    outdated = {file for name in changed for file in DEPENDENTS.get(name, DERIVED)}
    if present := [file for file in DERIVED if file in outdated and (folder / file).exists()]:
        log.info(f"A setting has changed, which puts {listing(present, 9)} out of date.")
        folder.remove(present)
    write_text(folder / SETTINGS, json.dumps(settings, indent=1))


def write_text(path: Path, text: str) -> None:
    with replacing(path, overwrite=True) as draft:
        draft.write_text(text, encoding="utf-8")


def renumber_answers(path: Path, problems: Problems) -> None:
    """Give each stored answer its problem's present position, which more variants may have moved.

    `wtv solve` finds answers by position, and so then generates only the new ones.
    """
    positions = {key: at for at, key in enumerate(zip(problems.keys, problems.texts, strict=True))}
    journal = Journal(path)
    rows = [
        (
            offset,
            row.get("problem_index"),
            positions.get((str(row.get("id")), row.get("problem", ""))),
        )
        for offset, row in journal.read()
    ]
    if lost := sum(now is None for _, _, now in rows):
        raise WtvError(
            f"{path} holds {lost:,} answers to problems or variants that this run lacks. A study "
            "can grow, but not shrink. Choose another --out, or replace it with --overwrite."
        )
    if any(then != now for _, then, now in rows):
        stored = zip(journal.at([offset for offset, _, _ in rows]), rows, strict=True)
        journal.rewrite(row | {"problem_index": now} for row, (_, _, now) in stored)
