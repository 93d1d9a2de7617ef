"""A process that compares answers: one JSON job a line in, one result a line out.

It loads SymPy once and forks a child to do the work. The kernel kills a child that passes the
time limit, even inside one long multiplication, and the next fork is ready at once. The limit
is on processor time, so that a busy machine gives the same verdicts as an idle one.
"""

import json
import logging
import os
import resource
import signal
import sys
from contextlib import suppress

import psutil

from wtv.grading.compare import compare, vote
from wtv.grading.context import Context


def _work(seconds: float, memory: int) -> None:
    with suppress(ValueError, OSError):  # a lower limit is in force already
        cap = psutil.Process().memory_info().vms + memory
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for line in sys.stdin:
        reference, answer, fields = json.loads(line)
        context = Context(*fields)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            if reference is None:
                result: tuple[bool | None, str] = None, vote(answer, context)
            else:
                result = compare(reference, answer, context)
        except MemoryError:
            result = None, "memory limit"
        except Exception:  # SymPy raises many kinds on input that it cannot handle
            result = None, "not understood"
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), flush=True)


def main(seconds: float, memory: int) -> None:
    logging.disable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    compare(r"\frac{x^2}{2} + \sqrt{8}", r"2\sqrt{2} + 0.5x^{2}")  # SymPy's first use is slow
    while True:
        if os.fork() == 0:
            try:
                _work(seconds, memory)
            finally:
                os._exit(0)
        status = os.wait()[1]
        if not os.WIFSIGNALED(status):
            return
        late = os.WTERMSIG(status) == signal.SIGPROF
        print(json.dumps([None, "time limit" if late else "memory limit"]), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
