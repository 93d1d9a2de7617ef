"""Where an extraction's rows go.

The first worker owns the dump. Each further group writes a shard, which the first then merges.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.filesize import decimal

from wtv.engine.capture import Captured
from wtv.errors import WtvError
from wtv.io.identity import Identity
from wtv.io.lock import Lock
from wtv.jobs.distributed import Workers
from wtv.messages import log
from wtv.progress import progress
from wtv.store import resume
from wtv.store.create import Layout, create
from wtv.store.writer import Finished, Writer, in_background


class Output(ExitStack):
    """Every worker calls each method once, in the order in which they stand here."""

    def __init__(self, path: Path, overwrite: bool, workers: Workers) -> None:
        super().__init__()
        self._path, self._overwrite, self._workers = path, overwrite, workers
        self._lock: Lock | None = None
        self._earlier: dict[str, Any] = {}  # the attributes of the dump that is resumed
        self._dump: Writer | None = None
        self._shard: Path | None = None

    def first_day(self, today: str) -> str:
        """Lock the dump. Returns the day on which its run began, which a chat template may show."""
        if self._workers.rank == 0:
            self._lock = self.enter_context(Lock(self._path))
            self._earlier = {} if self._overwrite else resume.earlier_attributes(self._path)
        return self._workers.from_first(self._earlier.get("date", today))

    def unfinished_share(self, layout: Layout) -> np.ndarray:
        """Create the dump or resume it. Returns this group's problems, ascending."""
        self._layout, workers = layout, self._workers
        identity = Identity(settings=layout.identity)
        if self._lock:
            self._dump = self._open(identity, self._lock)
        theirs, done = workers.from_first((layout.identity, self._dump and self._dump.done))
        if found := identity.differences(theirs):
            raise WtvError(f"Worker {workers.rank} differs from the first in {', '.join(found)}.")
        self._tokens_left = int(layout.tokens.lengths[~done].sum())
        return workers.share(np.flatnonzero(~done), layout.tokens.lengths)

    def _open(self, identity: Identity, lock: Lock) -> Writer:
        path, layout = self._path, self._layout
        if self._earlier:
            identity.require_same(self._earlier["identity"], path)
        sizes = f"{len(layout.problems):,} problems, {len(layout.tokens.ids):,} tokens"
        log.info("%s: %s, %s of states.", path.name, sizes, decimal(layout.nbytes))
        if not self._earlier:
            resume.discard_shards(path)
            create(path, layout)
        writer = self.enter_context(Writer(path, lock.check))
        resume.merge_shards(writer, layout.identity)
        if writer.done.all():
            log.info("It is complete already.")
        elif self._earlier:
            log.info("Resuming with %s problems done.", f"{writer.done.sum():,}")
        return writer

    @contextmanager
    def writing(self, problems: np.ndarray) -> Iterator[Callable[[Captured], None]]:
        """Yield a function that stores a batch of `problems`. The block ends when all are done."""
        workers, lengths = self._workers, self._layout.tokens.lengths
        if self._dump is None and workers.reports and len(problems):
            self._shard = resume.create_shard(self._path, self._layout, problems)
        # By row of the file that is written, the problem in it.
        held = problems if self._shard else np.arange(len(lengths))
        shown = progress(self._tokens_left, "tokens") if self._dump else nullcontext(_unseen)
        start = time.perf_counter()
        with shown as advance, workers.together(advance) as count, ExitStack() as stack:
            writer = stack.enter_context(Writer(self._shard)) if self._shard else self._dump
            submit: Callable[[Any], None] = _unseen
            if writer:
                background = in_background(writer, lambda at: count(int(lengths[held[at]].sum())))
                submit = stack.enter_context(background)

            def write(captured: Captured) -> None:
                submit(partial(_rows, captured, held))
                workers.check()

            yield write
            stack.close()
            if self._dump:
                self._dump.commit()
            seconds = time.perf_counter() - start
        sizes = {"problems": len(problems), "tokens": int(lengths[problems].sum())}
        self._record = {"worker": workers.rank, **sizes, "seconds": seconds}

    def finish(self, way: dict[str, str | None]) -> list[dict[str, Any]]:
        """Merge the shards. The first worker gets each group's record, with the `way` it ran."""
        workers = self._workers
        records = workers.gather(self._record | way)[:: workers.tensor_parallel]
        shards = [name for name in workers.gather(self._shard and self._shard.name) if name]
        with workers.together(_unseen):
            if self._dump:
                merge(self._dump, self._layout, shards)
        return records if self._dump else []


def _unseen(_: object) -> None:
    """For a worker that shows no progress, or writes no rows."""


def _rows(captured: Captured, held: np.ndarray) -> Finished:
    arrays = {
        f"sinks/{layer}" if pool == "sinks" else f"states/{pool}/{layer}": values
        for layer, pools in captured.wait().items()
        for pool, values in pools.items()
    }
    return np.searchsorted(held, captured.problems), arrays


def merge(writer: Writer, layout: Layout, shards: list[str]) -> None:
    folder = resume.shard_folder(writer.path)
    if shards:
        log.info("Merging the other workers' shards.")
        resume.merge_shards(writer, layout.identity, [folder / name for name in shards])
    if not writer.done.all():
        raise WtvError(
            f"{(~writer.done).sum():,} problems did not arrive from the shards in {folder}. Every "
            "node must see that folder. To resume, run the command again without --overwrite."
        )
