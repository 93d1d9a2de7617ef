"""The bodies of chat requests and replies, live or through the Batch API."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any

from wtv.errors import WtvError
from wtv.io.files import PathLike, replacing
from wtv.io.formats import load
from wtv.options import Sampling

Body = dict[str, Any]
Prompt = str | list[dict[str, str]]

RAW_TOKENS = 2048  # the completions route would stop after 16
BATCH_REQUESTS, BATCH_BYTES = 50_000, 200_000_000
_REASONING_MODEL = re.compile(r"(?:^|/)(?:o\d|gpt-[5-9])")


class BadReply(Exception):
    """A reply that holds no answer, though its status was 200."""


def request_body(
    sampling: Sampling, model: str, prompt: Prompt, seed: int | None, openai: bool
) -> Body:
    """Reasoning models refuse `max_tokens`, and some other servers ignore its successor."""
    raw = isinstance(prompt, str)
    modern = not raw and (openai or _REASONING_MODEL.search(model))
    limit = sampling.max_new_tokens or (RAW_TOKENS if raw else None)
    body = {
        "model": model,
        "prompt" if raw else "messages": prompt,
        "max_completion_tokens" if modern else "max_tokens": limit,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "stop": list(sampling.stop) or None,
        "reasoning_effort": sampling.reasoning_effort,
        "seed": seed,
        **sampling.extra_body,
    }
    return {name: value for name, value in body.items() if value is not None}


def route(body: Body) -> str:
    return "/completions" if "prompt" in body else "/chat/completions"


def digest(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_reply(reply: Any) -> dict[str, Any]:
    """The columns that a completion gives to a row of ANSWERS. Raises BadReply."""
    try:
        choice = reply["choices"][0]
        message = choice.get("message") or {"content": choice.get("text")}
        text = message.get("content") or message.get("refusal") or ""
        if isinstance(text, list):
            text = "".join(part.get("text") or "" for part in text)
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        finish, usage = choice.get("finish_reason"), reply.get("usage") or {}
        details = usage.get("completion_tokens_details") or {}
        empty = not text.strip()
    except (LookupError, TypeError, AttributeError):
        raise BadReply(f"the reply holds no completion: {json.dumps(reply)}") from None
    # A model that spent its tokens on reasoning has answered, and was paid. Otherwise an empty
    # reply is the server's fault.
    if finish in ("error", "abort") or (empty and finish != "length" and not reasoning):
        raise BadReply(f"the reply is {'empty' if empty else 'broken'} (finish_reason: {finish})")
    return {
        "model_generation": text,
        **({"model_reasoning": reasoning} if reasoning else {}),
        "finish_reason": finish,
        "prompt_tokens": usage.get("prompt_tokens"),
        "completion_tokens": usage.get("completion_tokens"),
        "reasoning_tokens": details.get("reasoning_tokens", usage.get("reasoning_tokens")),
        "served_model": reply.get("model"),
    }


def failure(error: str) -> dict[str, Any]:
    return {"model_generation": None, "error": " ".join(error.split())[:500]}


def write_batch(path: PathLike, bodies: Mapping[str, Body], overwrite: bool) -> int:
    """Write as many requests as one batch may hold, by `custom_id`. Returns how many."""
    count = size = 0
    with replacing(path, overwrite) as draft, draft.open("w", encoding="utf-8") as file:
        for name, body in bodies.items():
            request = {"custom_id": name, "method": "POST", "url": "/v1" + route(body)}
            line = json.dumps(request | {"body": body}) + "\n"
            if count == BATCH_REQUESTS or (size := size + len(line)) > BATCH_BYTES:
                break
            file.write(line)
            count += 1
    return count


def read_batch(paths: Sequence[PathLike]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line of Batch API output or error files, as its `custom_id` and its columns."""
    for path in paths:
        raw = load(path)
        if "custom_id" not in raw.columns or not {"response", "error"} & raw.columns.keys():
            raise WtvError(
                f"{path} is not Batch API output: it lacks custom_id or response. Give the "
                "finished batch's output file or error file."
            )
        cells = (raw.columns.get(name, [None] * len(raw)) for name in ("response", "error"))
        for name, response, error in zip(raw.columns["custom_id"], *cells, strict=True):
            yield str(name), _batch_reply(response if isinstance(response, dict) else {}, error)


def _batch_reply(response: dict[str, Any], error: Any) -> dict[str, Any]:
    status, body = response.get("status_code"), response.get("body")
    if error or status not in (200, None):
        error = error or (body.get("error", body) if isinstance(body, dict) else body)
        return failure(f"HTTP {status}: {describe(error)}" if status else describe(error))
    try:
        return read_reply(body)
    except BadReply as fault:
        return failure(str(fault))


def describe(error: Any) -> str:
    """An API's error object as one line."""
    if isinstance(error, dict) and error.get("message"):
        return f"{error['message']}" + (f" ({error['code']})" if error.get("code") else "")
    return str(error)
