"""Many requests to an OpenAI-compatible server, a few at a time."""

import logging
import math
import random
from collections.abc import Callable, Mapping
from contextlib import closing
from multiprocessing.pool import ThreadPool
from typing import Any, Generic, TypeVar

from wtv.errors import WtvError
from wtv.io.identity import Identity
from wtv.options import EndpointOptions
from wtv.progress import progress
from wtv.remote import address
from wtv.remote.connection import Body, Connection, Stopped
from wtv.remote.faults import Failed, Refused

log = logging.getLogger(__name__)

Job = TypeVar("Job")
Reply = TypeVar("Reply")

FAILURES_IN_A_ROW = 50


class Server:
    """Making one checks the address and the key, and sends nothing."""

    def __init__(self, options: EndpointOptions) -> None:
        if options.concurrency < 1 or options.retries < 0 or not 0 < options.timeout < math.inf:
            raise WtvError("--concurrency and --timeout must be above 0, and --retries 0 or more.")
        self._options = options
        self._url = address.check_url(options.base_url)
        self._key = address.read_key(self._url, options.api_key_env)
        self.is_openai = address.is_openai(self._url)

    def identity(self, model: str) -> Identity:
        return Identity(server=address.server_name(self._url), served=model)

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
            closing(Connection(self._url, self._key, self._options)) as connection,
            progress(len(bodies), unit) as advance,
        ):
            sender = _Sender(connection, bodies, read, keep)
            left = sender.in_threads(list(bodies), self._options.concurrency, advance)
            # Neighbours often fail for one cause, as the samples of a problem do. Only when
            # jobs drawn at random fail too is the server itself at fault.
            random.Random().shuffle(left)
            if left and sender.in_threads(left, self._options.concurrency, advance):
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
