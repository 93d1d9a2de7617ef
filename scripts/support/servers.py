"""What the experiments with real servers share."""

import json
from collections.abc import Iterable
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import wtv

Check = tuple[str, bool]


def is_healthy(port: int) -> bool:
    with suppress(OSError):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def rows_of(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def solved(out: Path, problems: list[dict[str, str]], **options: Any) -> list[dict[str, Any]]:
    wtv.solve(problems, out=out, overwrite=True, **{"max_new_tokens": 16, **options})
    return rows_of(out)


def agree(ours: list[dict[str, Any]], theirs: list[dict[str, Any]], *columns: str) -> bool:
    pairs = [(a[name], b[name]) for a, b in zip(ours, theirs, strict=True) for name in columns]
    for own, other in pairs:
        if own != other:
            print(f"        {own!r} is not {other!r}")
    return all(own == other for own, other in pairs)


def report(checks: Iterable[Check]) -> None:
    """Print each check as it ends, and exit with status 1 if any has failed."""
    results = []
    for name, passed in checks:
        print(f"{'ok' if passed else 'FAILED':8}{name}", flush=True)
        results.append(passed)
    raise SystemExit(0 if all(results) else 1)
