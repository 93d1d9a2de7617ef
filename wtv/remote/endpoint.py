"""An OpenAI-compatible endpoint: whose key goes where, retries, and bounded concurrency."""

import json
import logging
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from ipaddress import ip_address
from typing import Any, TypeVar
from urllib.parse import urlsplit

from wtv.errors import WtvError, require
from wtv.progress import progress
from wtv.remote.chat import BadReply, Body, describe

log = logging.getLogger(__name__)

Job = TypeVar("Job")
Reply = TypeVar("Reply")

CONCURRENCY, RETRIES, TIMEOUT = 8, 5, 1800.0
FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0
FAILURES_IN_A_ROW = 50
_QUOTA = re.compile(r"insufficient_quota|billing_hard_limit|billing_not_active|credit balance")
_BAD_KEY = re.compile(r"invalid_api_key|API_KEY_INVALID|(?:incorrect|invalid|valid) api key", re.I)
_REFUSED = re.compile(r"unsupported|unrecognized|unknown|not supported|not permitted", re.I)
_SETTINGS = ("temperature", "top_p", "reasoning_effort", "max_tokens", "max_completion_tokens")
_PLAIN_HEADERS = ("host", "accept", "content-", "connection", "user-agent", "x-stainless-")


class Failed(Exception):
    """One request has failed for good. The run goes on."""

    def __init__(self, fault: str, retried: bool) -> None:
        super().__init__(fault)
        self.retried = retried  # if not, the server refused this very request


class _Stopped(Exception):
    """The run ended while this request waited for its turn."""


def is_openai(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "https" and f".{parts.hostname}".endswith(".api.openai.com")


def key_variable(url: str, named: str | None) -> str:
    """The variable that holds the key for this address."""
    return named or ("OPENAI_API_KEY" if is_openai(url) else "WTV_API_KEY")


def read_key(url: str, named: str | None) -> str:
    # A key typed in place of its variable's name must not come back in a message.
    if named is not None and not re.fullmatch(r"[A-Za-z_]\w*", named):
        raise WtvError("--api-key-env takes the name of an environment variable, not the key.")
    variable = key_variable(url, named)
    key = os.environ.get(variable, "").strip()
    if not key and (named or is_openai(url)):
        shown = variable if variable.isupper() else "that --api-key-env names"
        raise WtvError(f"The environment variable {shown} is not set. Put the key in it.")
    if not re.fullmatch(r"[!-~]*", key):
        raise WtvError(f"The key in {variable} holds a space or a character outside ASCII.")
    return key


def check_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise WtvError("--base-url must be an address such as http://localhost:8000/v1.")
    if parts.username or parts.password or parts.query:
        raise WtvError("--base-url must hold no key and no query. Put the key in WTV_API_KEY.")
    return re.sub(r"/(?:chat/completions|completions|embeddings)$", "", parts.geturl().rstrip("/"))


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    return host == "localhost"


class Endpoint:
    """Sends to `base_url` and nowhere else. A fault that no retry can mend raises WtvError."""

    def __init__(
        self,
        base_url: str,
        api_key_env: str | None = None,
        concurrency: int = CONCURRENCY,
        retries: int = RETRIES,
        timeout: float = TIMEOUT,
    ) -> None:
        if concurrency < 1 or retries < 0 or not 0 < timeout < math.inf:
            raise WtvError("--concurrency and --timeout must be above 0, and --retries 0 or more.")
        self.url = check_url(base_url)
        self.is_openai = is_openai(self.url)
        self._key = read_key(self.url, api_key_env)
        self._variable = key_variable(self.url, api_key_env)
        self._concurrency, self._retries, self._timeout = concurrency, retries, timeout
        self._openai = require("openai", "grading")
        self._client = self._openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            max_retries=0,  # it would retry an exhausted quota, and not an empty reply
            timeout=self._openai.Timeout(timeout, connect=min(timeout, 10)),
            http_client=self._openai.DefaultHttpxClient(
                follow_redirects=False,
                trust_env=not _is_loopback(urlsplit(self.url).hostname or ""),  # no proxy
                event_hooks={"request": [self._set_headers]},
            ),
        )
        self._stop = threading.Event()
        self._quiet_until = 0.0  # Retry-After holds back every thread
        self._reached = False
        self._failures = 0
        self._renamed: dict[str, str | None] = {}

    def __enter__(self) -> "Endpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def _set_headers(self, request: Any) -> None:
        """The client adds an organisation, a project and more from OPENAI_* variables."""
        for name in list(request.headers):
            if not self.is_openai and not name.lower().startswith(_PLAIN_HEADERS):
                del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def run(self, jobs: Iterable[Job], work: Callable[[Job], None], unit: str) -> None:
        """Call `work` for each job in a few threads. Each must store what it bought.

        On a fatal error or Ctrl-C no request starts, but those in flight are still stored.
        """
        waiting = list(jobs)[::-1]
        with progress(len(waiting), unit) as advance:
            self._drain(waiting, work, advance)

    def _drain(
        self, waiting: list[Job], work: Callable[[Job], None], advance: Callable[[int], None]
    ) -> None:
        lock = threading.Lock()
        errors: list[Exception] = []

        def drain(finished: threading.Event) -> None:
            try:
                while not self._stop.is_set():
                    with lock:
                        if not waiting:
                            return
                        job = waiting.pop()
                    work(job)
                    with lock:
                        advance(1)
            except _Stopped:
                pass
            except Exception as error:
                errors.append(error)
                self._stop.set()
            finally:
                finished.set()

        threads = [threading.Event() for _ in range(min(self._concurrency, len(waiting)))]
        try:
            for finished in threads:
                threading.Thread(target=drain, args=(finished,), daemon=True).start()
            for finished in threads:
                finished.wait()
        except KeyboardInterrupt:
            self._stop.set()
            log.warning("Storing the replies on their way. Ctrl-C again gives them up.")
            for finished in threads:
                finished.wait()
            raise
        if errors:
            raise errors[0]

    def post(self, route: str, body: Body, read: Callable[[Any], Reply]) -> Reply:
        """One request, retried until `read` accepts its reply. Raises Failed."""
        try:
            reply = self._retrying(route, body, read)
        except Failed as error:
            self._failures += 1
            if self._failures >= FAILURES_IN_A_ROW:
                raise WtvError(
                    f"{FAILURES_IN_A_ROW} requests in a row have failed, the last with: {error}. "
                    "The same command resumes."
                ) from None
            raise
        self._failures = 0
        return reply

    def _retrying(self, route: str, body: Body, read: Callable[[Any], Reply]) -> Reply:
        attempt, wait = 0, 0.0
        while True:
            self._sleep(wait)
            sent = {self._renamed.get(name, name): value for name, value in body.items()}
            sent.pop(None, None)
            wait = min(FIRST_WAIT * 2 ** min(attempt, 20), LONGEST_WAIT) * random.uniform(0.75, 1)
            try:
                text = self._client.post(route, body=sent, cast_to=str)
                self._reached = True
                return read(_parsed(text))
            except BadReply as error:
                fault = self._clean(str(error))
            except self._openai.APITimeoutError as error:
                self._reached |= "Connect" not in type(error.__cause__).__name__
                fault = f"no reply within {self._timeout:g} s (--timeout)"
            except self._openai.APIConnectionError as error:
                self._reached |= "Connect" not in type(error.__cause__).__name__
                fault = self._clean(f"no connection: {error.__cause__ or error}")
            except self._openai.APIStatusError as error:
                self._reached = True
                if self._adapts(error, body, sent):
                    wait = 0.0
                    continue
                fault = self._triage(error, sent)
                if (asked := retry_after(error.response.headers)) is not None:
                    wait = 0.0
                    self._hold_back(asked)
            if (attempt := attempt + 1) > self._retries:
                if not self._reached:
                    raise WtvError(f"Cannot reach {self.url} ({fault}). Is the server running?")
                raise Failed(fault, retried=True)

    def _hold_back(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        if until - max(self._quiet_until, time.monotonic()) > 10:
            log.info(f"The server asks for a pause of {seconds:,.0f} s.")
        self._quiet_until = max(self._quiet_until, until)

    def _sleep(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while not self._stop.is_set():
            if (left := max(until, self._quiet_until) - time.monotonic()) <= 0:
                return
            self._stop.wait(min(left, 60))
        raise _Stopped

    def _adapts(self, error: Any, body: Body, sent: Mapping[Any, Any]) -> bool:
        """Follow a server that wants the token limit under its other name, or takes no seed."""
        text = error.response.text
        if error.status_code not in (400, 422) or not _REFUSED.search(text):
            return False
        others = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
        for name, other in (others | {"seed": None}).items():
            if name in body and name in sent and re.search(rf"\b{name}\b", text):
                if other is None and name not in self._renamed:
                    log.warning("This server takes no seed, so its answers cannot be repeated.")
                self._renamed[name] = other
                return True
        return False

    def _triage(self, error: Any, sent: Mapping[Any, Any]) -> str:
        """Return the fault if a retry may mend it. Raise Failed or WtvError if not."""
        status, text = error.status_code, error.response.text
        fault = self._clean(f"HTTP {status}: {describe(error.body or text)}")
        if status == 402 or _QUOTA.search(text):
            raise WtvError(f"The quota is used up ({fault}). Add credit; the same command resumes.")
        if status in (401, 403) or _BAD_KEY.search(text):
            state = "Check the key in" if self._key else "Put its key in"
            raise WtvError(
                f"{self.url} refuses access ({fault}). {state} {self._variable}, or name another "
                "variable with --api-key-env."
            )
        if status in (404, 405) or status < 400:
            raise WtvError(
                f"{self.url} does not serve this ({fault}). Check the model's name, and "
                "--base-url, which usually ends in /v1."
            )
        if status in (408, 409, 429) or status >= 500:
            return fault
        named = any(name in sent and name in text for name in _SETTINGS)
        if _REFUSED.search(text) and (named or "parameter" in text or "unsupported_value" in text):
            raise WtvError(f"{self.url} refuses a setting ({fault}). Leave that option out.")
        raise Failed(fault, retried=False)

    def _clean(self, text: str) -> str:
        """Servers echo a key in their errors, whole or with its middle starred."""
        text = text.replace(self._key, "[key]") if self._key else text
        text = re.sub(r"\bsk-[\w*.-]+|[\w-]{1,12}\*{3,}[\w-]*", "[key]", text[:5000])
        return " ".join("".join(c if c.isprintable() else " " for c in text).split())[:400]


def _parsed(text: str | None) -> Any:
    try:
        return json.loads(text or "")
    except ValueError:
        raise BadReply(f"the reply is not JSON: {text!r}") from None


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a server asks for, as a number or as a date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with suppress(KeyError, ValueError):
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0)
    return None
