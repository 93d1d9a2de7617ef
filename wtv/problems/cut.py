"""Cut problems: a problem's beginning, without a number that its answer depends on.

No reasoning leads from a cut problem to the whole one's answer, so a model that gives that answer
more often than chance has recalled it (Wu et al. 2025, arXiv 2507.10532).
"""

import re

from wtv.problems.quantities import Quantity, stated

MOST_KEPT = 0.7  # of a problem's words
FEWEST_WORDS = 5  # a shorter beginning does not say which problem is meant
# A model fills these in by itself, as in "x^2", "to the nearest 10" or "modulo 1000".
STOCK_NUMBERS = {0, 1, 2, 10, 100, 1000}
DIAGRAM = re.compile(r"\[asy\].*?(?:\[/asy\]|\Z)", re.S)
_CJK = "\u3040-\u9fff"
WORD = re.compile(rf"[{_CJK}]|[^\s{_CJK}]+")


def new_numbers(problem: str, start: int) -> list[Quantity]:
    """The numbers from the offset `start` on that neither the text before it nor habit gives."""
    numbers = stated(DIAGRAM.sub(lambda drawing: " " * len(drawing[0]), problem))
    given = {number.value for number in numbers if number.span[0] < start} | STOCK_NUMBERS
    return [number for number in numbers if number.span[0] >= start and number.value not in given]


def cut(problem: str, solution: str | None = None) -> str | None:
    """The longest beginning that leaves out a new number, or None if there is none.

    Where there is a solution, it must use that number. A diagram's code is never cut into, since
    it may give the whole problem away.
    """
    used = {number.value for number in stated(solution)} if solution else None
    diagram = DIAGRAM.search(problem)
    words = list(WORD.finditer(problem))
    for kept in range(int(len(words) * MOST_KEPT), FEWEST_WORDS - 1, -1):
        end = words[kept - 1].end()
        if diagram and end > diagram.start():
            continue
        if any(used is None or number.forms & used for number in new_numbers(problem, end)):
            return problem[:end]
    return None
