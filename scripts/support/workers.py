"""Workers on this machine's CPU that start at once: they fork from a process that has the imports.

No launcher watches them, as with workers on separate nodes.
"""

import gc
import multiprocessing
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from wtv.errors import WorkerLost

IMPORTS = [
    *("wtv.cli.extract", "wtv.jobs.extract.worker", "wtv.jobs.audit.memorization"),
    *("wtv.jobs.study.command", "wtv.jobs.patch", "wtv.engine.generate.engine"),
    *("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto"),
]


@dataclass
class Worker:
    process: Any
    pipe: Any

    def outcome(self, seconds: float = 240) -> Any:
        """What the worker's function returned, or the exception that it raised."""
        if not self.pipe.poll(seconds):
            raise TimeoutError("A worker hangs.")
        return self.pipe.recv()


@contextmanager
def forked(count: int, function: Callable[..., Any], *arguments: Any) -> Iterator[list[Worker]]:
    """Call `function` in `count` workers, with the variables that torchrun sets."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(IMPORTS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        group |= {"MASTER_PORT": free.getsockname()[1], "CUDA_VISIBLE_DEVICES": ""}
    workers = []
    try:
        for rank in range(count):
            ours, theirs = context.Pipe(duplex=False)
            variables = group | {"RANK": rank, "LOCAL_RANK": rank}
            process = context.Process(target=_work, args=(variables, theirs, function, arguments))
            process.start()
            theirs.close()
            workers.append(Worker(process, ours))
        yield workers
    finally:
        for worker in workers:
            worker.process.kill()
            worker.process.join()


def _work(variables: dict, pipe: Any, function: Callable[..., Any], arguments: tuple) -> None:
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
    gc.freeze()  # or every collection would walk through all that was imported
    try:
        outcome = function(*arguments)
    except BaseException as error:
        outcome = error
    pipe.send(outcome)


def on_forked(count: int, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Each worker's result, by rank."""
    with forked(count, function, *arguments) as workers:
        outcomes = [worker.outcome(1800) for worker in workers]
        for worker in workers:
            worker.process.join()
    if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
        raise min(errors, key=lambda error: isinstance(error, WorkerLost))  # the cause
    return outcomes
