"""Grade by rules. Whatever needs SymPy runs in worker processes, under limits."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from queue import SimpleQueue

from joblib import cpu_count

from wtv.errors import WtvError, require
from wtv.grading import boxes as boxing
from wtv.grading.final import after_reasoning, final_answer
from wtv.progress import progress

TIME_LIMIT = 5.0
MEMORY_LIMIT = 1 << 30
LONGEST_ANSWER = 2000
JOBS_A_WORKER = 20  # fewer do not repay a worker's start
_INTEGER = re.compile(r"0*(\d+)")
_FAILURES = ("time limit", "memory limit", "not understood")

Job = tuple[str | None, str]  # (reference, answer), or (None, answer) to ask for its vote
Result = tuple[bool | None, str]


def boxes(text: str) -> list[str]:
    return [box.text for box in boxing.boxes(text)]


@dataclass(frozen=True)
class Verdict:
    correct: bool | None
    reason: str
    final_answer: str | None = None


class Rules:
    """Compares answers, and remembers each comparison. Close it to end its workers."""

    def __init__(self, time_limit: float = TIME_LIMIT, workers: int | None = None) -> None:
        if not time_limit > 0:
            raise WtvError("--time-limit must be more than 0 seconds.")
        self._time_limit = time_limit
        self._most = workers or min(cpu_count(), 16)
        self._workers: list[subprocess.Popen[str]] = []
        self._idle: SimpleQueue[subprocess.Popen[str]] = SimpleQueue()
        self._known: dict[Job, Result] = {}

    def __enter__(self) -> "Rules":
        return self

    def __exit__(self, *_: object) -> None:
        self._kill()
        for worker in self._workers:
            with suppress(BrokenPipeError), worker:  # closes the pipes and waits
                pass

    def grade(
        self,
        references: Sequence[str | None],
        generations: Sequence[str | None],
        cut_off: Sequence[bool] | None = None,
    ) -> list[Verdict]:
        """One verdict a generation. None stands for a failed request or a missing reference."""
        cuts = cut_off or [False] * len(generations)
        golds = [(boxes(text) or [text])[-1].strip() if text else "" for text in references]
        finals = [
            final_answer(text or "", cut) for text, cut in zip(generations, cuts, strict=True)
        ]
        rows = list(zip(golds, finals, generations, strict=True))
        self._run((gold, final) for gold, final, _ in rows if gold and final)
        # An answer in several parts may have a box for each, far apart.
        wholes = {
            row: (gold, ", ".join(dict.fromkeys(parts)))
            for row, (gold, final, text) in enumerate(rows)
            if gold and final and self._known[gold, final][0] is False and "," in gold
            if len(parts := boxes(after_reasoning(text or ""))) > 1
        }
        self._run(wholes.values())
        verdicts = [self._verdict(*row) for row in rows]
        for row, job in wholes.items():
            if self._known[job][0]:
                verdicts[row] = Verdict(None, "several boxes", finals[row])
        return verdicts

    def votes(self, answers: Sequence[str | None]) -> list[str | None]:
        """For each final answer, text that equal answers share."""
        self._run((None, answer) for answer in answers if answer)
        keys = [self._known[None, answer][1] if answer else None for answer in answers]
        return [text if key in _FAILURES else key for text, key in zip(answers, keys, strict=True)]

    def _verdict(self, reference: str, final: str | None, generation: str | None) -> Verdict:
        if generation is None:
            return Verdict(None, "failed request")
        if not generation.strip():
            return Verdict(False, "empty")
        if not reference:
            return Verdict(None, "no reference", final)
        if not final:
            return Verdict(None, "no final answer")
        return Verdict(*self._known[reference, final], final)

    def _run(self, jobs: Iterable[Job]) -> None:
        hard = []
        for job in dict.fromkeys(jobs):
            if result := self._known.get(job) or _at_sight(*job):
                self._known[job] = result
            else:
                hard.append(job)
        if not hard:
            return
        while len(self._workers) < min(self._most, -(-len(hard) // JOBS_A_WORKER)):
            self._start()
        with ThreadPoolExecutor(len(self._workers)) as pool, progress(len(hard), "answers") as done:
            try:
                for job, result in zip(hard, pool.map(self._ask, hard), strict=True):
                    self._known[job] = result
                    done(1)
            except BaseException:
                self._kill()
                raise

    def _start(self) -> None:
        if find_spec("math_verify") is None:
            require("math_verify", "grading")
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

    def _ask(self, job: Job) -> Result:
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


def _at_sight(reference: str | None, answer: str) -> Result | None:
    """Most answers are whole numbers or the reference's own text, and need no worker."""
    if reference == answer:
        return True, "equal"
    if max(len(reference or ""), len(answer)) > LONGEST_ANSWER:
        return None, answer if reference is None else "too long"
    number = _INTEGER.fullmatch(answer) if answer.isascii() else None
    if number and reference is None:
        return None, number[1]
    if number and reference and reference.isascii() and (gold := _INTEGER.fullmatch(reference)):
        return (True, "equal") if gold[1] == number[1] else (False, "different")
    return None
