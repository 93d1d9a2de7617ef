"""The processes that share one job, and the distribution of work among them.

Only small messages pass between them, over gloo. Only the first worker writes, so there are no
parts to merge, and any number of workers can resume a run.
"""

import logging
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from wtv.engine.model.loading import choose_device
from wtv.errors import WtvError
from wtv.progress import progress

PULSE_SECONDS = 0.25
PATIENCE = timedelta(hours=2)  # workers wait for each other while the slowest loads its weights
SILENCE = timedelta(minutes=5)  # after which a node that has not even closed its sockets is dead

Item = TypeVar("Item")
Made = TypeVar("Made")

STORE_SECONDS = 0.25


class Workers:
    """This process alone, or one of those that torchrun or `accelerate launch` started."""

    def __init__(self) -> None:
        self.rank, self.count = 0, int(os.environ.get("WORLD_SIZE", 1))
        if self.count > 1:
            if not dist.is_initialized():
                dist.init_process_group("gloo", timeout=PATIENCE)
            self.rank = dist.get_rank()
            self._messages = dist.new_group(backend="gloo", timeout=PATIENCE)
            self._pulse = dist.new_group(backend="gloo", timeout=SILENCE)
        self._lost: Exception | None = None
        self._own = 0

    def device(self, asked: str) -> str:
        """The node's cards, divided among its workers."""
        if self.count == 1 or choose_device(asked) == "cpu":
            return asked
        local, cards = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        first, each = int(os.environ.get("LOCAL_RANK", 0)), max(1, cards // local)
        own = [(first * each + n) % cards for n in range(each)]
        torch.cuda.set_device(own[0])
        return "cuda:" + ",".join(map(str, own))

    def share(self, problems: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """This worker's run of `problems`, with as many tokens as the others' runs."""
        middles = np.cumsum(lengths[problems]) - lengths[problems] / 2
        return problems[middles * self.count // max(lengths[problems].sum(), 1) == self.rank]

    def gather(self, value: Any) -> list[Any]:
        """Every worker's value, by rank."""
        values = [value] * self.count
        if self.count > 1:
            try:
                dist.all_gather_object(values, value, group=self._messages)
            except RuntimeError as error:
                raise _lost() from error
        return values

    def from_first(self, value: Any) -> Any:
        """The first worker's value."""
        return self.gather(value)[0]

    def check(self) -> None:
        if self._lost:
            raise _lost() from self._lost

    @contextmanager
    def together(self, advance: Callable[[int], None]) -> Iterator[Callable[[int], None]]:
        """Keep in touch during the block, and leave it only when all have finished theirs.

        Yields a function that counts this worker's progress; `advance` gets everyone's.
        """
        if self.count == 1:
            yield advance
            return
        finished, failed = threading.Event(), threading.Event()
        self._own = 0

        def count(units: int) -> None:
            self._own += units

        def pulse() -> None:
            seen, busy = 0, 1
            while busy and not failed.is_set():
                time.sleep(PULSE_SECONDS)
                sums = torch.tensor([not finished.is_set(), self._own])
                try:
                    dist.all_reduce(sums, group=self._pulse)
                except RuntimeError as error:
                    self._lost = error
                    return
                busy, total = sums.tolist()
                if total > seen:
                    advance(total - seen)
                seen = total

        thread = threading.Thread(target=pulse, name="wtv-pulse", daemon=True)
        thread.start()
        try:
            yield count
            finished.set()
            thread.join()
        finally:
            failed.set()
            thread.join(4 * PULSE_SECONDS)
        self.check()


class WorkerLost(WtvError):
    """Not this worker's own fault."""


def _lost() -> WorkerLost:
    return WorkerLost(
        "Another worker has failed; its own log says why. Finished problems are safe: "
        "run the same command again to resume, with any number of workers."
    )


def launch(count: int, device: str, job: Callable[[], Any]) -> Any:
    """Run `job` in `count` new processes, as torchrun does. Returns the first's result."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    cards = torch.cuda.device_count()
    if device != "cpu" and count > cards:
        raise WtvError(f"--gpus {count}: torch sees {cards}. --device cpu starts CPU workers.")
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=count,
        run_id="wtv",
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
    )
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    level, threads = logging.getLogger("wtv").getEffectiveLevel(), torch.get_num_threads()
    pickled = pickle.dumps(job)  # here, so that a job which cannot travel says so itself
    with tempfile.TemporaryDirectory(prefix="wtv-workers-") as folder:
        try:
            work = elastic_launch(config, _work)
            return work(pickled, level, max(1, threads // count), Path(folder))[0]
        except ChildFailedError as error:
            refusals = [file.read_text("utf-8") for file in sorted(Path(folder).iterdir())]
            raise (WtvError(refusals[0]) if refusals else _lost()) from error
        except SignalException as error:
            raise KeyboardInterrupt from error


def _stop_with_parent() -> None:
    """An orphan would keep the dump's lock, and block the resume of its own run."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _work(job: bytes, level: int, threads: int, refusals: Path) -> Any:
    """One worker. It leaves the message of an error that the user can mend in `refusals`."""
    log = logging.getLogger("wtv")
    log.setLevel(level)
    log.addHandler(logging.StreamHandler())
    torch.set_num_threads(threads)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        return pickle.loads(job)()
    except WorkerLost:
        pass
    except (WtvError, OSError) as error:
        (refusals / os.environ["RANK"]).write_text(str(error), "utf-8", errors="replace")
    except Exception:
        log.exception("Error in worker %s", os.environ["RANK"])
    except KeyboardInterrupt:
        pass
    raise SystemExit(1)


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
