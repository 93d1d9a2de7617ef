"""`wtv solve --states`: the dump that belongs to an answers file, and follows it when it grows."""

import logging
from pathlib import Path

from wtv.answers import columns
from wtv.answers.writer import AnswersWriter, Slot
from wtv.errors import WtvError
from wtv.io.lock import Lock
from wtv.store.reader import Dump

log = logging.getLogger(__name__)

_POOLS = {"last", "mean", "response_last", "response_mean"}


def require_own_dump(path: Path, writer: AnswersWriter) -> None:
    """Refuse an existing file, unless --states made it from answers that the file still has."""
    if path.exists() and not _is_own(path, writer):
        raise WtvError(
            f"{path} exists, and --states did not make it from the answers in {writer.path}. "
            "Remove it, or choose another name. --overwrite replaces the answers too."
        )


def _is_own(path: Path, writer: AnswersWriter) -> bool:
    try:
        with Dump(path, partial=True) as dump:
            records = dump.problems.to_dict("records")
            has_all_layers = dump.attrs.get("options", {}).get("layers") == ["all"]
            if not has_all_layers or set(dump.pools) != _POOLS:
                return False
    except WtvError:
        return False
    stored = {slot: record[columns.GENERATION] for slot, record in writer.answers.items()}
    for record in records:
        slot = Slot(record.get(columns.PROBLEM_INDEX), record.get(columns.SAMPLE))
        if slot not in stored or stored[slot] != record.get(columns.GENERATION):
            return False
    return True


def discard(path: Path) -> None:
    with Lock(path):
        path.unlink(missing_ok=True)


def discard_if_outdated(path: Path, writer: AnswersWriter) -> None:
    """A dump's shapes are fixed, so more answers or other columns need a new one."""
    if not path.exists():
        return
    with Dump(path, partial=True) as dump:
        has_all = len(dump) == len(writer.answers)
    if not has_all or path.stat().st_mtime < writer.path.stat().st_mtime:
        log.info(f"{writer.path.name} has changed, so {path.name} is made anew.")
        discard(path)
