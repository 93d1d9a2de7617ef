"""Work that runs beside the main thread."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

Value = TypeVar("Value")


def in_thread(function: Callable[..., Value], *arguments: Any) -> Future[Value]:
    """Start a call. Unlike an executor's, it does not keep a program alive that has failed."""
    future: Future[Value] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def map_in_threads(
    function: Callable[[Any], Value], items: Sequence[Any], threads: int
) -> list[Value]:
    """`function` of each item, in order. Each thread takes one run of the items."""

    def work(run: Sequence[Any]) -> list[Value]:
        return [function(item) for item in run]

    size = max(1, math.ceil(len(items) / threads))
    futures = [in_thread(work, items[at : at + size]) for at in range(0, len(items), size)]
    return [value for future in futures for value in future.result()]
