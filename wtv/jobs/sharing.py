"""Share items of work among workers, and gather the results in the first, which stores them.

Only the first worker writes, so there are no parts to merge, and any number of workers can
resume a run.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any, Generic, TypeVar

from wtv.errors import WtvError
from wtv.jobs.workers import WorkerLost, Workers, launch
from wtv.progress import progress

Item = TypeVar("Item")
Made = TypeVar("Made")

STORE_SECONDS = 0.25


def on_workers(gpus: int | None, device: str, model: Any, job: Callable[[Workers], Made]) -> Made:
    """Run `job` in this process, which torchrun may have started, or in `gpus` new ones.

    Of new processes, the first one's result is returned.
    """
    if gpus is None or "WORLD_SIZE" in os.environ:
        return _with_workers(job)
    if gpus < 1:
        raise WtvError(f"--gpus must be 1 or more, not {gpus}.")
    if not isinstance(model, str | os.PathLike):
        raise WtvError(
            "With `gpus`, each worker loads the model for itself. Give the model's name."
        )
    return launch(gpus, device, partial(_with_workers, job))


def _with_workers(job: Callable[[Workers], Made]) -> Made:
    return job(Workers())


def share_out(
    workers: Workers,
    todo: Sequence[Item],
    work: Callable[[list[Item]], Iterable[Made]],
    store: Callable[[list[Made]], None] | None,
    unit: str,
) -> None:
    """Deal the first worker's `todo` out in turn. Every worker calls this.

    `work` yields one result an item, in any order. A helper thread of the first worker gives
    `store` what all have finished, a few times a second, so the model never waits for the disk.
    After an error or Ctrl-C, what has been finished is still stored.
    """
    todo = workers.from_first(todo)
    if not todo:
        return
    own = list(todo[workers.rank :: workers.count])
    shown = progress(len(todo), unit) if workers.rank == 0 else nullcontext()
    with shown as advance, ThreadPoolExecutor(1) as helper:
        relay: _Relay[Made] = _Relay(workers, store, advance)
        relaying = helper.submit(relay.run)
        try:
            for made in work(own) if own else ():
                relay.finished.append(made)
                if relaying.done():  # which it is only after an error
                    break
        except BaseException:
            relay.has_failed = True
            raise
        finally:
            relay.has_ended.set()
        relaying.result()


class _Relay(Generic[Made]):
    """Takes results from this worker's model to the first worker's disk."""

    def __init__(
        self,
        workers: Workers,
        store: Callable[[list[Made]], None] | None,
        advance: Callable[[int], None] | None,
    ) -> None:
        self._workers, self._store, self._advance = workers, store, advance
        self.finished: deque[Made] = deque()
        self.has_ended = threading.Event()
        self.has_failed = False

    def run(self) -> None:
        while True:
            has_ended = self.has_ended.wait(STORE_SECONDS)
            has_failed = self.has_failed
            own = [self.finished.popleft() for _ in range(len(self.finished))]
            try:
                reports = self._workers.gather((own, has_ended, has_failed))
            except WorkerLost:
                self._keep(own)
                raise
            results, ends, failures = zip(*reports, strict=True)
            self._keep([made for part in results for made in part])
            if any(failures):
                raise WorkerLost(
                    "Another worker has stopped; its own log says why. What was finished is "
                    "safe: the same command resumes, with any number of workers."
                )
            if all(ends):
                return

    def _keep(self, results: list[Made]) -> None:
        if results and self._store and self._advance:  # only the first worker has both
            self._store(results)
            self._advance(len(results))
