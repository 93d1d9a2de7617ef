"""Comparisons in worker processes, since SymPy can take any time and memory."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import ceil
from queue import SimpleQueue
from typing import NamedTuple, Self

from joblib import cpu_count

from wtv.errors import WtvError
from wtv.grading.context import Context
from wtv.progress import progress

TIME_LIMIT = 5.0
MEMORY_LIMIT = 1 << 30
LONGEST_ANSWER = 2000
MOST_WORKERS = 16
JOBS_A_WORKER = 20  # fewer do not repay a worker's start
_INTEGER = re.compile(r"0*(\d+)", re.ASCII)
_LETTER = re.compile(r"\(?([A-J])\)?")


class Job(NamedTuple):
    reference: str | None  # None asks for the answer's vote
    answer: str
    context: Context


Reply = tuple[bool | None, str]  # a verdict and its reason, or None and a vote


class Pool:
    """Remembers each comparison. Close it to end its workers."""

    def __init__(self, time_limit: float = TIME_LIMIT, workers: int | None = None) -> None:
        self._time_limit = time_limit
        self._most = workers or min(cpu_count(), MOST_WORKERS)
        self._workers: list[subprocess.Popen[str]] = []
        self._idle: SimpleQueue[subprocess.Popen[str]] = SimpleQueue()
        self._known: dict[Job, Reply] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._kill()
        for worker in self._workers:
            with suppress(BrokenPipeError), worker:  # closes the pipes and waits
                pass

    def __getitem__(self, job: Job) -> Reply:
        return self._known[job]

    def run(self, jobs: Iterable[Job]) -> None:
        """Do those of the jobs that are new. `pool[job]` then gives each result."""
        hard = []
        for job in dict.fromkeys(jobs):
            if result := self._known.get(job) or _at_sight(job):
                self._known[job] = result
            else:
                hard.append(job)
        if not hard:
            return
        while len(self._workers) < min(self._most, ceil(len(hard) / JOBS_A_WORKER)):
            self._start()
        with (
            ThreadPoolExecutor(len(self._workers)) as threads,
            progress(len(hard), "comparisons") as done,
        ):
            try:
                for job, result in zip(hard, threads.map(self._ask, hard), strict=True):
                    self._known[job] = result
                    done(1)
            except BaseException:
                self._kill()
                raise

    def _start(self) -> None:
        # A plain subprocess: multiprocessing would import the user's script again, or fork torch.
        limits = [str(self._time_limit), str(MEMORY_LIMIT)]
        worker = subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", "-m", "wtv.grading.worker", *limits],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            process_group=0,
        )
        self._workers.append(worker)
        self._idle.put(worker)

    def _ask(self, job: Job) -> Reply:
        worker = self._idle.get()
        assert worker.stdin and worker.stdout
        try:
            print(json.dumps(job), file=worker.stdin, flush=True)
            verdict, reason = json.loads(worker.stdout.readline())
        except (BrokenPipeError, json.JSONDecodeError) as error:
            raise WtvError("A grading process ended early. Its own error is above.") from error
        finally:
            self._idle.put(worker)
        return verdict, reason

    def _kill(self) -> None:
        for worker in self._workers:
            if worker.poll() is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(worker.pid, signal.SIGKILL)


def _at_sight(job: Job) -> Reply | None:
    """Most answers are whole numbers, letters or the reference's own text, and need no worker."""
    reference, answer, context = job
    if reference == answer:
        return True, "equal"
    if max(len(reference or ""), len(answer)) > LONGEST_ANSWER:
        return None, answer if reference is None else "too long"
    for form in (_LETTER,) if context.options else (_LETTER, _INTEGER):
        given, wanted = form.fullmatch(answer), form.fullmatch(reference or "")
        if given and reference is None:
            return None, given[1]
        if given and wanted:
            return (True, "equal") if wanted[1] == given[1] else (False, "different")
    return None
