"""One worker's part of an extraction, from the problem table to rows on the disk."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.filesize import decimal

from wtv.engine.batching.scheduler import schedule
from wtv.engine.capture import Captured, capture
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError
from wtv.io.lock import Lock
from wtv.jobs.extract import Options
from wtv.jobs.plan import Plan, make_plan
from wtv.jobs.workers import Workers
from wtv.problems.table import Problems
from wtv.progress import progress
from wtv.store import resume
from wtv.store.create import Layout, create
from wtv.store.writer import Rows, Writer, in_background

log = logging.getLogger(__name__)


def run(
    problems: Problems, model: Any, out: Path, style: PromptStyle, options: Options, overwrite: bool
) -> list[dict[str, Any]]:
    """The first worker owns the dump. The others write shards, which the first then merges."""
    workers = Workers()
    leads = workers.rank == 0
    with ExitStack() as stack:
        lock = stack.enter_context(Lock(out)) if leads else None
        earlier = resume.earlier_attributes(out) if leads and not overwrite else {}
        style = replace(style, day=workers.gather(earlier.get("date", style.day))[0])
        plan = make_plan(problems, model, style, options, workers.device(options.device))
        layout, lengths = plan.layout, plan.layout.tokens.lengths
        writer = _open(out, layout, earlier, lock, stack) if lock else None

        identity, done = workers.gather((layout.identity, writer and writer.done))[0]
        if found := resume.differences(identity, layout.identity):
            raise WtvError(f"Worker {workers.rank} differs from the first in {', '.join(found)}.")
        todo = np.flatnonzero(~done)
        own = workers.share(todo, lengths)
        shard = resume.create_shard(out, layout, own) if len(own) and not leads else None

        start, path = time.perf_counter(), None
        shown = progress(int(lengths[todo].sum()), "tokens") if leads else nullcontext(_unseen)
        with shown as advance, workers.together(advance) as count:
            if shard:
                with Writer(shard) as target:
                    path = _fill(plan, own, target, np.arange(len(own)), count, workers.check)
            elif writer and len(own):
                path = _fill(plan, own, writer, own, count, workers.check)
            record = {
                "worker": workers.rank,
                "problems": len(own),
                "tokens": int(lengths[own].sum()),
                "seconds": time.perf_counter() - start,
                "path": path,
            }

        records, shards = zip(*workers.gather((record, shard and shard.name)), strict=True)
        with workers.together(_unseen):
            if writer:
                _finish(writer, layout, [name for name in shards if name])
    return list(records) if leads else []


def _unseen(_: int) -> None:
    """Progress that no bar shows."""


def _open(out: Path, layout: Layout, earlier: dict, lock: Lock, stack: ExitStack) -> Writer:
    if earlier:
        resume.require_same(out, earlier["identity"], layout.identity)
    sizes = f"{len(layout.problems):,} problems, {len(layout.tokens.ids):,} tokens"
    log.info("%s: %s, %s of states.", out.name, sizes, decimal(layout.nbytes))
    if not earlier:
        resume.discard_shards(out)
        create(out, layout)
    writer = stack.enter_context(Writer(out, lock.check))
    resume.merge_shards(writer, layout.identity)
    if writer.done.all():
        log.info("It is complete already.")
    elif earlier:
        log.info("Resuming with %s problems done.", f"{writer.done.sum():,}")
    return writer


def _fill(
    plan: Plan,
    problems: np.ndarray,
    writer: Writer,
    places: np.ndarray,
    count: Callable[[int], None],
    check: Callable[[], None],
) -> str:
    """Run `problems` (ascending) and write each at its place. Returns the name of the path."""
    model, options, tokens = plan.model, plan.options, plan.layout.tokens
    sizes = sum(a.row_bytes * (tokens.lengths if a.per_token else 1) for a in plan.layout.arrays)

    def rows(captured: Captured) -> Rows:
        arrays = {
            f"sinks/{layer}" if pool == "sinks" else f"states/{pool}/{layer}": values
            for layer, pools in captured.wait().items()
            for pool, values in pools.items()
        }
        return places[np.searchsorted(problems, captured.problems)], arrays

    def written(at: np.ndarray) -> None:
        count(int(tokens.lengths[problems[np.searchsorted(places, at)]].sum()))

    with (
        schedule(
            model,
            tokens,
            plan.layers,
            batch_tokens=options.batch_tokens,
            pack=options.pack,
            compile=options.compile,
        ) as batches,
        in_background(writer, written) as submit,
    ):
        log.info(
            "Running %s batches of up to %s tokens on %s, in %s.",
            *(batches.path.name, f"{batches.budget:,}", model.device, plan.layout.attrs["dtype"]),
        )
        job = partial(capture, model, options.pools)
        for captured in batches.map(job, problems, np.broadcast_to(sizes, len(tokens))):
            submit(partial(rows, captured))
            del captured  # or its buffers would last through the next batch
            check()
    writer.commit()
    return batches.path.name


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
