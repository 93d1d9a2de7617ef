"""Try a fast path, and go on without it, saying why, if it fails or gives other results."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from wtv.messages import log


class Unfit(Exception):
    """A check has found that a fast path does not suit this model. The message says why."""


def reason(error: Exception) -> str:
    """One line on why a fast path was given up."""
    if isinstance(error, Unfit):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200].rstrip('.')}"


@contextmanager
def if_it_works(
    tuning: AbstractContextManager[bool], check: Callable[[], object], name: str
) -> Iterator[bool]:
    """Hold `tuning` open if entering it and `check` both succeed. Yields whether it is in use.

    `tuning` yields whether it changed anything. If not, there is nothing to check.
    """
    with ExitStack() as stack:
        try:
            in_use = stack.enter_context(tuning)
            if in_use:
                check()
        # A missing compiler, or a model that the path was not written for, can fail in any way.
        except Exception as error:
            stack.close()
            log.warning("Going on without %s: %s.", name, reason(error))
            in_use = False
        yield in_use
