"""Answers through the Batch API, whose files the user uploads and downloads."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.answers.writer import AnswersWriter, Plan, Slot
from wtv.errors import WtvError, listing
from wtv.io.files import PathLike
from wtv.io.identity import Identity, digest
from wtv.jobs.solve.endpoint import TextSolver
from wtv.jobs.solve.run import Posed, Run, Selection, answer_problems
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
    run: Run, model: str, outputs: Sequence[PathLike], requests: PathLike | None
) -> Record:
    """Read the finished batches' `outputs`, and then write the `requests` that are still open."""
    solver = _BatchSolver(model, outputs, requests, run.overwrite)
    # With --write-batch, --overwrite is about the requests. Answers are never part of that.
    summary = answer_problems(replace(run, overwrite=run.overwrite and not requests), solver)
    return summary | solver.counts


class _BatchSolver(TextSolver):
    def __init__(
        self, model: str, outputs: Sequence[PathLike], requests: PathLike | None, overwrite: bool
    ) -> None:
        self._model, self._outputs = model, outputs
        self._requests, self._overwrite = requests, overwrite
        self.counts: Record = {}

    def plan(self, run: Run, problems: Posed, writer: AnswersWriter) -> Plan:
        identity = Identity(served=self._model, settings=run.settings)
        return Plan(self._model, identity, self._pose(run, problems))

    def answer(self, slots: list[Slot], writer: AnswersWriter) -> None:
        run = self._run
        chat = Chat(self._model, run.sampling, run.style.template_args, is_openai=True)
        bodies = {slot: self._body(chat, slot) for slot in writer.slots}
        names = {slot: _custom_id(slot, body) for slot, body in bodies.items()}
        if self._outputs:
            replies = _read(self._outputs, {name: slot for slot, name in names.items()}, run)
            writer.add((slot, self._ended(slot, reply)) for slot, reply in replies)
            heard_of = {slot for slot, _ in replies}
            no_line = as_columns(Failed("the batch output has no line for it"))
            writer.add((slot, no_line) for slot in slots if slot not in heard_of)
        if self._requests:
            missing = {names[slot]: bodies[slot] for slot in writer.missing()}
            self.counts["requests"] = _write(self._requests, missing, self._overwrite)


def _custom_id(slot: Slot, body: Body) -> str:
    """The hash ties a reply to its very request, so no other input or option can take it."""
    return f"wtv-{slot.problem}-{slot.sample}-{digest(body)[:12]}"


def _named_by_the_user(selection: Selection) -> dict[str, Slot]:
    """A batch that wtv did not write names the problems by their ids."""
    ids = selection.problems.table.get("custom_id", selection.problems.column("id"))
    if ids is None:
        return {}
    return {str(name): Slot(at, 0) for name, at in zip(ids, selection.positions, strict=True)}


def _read(
    outputs: Sequence[PathLike], ours: dict[str, Slot], run: Run
) -> list[tuple[Slot, Record]]:
    theirs = _named_by_the_user(run.selection)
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
    return replies


def _write(path: PathLike, bodies: dict[str, Body], overwrite: bool) -> int:
    count = write_requests(path, bodies, overwrite)
    if count < len(bodies):
        log.warning(
            f"One batch holds {count:,} of the {len(bodies):,} requests. After --read-batch, "
            "--write-batch writes the rest."
        )
    return count
