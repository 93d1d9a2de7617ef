"""One request to an OpenAI-compatible server. The `openai` client sends it, and retries it."""

import json
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np

from wtv.errors import WtvError, require
from wtv.messages import log
from wtv.remote import address, faults
from wtv.remote.faults import BadReply, Failed, NotServed, Refused, ServerError

Body = dict[str, Any]
Reply = TypeVar("Reply")

CONNECT_SECONDS = 10
SILENT_SECONDS = 120  # after which the system asks whether the other end is still there
SHORTEST_KEY = 12  # a step of the address's path that is this long may be a key
_PLAIN_HEADERS = ("host", "accept", "content-", "connection", "user-agent", "x-stainless-")


class Stopped(Exception):
    """The run ended while this request waited for its turn."""


@dataclass(frozen=True)
class Access:
    """Where requests go, and with which key."""

    url: str
    key: str
    key_variable: str  # for messages
    retries: int


def route(body: Body) -> str:
    if "messages" in body:
        return "/v1/chat/completions"
    return "/v1/completions" if "prompt" in body else "/v1/embeddings"


def _stand_ins(body: Body) -> dict[str, str | None]:
    """The name to send instead where a server refuses a field. None leaves the field out."""
    names = {
        "max_tokens": "max_completion_tokens",
        "max_completion_tokens": "max_tokens",
        "seed": None,
        "return_token_ids": None,
        "logprobs": None,
    }
    if body.get("chat_template_kwargs") == {"reasoning_effort": body.get("reasoning_effort")}:
        names["chat_template_kwargs"] = None  # it only repeats that field
    return names


def _keep_alive(event: str, details: dict[str, Any]) -> None:
    """A node that dies closes no socket, and its requests would wait until their timeout."""
    if event == "connection.connect_tcp.complete":
        line = details["return_value"].get_extra_info("socket")
        with suppress(OSError, AttributeError):  # macOS has no TCP_KEEPIDLE
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, SILENT_SECONDS)


class Connection:
    """Sends to one server and nowhere else, until `stop` is set. Any thread may call `post`."""

    def __init__(self, access: Access, timeout: float) -> None:
        self.stop = threading.Event()
        self._url, self._key, self._access, self._timeout = access.url, access.key, access, timeout
        self._quiet_until = 0.0
        self._reached = False
        self._renamed: dict[str, str | None] = {}
        self._openai = require("openai", "grading")
        connecting = min(timeout, CONNECT_SECONDS)
        self._client = self._openai.OpenAI(
            base_url=access.url,
            api_key=access.key or "none",
            max_retries=access.retries,
            timeout=self._openai.Timeout(timeout, connect=connecting),
            http_client=self._openai.DefaultHttpxClient(
                follow_redirects=False,
                # The client would stop at 1,000 connections, whatever --concurrency says.
                limits=type(self._openai.DEFAULT_CONNECTION_LIMITS)(max_connections=None),
                trust_env=not address.is_loopback(access.url),  # no proxy for this machine
                event_hooks={"request": [self._before_sending], "response": [self._on_headers]},
            ),
        )

    def close(self) -> None:
        self._client.close()

    def post(self, body: Body, read: Callable[[Body, Any], Reply], path: str = "") -> Reply:
        """What `read` makes of the reply. Raises Failed, or WtvError if no request can succeed.

        `path` names a route of the engine's own, which lies beside /v1.
        """
        try:
            # The client takes any reply with the status 200 for a good one.
            for _ in range(self._access.retries):
                with suppress(BadReply):
                    return read(body, self._send(body, path))
            return read(body, self._send(body, path))
        except Failed as failure:
            raise type(failure)(self._shown(str(failure)), failure.usage) from None

    def get(self, path: str) -> dict[str, Any]:
        """What the server tells at a route such as /v1/models. It is empty if it tells nothing."""
        try:
            return dict(json.loads(self._client.get(self._whole(path), cast_to=str)))
        except self._openai.APIConnectionError as error:
            if isinstance(fault := self._no_reply(error), WtvError):
                raise fault from None
        except (self._openai.APIStatusError, BadReply, ValueError, TypeError):
            pass  # the first real request says what is wrong
        return {}

    def _whole(self, path: str) -> str:
        if path.startswith("/v1/"):  # the address may end otherwise
            return self._url + path.removeprefix("/v1")
        return self._url.removesuffix("/v1") + path

    def _send(self, body: Body, path: str) -> Any:
        sent = {}
        for field, value in body.items():
            if name := self._renamed.get(field, field):
                sent[name] = value.tolist() if isinstance(value, np.ndarray) else value
        try:
            text = self._client.post(self._whole(path or route(body)), body=sent, cast_to=str)
        except self._openai.APIConnectionError as error:
            raise self._no_reply(error) from None
        except self._openai.APIStatusError as error:
            reply = ServerError(error.status_code, error.response.text)
            refused = reply.refused_fields(sent.keys() & body.keys())
            for field, stand_in in _stand_ins(body).items():
                if field in refused:
                    self._rename(field, stand_in)
                    return self._send(body, path)
            fault = f"HTTP {reply.status}: {faults.describe(error.body or reply.text)}"
            raise self._meaning_of(reply, fault, sent) from None
        try:
            return json.loads(text or "")
        except ValueError:
            raise BadReply(f"the reply is not JSON: {text!r}") from None

    def _rename(self, field: str, stand_in: str | None) -> None:
        if field == "seed" and field not in self._renamed:
            log.warning("This server takes no seed, so its answers cannot be repeated.")
        self._renamed[field] = stand_in

    def _no_reply(self, error: Exception) -> Exception:
        is_unconnected = "Connect" in type(error.__cause__).__name__
        if isinstance(error, self._openai.APITimeoutError) and not is_unconnected:
            return Failed(self._too_late)
        fault = f"no connection: {error.__cause__ or error}"
        if is_unconnected and not self._reached:
            server = address.server_name(self._url)
            return WtvError(f"Cannot reach {server} ({self._shown(fault)}). Is the server running?")
        return Failed(fault)

    @property
    def _too_late(self) -> str:
        return f"no reply within {self._timeout:g} s (--timeout)"

    def _meaning_of(self, reply: ServerError, fault: str, sent: Body) -> Exception:
        server, fault = address.server_name(self._url), self._shown(fault)
        if reply.is_out_of_quota:
            return WtvError(
                f"The quota is used up ({fault}). Add credit; the same command resumes."
            )
        if reply.denies_access:
            advice = "Check the key in" if self._key else "Put its key in"
            variable = self._access.key_variable
            return WtvError(
                f"{server} refuses access ({fault}). {advice} {variable}, or name another "
                "variable with --api-key-env."
            )
        if reply.lacks_the_route:
            return NotServed(
                f"{server} does not serve this ({fault}). Check the model's name, and "
                "--base-url, which usually ends in /v1."
            )
        if reply.refuses_a_setting(sent):
            return NotServed(f"{server} refuses a setting ({fault}). Leave that option out.")
        return Refused(fault) if reply.refuses_the_input else Failed(fault)

    def _shown(self, fault: str) -> str:
        steps = [step for step in urlsplit(self._url).path.split("/") if len(step) >= SHORTEST_KEY]
        return faults.without_secrets(fault, [self._key, *steps])

    def _before_sending(self, request: Any) -> None:
        """Wait out a pause, and set the headers. The client calls this for each attempt."""
        while not self.stop.is_set() and time.monotonic() < self._quiet_until:
            self.stop.wait(min(self._quiet_until - time.monotonic(), 60))
        if self.stop.is_set():
            raise Stopped
        request.extensions["trace"] = _keep_alive
        request.extensions["deadline"] = time.monotonic() + self._timeout
        if not address.is_openai(self._url):
            # The client adds an organisation, a project and more from OPENAI_* variables.
            for name in list(request.headers):
                if not name.lower().startswith(_PLAIN_HEADERS):
                    del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _on_headers(self, response: Any) -> None:
        """Read each attempt's reply, before the client decides whether to make another."""
        self._reached = True
        self._read_in_time(response)
        if response.is_success:
            return
        is_out_of_quota = ServerError(response.status_code, response.text).is_out_of_quota
        if is_out_of_quota or response.request.method == "GET":
            response.headers["x-should-retry"] = "false"
        elif pause := faults.retry_after(response.headers):
            # The client would hold back this thread alone, and give up on a long pause.
            self._hold_back(pause)
            response.headers.pop("retry-after", None)
            response.headers.pop("retry-after-ms", None)

    def _hold_back(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        if until - max(self._quiet_until, time.monotonic()) > 10:
            log.info(f"The server asks for a pause of {seconds:,.0f} s.")
        self._quiet_until = max(self._quiet_until, until)

    def _read_in_time(self, response: Any) -> None:
        """The client's own time limit starts anew with every byte, and some servers send spaces."""
        line = response.extensions["network_stream"].get_extra_info("socket")
        is_late = threading.Event()

        def hang_up() -> None:
            is_late.set()
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

        alarm = threading.Timer(response.request.extensions["deadline"] - time.monotonic(), hang_up)
        alarm.start()
        try:
            response.read()
        finally:
            alarm.cancel()
            if is_late.is_set():
                raise BadReply(self._too_late)
