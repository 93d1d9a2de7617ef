"""The form of the endpoint's options that two callers still use."""

from contextlib import nullcontext
from typing import Any

from wtv.options import CONCURRENCY, RETRIES, TIMEOUT, EndpointOptions  # noqa: F401


def Endpoint(*options: Any) -> Any:
    return nullcontext(EndpointOptions(*options))
