"""How much it says that two texts share a word or a number: its rarity, in nats."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

from wtv.labels.matching.sentences import CJK

RAREST = 6.5
ONE_CHARACTER = 4.0  # of Chinese, Japanese or Korean, which is less than a word
SMALLEST_SET = 100  # what two of three problems share need not be common
# Each line has a weight and the terms that have it. scripts/experiments/overlap/fit.py writes it.
COMMON_TERMS = Path(__file__).parent.parent / "data" / "common_terms.txt"


class Weights(dict[str, float]):
    """A term is as common as in math problems at large, or as in these problems if that is more.

    The searched texts play no part, so a pair gets one verdict wherever it is met.
    """

    def __init__(self, problems: Collection[Iterable[str]]) -> None:
        super().__init__(_common_terms())
        size = len(problems) + SMALLEST_SET
        for term, count in Counter(term for terms in problems for term in terms).items():
            self[term] = min(self[term], math.log(size / (count - 1)) if count > 1 else RAREST)

    def __missing__(self, term: str) -> float:
        return ONE_CHARACTER if len(term) == 1 and term >= CJK[0] else RAREST

    def total(self, terms: Iterable[str]) -> float:
        return math.fsum(map(self.__getitem__, terms))  # a plain sum would depend on a set's order

    def above(self, floor: float, terms: Iterable[str]) -> float:
        return math.fsum(max(self[term] - floor, 0) for term in terms)


@cache
def _common_terms() -> dict[str, float]:
    lines = map(str.split, COMMON_TERMS.read_text(encoding="utf-8").splitlines())
    return {term: float(weight) for weight, *terms in lines for term in terms}
