"""What a problem tells the rules about how its answer is to be read."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from wtv.grading.choices import LONGEST_PICK, names_an_option, options_in
from wtv.grading.notation import has_words, tidy
from wtv.grading.readings import variables

_RATIO = re.compile(r"\bratios?\b|proportion|\bodds\b|\bscale\b|verhältnis|rapport|razón|比", re.I)
_TIME = re.compile(r"\b(?:time|when|clock|how long|hours?|minutes?|[ap]\.?m)\b", re.I)
_ORDER = re.compile(r"\b(?:order|arrang|rank|sort|sequence|permut|matri|word|string)|顺序", re.I)
_ANTIDERIVATIVE = re.compile(
    r"anti-?derivative|primitives? of|indefinite|integrate\b|integral of|不定积分"
    r"|whose derivative"
    r"|(?:\\int|∫)(?! ?(?:[_^]|\\lim|er))",
    re.I,
)
_GENERAL = re.compile(
    r"general (?:solution|form|term)|in general(?! position)|differential equation|recurrence|通解"
    r"|(?:homogeneous|complementary) (?:solution|function)|\\d?dot(?![a-z])|_\{n ?[-+] ?[12]\}.*_"
    r"|[a-z](?:'+|\^\{\\prime)[ (]*[-+=\\xt]|\\frac\{d\W*[a-z]\}|\bd[a-z]/d[a-z]",
    re.I,
)
_FREES_ITS_LETTERS = re.compile(
    r"(?:arbitrary|free|integration) constant|constants? of integration"
)
_PLAINLY_CONSTANT = re.compile(r"\+ ?C\W*$|[Cc]_\{?(?:2|1\}? ?e)")
_CONSTANT = re.compile(r"[ABCDKabck](?:_\d)?")
_GREEK_CONSTANT = re.compile(r"\\(alpha|beta|lambda|mu)(?![a-z_])")
_COMBINATION = re.compile(r"[AB].*(?:sin|cos|e ?\^|\^\W*n).*[-+].*[AB]")  # A \cos t + B \sin t
_ARTICLE = re.compile(r"(?:(?:^|(?<=[.?!] ))A|\ba) (?=[a-z]{2})|[{}]", re.M)


class Context(NamedTuple):
    """Few problems differ in these, so that most comparisons can be shared among them."""

    options: tuple[str, ...] = ()  # of a multiple-choice problem, without their letters
    asks_ratio: bool = False
    asks_time: bool = False
    asks_order: bool = False
    listed: str = ""  # "numbers" or "texts", where the file holds the reference as a list
    constants: tuple[str, ...] = ()  # the letters that stand for arbitrary constants
    asks_antiderivative: bool = False  # any one, so that a constant may be added


def context_of(
    problem: str, reference: str, answer: str, options: Sequence[str] = (), listed: str = ""
) -> Context:
    """`options` are the problem's own. Without them, they are looked for in its text."""
    if not options and (names_an_option(reference) or names_an_option(answer)):
        options = options_in(problem)
    has_colon = ":" in reference or ":" in answer
    has_capitals = reference != reference.lower()
    is_formula = bool(variables(reference)) and len(reference + answer) <= LONGEST_PICK
    is_integral = is_formula and bool(_ANTIDERIVATIVE.search(problem))
    asks_antiderivative = is_integral and not re.search(r"=|through|from|over|\[|between", problem)
    constants = _constants(problem, reference, answer, is_integral) if is_formula else set()
    return Context(
        options=tuple(options),
        asks_ratio=has_colon and bool(_RATIO.search(problem)),
        asks_time=has_colon and bool(_TIME.search(problem)),
        asks_order=has_capitals and bool(_ORDER.search(problem)),
        listed=listed,
        constants=tuple(sorted(constants | {"C"} if asks_antiderivative else constants)),
        asks_antiderivative=asks_antiderivative,
    )


def _constants(problem: str, reference: str, answer: str, is_integral: bool) -> set[str]:
    """The letters of a general solution or an antiderivative that the problem does not define."""
    is_combination = bool(problem) and _COMBINATION.search(reference)
    is_general = (
        is_integral
        or is_combination
        or _GENERAL.search(problem)
        or _FREES_ITS_LETTERS.search(problem)
    )
    if not is_general and not any(map(_PLAINLY_CONSTANT.search, (reference, answer))):
        return set()
    letters = set(filter(_CONSTANT.fullmatch, variables(tidy(reference)) | variables(tidy(answer))))
    if not is_general or re.search(r"pi|π|°|circ|Z|integer", reference + answer):  # k may be whole
        letters = {letter for letter in letters if letter[0] == "C" or letter[:2] == "c_"}
    words = re.findall(r"\\?[a-zA-Z]+(?:_\d)?", _ARTICLE.sub("", problem))
    defined = variables(" ".join(word for word in words if not has_words(word)))
    if _FREES_ITS_LETTERS.search(problem) or re.search(r"\+ ?C\b", problem):
        defined &= set("abk")
    if is_general and letters:
        greek = [set(_GREEK_CONSTANT.findall(tidy(text))) for text in (reference + answer, problem)]
        letters |= greek[0] - greek[1]
    return letters - defined
