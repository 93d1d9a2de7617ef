"""Many requests to an OpenAI-compatible server, as many at a time as suits it."""

import random
import resource
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from multiprocessing.pool import ThreadPool
from typing import Any, Generic, TypeVar

from wtv.errors import WtvError
from wtv.io.identity import Identity
from wtv.messages import log
from wtv.options import EndpointOptions
from wtv.remote import address
from wtv.remote.connection import Access, Body, Connection, Stopped
from wtv.remote.engines import LLAMA_CPP, ModelCard, read_card
from wtv.remote.faults import Failed, Refused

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
        self._options = options
        url, named = address.check_url(options.base_url), options.api_key_env
        key, variable = address.read_key(url, named), address.key_variable(url, named)
        self._access = Access(url, key, variable, options.retries)
        self.name = address.server_name(url)
        self.is_openai = address.is_openai(url)
        self._told: dict[str, dict[str, Any]] = {}  # by route
        self._cards: dict[str | None, ModelCard] = {}

    def __reduce__(self) -> tuple:
        """A worker reads the key from its own environment."""
        return Server, (self._options,)

    def identity(self, model: str) -> Identity:
        return Identity(server=self.name, served=model)

    def card(self, model: str | None = None) -> ModelCard:
        """The first call asks the server. A name that it would answer to wrongly is refused."""
        if model not in self._cards:
            card = self._cards[model] = read_card(self._get, model)
            if model and card.engine == LLAMA_CPP and card.loaded not in (None, model):
                log.warning(f"{self.name} answers with {card.loaded}, whatever --model says.")
        return self._cards[model]

    def ollama_context(self, model: str) -> int | None:
        """The context with which Ollama runs a model. It tells that only once the model runs."""
        for _ in range(2):
            for running in self._get("/api/ps").get("models") or ():
                if running.get("name") in (model, f"{model}:latest"):
                    return running.get("context_length")
            del self._told["/api/ps"]
        return None

    def _get(self, path: str) -> dict[str, Any]:
        if path not in self._told and not self.is_openai:
            timeout = min(self._options.timeout or LISTING_SECONDS, LISTING_SECONDS)
            with closing(Connection(self._access, timeout)) as connection:
                self._told[path] = connection.get(path)
        return self._told.get(path, {})

    @property
    def concurrency(self) -> int:
        if self._options.concurrency or not self.card().batches:
            return self._options.concurrency or POLITE[0]
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return max(POLITE[0], min(BUSY[0], files - SPARE_FILES)) if files > 0 else BUSY[0]

    def _connect(self) -> Connection:
        timeout = self._options.timeout or (BUSY if self.card().batches else POLITE)[1]
        return Connection(self._access, timeout)

    def _addressed(self, body: Body) -> Body:
        adapter = self.card(body["model"]).adapter if "model" in body else None
        return {"lora_path": adapter, **body} if adapter else body

    def send(self, body: Body, read: Callable[[Body, Any], Reply], path: str = "") -> Reply:
        """What `read` makes of the reply to one request. Raises Failed."""
        with closing(self._connect()) as connection:
            return connection.post(self._addressed(body), read, path)

    def stream(
        self, bodies: Mapping[Job, Body], read: Callable[[Body, Any], Reply], path: str = ""
    ) -> Iterator[tuple[Job, Reply | Failed]]:
        """Yield each job with what `read` makes of its reply, or with its failure, in any order.

        `read` runs in the request's thread. After Ctrl-C, or a fault that concerns the whole run,
        no request starts, but the replies that are on their way are still yielded.
        """
        if not bodies:
            return
        bodies = {job: self._addressed(body) for job, body in bodies.items()}
        with closing(self._connect()) as connection:
            sender: _Sender[Job, Reply] = _Sender(
                connection.stop, lambda job: connection.post(bodies[job], read, path)
            )
            try:
                left = yield from sender.in_threads(list(bodies), self.concurrency)
                # Neighbours often fail for one cause, as the samples of a problem do. Only when
                # jobs drawn at random fail too is the server itself at fault.
                random.Random().shuffle(left)
                if left and (yield from sender.in_threads(left, self.concurrency)):
                    raise WtvError(
                        f"{2 * FAILURES_IN_A_ROW} requests in a row have failed, the last with: "
                        f"{sender.last_failure}. The same command resumes."
                    )
            finally:
                connection.stop.set()


class _Sender(Generic[Job, Reply]):
    def __init__(self, stop: threading.Event, post: Callable[[Job], Reply]) -> None:
        self._stop, self._post = stop, post
        self._failures_in_a_row = 0
        self._has_given_up = False
        self.last_failure: Failed | None = None

    def in_threads(
        self, jobs: list[Job], threads: int
    ) -> Generator[tuple[Job, Reply | Failed], None, list[Job]]:
        """Returns the jobs that were not sent, since too many in a row had failed."""
        self._failures_in_a_row, self._has_given_up = 0, False
        # Unlike an executor's, this pool's threads do not hold up the exit after a second Ctrl-C.
        pool = ThreadPool(min(threads, len(jobs)))
        attempts = pool.imap_unordered(self._attempt, jobs)
        pool.close()
        left: list[Job] = []
        ending: BaseException | None = None
        while True:
            try:
                job, result = next(attempts)
            except StopIteration:
                break
            except (Exception, KeyboardInterrupt) as error:
                if isinstance(error, KeyboardInterrupt):
                    if ending:
                        raise
                    log.warning("Storing the replies on their way. Ctrl-C again gives them up.")
                self._stop.set()
                ending = ending or error
                continue
            if isinstance(result, Stopped):
                left.append(job)
            else:
                yield job, result
        if ending:
            raise ending
        return left

    def _attempt(self, job: Job) -> tuple[Job, Reply | Failed | Stopped]:
        if self._has_given_up or self._stop.is_set():
            return job, Stopped()
        try:
            reply = self._post(job)
        except (Refused, Stopped) as refusal:
            return job, refusal
        except Failed as failure:
            self.last_failure = failure
            self._failures_in_a_row += 1
            if self._failures_in_a_row >= FAILURES_IN_A_ROW:
                self._has_given_up = True
            return job, failure
        except Exception:
            self._stop.set()
            raise
        self._failures_in_a_row = 0
        return job, reply
