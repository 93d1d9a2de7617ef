"""What a server's error means: whether it concerns one request or the whole run."""

import math
import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from wtv.errors import WtvError

# A server may quote the input in its error, so these avoid what a math problem could say.
_QUOTA = re.compile(
    r"insufficient_quota|billing_hard_limit|billing_not_active|credit balance is too low"
)
_NO_ACCESS = re.compile(
    r"invalid_api_key|API_KEY_INVALID|(?:incorrect|invalid|valid|missing) api key"
    r"|unsupported_country|have access to (?:the )?model|authentication",
    re.I,
)
_REFUSES_A_FIELD = re.compile(
    r"unsupported|unrecognized|unknown[ _](?:parameter|field|name|argument)"
    r"|not support|not permitted",
    re.I,
)
_CODE_OF_A_FIELD = re.compile(r"unsupported_(?:parameter|value)|unknown_parameter")
_CONTENT = ("model", "messages", "prompt", "input", "input_ids", "text")


class Failed(Exception):
    """One request has failed for good. The run goes on."""

    def __init__(self, fault: str, usage: Mapping[str, Any] | None = None) -> None:
        super().__init__(fault)
        self.usage = dict(usage or {})  # the tokens that were billed all the same


class Refused(Failed):
    """The server is well, and refuses this very input."""


class NotServed(WtvError):
    """The server has no such route, model or setting, so no request of this kind can succeed."""


class BadReply(Failed):
    """A reply with the status 200 that holds no result. Asking again may bring one."""


@dataclass(frozen=True)
class ServerError:
    """A reply with another status than 200."""

    status: int
    text: str

    @property
    def is_out_of_quota(self) -> bool:
        return self.status == 402 or _QUOTA.search(self.text) is not None

    @property
    def denies_access(self) -> bool:
        """A 403 that names no such cause may come from a filter that dislikes one input."""
        is_named = self.status in (400, 403) and _NO_ACCESS.search(self.text) is not None
        return self.status == 401 or is_named

    @property
    def lacks_the_route(self) -> bool:
        return self.status in (404, 405, 501) or self.status < 400

    @property
    def refuses_the_input(self) -> bool:
        return self.status in (400, 413, 422)

    def refused_fields(self, sent: Collection[str]) -> list[str]:
        """The settings of a request that the server says it does not take."""
        if not self.refuses_the_input or not _REFUSES_A_FIELD.search(self.text):
            return []
        settings = [name for name in sent if name not in _CONTENT]
        return [name for name in settings if re.search(rf"\b{re.escape(name)}\b", self.text)]

    def refuses_a_setting(self, sent: Collection[str]) -> bool:
        return bool(self.refused_fields(sent) or _CODE_OF_A_FIELD.search(self.text))


def describe(error: Any) -> str:
    """An API's error object as one line."""
    if not isinstance(error, dict) or not error.get("message"):
        return str(error)
    code = error.get("code")
    return f"{error['message']} ({code})" if isinstance(code, str) else str(error["message"])


def without_secrets(text: str, secrets: Collection[str]) -> str:
    """One short, printable line. Servers echo a key in errors, whole or with its middle starred."""
    for secret in filter(None, secrets):
        text = text.replace(secret, "[key]")
    text = re.sub(r"\bsk-[\w*.-]+|[\w-]{1,12}\*{3,}[\w-]*", "[key]", text[:5000])
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return " ".join(printable.split())[:400]


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a server asks for, as a number or as a date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            seconds = float(headers[name]) * unit
            if 0 <= seconds < math.inf:
                return seconds
    with suppress(KeyError, ValueError):
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0)
    return None
