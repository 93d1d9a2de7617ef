"""The processes that share one job: how they start, find their cards and exchange messages.

Only small messages pass between them, over gloo. Any number of workers can resume a run. Under
tensor parallelism, each K workers are a group: they hold one model, and are given the same work.
"""

import itertools
import logging
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from wtv.engine.model.loading import cards_of, choose_device
from wtv.engine.model.tensor_parallel import PATIENCE, SILENCE, OutOfStep
from wtv.errors import WorkerLost, WtvError
from wtv.options import ModelOptions

PULSE_SECONDS = 0.25

Made = TypeVar("Made")

_channels = itertools.count()  # every worker opens the same ones, in the same order


@cache
def _rendezvous() -> tuple[Any, int]:
    """The store through which workers find each other, and this one's rank."""
    if dist.is_initialized():  # by the program that calls wtv
        return dist.distributed_c10d._get_default_store(), dist.get_rank()
    store, rank, _ = next(dist.rendezvous("env://", timeout=PATIENCE))
    return store, rank


def _new_store(name: str) -> Any:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"wtv/{attempt}/{next(_channels)}/{name}", _rendezvous()[0])


class Workers:
    """This process alone, or one of those that torchrun or `accelerate launch` started."""

    def __init__(self, tensor_parallel: int = 1) -> None:
        self.count = int(os.environ.get("WORLD_SIZE", 1))
        self.rank = _rendezvous()[1] if self.count > 1 else 0
        self.tensor_parallel = tensor_parallel
        self.groups = self.count // tensor_parallel
        self.group, self._member = divmod(self.rank, tensor_parallel)
        if self.count > 1:
            self._messages, self._pulse = self._channel(PATIENCE), self._channel(SILENCE)
        self._lost: Exception | None = None
        self._units = 0

    def _channel(self, timeout: timedelta) -> Any:
        # transformers shares a model within torch's default group, so wtv leaves that free.
        return dist.ProcessGroupGloo(_new_store("all"), self.rank, self.count, timeout)

    @property
    def reports(self) -> bool:
        """Whether this worker's results are kept. The rest of its group have the same ones."""
        return self._member == 0

    def place(self, options: ModelOptions) -> ModelOptions:
        """The options with this worker's cards and its part of the model. All workers call this."""
        device = self.device(options.device)
        if self.tensor_parallel > 1:
            self._form_group("gloo" if choose_device(device) == "cpu" else "nccl")
        return replace(options, device=device, tensor_parallel=self.tensor_parallel)

    def device(self, asked: str) -> str:
        """The cards that were asked for, divided among the node's workers."""
        if self.count == 1 or choose_device(asked) == "cpu":
            return asked
        cards, local = cards_of(asked), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if self.tensor_parallel > 1 and len(cards) < local:
            raise WtvError(
                f"--tensor-parallel needs a card for each worker: {local} have {len(cards)}."
            )
        first, each = int(os.environ.get("LOCAL_RANK", 0)), max(1, len(cards) // local)
        mine = [cards[(first * each + n) % len(cards)] for n in range(each)]
        torch.cuda.set_device(mine[0])
        return "cuda:" + ",".join(map(str, mine))

    def _form_group(self, backend: str) -> None:
        size, store = self.tensor_parallel, _new_store(f"group{self.group}")
        if not dist.is_initialized():
            dist.init_process_group(
                backend, store=store, rank=self._member, world_size=size, timeout=PATIENCE
            )
        elif dist.get_world_size() != size:
            raise WtvError(
                f"torch's default process group has {dist.get_world_size()} workers, and "
                f"tensor_parallel={size} needs it. Call torch.distributed.destroy_process_group()."
            )

    def share(self, problems: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """This group's run of `problems`, with as many tokens as the others' runs."""
        middles = np.cumsum(lengths[problems]) - lengths[problems] / 2
        return problems[middles * self.groups // max(lengths[problems].sum(), 1) == self.group]

    def gather(self, value: Any) -> list[Any]:
        """Every worker's value, by rank."""
        if self.count == 1:
            return [value]
        message = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        sizes = torch.zeros(self.count, dtype=torch.int64)
        sizes[self.rank] = len(message)
        try:
            self._messages.allreduce([sizes]).wait()
            parts = [message.new_empty(size) for size in sizes.tolist()]
            parts[self.rank] = message
            for work in [self._messages.broadcast(part, n) for n, part in enumerate(parts)]:
                work.wait()
        except RuntimeError as error:
            raise WorkerLost from error
        return [pickle.loads(part.numpy().data) for part in parts]

    def from_first(self, value: Any) -> Any:
        """The first worker's value."""
        return self.gather(value)[0]

    def check(self) -> None:
        if self._lost:
            raise WorkerLost from self._lost

    @contextmanager
    def together(self, advance: Callable[[int], None]) -> Iterator[Callable[[int], None]]:
        """Keep in touch during the block, and leave it only when all have finished theirs.

        Yields a function that counts this worker's progress; `advance` gets everyone's.
        """
        if self.count == 1:
            yield advance
            return
        finished, failed = threading.Event(), threading.Event()
        self._units = 0

        def count(units: int) -> None:
            self._units += units

        def pulse() -> None:
            seen, busy = 0, 1
            while busy and not failed.is_set():
                time.sleep(PULSE_SECONDS)
                sums = torch.tensor([not finished.is_set(), self._units])
                try:
                    self._pulse.allreduce([sums]).wait()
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


def launch(count: int, device: str, job: Callable[[], Any]) -> Any:
    """Run `job` in `count` new processes, as torchrun does. Returns the first's result."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    cards = len(cards_of(device)) if choose_device(device) != "cpu" else 0
    if device != "cpu" and count > cards:
        raise WtvError(
            f"{count} workers need {count} GPUs, and torch sees {cards}. "
            "--device cpu starts CPU workers."
        )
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
            raise (WtvError(refusals[0]) if refusals else WorkerLost()) from error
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
    log.setLevel(level if os.environ["RANK"] == "0" else max(level, logging.WARNING))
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


def on_workers(
    gpus: int | None,
    device: str,
    model: Any,
    job: Callable[[Workers], Made],
    tensor_parallel: int = 1,
) -> Made:
    """Run `job` in this process, which torchrun may have started, or in `gpus` new ones.

    Of new processes, the first one's result is returned. `tensor_parallel` alone starts one group.
    """
    started = int(os.environ.get("WORLD_SIZE", 1))  # a scheduler may set it to 1
    if started > 1 and gpus not in (None, started, int(os.environ.get("LOCAL_WORLD_SIZE", 0))):
        raise WtvError(f"A launcher has started {started} workers already. Leave out --gpus.")
    count = started if started > 1 else gpus or tensor_parallel
    if count % tensor_parallel:
        raise WtvError(f"{count} workers make no groups of --tensor-parallel {tensor_parallel}.")
    stays_here = started > 1 or (count == 1 and gpus is None)
    if not isinstance(model, str | os.PathLike) and (tensor_parallel > 1 or not stays_here):
        raise WtvError("Each worker loads the model for itself. Give the model's name.")
    run = partial(_with_workers, job, tensor_parallel)
    return run() if stays_here else launch(count, device, run)


def _with_workers(job: Callable[[Workers], Made], tensor_parallel: int) -> Made:
    was_formed = dist.is_initialized()
    try:
        made = job(Workers(tensor_parallel))
        if tensor_parallel > 1 and dist.is_initialized() and not was_formed:
            dist.destroy_process_group()  # with the dozen that each model's mesh has added
        return made
    except OutOfStep as stop:
        cause = stop.__cause__
    if isinstance(cause, torch.OutOfMemoryError | MemoryError):
        raise WtvError(
            "A batch ran out of memory, and workers that share a model cannot take one back. "
            "Raise --tensor-parallel, or lower --batch-tokens where the command has it."
        ) from cause
    raise cause if isinstance(cause, WtvError) else WorkerLost() from cause
