"""What a problem tells the rules about how its answer is to be read."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from wtv.grading.choices import names_an_option, options_in

_RATIO = re.compile(r"\bratios?\b|proportion|\bodds\b|\bscale\b|verhältnis|rapport|razón|比", re.I)
_TIME = re.compile(r"\b(?:time|when|clock|how long|hours?|minutes?|[ap]\.?m)\b", re.I)
_ORDER = re.compile(r"\b(?:order|arrang|rank|sort|sequence|permut|matri|word|string)|顺序", re.I)


class Context(NamedTuple):
    """Few problems differ in these, so that most comparisons can be shared among them."""

    options: tuple[str, ...] = ()  # of a multiple-choice problem, without their letters
    asks_ratio: bool = False
    asks_time: bool = False
    asks_order: bool = False
    listed: str = ""  # "numbers" or "texts", where the file holds the reference as a list


def context_of(
    problem: str, reference: str, answer: str, options: Sequence[str] = (), listed: str = ""
) -> Context:
    """`options` are the problem's own. Without them, they are looked for in its text."""
    if not options and (names_an_option(reference) or names_an_option(answer)):
        options = options_in(problem)
    has_colon = ":" in reference or ":" in answer
    has_capitals = reference != reference.lower()
    return Context(
        options=tuple(options),
        asks_ratio=has_colon and bool(_RATIO.search(problem)),
        asks_time=has_colon and bool(_TIME.search(problem)),
        asks_order=has_capitals and bool(_ORDER.search(problem)),
        listed=listed,
    )
