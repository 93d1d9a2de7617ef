"""Many requests to an OpenAI-compatible server, as many at a time as suits it."""

import logging
import math
import random
import resource
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import cached_property
from multiprocessing.pool import ThreadPool
from typing import Any, Generic, TypeVar

from wtv.errors import WtvError
from wtv.io.identity import Identity
from wtv.options import EndpointOptions
from wtv.progress import progress
from wtv.remote import address
from wtv.remote.connection import Access, Body, Connection, Stopped
from wtv.remote.engines import ModelCard, read_card
from wtv.remote.faults import Failed, Refused

log = logging.getLogger(__name__)

Job = TypeVar("Job")
Reply = TypeVar("Reply")

FAILURES_IN_A_ROW = 50
# Requests at a time, and seconds to wait for one. vLLM and SGLang reach their speed only with
# hundreds, and those for which the KV cache has no room wait there behind long answers.
POLITE = 8, 1800.0
BUSY = 512, 86_400.0
LISTING_SECONDS = 30.0
SPARE_FILES = 128  # each request holds a socket, and the process may open only so many files


class Server:
    """Making one checks the address and the key, and sends nothing."""

    def __init__(self, options: EndpointOptions) -> None:
        given = [value for value in (options.concurrency, options.timeout) if value is not None]
        if options.retries < 0 or not all(0 < value < math.inf for value in given):
            raise WtvError("--concurrency and --timeout must be above 0, and --retries 0 or more.")
        self._options = options
        url, named = address.check_url(options.base_url), options.api_key_env
        key, variable = address.read_key(url, named), address.key_variable(url, named)
        self._access = Access(url, key, variable, options.retries)
        self.name = address.server_name(url)
        self.is_openai = address.is_openai(url)

    def identity(self, model: str) -> Identity:
        return Identity(server=self.name, served=model)

    def card(self, model: str | None = None) -> ModelCard:
        """The first call asks the server."""
        return read_card(self._models, model)

    @cached_property
    def _models(self) -> Any:
        if self.is_openai:
            return None
        timeout = min(self._options.timeout or LISTING_SECONDS, LISTING_SECONDS)
        with closing(Connection(self._access, timeout)) as connection:
            return connection.models()

    @property
    def concurrency(self) -> int:
        if self._options.concurrency or not self.card().batches:
            return self._options.concurrency or POLITE[0]
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return max(POLITE[0], min(BUSY[0], files - SPARE_FILES)) if files > 0 else BUSY[0]

    def _connect(self) -> Connection:
        timeout = self._options.timeout or (BUSY if self.card().batches else POLITE)[1]
        return Connection(self._access, timeout)

    def send(self, body: Body, read: Callable[[Body, Any], Reply]) -> Reply:
        """What `read` makes of the reply to one request. Raises Failed."""
        with closing(self._connect()) as connection:
            return connection.post(body, read)

    def stream(
        self, bodies: Mapping[Job, Body], read: Callable[[Body, Any], Reply]
    ) -> Iterator[tuple[Job, Reply]]:
        """Yield each job and what `read` makes of its reply, in any order. A failure ends all."""
        if not bodies:
            return
        threads = min(self.concurrency, len(bodies))
        with closing(self._connect()) as connection, ThreadPool(threads) as pool:
            try:
                yield from pool.imap_unordered(
                    lambda job: (job, connection.post(bodies[job], read)), bodies
                )
            except Failed as failure:
                raise WtvError(
                    f"A request to {self.name} has failed: {failure}. What is stored is safe, "
                    "and the same command resumes."
                ) from None
            finally:
                connection.stop.set()

    def send_all(
        self,
        bodies: Mapping[Job, Body],
        read: Callable[[Body, Any], Reply],
        keep: Callable[[Job, Reply | Failed], None],
        unit: str,
    ) -> None:
        """Send each job's body, and give `keep` what `read` makes of the reply, or the failure.

        Both run in the request's thread. After Ctrl-C, or a fault that concerns the whole run,
        no request starts, but the replies that are on their way are still kept.
        """
        if not bodies:
            return
        with (
            closing(self._connect()) as connection,
            progress(len(bodies), unit) as advance,
        ):
            sender = _Sender(connection, bodies, read, keep)
            left = sender.in_threads(list(bodies), self.concurrency, advance)
            # Neighbours often fail for one cause, as the samples of a problem do. Only when
            # jobs drawn at random fail too is the server itself at fault.
            random.Random().shuffle(left)
            if left and sender.in_threads(left, self.concurrency, advance):
                raise WtvError(
                    f"{2 * FAILURES_IN_A_ROW} requests in a row have failed, the last with: "
                    f"{sender.last_failure}. The same command resumes."
                )


class _Sender(Generic[Job, Reply]):
    def __init__(
        self,
        connection: Connection,
        bodies: Mapping[Job, Body],
        read: Callable[[Body, Any], Reply],
        keep: Callable[[Job, Reply | Failed], None],
    ) -> None:
        self._connection, self._bodies, self._read, self._keep = connection, bodies, read, keep
        self._failures_in_a_row = 0
        self._has_given_up = False
        self.last_failure: Failed | None = None

    def in_threads(
        self, jobs: list[Job], threads: int, advance: Callable[[int], None]
    ) -> list[Job]:
        """Returns the jobs that were not sent, since too many in a row had failed."""
        self._failures_in_a_row, self._has_given_up = 0, False
        left = []
        # Unlike an executor's, this pool's threads do not hold up the exit after a second Ctrl-C.
        pool = ThreadPool(min(threads, len(jobs)))
        try:
            for job, was_sent in pool.imap_unordered(self._attempt, jobs):
                if was_sent:
                    advance(1)
                else:
                    left.append(job)
        except KeyboardInterrupt:
            self._connection.stop.set()
            log.warning("Storing the replies on their way. Ctrl-C again gives them up.")
            raise
        finally:
            pool.close()
            pool.join()
        return left

    def _attempt(self, job: Job) -> tuple[Job, bool]:
        if self._has_given_up or self._connection.stop.is_set():
            return job, False
        try:
            self._keep(job, self._result(job))
        except Stopped:
            return job, False
        except Exception:
            self._connection.stop.set()
            raise
        return job, True

    def _result(self, job: Job) -> Reply | Failed:
        try:
            reply = self._connection.post(self._bodies[job], self._read)
        except Refused as refusal:
            return refusal
        except Failed as failure:
            self.last_failure = failure
            self._failures_in_a_row += 1
            if self._failures_in_a_row >= FAILURES_IN_A_ROW:
                self._has_given_up = True
            return failure
        self._failures_in_a_row = 0
        return reply
