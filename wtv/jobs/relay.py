"""The thread that takes results from each worker's model to the first worker's disk."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from wtv.errors import WorkerLost
from wtv.progress import counted_tokens

Made = TypeVar("Made")

STORE_SECONDS = 0.25


class Relay(Generic[Made]):
    """`gather` exchanges a report with all workers. `keep` gets new results, and a count of tokens.

    Ctrl-C can strike between any two steps of the main thread, and would leave a lock held. So
    the two threads share only flags and queues that need none.
    """

    def __init__(
        self, gather: Callable[[Any], list[Any]], keep: Callable[[list[Made], int], None]
    ) -> None:
        self._gather, self._keep = gather, keep
        self._alarm: SimpleQueue[None] = SimpleQueue()
        self._has_started = self._has_ended = self._has_failed = self._is_over = False
        self._finished: deque[Made] = deque()
        self._error: BaseException | None = None
        self._tokens_before = counted_tokens()

    def carry(self, results: Iterable[Made], is_kept: bool) -> None:
        """Run through this worker's `results`. It returns when those of all workers are kept."""
        try:
            threading.Thread(target=self._run, name="wtv-relay", daemon=True).start()
            self._has_started = True
            for made in results:
                if is_kept:
                    self._finished.append(made)
                if self._error:
                    break
            self._stop()
        except BaseException:
            self._has_failed = True
            self._stop()
            raise
        finally:
            if close := getattr(results, "close", None):  # a generator may hold the model
                close()
        if self._error:
            raise self._error

    def _stop(self) -> None:
        self._has_ended = True
        self._alarm.put(None)
        while self._has_started and not self._is_over:
            time.sleep(0.001)

    def _run(self) -> None:
        try:
            while not self._exchange():
                pass
        except BaseException as error:
            self._error = error
        self._is_over = True

    def _exchange(self) -> bool:
        """Returns whether every worker has ended."""
        if not self._has_ended:
            with suppress(Empty):
                self._alarm.get(timeout=STORE_SECONDS)
        has_ended, has_failed = self._has_ended, self._has_failed
        finished = [self._finished.popleft() for _ in range(len(self._finished))]
        tokens = counted_tokens() - self._tokens_before
        try:
            reports = self._gather((finished, tokens, has_ended, has_failed))
        except WorkerLost:
            self._keep(finished, tokens)
            raise
        results, counts, ends, failures = zip(*reports, strict=True)
        self._keep([made for part in results for made in part], sum(counts))
        if any(failures):
            raise WorkerLost
        return all(ends)
