"""Progress on stderr: a bar on a terminal, plain lines in a batch job's log."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from wtv.messages import log

SECONDS_BETWEEN_LINES = 15.0
# The time left is shown once this share of the units is done, or this many.
TELLING_SHARE, TELLING_UNITS = 0.1, 2000

_tokens = 0
_later_work = 0.0


def count_tokens(count: int) -> None:
    """Long work calls this after each step, so that progress shows before any unit has ended."""
    global _tokens
    _tokens += count


def counted_tokens() -> int:
    """How many tokens this process has generated or scored."""
    return _tokens


@contextmanager
def followed_by(ratio: float) -> Iterator[None]:
    """In this block, a bar also tells the time left with later stages of `ratio` times its work."""
    global _later_work
    before, _later_work = _later_work, ratio
    try:
        yield
    finally:
        _later_work = before


class Pace:
    """The time left, at the pace of the later half of what is done.

    Answers that grow side by side finish together, after a long wait. The pace since the start
    would promise a day for half an hour's work.
    """

    def __init__(self, total: int, start: float) -> None:
        self._total, self._marks = total, deque([(start, 0)])

    def left(self, now: float, done: int) -> timedelta | None:
        self._marks.append((now, done))
        while len(self._marks) > 2 and 2 * self._marks[1][1] <= done:
            self._marks.popleft()
        then, before = self._marks[0]
        if done <= before or done < min(TELLING_SHARE * self._total, TELLING_UNITS):
            return None
        return timedelta(seconds=round((self._total - done) * (now - then) / (done - before)))


@contextmanager
def progress(total: int, unit: str) -> Iterator[Callable[..., None]]:
    """Yield a function that counts finished units. It may be called from one other thread.

    Its second argument, if any, is the number of tokens that have been generated so far.
    """
    start = printed = time.monotonic()
    done, pace = 0, Pace(total, start)
    left: timedelta | None = None
    bar = Progress(
        BarColumn(bar_width=20),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        redirect_stdout=False,
    )
    task = bar.add_task(f"0 of {total:,} {unit}", total=total)

    def advance(count: int, tokens: int = 0) -> None:
        nonlocal done, printed, left
        done += count
        now = time.monotonic()
        left = pace.left(now, done) if count else left
        line = f"{done:,} of {total:,} {unit}"
        if tokens:
            line += f", {tokens:,} tokens, {_speed(tokens, now - start)} tokens/s"
        elif done:
            line += f", {_speed(done, now - start)} {unit}/s"
        if left is not None:
            line += f", {left} left"
        if left is not None and _later_work:
            later = _later_work * (now - start + left.total_seconds())
            line += f", {left + timedelta(seconds=round(later))} in all"
        bar.update(task, completed=done, description=line)
        if bar.disable and (now - printed >= SECONDS_BETWEEN_LINES or (count and done == total)):
            printed = now
            log.info(line)

    if bar.disable:
        yield advance
    else:
        with bar:
            yield advance


def _speed(amount: int, seconds: float) -> str:
    rate = amount / max(seconds, 1e-9)
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
