"""A server's address: whether it is sound, which key goes to it, and how a result names it."""

import os
import re
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from wtv.errors import WtvError
from wtv.io.identity import digest

_ROUTE = re.compile(r"/(?:chat/completions|completions|embeddings)$")
_PORTS = {"http": 80, "https": 443}


def check_url(url: str) -> str:
    """The address without a route that was pasted with it."""
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in _PORTS and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise WtvError("--base-url must be an address such as http://localhost:8000/v1.")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise WtvError("--base-url must hold no key and no query. Put the key in WTV_API_KEY.")
    return _ROUTE.sub("", parts.geturl().rstrip("/"))


def server_name(url: str) -> str:
    """The address as files and messages show it. Some gateways put a key in the path, so any
    path but the usual one is replaced by its hash."""
    parts = urlsplit(url)
    host = parts.netloc.lower().removesuffix(f":{_PORTS[parts.scheme]}")
    host = re.sub(r"^(?:127\.0\.0\.1|0\.0\.0\.0|\[::1\])(?=:|$)", "localhost", host)
    path = parts.path if parts.path in ("", "/v1") else f"/#{digest(parts.path)[:8]}"
    return f"{parts.scheme}://{host}{path}"


def is_openai(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "https" and f".{parts.hostname}".endswith(".api.openai.com")


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    return host == "localhost"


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
