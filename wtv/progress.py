"""Progress on stderr: a bar on a terminal, plain lines in a batch job's log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 15.0


@contextmanager
def progress(total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished units. It may be called from one other thread."""
    start = printed = time.monotonic()
    done = 0
    bar = Progress(
        BarColumn(bar_width=20),
        TextColumn("{task.description}"),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        redirect_stdout=False,
    )
    task = bar.add_task(f"0 of {total:,} {unit}", total=total)

    def advance(count: int) -> None:
        nonlocal done, printed
        done += count
        now = time.monotonic()
        rate = max(done, 1e-9) / max(now - start, 1e-9)
        left = timedelta(seconds=round(min((total - done) / rate, 1e9)))
        speed = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
        line = f"{done:,} of {total:,} {unit}, {speed} {unit}/s, {left} left"
        bar.update(task, completed=done, description=line)
        if bar.disable and (now - printed >= SECONDS_BETWEEN_LINES or done == total):
            printed = now
            log.info(line)

    if bar.disable:
        yield advance
    else:
        with bar:
            yield advance
