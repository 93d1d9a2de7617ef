"""Cut problems: a problem's beginning, without a number that its answer depends on.

No reasoning leads from a cut problem to the whole one's answer, so a model that gives that answer
more often than chance has recalled it (Wu et al. 2025, arXiv 2507.10532). A blanked problem keeps
all but that number. It looks more like what a model was trained on, and so prompts a learnt
calculation more often.
"""

import re
from collections import Counter
from fractions import Fraction

from wtv.problems.quantities import Quantity, stated

MOST_KEPT = 0.7  # of a problem's words
FEWEST_WORDS = 5  # a shorter beginning does not say which problem is meant
# A model fills these in by itself, as in "x^2", "to the nearest 10" or "modulo 1000".
STOCK_NUMBERS = {0, 1, 2, 10, 100, 1000}
DIAGRAM = re.compile(r"\[asy\].*?(?:\[/asy\]|\Z)", re.S)
_CJK = "\u3040-\u9fff"
WORD = re.compile(rf"[{_CJK}]|[^\s{_CJK}]+")
FORMULA = re.compile(r"\$[^$]*[\\^_=][^$]*\$|\\\[.*?\\\]|\\\(.*?\\\)", re.S)
BLANK = "X"


def _needed(problem: str, solution: str | None) -> list[Quantity]:
    """The first mention of each number that habit does not give, and that any solution uses."""
    used = {number.value for number in stated(solution)} if solution else None
    first: dict[Fraction, Quantity] = {}
    for number in stated(DIAGRAM.sub(lambda drawing: " " * len(drawing[0]), problem)):
        first.setdefault(number.value, number)
    return [
        number
        for value, number in first.items()
        if value not in STOCK_NUMBERS
        and not problem.endswith(("_", "_{"), 0, number.span[0])  # an index
        and (used is None or number.forms & used)
    ]


def cut(problem: str, solution: str | None = None) -> str | None:
    """The longest beginning that leaves out a needed number, or None if there is none.

    It ends before a diagram's code, which may give the whole problem away.
    """
    needed, words = _needed(problem, solution), list(WORD.finditer(problem))
    if not needed:
        return None
    diagram = DIAGRAM.search(problem)
    latest = min(needed[-1].span[0], diagram.start() if diagram else len(problem))
    kept = [word for word in words[: int(len(words) * MOST_KEPT)] if word.end() <= latest]
    return problem[: kept[-1].end()] if len(kept) >= FEWEST_WORDS else None


def blanked(problem: str, solution: str | None = None) -> str | None:
    """A word problem with an X for its last needed number, or None if there is none.

    A formula or a diagram may imply its own numbers, so a problem with either gets no blank.
    """
    if FORMULA.search(problem) or DIAGRAM.search(problem):
        return None
    mentions = Counter(number.value for number in stated(problem))
    needed = [number for number in _needed(problem, solution) if mentions[number.value] == 1]
    if not needed:
        return None
    start, end = needed[-1].span
    return problem[:start] + BLANK + problem[end:]
