"""Read an answer's structure: lists, tuples, named values, equations and sets of real numbers."""

import re
from dataclasses import dataclass
from itertools import product
from typing import Any

import sympy

from wtv.grading.formulas import NotUnderstood
from wtv.grading.notation import END, has_words, split, unwrap
from wtv.grading.scalars import Scalar, read_scalar
from wtv.grading.units import has_scale

_LIST = r"[,;] ?(?:(?:and|or)\b)?|\b(?:and|or)\b"
_ORDER = rf"<|>|\\[lgn]e{END}"
_LETTER = (
    r"(?:[a-zA-Z]|\\(?!pi|infty|sqrt|frac|sin|cos|tan|log|ln)[a-zA-Z]+)(?:_(?:\w|\{[^{}]*\}))?"
)
_NAME = re.compile(rf"(?:\\(?:angle|triangle) ?)?(?:[A-Z]{{2,4}}|{_LETTER})(?: ?\([\w, ]+\))?")
_MATRIX = re.compile(r"\\begin\{([pb]?matrix)\}(.*)\\end\{\1\}")
_LABEL = r"(?P<label>\\(?:min|max)(?: [a-z]+)*|[^\W\d_](?:[^\W\d_]|[' ])*[^\W\d_A-Z](?: [A-Z\d])?)"
_LABELLED = [
    re.compile(rf"{_LABEL} ?(?::|=| is |[为是]|(?<=imum) ) ?(?P<value>.+)"),
    re.compile(rf"(?P<value>[^()]*[\d}}]) \( ?{_LABEL} ?\)"),
]
_HEDGES = re.compile(
    r"\b(?:not?|than|at|or|if|when|unless|about|base|mod|where|it|there|guess|wrong)\b|[不或]", re.I
)
_ROWS = re.compile(r"\\begin\{(aligned|align\*?|gathered|cases|array)\}(?:\{\w+\})?(.*)\\end\{\1\}")
# The left side of `f'(2) = 7` or `P(X = 2) = 1/2` only says what the value is.
_QUANTITY = re.compile(
    r"[a-zA-Z](?:'+|\^\{-1\})(?: ?\([^()]*\))?|(?:[PE]|Var|\\Pr|\\mathbb\{[PE]\}) ?[(\[][^()]*[)\]]"
    r"|\\(?:lim|int|det|overline)(?![a-z]).*|m ?\\angle ?[A-Z]+"
)
MOST_SIGNS = 4


@dataclass(frozen=True)
class Group:
    """Values in brackets: "()", "[]", "(]", "[)", "{}", "matrix", ":", or "" for none."""

    items: tuple["Value", ...]
    brackets: str


@dataclass(frozen=True)
class Named:
    """`x = 3`, `f(x) = 2x`, `a + b = 5` or `(x, y) = (1, 2)`."""

    name: str
    value: "Value"


@dataclass(frozen=True)
class Relation:
    """`difference sign 0`, where the sign is =, <, \\le or \\ne."""

    difference: Any
    sign: str
    exact: bool


@dataclass(frozen=True)
class Region:
    """A set of real numbers. `variable` is the letter, if it was written as an inequality."""

    members: Any
    slack: float = 0.0
    variable: str = ""


Value = Scalar | Group | Named | Relation | Region


def read(text: str) -> Value:
    """The value of tidy text. Raises NotUnderstood."""
    text = re.sub(r"^(?:only|(?:for )?all(?: real)?) (?=[a-zA-Z]\b)| only$", "", text, flags=re.I)
    if found := _ROWS.fullmatch(text):
        rows = [re.sub("& ?=|= ?&", "=", row) for row in found[2].split("\\\\") if row.strip()]
        if all(row.count("=") == 1 and "&" not in row and row.strip()[0] != "=" for row in rows):
            text = ",".join(rows)
    parts, separators = split(text, _LIST)
    if ";" in separators and "," in separators:  # x=1, y=2; x=3, y=4
        return Group(tuple(map(read, split(text, ";")[0])), "")
    items = [_item(signed) for part in parts for signed in _signs(part)]
    if len(items) == 1:
        return items[0]
    if any(isinstance(item, Region) for item in items):
        return _joined(items, separators)
    return Group(tuple(items), "")


def _signs(text: str) -> list[str]:
    """Each choice of signs for ±. Signs are independent unless a ∓ ties them together."""
    inside = unwrap(text)
    pieces = re.split(rf"\\(pm|mp){END}", text)
    marks = pieces[1::2]
    if not marks or (inside and inside[0] == "{}") or re.search(r"(?:=|\\in) ?\\\{", text):
        return [text]
    if len(marks) > MOST_SIGNS:
        raise NotUnderstood
    choices: Any = product("+-", repeat=len(marks))
    if "mp" in marks:
        upper = ["-" if mark == "mp" else "+" for mark in marks]
        lower = ["+" if mark == "mp" else "-" for mark in marks]
        choices = [upper, lower]
    return [
        "".join(piece + sign for piece, sign in zip(pieces[::2], [*signs, ""], strict=True))
        for signs in choices
    ]


def _item(text: str) -> Value:
    if not text:
        raise NotUnderstood
    labelled = next(filter(None, (form.fullmatch(text) for form in _LABELLED)), None)
    if labelled and _is_label(labelled["label"]):
        return Named(labelled["label"], _item(labelled["value"]))
    parts, operators = split(text, rf"\\(?:cup|cap|setminus){END}|(?<=[}})\]]) ?- ?(?=\\\{{)")
    member = split(text, rf"\\in{END}")[0]
    if len(member) == 2 and _is_name(member[0]):
        value = _item(member[1])
        interval = isinstance(value, Group) and value.brackets != "{}"
        return Named(member[0], as_region(value) if interval else value)
    if len(split(text, _ORDER)[0]) > 1 and not operators:
        return _inequality(text)
    if len(split(text, rf"=|\\approx{END}")[0]) > 1:
        return _equation(text)
    if operators:
        return _combined([as_region(_item(part)) for part in parts], operators)
    if text == r"\mathbb{R}":
        return Region(sympy.Interval(-sympy.oo, sympy.oo))
    if matrix := _MATRIX.fullmatch((unwrap(text) or ("", text))[1]):
        rows = [row.split("&") for row in matrix[2].split("\\\\") if row.strip()]
        cells = [tuple(read_scalar(cell.strip()) for cell in row) for row in rows]
        if len(cells) == 1 or all(len(row) == 1 for row in cells):
            return Group(sum(cells, ()), "()")
        return Group(tuple(Group(row, "()") for row in cells), "matrix")
    terms = split(text, ":")[0]
    if len(terms) > 2:  # a proportion, scaled to start at 1
        ratios = tuple(read_scalar(rf"\frac{{{term}}}{{{terms[0]}}}") for term in terms)
        return Group(ratios, ":")
    return _bracketed(text) or read_scalar(text)


def _bracketed(text: str) -> Value | None:
    brackets, inside = unwrap(text) or ("", "")
    if brackets == "{}":
        builder = split(inside, r"[|:]")[0]
        variable = re.fullmatch(r"([a-z])(?: ?\\in ?\\mathbb\{R\})?", builder[0])
        if variable and len(builder) == 2:
            return as_region(read(builder[1]))
        parts = split(inside, "[,;]")[0] if inside else []
        if len(parts) == 1 and not text.startswith("\\"):
            return _item(inside)  # TeX's grouping braces
        return Group(tuple(_item(signed) for part in parts for signed in _signs(part)), "{}")
    parts = split(inside, "[,;]")[0]
    if len(parts) > 1:
        return Group(tuple(map(_item, parts)), brackets)
    if brackets == "[]":  # a floor in older texts
        raise NotUnderstood
    return None


def _is_name(text: str) -> bool:
    """A letter, a function of letters, or a tuple of those."""
    inside = unwrap(text)
    return all(map(_NAME.fullmatch, split(inside[1], ",")[0] if inside else [text]))


def _is_label(text: str) -> bool:
    """Words that name a value, as in `Area = 5`, `Ben: 10` and `3 (minimum)`."""
    is_name = has_words(text) or re.fullmatch(r"[A-Z][a-z]|\\m..", text)
    return bool(is_name) and not _HEDGES.search(text) and not has_scale(text)


def _equation(text: str) -> Value:
    sides, signs = split(text, rf"=|\\approx{END}")
    if not sides[0]:
        sides, signs = sides[1:], signs[1:]
    if len(sides) > 1 and _QUANTITY.fullmatch(sides[0]):
        return Named(sides[0], _most_exact(sides[1:]))
    names = [side for side in sides[:-1] if _is_name(side)]
    if names and names[0] == sides[0]:
        value = _most_exact([side for side in sides[1:] if side not in names])
        if len(names) > 1 and isinstance(value, Scalar):  # x = y = 1
            return Group(tuple(Named(name, value) for name in names), "")
        return Named(sides[0], value)
    left = read_scalar(sides[0])
    right = read_scalar(sides[-1]).value
    is_identity = (left.value - right).doit().expand() == 0  # x^2 - 1 = (x - 1)(x + 1)
    if is_identity or not (left.value.free_symbols or right.free_symbols):
        return _most_exact(sides)
    if signs == [r"\approx"] or len(sides) == 1:
        return left
    if len(sides) > 2:  # m + n = 12 + 17 = 29
        if any(read_scalar(side).value.free_symbols for side in sides[1:]):
            raise NotUnderstood
        return Named(sides[0], _most_exact(sides[1:]))
    if not re.search(r"\d", sides[0]):  # a + b = 5 names a quantity, and is an equation too
        return Named(sides[0], _item(sides[1]))
    return relation(left, "=", read_scalar(sides[1]))


def _most_exact(sides: list[str]) -> Value:
    """Of a chain such as 2/6 = 1/3 ≈ 0.33, the last step that has no decimal."""
    exact = [side for side in sides if not re.search(r"\d\.\d", side)]
    return _item(exact[-1] if exact else sides[0])


def relation(left: Scalar, sign: str, right: Scalar) -> Relation:
    if sign in (">", r"\ge"):
        left, right, sign = right, left, "<" if sign == ">" else r"\le"
    return Relation((left.value - right.value).doit(), sign, not left.slack and not right.slack)


def _inequality(text: str) -> Value:
    parts, signs = split(text, _ORDER)
    sides = [read_scalar(part) for part in parts]
    unknown = [side.value for side in sides if side.value.free_symbols]
    steps = list(zip(sides, signs, sides[1:], strict=False))
    if len(unknown) != 1 or not unknown[0].is_Symbol:
        relations = tuple(relation(*step) for step in steps)
        return relations[0] if len(relations) == 1 else Group(relations, "{}")
    members = sympy.Interval(-sympy.oo, sympy.oo)
    for left, sign, right in steps:
        if not left.value.is_Symbol and not right.value.is_Symbol:
            raise NotUnderstood
        bound = (right if left.value.is_Symbol else left).value.doit()
        strict = sign in "<>"
        is_upper_bound = sign in (("<", r"\le") if left.value.is_Symbol else (">", r"\ge"))
        if sign == r"\ne":
            members -= sympy.FiniteSet(bound)
        elif is_upper_bound:
            members &= sympy.Interval(-sympy.oo, bound, True, strict)
        else:
            members &= sympy.Interval(bound, sympy.oo, strict, True)
    return Region(members, max(side.slack for side in sides), unknown[0].name)


def as_region(value: Value) -> Region:
    """The value as a set of real numbers. Raises NotUnderstood if it is none."""
    if isinstance(value, Region):
        return value
    if isinstance(value, Named):
        return as_region(value.value)
    if isinstance(value, Scalar) and not value.value.free_symbols:
        return Region(sympy.FiniteSet(value.value.doit()), value.slack)
    if isinstance(value, Group) and value.brackets in ("", "{}"):
        regions = [Region(sympy.EmptySet), *map(as_region, value.items)]
        return _combined(regions, [r"\cup"] * len(value.items))
    if isinstance(value, Group) and len(value.items) == 2:
        low, high = value.items
        if isinstance(low, Scalar) and isinstance(high, Scalar):
            ends = (value.brackets[0] == "(", value.brackets[1] == ")")
            members = sympy.Interval(low.value.doit(), high.value.doit(), *ends)
            if members != sympy.EmptySet and not members.free_symbols:
                return Region(members, max(low.slack, high.slack))
    raise NotUnderstood


def _combined(regions: list[Region], operators: list[str]) -> Region:
    members = regions[0].members
    for operator, region in zip(operators, regions[1:], strict=True):
        combine = {r"\cup": sympy.Union, r"\cap": sympy.Intersection}.get(operator)
        members = (combine or sympy.Complement)(members, region.members)
    variables = {region.variable for region in regions} - {""}
    if len(variables) > 1:
        raise NotUnderstood
    return Region(members, max(region.slack for region in regions), "".join(variables))


def _joined(items: list[Value], separators: list[str]) -> Value:
    """`x < 0 or x > 1` is a union and `x > 0, x \\ne 1` an intersection."""
    letters = {item.name for item in items if isinstance(item, Named)}
    letters |= {item.variable for item in items if isinstance(item, Region)} - {""}
    if len(letters) > 1:
        return Group(tuple(items), "")
    regions = [as_region(item) for item in items]
    both = _combined(regions, [r"\cap"] * (len(regions) - 1))
    conditions = all(region.variable for region in regions)
    if conditions and both.members != sympy.EmptySet and "or" not in "".join(separators):
        return both
    return _combined(regions, [r"\cup"] * (len(regions) - 1))
