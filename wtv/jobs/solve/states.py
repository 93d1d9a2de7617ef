"""`wtv solve --states`: the dump that belongs to an answers file, and follows it when it grows."""

from functools import partial
from pathlib import Path

from wtv.answers import columns
from wtv.answers.layouts import read_responses
from wtv.answers.writer import AnswersWriter, Slot
from wtv.engine.model.source import ModelSource
from wtv.errors import WtvError
from wtv.io.identity import digest
from wtv.io.lock import Lock
from wtv.jobs.extract.command import extract
from wtv.jobs.sequences import answered
from wtv.jobs.workers import on_every_worker
from wtv.messages import log
from wtv.store.reader import Dump
from wtv.store.tables import table_digest

_POOLS = {"last", "mean", "response_last", "response_mean"}


def prepare(path: Path, writer: AnswersWriter, source: ModelSource, overwrite: bool) -> None:
    """Before any answer: refuse an existing file, unless making it anew would lose nothing."""
    if not path.exists():
        return
    if overwrite:
        source.load()  # nothing is removed for a run that cannot start
        _discard(path)
        return
    if not _is_own(path, writer, source):
        raise WtvError(
            f"{path} exists, and --states did not make it with this model from the answers in "
            f"{writer.path}. Remove it, or choose another name. --overwrite replaces the answers "
            "too."
        )
    if writer.missing() or writer.has_stale_rows:
        _require_no_scores(path, writer)


def _is_own(path: Path, writer: AnswersWriter, source: ModelSource) -> bool:
    try:
        with Dump(path, partial=True) as dump:
            wanted = [columns.PROBLEM_INDEX, columns.SAMPLE, columns.GENERATION]
            rows = dump.problems.reindex(columns=wanted).itertuples(index=False)
            attributes, pools = dump.attrs, set(dump.pools)
    except WtvError:
        return False
    identity, options = attributes.get("identity", {}), attributes.get("options", {})
    return (
        all(identity.get(name) == part for name, part in source.identity.parts.items())
        and (options.get("layers"), options.get("max_tokens"), pools) == (["all"], None, _POOLS)
        and all(writer.holds(Slot(index, sample), text) for index, sample, text in rows)
    )


def _require_no_scores(path: Path, writer: AnswersWriter) -> None:
    with Dump(path, partial=True) as dump:
        if dump.scores is not None:
            raise WtvError(
                f"{path} holds scores, and would have to be made anew for the changes to "
                f"{writer.path.name}. Give --states another name, or remove the dump."
            )


def _discard(path: Path) -> None:
    with Lock(path):
        path.unlink(missing_ok=True)


def extract_answers(path: Path, writer: AnswersWriter, source: ModelSource) -> None:
    """Make or finish the dump of a finished answers file."""
    if path.exists():
        _discard_if_outdated(path, writer)
    on_every_worker(partial(extract, writer.path, model=source, out=path))


def _discard_if_outdated(path: Path, writer: AnswersWriter) -> None:
    """A dump's shapes are fixed, so more answers or other columns need a new one."""
    answers = answered(read_responses(writer.path))
    with Dump(path, partial=True) as dump:
        made_from = dump.attrs["identity"].get("input")
    if made_from != digest([table_digest(answers.table), answers.roles]):
        _require_no_scores(path, writer)
        log.info(f"{writer.path.name} has changed, so {path.name} is made anew.")
        _discard(path)
