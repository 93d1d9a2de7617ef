"""Whether a passage holds one problem: word for word, reworded, or with other numbers."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from math import log, sqrt
from operator import mul
from typing import Literal, NamedTuple, TypeAlias

from rapidfuzz.distance import Indel, LCSseq

from wtv.labels.matching.sentences import Sentence
from wtv.labels.matching.weights import Weights

Kind: TypeAlias = Literal["verbatim", "reworded", "other numbers", "none"]
KINDS: tuple[Kind, ...] = ("verbatim", "reworded", "other numbers", "none")  # the closest first

MOST_LINES = 40  # of one rewording
UNSHARED_COST = 0.1  # of a term in the passage that the problem lacks, against one that it has
ORDINARY_WEIGHT = 2.0  # a word counts as rare by what it weighs above this
SAME_WORDING = 0.75
STOCK_PHRASE = 12.0  # a wording with less in rare words fits many problems
WITHOUT_NUMBERS = 0.6  # the share of its words that a rewording keeps, if it has no number to keep


class Statement:
    """A problem, an answer, or those sentences of a passage that may restate a problem."""

    def __init__(self, parts: Sequence[Sentence]) -> None:
        self.start, self.end = (parts[0].start, parts[-1].end) if parts else (0, 0)
        self.spelling = "".join(part.spelling for part in parts)
        self.words = [word for part in parts for word in part.words]
        self.numbers = [number for part in parts for number in part.numbers]
        self.operators = [sign for part in parts for sign in part.operators]
        self.amounts = {amount for part in parts for amount in part.amounts}
        self.has_formula = any(sign != "/" for sign in self.operators)
        self.terms = {*self.words, *self.numbers}


class Evidence(NamedTuple):
    """The signs that a passage rewords a problem. Counts and weights enter by their roots."""

    words: float  # the logarithm of the share of the problem's words that the passage has
    rare_words: float
    length_gap: float  # the logarithm of the ratio of the longer text's words to the shorter's
    numbers: float
    moved_numbers: float  # those to drop or add, to get the same sequence
    has_formula: float  # formulas share their small numbers by chance more often than stories do
    operators: float
    other_operators: float
    amounts: float
    other_amounts: float
    edited: float  # how alike the wordings are, cubed, if a number or an operator was replaced
    same_answer: float
    rare_answer: float  # its numbers that are not the problem's own
    other_answer: float
    steps: float  # the intermediate results that the two solutions share

    @property
    def score(self) -> float:
        """Log-odds, by a logistic regression from scripts/experiments/overlap/fit.py."""
        return INTERCEPT + sum(map(mul, self, FACTORS))


FACTORS = Evidence(
    words=0.95,
    rare_words=0.52,
    length_gap=-1.64,
    numbers=1.69,
    moved_numbers=-1.53,
    has_formula=-0.15,
    operators=0.22,
    other_operators=-0.66,
    amounts=1.33,
    other_amounts=-0.82,
    edited=-7.62,
    same_answer=1.14,
    rare_answer=0.61,
    other_answer=-3.59,
    steps=0.51,
)
INTERCEPT = -2.89
REWORDED = 0.0  # the least score


def copy_in(problem: Statement, passage: Sequence[Sentence]) -> Statement | None:
    """The sentences that spell out the problem. `2+2` is no copy where it goes on as `2+25`."""
    spelling, wanted = "".join(part.spelling for part in passage), problem.spelling
    start = spelling.find(wanted) if wanted else -1
    while start >= 0:
        end = start + len(wanted)
        bounds = [0, *accumulate(len(part.spelling) for part in passage)]
        begins = start in bounds or wanted[:3].isalpha() or spelling[start - 1].isalpha()
        if begins and (end in bounds or spelling[end : end + 3].isalpha()):
            parts = zip(passage, bounds, bounds[1:], strict=False)
            return Statement([part for part, low, high in parts if low < end and high > start])
        start = spelling.find(wanted, start + 1)
    return None


def closest(
    problem: Statement, text: str, passage: Sequence[Sentence], weights: Weights
) -> Statement:
    """The lines of a text that are most like the problem, without an instruction or a solution.

    A line counts whole, or else any problem could find a like sentence in some longer one. Only a
    line that is far longer than the problem, as in a document, is taken sentence by sentence.
    """
    lines: list[list[Sentence]] = []
    for before, part in zip([None, *passage], passage, strict=False):
        is_label = part.spelling in ("answer", "solution", "a")
        if before is None or is_label or "\n" in text[before.end - 1 : part.start + 2]:
            lines.append([])
        lines[-1].append(part)
    longest = 3 * (problem.end - problem.start) + 400
    units = [
        unit
        for line in lines
        for unit in ([line] if line[-1].end - line[0].start < longest else [[p] for p in line])
    ]
    terms = [{term for part in unit for term in (*part.words, *part.numbers)} for unit in units]
    best = (0.0, 0, -len(units))
    for first in range(len(units) if len(units) > 1 else 0):
        gain, seen = 0.0, set[str]()
        for last in range(first, min(first + MOST_LINES, len(units))):
            new = terms[last] - seen
            seen |= new
            gain += weights.total(new & problem.terms)
            gain -= weights.total(new - problem.terms) * UNSHARED_COST
            best = max(best, (gain, first, -last - 1))
            if gain <= 0:
                break
    return Statement([part for unit in units[best[1] : -best[2]] for part in unit])


def weigh(problem: Statement, other: Statement, weights: Weights) -> Evidence:
    """What the two texts alone show. The caller adds what their answers and solutions do."""
    words = set(problem.words)
    shared = words.intersection(other.words)
    share = weights.total(shared) / (weights.total(words) + 3)
    numbers = Counter(problem.numbers) & Counter(other.numbers)
    operators = (Counter(problem.operators) & Counter(other.operators)).total()
    kept = numbers.total() + operators
    is_edited = all(len(each.numbers) + len(each.operators) > kept for each in (problem, other))
    # A rewording is free to add or drop a `one`.
    ours, theirs = ([n for n in each.numbers if n != "1"] for each in (problem, other))
    return Evidence(
        words=log(0.03 + share) if words else 0.0,
        rare_words=sqrt(weights.above(ORDINARY_WEIGHT, shared)),
        length_gap=abs(log((len(problem.words) + 5) / (len(other.words) + 5))),
        numbers=sqrt(weights.total(n for n in numbers for _ in range(min(numbers[n], 2)))),
        moved_numbers=sqrt(Indel.distance(ours, theirs)),
        has_formula=problem.has_formula or other.has_formula,
        operators=sqrt(operators),
        other_operators=sqrt(len(problem.operators) + len(other.operators) - 2 * operators),
        amounts=sqrt(len(problem.amounts & other.amounts)),
        other_amounts=sqrt(len(problem.amounts ^ other.amounts)),
        edited=is_edited * _wording(problem, other) ** 3,
        same_answer=0.0,
        rare_answer=0.0,
        other_answer=0.0,
        steps=0.0,
    )


def _wording(problem: Statement, other: Statement) -> float:
    """The share of the problem's words that the other has in the same order."""
    return LCSseq.similarity(problem.words, other.words) / max(len(problem.words), 1)


def kind_of(problem: Statement, other: Statement, evidence: Evidence, least: float) -> Kind:
    """The verdict on sentences that are no copy. `least` is the score that new words need."""
    is_edited = evidence.edited >= (0.9 if evidence.same_answer else SAME_WORDING) ** 3
    has_support = evidence.numbers > 0 or evidence.words >= log(WITHOUT_NUMBERS)
    is_alike = evidence.rare_words**2 >= STOCK_PHRASE and _wording(problem, other) >= SAME_WORDING
    if has_support and not is_edited and evidence.score >= (REWORDED if is_alike else least):
        return "reworded"
    return "other numbers" if is_alike else "none"
