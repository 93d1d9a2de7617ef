"""A worked solution as a calculation that can be done again with other numbers.

GSM8K's solutions carry calculator notes such as `<<16-3-4=9>>`. A note does not say where its
operands come from, so each operand is tied to every source that has its value: a number of the
problem, an earlier result, or a constant. New numbers have an answer only if those sources
still agree.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import product

from wtv.problems.quantities import Quantity, stated, taken_as_known

LONGEST_PROBLEM = 4000  # characters
LONGEST_STEP = 200  # characters
MOST_NUMBERS = 40
LARGEST_COUNT = 12  # a solution may count this many people or days that the problem only names

_NOTE = re.compile(r"<<([^<>=]*)=([^<>=]*)>>")
_ANSWER = re.compile(r"\$?\d[\d,]{0,20}(\.\d{1,9})?")
_ALGEBRA = re.compile(r"\b[Ll]et\b|>>[\d.]+[a-zA-Z]\b|\b[b-zB-Z]\s*=\s*[-\d$(<]")
_ROUNDING = re.compile(r"\bround(s|ed|ing)?\b(?![ -]trip)|nearest|remainder of \d", re.IGNORECASE)
# Solutions disagree on what "three times more" means, and slip on the hours between two times.
_READ_TWO_WAYS = re.compile(
    r"\b(times|twice|thrice) (more|less|\w+er)\b|\d ?[ap]\.?m\b", re.IGNORECASE
)
# Many solutions undo "30% more than" by taking 30% off.
_PERCENT_MORE = re.compile(r"(%|per ?cent) (more|\w+er) than", re.IGNORECASE)
_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


@dataclass(frozen=True)
class Step:
    """Operands and operators in postfix order, and the value after each of them."""

    terms: tuple[Fraction | type, ...]
    values: tuple[Fraction, ...]

    @property
    def result(self) -> Fraction:
        return self.values[-1]

    @property
    def operands(self) -> list[Fraction]:
        return [term for term in self.terms if isinstance(term, Fraction)]


@dataclass(frozen=True)
class Calculation:
    quantities: list[Quantity]
    known: set[Fraction]
    steps: list[Step]  # the last one gives the answer

    @property
    def answer(self) -> Fraction:
        return self.steps[-1].result

    def uses(self, value: Fraction) -> int:
        return sum(step.operands.count(value) for step in self.steps)

    def unsourced(self) -> set[Fraction]:
        """Operands that the solution's author worked out, or counted, without writing it down."""
        sources = self.known.union(*(quantity.forms for quantity in self.quantities))
        found = set()
        for step in self.steps:
            found |= set(step.operands) - sources
            sources.add(step.result)
        return found

    def results_with(self, new: Mapping[Quantity, Fraction]) -> list[Fraction] | None:
        """Each step's result with these numbers, or None if the method may no longer hold."""
        becomes: dict[Fraction, set[Fraction]] = {value: {value} for value in self.known}
        for quantity in self.quantities:
            for form in quantity.forms:
                becomes.setdefault(form, set()).add(new.get(quantity, form))
        results = []
        for step in self.steps:
            choices = {operand: becomes.get(operand, {operand}) for operand in step.operands}
            if any(len(values) > 1 for values in choices.values()):
                return None
            terms = [min(choices[t]) if isinstance(t, Fraction) else t for t in step.terms]
            values = _evaluate(terms)
            if values is None or not all(map(_is_alike, step.values, values)):
                return None
            becomes.setdefault(step.result, set()).add(values[-1])
            results.append(values[-1])
        return results

    def is_self_contained(self, quantity: Quantity) -> bool:
        """Whether all that hangs on a number is written down, and leads to the answer."""
        moving = {quantity.value}
        for place, step in enumerate(self.steps[:-1]):
            if moving.intersection(step.operands):
                moving.add(step.result)
                # A result that nothing uses was compared with something, or went in unwritten.
                if not any(step.result in later.operands for later in self.steps[place + 1 :]):
                    return False
        hidden = self.unsourced()
        others = moving | {Fraction(1)} | {q.value for q in self.quantities}
        pairs = product(moving, others) if hidden else ()
        return not any(hidden & _combined(one, other) for one, other in pairs)


def read_calculation(problem: str, solution: str, answer: str) -> Calculation | None:
    """The calculation of a solution, or None if it does not account for the answer in full."""
    if len(problem) > LONGEST_PROBLEM or not _ANSWER.fullmatch(answer):
        return None
    if not _NOTE.search(solution) or _ALGEBRA.search(solution):
        return None
    if _ROUNDING.search(f"{problem} {solution}") or _READ_TWO_WAYS.search(problem):
        return None
    found, quantities = list(_steps(solution)), stated(problem)
    steps = [step for step in found if step]
    if None in found or not steps or max(len(steps), len(quantities)) > MOST_NUMBERS:
        return None
    if _PERCENT_MORE.search(problem) and any(ast.Sub in step.terms for step in steps):
        return None
    calculation = Calculation(quantities, taken_as_known(problem), steps)
    if calculation.answer != Fraction(re.sub("[$,]", "", answer)):
        return None
    # A number that the solution ignores may hang on the others, or may have been overlooked.
    if any(q.is_plain and q.value != 1 and not calculation.uses(q.value) for q in quantities):
        return None
    if any(value.denominator > 1 or value > LARGEST_COUNT for value in calculation.unsourced()):
        return None
    return calculation


def _steps(solution: str) -> Iterator[Step | None]:
    """A step for each note, None for a note that is wrong, and the equations that have no note."""
    for sentence in re.split(r"\n|(?<=[a-z\d])\. ", solution):
        notes = _NOTE.findall(sentence)
        for expression, result in notes:
            yield _step(expression, result)
        if not notes and "=" in sentence and (step := _written_step(sentence)):
            yield step


def _written_step(sentence: str) -> Step | None:
    """The equation in a sentence such as `That is 3 boxes x $4/box = $12`."""
    text = re.sub(r"(?<=\d),(?=\d{3})|\$", "", sentence[-LONGEST_STEP:])
    text = re.sub(r"(?<![A-Za-z])[x×](?![A-Za-z])", "*", text).replace("–", "-").replace("÷", "/")
    text = re.sub(r"([\d.]+) ?%", r"(\1/100)", text)
    text = re.sub(r"/?[A-Za-z]+", " ", text)
    left, right = text.partition("=")[0], text.rpartition("=")[2]
    result = re.match(r"\s*\d*\.?\d+", right)
    starts = [match.start() for match in re.finditer(r"\(|(?<![\d.])\.?\d", left)]
    steps = (_step(left[start:], result[0]) for start in starts if result)
    return next((step for step in steps if step and len(step.terms) > 1), None)


def _step(expression: str, result: str) -> Step | None:
    if len(expression) + len(result) > LONGEST_STEP:
        return None
    try:
        terms = list(_postfix(ast.parse(expression.strip(), mode="eval").body))
        claimed = _evaluate(list(_postfix(ast.parse(result.strip(), mode="eval").body)))
    except (SyntaxError, ValueError):
        return None
    values = _evaluate(terms)
    is_right = values and claimed and values[-1] == claimed[-1]
    return Step(tuple(terms), tuple(values)) if values and is_right else None


def _postfix(node: ast.expr) -> Iterator[Fraction | type]:
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        yield from (*_postfix(node.left), *_postfix(node.right), type(node.op))
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.UAdd):
        yield from _postfix(node.operand)
    elif isinstance(node, ast.Constant) and type(node.value) in (int, float):
        yield Fraction(str(node.value))
    else:
        raise ValueError("not plain arithmetic")


def _evaluate(terms: list[Fraction | type]) -> list[Fraction] | None:
    """The value after each term, or None after a division by zero."""
    stack: list[Fraction] = []
    values = []
    for term in terms:
        if not isinstance(term, Fraction):
            right, left = stack.pop(), stack.pop()
            if term is ast.Div and not right:
                return None
            term = _OPERATORS[term](left, right)
        stack.append(term)
        values.append(term)
    return values


def _is_alike(old: Fraction, new: Fraction) -> bool:
    """Whether a value is as positive and as whole as it was, and a share is still a share."""
    if (old > 0, old < 0) != (new > 0, new < 0):
        return False
    if old.denominator == 1:
        return new.denominator == 1
    if is_in_cents(old) and not is_in_cents(new):
        return False
    return (old < 1) == (new < 1)


def is_in_cents(value: Fraction) -> bool:
    """Whether two decimal places hold a value."""
    return 100 % value.denominator == 0


def _combined(one: Fraction, other: Fraction) -> set[Fraction]:
    """All that one step in the head can make of two numbers."""
    quotients = {one / other, other / one} if one and other else set()
    return {one + other, abs(one - other), one * other} | quotients
