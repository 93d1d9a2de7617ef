"""Which files of a folder wtv has written, from the hidden record that it keeps there."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from wtv.io.files import replacing

RECORD = ".wtv-files.json"

# Some released folders have no record. Their files are known by the keys of their first row, and
# a summary vouches for the files that always come with it.
_UNRECORDED = {
    "journal.jsonl": ("key result", ""),
    "audit.json": ("verdict identity", "scores.jsonl audit.png report.html"),
    "control.jsonl": ("calibration exposure", ""),
    "twins.jsonl": ("original_question loss", ""),
    "study.json": (
        "input prompt",
        "prompt.txt variants.jsonl problems.h5 variants.h5 answers.jsonl graded.jsonl scores.jsonl "
        "cue.json lens.jsonl depths.jsonl trace.jsonl places.jsonl report.html",
    ),
}


def written_in(folder: Path) -> dict[str, int | None]:
    """The size that wtv left each of its files at. None is a file that a run may still write."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / RECORD).read_bytes()))
    names = []
    for name, (keys, companions) in _UNRECORDED.items():
        if _first_keys(folder / name) >= set(keys.split()):
            names += [name, *companions.split()]
    return {name: None for name in names if (folder / name).exists()}


def save_record(folder: Path, sizes: Mapping[str, int | None]) -> None:
    if not sizes:
        (folder / RECORD).unlink(missing_ok=True)
        return
    with replacing(folder / RECORD, overwrite=True) as draft:
        draft.write_text(json.dumps(sizes, indent=1), encoding="utf-8")


def _first_keys(path: Path) -> set[str]:
    with suppress(OSError, ValueError, TypeError), path.open("rb") as file:
        return set(json.loads(file.read() if path.suffix == ".json" else file.readline()))
    return set()
