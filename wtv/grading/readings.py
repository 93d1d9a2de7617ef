"""The ways to read a pair of tidy texts, where notation alone does not settle it."""

import re
from collections.abc import Iterator
from itertools import permutations

from wtv.grading.notation import LETTER_UNITS, has_words
from wtv.grading.units import QUALIFIER, has_scale, is_unit

# The second form is India's 1,50,000.
_THOUSANDS = re.compile(r"(?<![\d,.])[1-9](?:\d{0,2}(?:,\d{3})+|\d?(?:,\d\d)+,\d{3})(?!,?\d)")
_KINDS = {"integer": "Z", "real": "R", "constant": "R", "natural": "N", "rational": "Q"}
_KIND = (
    r"(?:(?:an?|any|some|all|every|arbitrary|real(?= constant)) )*"
    r"(?P<kind>integer|real|constant|natural|rational)s?(?: numbers?)?"
)
_LETTERS = r"(?P<letters>[a-zA-Z](?:_\d)?(?:(?: ?, ?| and )[a-zA-Z](?:_\d)?)*)"
_OPEN = r"(?:[,;] ?|,? (?:where|with|for) |,? ?\\forall ?| ?(?P<bracket>\())"
_CLOSE = r" ?(?(bracket)\))$"
_DECLARATIONS = [
    re.compile(_OPEN + middle + _CLOSE)
    for middle in (
        rf"(?:(?:all|any|some|every) )?{_LETTERS} ?\\in ?\\mathbb\{{(?P<kind>[ZRNQ])\}}",
        rf"{_LETTERS} (?:is|are) {_KIND}",
        rf"{_KIND} {_LETTERS}",
        rf"(?:all|any|some|every) (?P<kind>){_LETTERS}",
    )
]
# `f(x) = 2 for all x > 0` only repeats the domain that the problem gave.
_DOMAIN = re.compile(
    r"(?P<function>[a-zA-Z] ?\((?P<x>[a-z])\) ?=.+?),? ?(?:for (?:all|every|each|any)|\\forall)"
    r"(?: |(?P=x)|positive|non-?negative|real|rational|natural|integer|number|s\b|\\?in\b"
    r"|\\mathbb\{.\}|[_^{}+*]|(?:>|\\ge) ?[01]|\(0, ?\+?\\infty ?\))+"
)
_NUMBER = r"-?(?:[\d.,/%°{}^]|\\(?:frac|sqrt|pi)| (?=[\\%°]))+"
_REMARK = re.compile(
    rf"(?P<head>(?:[a-zA-Z] ?= ?)?{_NUMBER}(?<![,/^{{])(?: [a-zA-Z]{{2,}})*)(?P<gap> ?)"
    r"\( ?(?P<remark>(?:[^()]|\([^()]*\))*?) ?\)"
)
_RESTATES = re.compile(r"^(?:or|i\.e\.,?|that is,?|about|approx\w*\.?|\\approx|=) ?(?=[-\d\\])")
_DECIMAL_COMMA = re.compile(r"(?:[a-zA-Z] ?= ?)?-?\d+,(?P<decimals>\d+)(?: ?[^\d,()\[\]]*)?")
_LONE_DOT = re.compile(r"(?<![\d.,])[1-9]\d{0,2}\.\d{3}(?![\d.,])")
_VARIABLE = re.compile(r"\\mathbb\{.\}|\\[a-zA-Z]+|([a-df-hj-zA-Z](?:_\d)?)")
_FUNCTION = re.compile(r"([a-zA-Z]) ?\(([a-z])\) ?=")


def undeclared(text: str) -> tuple[str, set[str], str]:
    """The text without a closing `for some integer k`, those letters, and their number set."""
    if domain := _DOMAIN.fullmatch(text):
        return domain["function"].strip(), set(), ""
    for pattern in _DECLARATIONS:
        if (match := pattern.search(text)) and match.start():
            letters = set(re.findall(r"\b[a-zA-Z](?:_\d)?\b", match["letters"]))
            if letters <= variables(text[: match.start()]):
                return (
                    text[: match.start()].strip(),
                    letters,
                    _KINDS.get(match["kind"], match["kind"]),
                )
    return text, set(), ""


def variables(text: str) -> set[str]:
    return set(_VARIABLE.findall(text)) - {""}


def spellings(text: str, other: str) -> list[str]:
    """`100,200` is one number or two, `1,000` is one, and `(1,100)` a pair. `0,5` may be a half.
    Square brackets may be the floor that the other side writes out, and log may be ln."""
    if (natural := re.sub(r"\\log(?! ?(?:\^\d)?_)", r"\\ln", text)) != text:
        return [text, *spellings(natural, other)]
    if "\\lfloor" in other and re.search(r"\[[^\[\],;]+\]", text) and "\\sqrt[" not in text:
        return [text.replace("[", "\\lfloor ").replace("]", "\\rfloor ")]
    joined = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
    if joined != text and re.search(r",\d{3}, ", text) and re.search(r",0\d\d", text):
        return [joined]  # (1,000, 2,000)
    if joined != text and not re.search(r"(?:[(\[]|\\\{) ?-?\d+(?:,\d\d)*,\d{3}", text):
        listed = re.fullmatch(r"[-\d, ]+", text) and not re.search(r",0\d", text)
        return [joined, text] if listed else [joined]
    if number := _DECIMAL_COMMA.fullmatch(text):
        is_padded = re.fullmatch(r"0\d+", number["decimals"])  # 18,00 and 2,05 are no lists
        if is_padded or has_scale(text) or ("," not in other and re.search(r"\.|/|\\frac", other)):
            return [text, text.replace(",", ".")]
    return [text]


def foreign_spellings(text: str) -> list[str]:
    """What `64.000` or `1,125` is where the decimal mark is a comma. The text does not tell."""
    if _DECIMAL_COMMA.fullmatch(text):
        return [text.replace(",", ".")]
    joined = _LONE_DOT.sub(lambda number: number[0].replace(".", ""), text)
    return [joined] if joined != text else []


def without_remark(text: str) -> tuple[str, str]:
    """A number without the brackets after it, and the working in them, if they hold any.

    `73 (ft)` has a unit, `12 (3 shelves of 4)` an aside, and `20 (4 \\cdot 5)` its working.
    """
    found = _REMARK.fullmatch(text)
    if not found:
        return text, ""
    head, remark = found["head"].strip(), found["remark"]
    if not remark:  # it held a currency's sign
        return head, ""
    if found["gap"] and remark in LETTER_UNITS:
        remark = LETTER_UNITS[remark]
    if remark in ("%", "°") or (is_unit(remark, bool(found["gap"])) and not has_words(head)):
        return f"{head} {remark}", ""
    working = _RESTATES.sub("", remark)
    if has_words(working):
        qualifier = QUALIFIER.match(remark.removeprefix("not "))
        changes_it = qualifier or has_scale(remark) or " base " in f" {remark}"
        return (text if changes_it else head), ""
    is_arithmetic = re.fullmatch(r"(?:[-+\d.,/ %=(){}^]|\\(?:frac|cdot|div))+", working)
    if is_arithmetic and (found["gap"] or "\\cdot" in working):
        return head, working
    return text, ""


def parameters(text: str, reference: str) -> set[str]:
    """The letters that run free: the k of k\\pi, and the c of a function f(x) = cx.

    Any other letter may be one that the problem has defined.
    """
    name, _, formula = text.rpartition("=")
    letters = set() if has_words(text) else variables(formula) - variables(name)
    if function := _FUNCTION.match(text) or _FUNCTION.match(reference):
        return letters - set("xyzn") - set(function.groups())
    return (
        letters & set("kmn") if re.search(r"(?<![a-z])[kmn] ?\\pi|\\pi ?[kmn]\b", text) else set()
    )


def renamings(reference: str, answer: str, ours: set[str], theirs: set[str]) -> Iterator[str]:
    """The answer under the reference's letters, where one side's are free parameters."""
    wanted, used = (
        variables(text.rpartition("=")[2]) - variables(text.rpartition("=")[0]) - variables(other)
        for text, other in ((reference, answer), (answer, reference))
    )
    free = wanted <= ours or used <= theirs
    if free and 0 < len(wanted) == len(used) <= 3 and not has_words(answer):
        for order in permutations(wanted):
            yield _renamed(answer, dict(zip(used, order, strict=True)))


def _renamed(text: str, letters: dict[str, str]) -> str:
    return _VARIABLE.sub(lambda match: letters.get(match[0], match[0]), text)
