"""Answers through the Batch API, whose files the user uploads and downloads."""

from collections.abc import Sequence
from dataclasses import replace

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.answers.writer import Plan, Slot
from wtv.errors import WtvError, listing
from wtv.io.files import PathLike
from wtv.io.identity import Identity, digest
from wtv.io.lock import Lock
from wtv.jobs.asking import recorded_settings
from wtv.jobs.handle.chat_api import cut_at_end
from wtv.jobs.solve.options import Selection, SolveOptions
from wtv.jobs.solve.prompting import as_texts
from wtv.messages import log
from wtv.remote.batch import read_outputs, write_requests
from wtv.remote.chat import Chat, as_columns
from wtv.remote.connection import Body
from wtv.remote.faults import Failed

_ADVICE = (
    "Give the input and the options that wrote the requests, or for a batch of your own, "
    "an input with the column custom_id."
)


def solve_by_batch(
    options: SolveOptions, model: str, outputs: Sequence[PathLike], requests: PathLike | None
) -> Record:
    """Read the finished batches' `outputs`, and then write the `requests` that are still open."""
    variables, counts = options.style.template_args, {}
    chat = Chat(model, options.sampling, variables, is_openai=True)
    settings = recorded_settings(options.sampling, variables) | {"seed": options.seed}
    with Lock(options.out):
        # With --write-batch, --overwrite is about the requests. Answers are never part of that.
        writer = replace(options, overwrite=options.overwrite and not requests).open_answers()
        problems = options.selection.posed(also={slot.problem for slot in writer.answers})
        prompting = as_texts(options, problems)
        plan = Plan(model, Identity(served=model, settings=settings), prompting.columns)
        writer.begin(plan, {position: problem.text for position, problem in problems.items()})
        queries = {at: prompting.query(at.problem, options.seed_of(at)) for at in writer.slots}
        bodies = {slot: chat.body(query.prompt, query.seed) for slot, query in queries.items()}
        names = {slot: _custom_id(slot, body) for slot, body in bodies.items()}
        if outputs:
            replies = _read(
                outputs, {name: slot for slot, name in names.items()}, options.selection
            )
            writer.add((slot, cut_at_end(queries[slot], reply)) for slot, reply in replies)
            heard_of = {slot for slot, _ in replies}
            no_line = as_columns(Failed("the batch output has no line for it"))
            writer.add((slot, no_line) for slot in writer.missing() if slot not in heard_of)
        if requests:
            missing = {names[slot]: bodies[slot] for slot in writer.missing()}
            counts["requests"] = _write(requests, missing, options.overwrite)
        writer.finish()
    return writer.summary() | counts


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
    outputs: Sequence[PathLike], ours: dict[str, Slot], selection: Selection
) -> list[tuple[Slot, Record]]:
    theirs = _named_by_the_user(selection)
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
