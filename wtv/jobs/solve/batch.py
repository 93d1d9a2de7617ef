"""Answers through the Batch API, whose files the user uploads and downloads."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.answers.writer import AnswersWriter, Slot
from wtv.errors import WtvError, listing
from wtv.io.files import PathLike
from wtv.io.identity import Identity, digest
from wtv.jobs.solve.endpoint import prompt_columns, remote_prompts, store
from wtv.jobs.solve.run import Run
from wtv.problems.table import Problems
from wtv.remote.batch import read_outputs, write_requests
from wtv.remote.chat import Chat, as_columns
from wtv.remote.connection import Body
from wtv.remote.faults import Failed

log = logging.getLogger(__name__)

_ADVICE = (
    "Give the input and the options that wrote the requests, or for a batch of your own, "
    "an input with the column custom_id."
)


def solve_by_batch(
    model: str, run: Run, problems: Problems, outputs: Sequence[PathLike], path: PathLike | None
) -> Record:
    """Read the finished batches' `outputs`, and then write to `path` the requests still open."""
    chat = Chat(model, run.sampling, run.style.template_args, is_openai=True)
    prompts = remote_prompts(run)
    slots = [Slot(problem, sample) for problem in prompts for sample in range(run.samples)]
    bodies = {slot: chat.body(prompts[slot.problem], run.seed_of(slot)) for slot in slots}
    names = {slot: _custom_id(slot, body) for slot, body in bodies.items()}
    identity = Identity(served=model, settings=run.settings)
    counts = {}
    # With --write-batch, --overwrite is about the requests. Answers are never part of that.
    with replace(run, overwrite=run.overwrite and not path).open_sheet() as writer:
        writer.begin(model, identity, prompt_columns(prompts), day=None)
        if outputs:
            ours = {name: slot for slot, name in names.items()}
            _read(writer, run, outputs, ours, _named_by_the_user(run, problems))
        if path:
            missing = {names[slot]: bodies[slot] for slot in writer.to_do()}
            counts["requests"] = _write(path, missing, run.overwrite)
        writer.finish()
    return writer.summary() | counts


def _custom_id(slot: Slot, body: Body) -> str:
    """The hash ties a reply to its very request, so no other input or option can take it."""
    return f"wtv-{slot.problem}-{slot.sample}-{digest(body)[:12]}"


def _named_by_the_user(run: Run, problems: Problems) -> dict[str, Slot]:
    """A batch that wtv did not write names the problems by their ids."""
    ids = problems.table.get("custom_id", problems.column("id"))
    if ids is None:
        return {}
    return {str(name): Slot(problem, 0) for name, problem in zip(ids, run.problems, strict=True)}


def _read(
    writer: AnswersWriter,
    run: Run,
    outputs: Sequence[PathLike],
    ours: dict[str, Slot],
    theirs: dict[str, Slot],
) -> None:
    replies, strays = [], []
    for name, reply in read_outputs(outputs):
        if name in ours:
            replies.append((ours[name], reply))
        elif name in theirs:
            replies.append((theirs[name], reply | {columns.PROMPT: None, columns.SETTINGS: None}))
        else:
            strays.append(name)
    if not replies:
        raise WtvError(f"No custom_id ({listing(strays, 3)}) belongs to these problems. {_ADVICE}")
    if strays:
        shown = listing(strays, 3)
        log.warning(f"{len(strays):,} replies belong to no problem ({shown}). {_ADVICE}")
    store(writer, run, replies)
    heard_of = {slot for slot, _ in replies}
    no_line = as_columns(Failed("the batch output has no line for it"))
    writer.add((slot, no_line) for slot in writer.missing() if slot not in heard_of)


def _write(path: PathLike, bodies: dict[str, Body], overwrite: bool) -> int:
    count = write_requests(path, bodies, overwrite)
    if count < len(bodies):
        log.warning(
            f"One batch holds {count:,} of the {len(bodies):,} requests. After --read-batch, "
            "--write-batch writes the rest."
        )
    return count
