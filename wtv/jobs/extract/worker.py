"""One worker's part of an extraction, from the problem table to rows on the disk."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from rich.filesize import decimal

from wtv.engine.capture import Captured, capture
from wtv.engine.forward.scheduler import schedule
from wtv.engine.model.source import ModelSource
from wtv.errors import WtvError
from wtv.io.lock import Lock
from wtv.jobs.distributed import Workers
from wtv.jobs.extract.options import Request
from wtv.jobs.extract.plan import Plan, make_plan
from wtv.layers import is_part
from wtv.progress import progress
from wtv.store import resume
from wtv.store.create import Layout, create
from wtv.store.writer import Finished, Writer, in_background

log = logging.getLogger(__name__)


def run(request: Request, source: ModelSource, workers: Workers) -> list[dict[str, Any]]:
    """The first worker owns the dump. The others write shards, which the first then merges."""
    out = request.out
    leads = workers.rank == 0
    source.use_device(workers.device(source.options.device))
    with ExitStack() as stack:
        lock = stack.enter_context(Lock(out)) if leads else None
        earlier = resume.earlier_attributes(out) if leads and not request.overwrite else {}
        day = workers.from_first(earlier.get("date", request.style.day))
        plan = make_plan(replace(request, style=replace(request.style, day=day)), source)
        writer = stack.enter_context(_open(plan, earlier, lock)) if lock else None

        identity, done = workers.from_first((plan.identity.parts, writer and writer.done))
        if found := plan.identity.differences(identity):
            raise WtvError(f"Worker {workers.rank} differs from the first in {', '.join(found)}.")
        record, shard = _run_share(plan, workers, writer, np.flatnonzero(~done))

        records, shards = workers.gather(record), workers.gather(shard)
        with workers.together(_unseen):
            if writer:
                _finish(writer, plan.layout, [name for name in shards if name])
    return records if leads else []


def _run_share(
    plan: Plan, workers: Workers, writer: Writer | None, undone: np.ndarray
) -> tuple[dict[str, Any], str | None]:
    """Run this worker's problems. Returns its record, and its shard's name if it wrote one."""
    lengths = plan.layout.tokens.lengths
    own = workers.share(undone, lengths)
    shard = None
    if len(own) and writer is None:
        shard = resume.create_shard(plan.request.out, plan.layout, own)
    shown = progress(int(lengths[undone].sum()), "tokens") if writer else nullcontext(_unseen)
    start = time.perf_counter()
    way: Mapping[str, str | None] = {"path": None, "blocks": None}
    with shown as advance, workers.together(advance) as count:
        if shard:
            with Writer(shard) as target:
                way = _fill(plan, own, target, np.arange(len(own)), count, workers.check)
        elif writer and len(own):
            way = _fill(plan, own, writer, own, count, workers.check)
        seconds = time.perf_counter() - start
    sizes = {"problems": len(own), "tokens": int(lengths[own].sum())}
    record = {"worker": workers.rank, **sizes, "seconds": seconds, **way}
    return record, shard.name if shard else None


def _unseen(_: int) -> None:
    """Progress that no bar shows."""


@contextmanager
def _open(plan: Plan, earlier: dict[str, Any], lock: Lock) -> Iterator[Writer]:
    """The writer of a new dump, or of the `earlier` one with what its shards had finished."""
    out, layout = plan.request.out, plan.layout
    if earlier:
        plan.identity.require_same(earlier["identity"], out)
    sizes = f"{len(layout.problems):,} problems, {len(layout.tokens.ids):,} tokens"
    log.info("%s: %s, %s of states.", out.name, sizes, decimal(layout.nbytes))
    if not earlier:
        resume.discard_shards(out)
        create(out, layout)
    with Writer(out, lock.check) as writer:
        resume.merge_shards(writer, layout.identity)
        if writer.done.all():
            log.info("It is complete already.")
        elif earlier:
            log.info("Resuming with %s problems done.", f"{writer.done.sum():,}")
        yield writer


def _fill(
    plan: Plan,
    problems: np.ndarray,
    writer: Writer,
    dump_rows: np.ndarray,
    count: Callable[[int], None],
    check: Callable[[], None],
) -> dict[str, str]:
    """Run `problems` (ascending) and write each at its row. Returns the way that they ran."""
    model, options, tokens = plan.model, plan.request.options, plan.layout.tokens
    # Compiled blocks would be compiled anew for the hooks of every batch.
    compiles = options.compile and not any(map(is_part, plan.layers))
    steered, added_to_final = _steered(plan)

    def rows(captured: Captured) -> Finished:
        arrays = {
            f"sinks/{layer}" if pool == "sinks" else f"states/{pool}/{layer}": values
            for layer, pools in captured.wait().items()
            for pool, values in pools.items()
        }
        return dump_rows[np.searchsorted(problems, captured.problems)], arrays

    def written(at: np.ndarray) -> None:
        count(int(tokens.lengths[problems[np.searchsorted(dump_rows, at)]].sum()))

    settings: dict[str, Any] = {"batch_tokens": options.batch_tokens, "pack": options.pack}
    with (
        steered,
        schedule(model, tokens, plan.layers, compile=compiles, **settings) as batches,
        in_background(writer, written) as submit,
    ):
        log.info(
            f"Running {batches.path.name} batches of up to {batches.budget:,} tokens "
            f"through {batches.blocks} blocks on {model.device}, in {plan.layout.attrs['dtype']}."
        )
        job = partial(capture, model, options.pools, added_to_final=added_to_final)
        for captured in batches.map(job, problems, plan.layout.problem_bytes):
            submit(partial(rows, captured))
            del captured  # or its buffers would last through the next batch
            check()
    writer.commit()
    return {"path": batches.path.name, "blocks": batches.blocks}


def _steered(plan: Plan) -> tuple[AbstractContextManager[None], np.ndarray | None]:
    """Steering at a block is a hook. That at `final` acts in the head, which is not run here."""
    steering = plan.steering
    if steering is None:
        return nullcontext(), None
    if steering.directions.layer == "final":
        return nullcontext(), steering.alpha * steering.vector
    return steering.on(plan.model), None


def _finish(writer: Writer, layout: Layout, shards: list[str]) -> None:
    folder = resume.shard_folder(writer.path)
    if shards:
        log.info("Merging the other workers' shards.")
        resume.merge_shards(writer, layout.identity, [folder / name for name in shards])
    if not writer.done.all():
        raise WtvError(
            f"{(~writer.done).sum():,} problems did not arrive from the shards in {folder}. Every "
            "node must see that folder. Run the same command again to resume."
        )
