"""The rows of gpu_check.py's table."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

Check = dict[str, Any]


def row(check: str, value: Any, target: str | None = None, ok: bool | None = None) -> Check:
    """`ok` is None for a figure that is only reported."""
    if isinstance(value, np.generic):
        value = value.item()
    return {"check": check, "value": value, "target": target, "ok": ok if ok is None else bool(ok)}


def guarded(name: str, make: Callable[[], Check | Iterable[Check]]) -> Iterator[Check]:
    """The row or rows of `make`. A crash becomes a failed row, so that it hides no other check."""
    try:
        made = make()
        yield from [made] if isinstance(made, dict) else made
    except Exception as error:
        traceback.print_exc()
        yield row(name, repr(error)[:80], "runs", False)
