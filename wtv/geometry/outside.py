"""Calls to outside libraries that layers on different threads must not make at once."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

_TURN = Lock()


@contextmanager
def alone_and_quiet() -> Iterator[None]:
    """One caller at a time, without warnings.

    numba's thread pool ends the process if two threads use it, and all threads share one filter
    of warnings.
    """
    with _TURN, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
