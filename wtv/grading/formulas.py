r"""Read one formula of tidy LaTeX as an unevaluated SymPy expression. Unknown notation is refused.

The LaTeX parsers for SymPy give one reading and no sign of a second, and let a function without
brackets run on: they take `\sin x \cdot \cos x` for the sine of a product.
"""

import re
from enum import Enum, auto
from typing import Any

import sympy
from sympy.core.alphabets import greeks

from wtv.grading.notation import END

_NUMBER = r"\d+(?:\.\d+)?"
_LETTER = rf"[a-zA-Z]|\\(?:var)?(?i:{'|'.join(greeks)}|ell|hbar){END}"
_FUNCTION = rf"\\((?:arc?)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|Gamma(?= ?\()){END}"
_OF_SEVERAL = {"max": sympy.Max, "min": sympy.Min, "gcd": sympy.igcd, "lcm": sympy.ilcm}
_OPERATOR = rf"{_FUNCTION}|\\(?:sum|prod|int|{'|'.join(_OF_SEVERAL)}){END}"
_BRACKETS = {
    "(": (")", None),
    "[": ("]", None),
    "{": ("}", None),
    r"\{": (r"\}", None),
    "|": ("|", sympy.Abs),
    r"\lfloor": (r"\rfloor", sympy.floor),
    r"\lceil": (r"\rceil", sympy.ceiling),
}
_STARTS_A_FACTOR = (
    rf"[\d(\[{{]|{_LETTER}|{_OPERATOR}|\\(?:\{{|lfloor|lceil|frac|binom|sqrt|infty{END})"
)
_SLASH = rf"/|\\div{END}"
_CONSTANTS = {"e": sympy.E, "i": sympy.I, "pi": sympy.pi}
_NAMES_A_FUNCTION = re.compile(r"[fg]|phi|zeta|sigma|tau|\w+_[a-z]")


class NotUnderstood(Exception):
    """The text is not mathematics that the rules can read."""


class Reach(Enum):
    r"""How much a slash or a function takes where no brackets say: `1/2x`, `\sin x/2`."""

    USUAL = auto()  # a coefficient and its letters
    SHORT = auto()  # one factor
    LONG = auto()  # everything up to the next sign


def readings(text: str) -> list[Any]:
    """A formula's usual reading, and then any other that its writer may have meant."""
    found = [_Reader(text, Reach.USUAL).whole()]
    if re.search(f"{_SLASH}|{_FUNCTION}", text):
        found += [_Reader(text, reach).whole() for reach in (Reach.SHORT, Reach.LONG)]
    return list(dict.fromkeys(found))


def _times(*factors: Any) -> Any:
    return sympy.Mul(*factors, evaluate=False)


def _over(top: Any, bottom: Any) -> Any:
    if top.is_Integer and bottom.is_Integer:
        return top / bottom
    return _times(top, _power(bottom, sympy.S.NegativeOne))


def _power(base: Any, exponent: Any) -> Any:
    """The cube root of -8 is -2, where SymPy would take a complex one."""
    is_odd_root = exponent.is_Rational and exponent.q > 1 and exponent.q % 2
    if is_odd_root and base.is_negative:
        return _times((-1) ** (exponent.p % 2), _power(-base, exponent))
    return sympy.Pow(base, exponent, evaluate=False)


class _Reader:
    """A recursive descent, from sums down to single numbers and letters."""

    def __init__(self, text: str, reach: Reach) -> None:
        self._rest = text
        self._reach = reach
        self._closing = ""  # of the innermost open bracket
        self._indices: set[str] = set()  # the `i` of a sum is not the imaginary unit

    def whole(self) -> Any:
        value = self._sum()
        if self._take(":"):
            value = _over(value, self._sum())
        self._need("$")
        return value

    def _sees(self, pattern: str) -> re.Match[str] | None:
        return re.match(pattern, self._rest.lstrip())

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := self._sees(pattern):
            self._rest = found.string[found.end() :]
        return found

    def _need(self, pattern: str) -> re.Match[str]:
        if found := self._take(pattern):
            return found
        raise NotUnderstood

    def _sum(self) -> Any:
        terms = [self._product()]
        while self._sees("[-+]"):
            terms.append(self._product())
        return sympy.Add(*terms, evaluate=False)

    def _product(self) -> Any:
        value = self._factor()
        while True:
            if self._take(_SLASH):
                value = _over(value, self._operand(is_divisor=True))
            elif self._take(rf"\\cdot{END}") or self._sees_a_factor():
                value = _times(value, self._factor())
            else:
                return value

    def _sees_a_factor(self) -> bool:
        opens_bars = self._closing != "|" and self._sees(r"\|(?! ?[-+])")
        return bool(opens_bars or self._sees(_STARTS_A_FACTOR))

    def _operand(self, is_divisor: bool = False) -> Any:
        r"""What follows a slash or a function. A `\cdot` ends it under any reach."""
        value = self._factor()
        while self._reach is not Reach.SHORT and self._goes_on(value, is_divisor):
            value = _times(value, self._factor())
        is_angle = self._reach is Reach.USUAL and value.has(sympy.pi)  # \sin \pi/6
        takes_a_slash = not is_divisor and (is_angle or self._reach is Reach.LONG)
        if takes_a_slash and self._take(rf"/(?! ?(?:{_OPERATOR}))"):
            return _over(value, self._operand(is_divisor=True))
        return value

    def _goes_on(self, value: Any, is_divisor: bool) -> bool:
        if not self._sees_a_factor():
            return False
        if self._reach is Reach.LONG:
            return is_divisor or not self._sees(_OPERATOR)
        if self._sees(rf"{_OPERATOR}|e ?\^") or (is_divisor and self._rest[0] in " ("):
            return False
        letter = self._sees(_LETTER)
        return value.is_number or bool(letter and not value.has(sympy.Symbol(_name(letter[0]))))

    def _factor(self) -> Any:
        if sign := self._take("[-+]"):
            value = self._factor()
            return value if sign[0] == "+" else -value if value.is_Number else _times(-1, value)
        value = self._primary()
        while mark := self._take(r"\^|!(?!!)|[°%]"):
            if mark[0] == "^":
                value = _power(value, self._script())
                if self._sees(r"\^"):
                    raise NotUnderstood
            elif mark[0] == "!":
                value = sympy.factorial(value, evaluate=False)
            else:
                value = _times(value, sympy.pi / 180 if mark[0] == "°" else sympy.Rational(1, 100))
        return value

    def _script(self) -> Any:
        """An exponent or a command's argument: a group or, as in TeX, one character."""
        if self._take("-"):
            return -self._script()
        if found := self._take(rf"\d|{_LETTER}"):
            return sympy.Integer(found[0]) if found[0].isdigit() else self._symbol(found[0])
        return self._primary()

    def _primary(self) -> Any:
        if found := self._take(_NUMBER):
            return self._number(found[0])
        if found := self._take("|".join(map(re.escape, _BRACKETS))):
            (value,), function = self._inside(found[0], most=1), _BRACKETS[found[0]][1]
            return function(value, evaluate=False) if function else value
        if found := self._take(_FUNCTION):
            return self._function(found[1])
        if found := self._take(_LETTER):
            return self._letter(found[0])
        return self._command(self._need(r"\\([a-z]+)")[1])

    def _number(self, digits: str) -> Any:
        if self._sees(r"[\d.]"):
            raise NotUnderstood
        mixed = self._sees(r"\\frac ?\{ ?(\d+) ?\} ?\{ ?(\d+) ?\}")
        if mixed and digits.isdigit() and int(mixed[1]) < int(mixed[2]):
            return sympy.Rational(digits) + self._primary()
        return sympy.Rational(digits)

    def _inside(self, opening: str, most: int = 99) -> list[Any]:
        outer, self._closing = self._closing, _BRACKETS[opening][0]
        values = [self._sum()]
        while len(values) < most and self._take(","):
            values.append(self._sum())
        self._need(re.escape(self._closing))
        self._closing = outer
        return values

    def _letter(self, letter: str) -> Any:
        if index := self._take(r"_ ?(\w|\\[a-zA-Z]+|\{(?:[^{}]|\{[^{}]*\})*\})"):
            letter += "_" + re.sub("[{} ]", "", index[1])
        if re.match(r"\d++(?! ?\^)", self._rest) and _name(letter) != "pi":
            raise NotUnderstood  # x2 has lost a caret or an underscore
        if _NAMES_A_FUNCTION.fullmatch(_name(letter)) and self._take(r"\("):
            return sympy.Function(_name(letter))(*self._inside("("))
        return self._symbol(letter)

    def _symbol(self, letter: str) -> Any:
        name = _name(letter)
        is_constant = name in _CONSTANTS and name not in self._indices
        return _CONSTANTS[name] if is_constant else sympy.Symbol(name)

    def _function(self, name: str) -> Any:
        power = self._script() if self._take(r"\^") else None
        base = sympy.Integer(10)
        if name == "log" and self._take("_"):
            digits = self._take(r"\d+(?= ?[\w({\\])")  # \log_10 x, and \log_28
            base = sympy.Integer(digits[0]) if digits else self._script()
        power = self._script() if power is None and self._take(r"\^") else power
        if power == -1 and not name.startswith(("a", "l")):
            name, power = f"arc{name}", None
        # The brackets of \sin(n+1)x may hold only a part of the argument.
        is_part = self._reach is Reach.LONG and self._sees(r"\([^()]+[-+][^()]+\)(?! ?/)")
        argument = self._primary() if self._sees("[({]") and not is_part else self._operand()
        function = getattr(sympy, re.sub("^arc?", "a", name).lower())
        value = function(argument, evaluate=False)
        if name == "log":
            value = _over(value, sympy.log(base, evaluate=False))
        return value if power is None else _power(value, power)

    def _command(self, name: str) -> Any:
        if name == "infty":
            return sympy.oo
        if name == "frac":
            return _over(self._script(), self._script())
        if name == "binom":
            return sympy.binomial(self._script(), self._script(), evaluate=False)
        if name == "sqrt":
            index = self._primary() if self._sees(r"\[") else 2
            return _power(self._script(), sympy.S.One / index)
        if name in _OF_SEVERAL:
            values = [value.doit() for value in self._inside(self._need(r"\(|\\\{")[0])]
            if len(values) > 1 and (name[0] == "m" or all(value.is_Integer for value in values)):
                return sympy.S(_OF_SEVERAL[name](*values))
            return sympy.Function(name)(*values)
        if name in ("sum", "prod"):
            index = self._need(r"_ ?\{ ?([a-z]) ?=")[1]
            self._indices.add(index)
            (first,), _, last = self._inside("{", most=1), self._need(r"\^"), self._script()
            series = sympy.Sum if name == "sum" else sympy.Product
            return series(self._product(), (sympy.Symbol(index), first, last))
        if name == "int":
            limits = [self._script() for mark in ("_", r"\^") if self._take(mark)]
            integrand, variable = self._need(r"(.+?)d ?([a-z])\b").groups()
            value = _Reader(integrand, self._reach).whole()
            return sympy.Integral(value, (sympy.Symbol(variable), *limits))
        raise NotUnderstood


def _name(letter: str) -> str:
    return letter.removeprefix("\\").removeprefix("var")
