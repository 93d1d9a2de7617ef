"""New numbers for a word problem whose solution has calculator notes, as GSM8K's have."""

import random
import re
from collections.abc import Iterator, Mapping
from decimal import Context, Decimal
from fractions import Fraction
from itertools import combinations

from wtv.problems.calculation import LARGEST_COUNT, Calculation, is_in_cents, read_calculation
from wtv.problems.quantities import Quantity, ceiling

MOST_CANDIDATES = 60  # new values that are tried for one number
LARGEST = 10**15  # a longer run of digits is a code, and no quantity

# In such a problem a small number may count the items that the text goes on to list.
_LISTS_ITEMS = re.compile(
    r"\b(first|second|third|fourth|fifth|last|final|average|mean|one of|another|respectively"
    r"|(mon|tues|wednes|thurs|fri|satur|sun)day)\b|:",
    re.IGNORECASE,
)
# Here the method depends on which of two values is the larger.
_COMPARES = re.compile(
    r"\b(over|above|below|under|beyond|exceed\w*|excess|at (least|most)|up to|or (more|less|fewer)"
    r"|(more|less|fewer|greater|longer) than \$?\d|max\w*|min(imum)?|limit\w*|overtime|enough"
    r"|cheap\w*|best|better|choos\w+|cho(se|ice)|\w{3,}est|most|first \$?\d+|capacity"
    r"|holds?|fits?)\b",
    re.IGNORECASE,
)
_HAS_PARTS = re.compile(r"\bthe (other|remaining) \d|\d of (them|th[eo]se|whom)\b", re.IGNORECASE)
_GRAINS = [Fraction(10) ** power / part for power in range(9, -3, -1) for part in (1, 2)][:-1]
_VOWEL_SOUND = re.compile(r"8|1[18](\D|$)")


def renumbered(
    problem: str, solution: str, answer: str, rng: random.Random
) -> Iterator[tuple[str, str]]:
    """The problem with one number changed, and its new answer. The nearest changes come first."""
    calculation = read_calculation(problem, solution, answer)
    if calculation is None:
        return
    free = [q for q in calculation.quantities if is_free(problem, calculation, q)]
    changes = [(q, value) for q in free for value in _candidates(problem, q, rng)]
    rng.shuffle(changes)
    changes.sort(key=lambda change: _remoteness(*change))
    for quantity, value in changes:
        new = new_answer(problem, calculation, {quantity: value})
        if new is not None and new != calculation.answer:
            start, end = quantity.span
            yield problem[:start] + _like(quantity.written, value) + problem[end:], _decimal(new)


def is_free(problem: str, calculation: Calculation, quantity: Quantity) -> bool:
    """Whether a number has one role, which the calculation shows in full."""
    value, uses = quantity.value, calculation.uses(quantity.value)
    namesakes = [other for other in calculation.quantities if value in other.forms]
    if not quantity.is_plain or not uses or len(namesakes) > 1 or value in calculation.known:
        return False
    if value >= LARGEST:
        return False
    is_price = problem[: quantity.span[0]].endswith("$")
    if value.denominator == 1 and value <= LARGEST_COUNT:
        # Any of several uses may be a count that the solution's author made.
        if uses > 1 and value <= 4:
            return False
        if not is_price and value <= 7 and _LISTS_ITEMS.search(problem):
            return False
    return calculation.is_self_contained(quantity)


def new_answer(
    problem: str, calculation: Calculation, new: Mapping[Quantity, Fraction]
) -> Fraction | None:
    """The answer with these numbers, or None if the solution's method may not give it."""
    results = calculation.results_with(new)
    if results is None or not is_in_cents(results[-1]):
        return None
    if _HAS_PARTS.search(problem) and any(_is_in_an_unused_sum(calculation, q) for q in new):
        return None
    if _COMPARES.search(problem):
        pairs = [(q.value, new.get(q, q.value)) for q in calculation.quantities if q.is_plain]
        pairs += zip((step.result for step in calculation.steps), results, strict=True)
        for (old, now), (other_old, other_now) in combinations(pairs, 2):
            if old != other_old and (old - other_old) * (now - other_now) <= 0:
                return None
    return results[-1]


def _is_in_an_unused_sum(calculation: Calculation, quantity: Quantity) -> bool:
    """As 3 is in `5 friends: 2 of them ..., the other 3 ...`, if the solution never needs the 5."""
    others = [other.value for other in calculation.quantities if other is not quantity]
    for pair in combinations(others, 2):
        low, middle, high = sorted((*pair, quantity.value))
        if low + middle == high and any(calculation.uses(v) < others.count(v) for v in pair):
            return True
    return False


def _candidates(problem: str, quantity: Quantity, rng: random.Random) -> list[Fraction]:
    """Values from half to three times the old one, and about as round."""
    old = quantity.value
    grain = next((g for g in _GRAINS if old % g == 0 and (old >= 4 * g or g == 1)), None)
    if grain is None or not old:
        return []
    multiples = range(int(old / grain / 2) + 1, int(3 * old / grain) + 1)
    drawn = rng.sample(multiples, min(len(multiples), MOST_CANDIDATES))
    values = {grain * multiple for multiple in drawn} | {2 * old, 3 * old}
    most = ceiling(problem, quantity) or 3 * old
    values = {value for value in values - {old, 1} if value <= most}  # 1 would need a singular
    if article := re.search(r"\b(an?) \$?\Z", problem[: quantity.span[0]].lower()):
        needs_an = article[1] == "an"
        values = {v for v in values if bool(_VOWEL_SOUND.match(_decimal(v))) == needs_an}
    return sorted(values)


def _remoteness(quantity: Quantity, value: Fraction) -> tuple[bool, bool]:
    """A near value keeps the story plausible, and one of equal length keeps the tokens aligned."""
    is_far = 2 * value > 3 * quantity.value
    return is_far, len(str(int(value))) != len(str(int(quantity.value)))


def _decimal(value: Fraction) -> str:
    digits = len(str(value.numerator)) + 20  # the default precision would round a long answer
    return f"{Context(digits).divide(value.numerator, value.denominator):f}"


def _like(written: str, value: Fraction) -> str:
    """A value in the style of another number: with its commas, and its cents."""
    has_cents = re.search(r"\.\d\d\Z", written)
    places = 2 if has_cents else len(_decimal(value).partition(".")[2])
    commas = "," if "," in written else ""
    return format(Decimal(_decimal(value)), f"{commas}.{places}f")
