"""What a template is: a function from random draws to a problem with two computed answers."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

from wtv.problems.people import MEN, WOMEN

T = TypeVar("T")
Answer = int | Fraction | str

LEVELS = (1, 2, 3)


@dataclass(frozen=True)
class Problem:
    """`answer` comes from the method that `solution` describes, and `check` from another."""

    text: str
    answer: Answer
    check: Answer
    solution: str = ""


class Draw:
    """A template's random choices. Words have their own seed, so new numbers keep the wording."""

    def __init__(self, level: int, words: str, numbers: str) -> None:
        self.level = level
        self._words = random.Random(words)
        self._numbers = random.Random(numbers)

    def number(self, low: int, high: int) -> int:
        """An integer from `low` to `high`, both included."""
        return self._numbers.randint(low, high)

    def sized(self, low: int, high: int) -> int:
        """Like `number` at level 1; the range is 3 and 9 times as wide at levels 2 and 3."""
        return self.number(low, low + (high - low) * 3 ** (self.level - 1))

    def pick(self, options: Sequence[T], count: int) -> list[T]:
        """Distinct items that bear on the answer."""
        return self._numbers.sample(options, count)

    def word(self, *options: str) -> str:
        """A word that does not bear on the answer."""
        return self._words.choice(options)

    def names(self, count: int) -> list[str]:
        return self._words.sample(WOMEN + MEN, count)


@dataclass(frozen=True)
class Template:
    name: str
    domain: str
    difficulty: int  # at level 1; each further level adds one
    make: Callable[[Draw], Problem]


def template(domain: str, difficulty: int = 1) -> Callable[[Callable[[Draw], Problem]], Template]:
    """Declare a template, named after its function."""
    return lambda make: Template(make.__name__, domain, difficulty, make)


def only(candidates: Iterable[T]) -> T:
    """The one result of a search. More or fewer mean that the problem is badly posed."""
    found = list(candidates)
    if len(found) != 1:
        raise ValueError(f"the search found {len(found)} solutions, not one")
    return found[0]


def latex(answer: Answer) -> str:
    if isinstance(answer, Fraction) and answer.denominator != 1:
        sign = "-" if answer < 0 else ""
        return rf"{sign}\frac{{{abs(answer.numerator)}}}{{{answer.denominator}}}"
    return str(answer)
