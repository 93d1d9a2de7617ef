"""The files of the Batch API: requests to upload, and the output that comes back."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from wtv.errors import WtvError
from wtv.io.files import PathLike, replacing
from wtv.io.formats import load
from wtv.remote.chat import as_columns, read_reply
from wtv.remote.connection import Body, route
from wtv.remote.faults import Failed, describe

MOST_REQUESTS = 50_000
MOST_BYTES = 200_000_000


def write_requests(path: PathLike, bodies: Mapping[str, Body], overwrite: bool) -> int:
    """Write as many requests as one batch may hold, by `custom_id`. Returns how many."""
    count = size = 0
    with replacing(path, overwrite) as draft, draft.open("w", encoding="utf-8") as file:
        for name, body in bodies.items():
            request = {"custom_id": name, "method": "POST", "url": route(body)}
            line = json.dumps(request | {"body": body}) + "\n"
            size += len(line)
            if count == MOST_REQUESTS or size > MOST_BYTES:
                break
            file.write(line)
            count += 1
    return count


def read_outputs(paths: Sequence[PathLike]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line of output or error files, as its `custom_id` and an answer's columns."""
    for path in paths:
        raw = load(path)
        if "custom_id" not in raw.columns or not {"response", "error"} & raw.columns.keys():
            raise WtvError(
                f"{path} is not Batch API output: it lacks custom_id or response. Give the "
                "finished batch's output file or error file."
            )
        responses = raw.columns.get("response", [None] * len(raw))
        errors = raw.columns.get("error", [None] * len(raw))
        for name, response, error in zip(raw.columns["custom_id"], responses, errors, strict=True):
            result = _result(response if isinstance(response, dict) else {}, error)
            yield str(name), as_columns(result)


def _result(response: dict[str, Any], error: Any) -> dict[str, Any] | Failed:
    status, body = response.get("status_code"), response.get("body")
    if error or status not in (200, None):
        fault = describe(error or (body.get("error", body) if isinstance(body, dict) else body))
        return Failed(f"HTTP {status}: {fault}" if status else fault)
    try:
        return read_reply({}, body)
    except Failed as failure:
        return failure
