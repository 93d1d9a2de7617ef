"""One number or formula with its unit, compared by value."""

import random
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import Any

import sympy
from sympy.core.function import AppliedUndef

from wtv.grading.formulas import NotUnderstood, readings
from wtv.grading.notation import has_words
from wtv.grading.units import measured

INTEGER_NAMES = set("nmkNMK")
_DECIMAL = re.compile(r"(\d+)\.(\d+)")
_ORDINAL = re.compile(r"(\d+) ?(?:\^\{ ?)?(?:st|nd|rd|th)(?: ?\})?(?: [a-zA-Z]+)?")
_UNIT_STEPS = (10, 12, 60, 100, 1000, 3600, 10**6, 10**9)
_STEPS = (sympy.floor, sympy.ceiling, sympy.Mod, sympy.Abs, sympy.Max, sympy.Min)

Point = dict[Any, Any]


@dataclass(frozen=True)
class Scalar:
    value: Any  # a SymPy expression, unevaluated, with decimals as exact fractions
    slack: float = 0.0  # one unit of the last decimal place, relative to the number
    unit: str = ""  # "%", "°", "cm", ...
    others: tuple[Any, ...] = ()  # less usual readings of the same text, as x/2 is of 1/2x
    scale: int = 1  # the factor in `value` that a word such as "million" stood for


def read_scalar(text: str) -> Scalar:
    if ordinal := _ORDINAL.fullmatch(text):
        text = ordinal[1]
    if repeating := re.fullmatch(r"(-?\d+)\.(\d*) ?\\(?:overline|bar|dot)\{(\d+)\}", text):
        whole, fixed, cycle = repeating.groups()
        numerator = int(whole + fixed + cycle) - int(whole + fixed)
        return Scalar(sympy.Rational(numerator, int("9" * len(cycle) + "0" * len(fixed))))
    if numeral := re.fullmatch(r"(\d+) ?_\{?(\d+)\}?", text):
        return Scalar(sympy.Integer(int(numeral[1])), unit=f"base {numeral[2]}")
    if text.endswith(("%", "°")) and not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)|[%°].", text):
        return replace(read_scalar(text[:-1].strip()), unit=text[-1])
    if parts := measured(text):
        number, scale, unit = read_scalar(parts[0]), parts[1], parts[2]
        if not number.value.free_symbols:
            value = number.value * scale if scale > 1 else number.value
            return replace(number, value=value, unit=unit, scale=scale)
    if has_words(text):
        raise NotUnderstood
    slack = max((1 / max(int(a + b), 1) for a, b in _DECIMAL.findall(text) if int(b)), default=0)
    value, *others = readings(text)
    return Scalar(value, slack, others=tuple(others))


def same_scalar(reference: Scalar, answer: Scalar) -> bool | None:
    """True, False, or None where rounding, units or the variables' meaning leave it open."""
    verdict = in_every_reading(_same_amount, reference, answer)
    if verdict is False and (reference.scale == 1) != (answer.scale == 1):
        # The problem may have asked for the number of millions.
        unscaled = [replace(side, value=side.value / side.scale) for side in (reference, answer)]
        return False if _same_amount(*unscaled) is False else None
    return verdict


def in_every_reading(
    compare: Callable[[Scalar, Scalar], bool | None], a: Scalar, b: Scalar
) -> bool | None:
    """The verdict on the usual readings. It is false only if no other would overturn it."""
    meanings = ([replace(side, value=v) for v in (side.value, *side.others)] for side in (a, b))
    verdicts = (compare(*pair) for pair in product(*meanings))
    usual = next(verdicts)
    return None if usual is False and any(verdicts) else usual


def _same_amount(a: Scalar, b: Scalar) -> bool | None:
    verdict = _same_value(a, b)
    if a.unit == b.unit:
        return verdict
    if a.unit and b.unit:
        spellings = a.unit.rstrip("s") == b.unit.rstrip("s")
        return verdict if spellings else None
    marked, bare = (a, b) if a.unit else (b, a)
    if marked.unit.startswith("base "):
        return _same_numeral(marked, bare, verdict) if marked is a else None
    if marked.unit in ("%", "°"):
        factor = sympy.Rational(1, 100) if marked.unit == "%" else sympy.pi / 180
        converted = _same_value(replace(marked, value=marked.value * factor), bare)
        if verdict and not converted and bare.value.is_number and abs(bare.value) < 1:
            return None  # 0.5 is more likely a half than half a percent
        return any_of([verdict, converted])
    if verdict is False and bare.value.is_number and bare.value.doit() != 0:
        ratio = (marked.value / bare.value).doit()
        if any(ratio in (step, 1 / sympy.S(step)) for step in _UNIT_STEPS):
            return None  # the bare number may be in another unit
    return verdict


def _same_numeral(reference: Scalar, answer: Scalar, same_digits: bool | None) -> bool | None:
    """A reference in a base shows that the problem asks for it. The answer may still be in ten."""
    base = int(reference.unit.removeprefix("base "))
    value = sum(int(digit) * base**place for place, digit in enumerate(str(reference.value)[::-1]))
    return same_digits or (None if answer.value == value else same_digits)


def any_of(verdicts: Iterable[bool | None]) -> bool | None:
    seen = set()
    for verdict in verdicts:
        if verdict:
            return True
        seen.add(verdict)
    return None if None in seen else False


def all_of(verdicts: list[bool | None]) -> bool | None:
    if False in verdicts:
        return False
    return None if None in verdicts else True


def _same_value(reference: Scalar, answer: Scalar) -> bool | None:
    if reference.value == answer.value:
        return True
    a, b = reference.value.doit(), answer.value.doit()
    if a.has(sympy.nan, sympy.zoo) or b.has(sympy.nan, sympy.zoo):
        return None
    if a == b:
        return True
    if any(side.has(AppliedUndef, sympy.Integral) for side in (a, b)):
        return sympy.expand(a - b) == 0 or None
    slack = _slack(reference, answer)
    if not a.free_symbols and not b.free_symbols:
        return _same_number(a, b, slack)
    verdict = _same_formula(a, b, slack)
    return verdict if verdict or not _may_be_renamed(a, b, slack) else None


def _slack(a: Scalar, b: Scalar) -> Any:
    """How far apart rounding can put the two, as a function of their values."""

    def allowed(x: Any, y: Any) -> Any:
        gap = max(sympy.Rational(a.slack) * abs(x), sympy.Rational(b.slack) * abs(y))
        whole = any(s.value.is_Integer and abs(s.value) >= 10 for s in (a, b))
        # Just under one unit, so that 0.4 and 0.5 differ. 300 may be 299.94 rounded.
        return max(gap * (1 - sympy.Rational(1, 10**9)), 0.5 if gap and whole else 0)

    return allowed


def _same_number(a: Any, b: Any, slack: Any) -> bool | None:
    if a.is_infinite or b.is_infinite:
        return bool(a == b)
    difference = a - b
    if difference == 0:
        return True
    gap = abs(difference.evalf(15, maxn=600))
    if not gap.is_Number:
        return None
    # A true difference keeps its value as the precision grows; the noise of a hidden zero falls.
    if not difference.is_Rational:
        finer = abs(difference.evalf(30, maxn=900))
        if gap == 0 or abs(gap - finer) > gap / 1000:
            return True
    return None if gap < slack(abs(a.evalf(30)), abs(b.evalf(30))) else False


def _same_formula(a: Any, b: Any, slack: Any) -> bool | None:
    """Compare at sample points. Formulas that agree at only some of them are undecided."""
    symbols = sorted(a.free_symbols | b.free_symbols, key=str)
    whole = _agreement(a, b, _whole_points(symbols, _sizes(a, b)), slack)
    if whole == {True} and {symbol.name for symbol in symbols} <= INTEGER_NAMES:
        return True
    verdicts = whole | _agreement(a, b, _real_points(symbols, signed=False), slack)
    if verdicts == {True}:
        verdicts |= _agreement(a, b, _real_points(symbols, signed=True), slack)
    return verdicts.pop() if len(verdicts) == 1 else None


def _agreement(a: Any, b: Any, points: Iterator[Point], slack: Any) -> set[bool | None]:
    verdicts: set[bool | None] = set()
    for point in points:
        x, y = a.xreplace(point).doit(), b.xreplace(point).doit()
        u, v = x.evalf(50), y.evalf(50)
        # Outside their domain formulas are undefined, or both zero like two binomials.
        if not (u.is_finite and v.is_finite) or x == y == 0:
            continue
        if (u.is_real and v.is_real) or a.has(sympy.I) or not x.has(sympy.Float):
            is_close = not (x - y).is_Rational and abs(u - v) <= abs(u) * 1e-40
            verdicts.add(bool(is_close) or _same_number(x, y, slack))
    return verdicts


def _sizes(a: Any, b: Any) -> list[int]:
    """A formula with steps is tried at every small remainder and, unless it explodes, far out."""
    if not (a.has(*_STEPS) or b.has(*_STEPS)):
        return list(range(7, 13))
    powers = a.atoms(sympy.Pow) | b.atoms(sympy.Pow)
    explodes = any(power.exp.free_symbols for power in powers) or any(
        side.has(sympy.factorial, sympy.Sum, sympy.Product) for side in (a, b)
    )
    return [*range(1, 25), *([] if explodes else [61, 360, 2027, 5040, 100003])]


def _whole_points(symbols: list[Any], sizes: list[int]) -> Iterator[Point]:
    draw = random.Random(0)
    for size in sizes:
        values = [size, *draw.sample(range(size + 1, size + 9 + len(symbols)), len(symbols) - 1)]
        for order in dict.fromkeys([tuple(values), tuple(reversed(values))]):
            yield dict(zip(symbols, map(sympy.Integer, order), strict=True))


def _real_points(symbols: list[Any], signed: bool) -> Iterator[Point]:
    draw = random.Random(0)
    for size in range(1, 8):
        # The bits of 1 to 7 give three variables every mix of signs.
        bits = [(size >> (place % 3)) & 1 for place in range(len(symbols))]
        signs = [-1 if signed and bit else 1 for bit in bits]
        values = [sympy.Float(sign * draw.uniform(0.05, size * size / 4), 80) for sign in signs]
        yield dict(zip(symbols, values, strict=True))


def _may_be_renamed(a: Any, b: Any, slack: Any) -> bool:
    """Whether letters that only one side uses can explain a difference."""
    ours, theirs = a.free_symbols - b.free_symbols, b.free_symbols - a.free_symbols
    if not theirs:
        # `5 m` against 5 may be metres, and `x + C` against x an arbitrary constant.
        dropped = a.subs({s: int(s.name not in "cC") for s in ours if s.name in "msghLNJVWKcC"})
        if dropped.is_number and b.is_number:
            return _same_number(dropped, b, slack) is not False or a.is_Symbol
        return bool(ours) and (a.is_Symbol or sympy.expand(dropped - b) == 0)
    if len(ours) != len(theirs) or len(ours) > 3:
        return True
    return any(
        _same_formula(a, b.xreplace(dict(zip(order, ours, strict=True))), slack) is not False
        for order in permutations(theirs)
    )


def same_family(reference: Scalar, answer: Scalar, names: set[str]) -> bool | None:
    """Whether two formulas run through the same functions as their arbitrary constants vary."""
    a, b = reference.value.doit(), answer.value.doit()
    constants = {symbol for symbol in a.free_symbols | b.free_symbols if symbol.name in names}
    symbols = sorted((a.free_symbols | b.free_symbols) - constants, key=str)
    ours, theirs = ([side.diff(c) for c in side.free_symbols & constants] for side in (a, b))
    is_linear = not any(part.free_symbols & constants for part in ours + theirs)
    if not is_linear or not symbols or a.free_symbols - constants != b.free_symbols - constants:
        return False if is_linear and symbols and _same_value(reference, answer) is False else None
    gap = (a - b).xreplace(dict.fromkeys(constants, sympy.S.Zero))
    verdicts = set()
    for start in (0.1, 2.1, -2.9):  # each stretch by itself, since a pole may lie between them
        draw = random.Random(0)
        points = [
            {symbol: sympy.Float(start + 0.8 * draw.random(), 80) for symbol in symbols}
            for _ in range(len(constants) + 3)
        ]
        *own, joint = (_rank(parts, points) for parts in (ours, theirs, [*ours, *theirs, gap]))
        # Where only one side spans the other, that other has left a constant out.
        verdicts.add((min(own) == joint or None) if max(own) == joint else False)
    is_rounded = (reference.slack or answer.slack) and True not in verdicts
    return None if len(verdicts) > 1 or is_rounded else verdicts.pop()


def _rank(functions: list[Any], points: list[Point]) -> int:
    """How many of the functions are linearly independent at the points."""
    rows = [[f.xreplace(point).evalf(80) for point in points] for f in functions]
    return sympy.Matrix(rows).rank(iszerofunc=lambda entry: abs(entry.evalf(80)) < 1e-45)


def fingerprint(scalar: Scalar) -> str:
    """Text that equal values share: the value, at one fixed point if it has variables."""
    value = scalar.value.doit()
    names = sorted(value.free_symbols, key=str)
    if value.is_Rational and max(abs(value.p), value.q) < 10**100:
        return str(value)
    point = {name: sympy.Rational(1009 + 212 * i, 97) for i, name in enumerate(names)}
    return " ".join([*map(str, names), str(value.evalf(20, subs=point))])
