"""Answers of the right value that do not do the task: it is handed back, or in the wrong form."""

import re
from math import gcd

from wtv.grading.notation import has_words, split, squeeze, tidy
from wtv.grading.pool import LONGEST_ANSWER, Reply
from wtv.grading.units import is_number, measured

HANDED_BACK = "task handed back"
WRONG_FORM = "wrong form"
OTHER_FORM = "other form"
MOST_WORDS = 12  # of a problem that is little but its formula

_CONVERTS = r"convert|express|(?:re)?write|change|round|factor\w*"
_TASK = re.compile(
    rf"(?:\b(?:{_CONVERTS}|compute|calculate|evaluate|simplify|reduce|find|determine|what(?: i|')s|"
    r"how much is|value of|solve|work out|expand|multiply|add|subtract|divide|rationali[sz]e|"
    r"integrate|decompose|combine|complete the square)\b|计算|化简|求)"
    r"(?:[\s:,]|(?:the|this|exact|value|result|of|following|given|expression|fraction|number|out|"
    r"decimal|polynomial|integral|sum|product|equation|denominator|completely|fully|and|simplify|"
    r"for [a-z])\b)*",
    re.I,
)
_NAMES_A_FORM = re.compile(
    r"decimal|fraction|percent|radian|degree|mixed|scientific|prime|nearest|base|binary", re.I
)
_POINTS_BELOW = re.compile(r"\b(?:expression|formula)s? below|following expression", re.I)
_CHOOSES = re.compile(r"\b(?:which|larger|greater|smaller|(?:larg|great|small)est of)\b", re.I)
# Operations in words, and the operands that they stand for.
_OPERATIONS = {
    r"\bsquared|\bsquare of": " 2 ",
    r"\bcubed|\bcube of": " 3 ",
    r"\bgreatest common (?:divisor|factor) of": " gcd ",
    r"\b(?:least|lowest) common multiple of": " lcm ",
}
_OPERATION_IN_WORDS = re.compile(
    r"\b(?:(?:sum|product|difference|quotient|(?:square|cube) root) of|times|plus|minus|divided|"
    r"multiplied|by|choose|raised|to the power(?: of)?|(?:and|of|from)(?= \d))\b"
)
_WORD = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]{2,}|[.?;](?!\d)")
_OPERAND = re.compile(r"\\(?:frac|cdot|div|sqrt|binom|limits)|(\d+(?:\.\d+)?|\\[a-z]+|[a-z|])")
_FRACTION = r"\\frac ?\{(-?\d+)\} ?\{(\d+)\}|(?<![\d.^_])(\d+) ?(?:[/:]|\\div) ?(\d+)(?![\d.^!])"
_WANTS_LOWEST_TERMS = re.compile(
    r"lowest terms|simpl(?:if|est)|reduced? (?:the )?(?:form|frac|\W*(?:\d+/|d?frac))|irreducible"
    r"|\bcancel\b|最简|化简"
    r"|x ?\+ ?By.*(?:gcd|greatest common|relatively prime|coprime|no common factor)",
    re.I | re.S,
)
_WANTS_FACTORS = re.compile(
    r"(?:^|[.:,] |ly )factor(?:i[sz]e)?\b|factored form|因式分解|分解因式", re.I
)
_WANTS_TERMS = re.compile(r"\bexpand\b|expanded form|multiply out", re.I)
_WANTS_A_SHAPE = re.compile(
    r"(?:vertex|intercept) form|partial fractions|prime factori[sz]ation|product of (?:its )?prime"
    r"|complet\w+ the square|scientific notation|as a mixed number"
    rf"|{_WANTS_FACTORS.pattern}|{_WANTS_TERMS.pattern}",
    re.I,
)
# What a problem may ask for, and what an answer in that form lacks. Benchmarks accept 0.75 for a
# common fraction and teachers do not, so these leave an answer undecided.
_DISPUTED = {
    r"lowest terms|as an? (?:common |improper )?fraction": r"\d\.\d",
    r"decimal form|as a decimal": r"\\frac|/",
    r"radical form|rationali[sz]": r"\}\{[^{}]*\\sqrt|/[^-+]*\\sqrt|\^\{\W*(?:frac|\d+/)",
}


def fault_of_form(problem: str, reference: str, answer: str) -> Reply | None:
    """The verdict on an answer that may equal the reference, where its value is not enough."""
    if answer == reference or not problem or len(answer + reference) > LONGEST_ANSWER:
        return None
    problem, reference, answer = problem[:LONGEST_ANSWER], tidy(reference), tidy(answer)
    if re.match(r"-\d*x.*=", answer) and reference[:1] != "-" and re.search("A ?> ?0", problem):
        return False, WRONG_FORM
    wanted = _operands(reference)
    if wanted in map(_operands, (answer, *answer.split("="))):
        return None  # they are the reference's terms, in whatever order and spelling
    repeats = _handed_back(problem, reference, answer)
    if repeats == (False, HANDED_BACK):
        return repeats
    for wish, flaw in (
        (_WANTS_LOWEST_TERMS, _can_cancel),
        (_WANTS_FACTORS, lambda text: len(split(text.lstrip("-"), "[-+]")[0]) > 1),
        (_WANTS_TERMS, lambda text: re.search(r"\([^()]+[-+][^()]+\)", text)),
    ):
        if wish.search(problem) and flaw(answer) and not flaw(reference):
            return False, WRONG_FORM
    is_disputed = any(
        re.search(wish, problem, re.I)
        and re.search(sign, answer)
        and not re.search(sign, reference)
        for wish, sign in _DISPUTED.items()
    )
    return (None, OTHER_FORM) if is_disputed or _WANTS_A_SHAPE.search(problem) else repeats


def _can_cancel(text: str) -> bool:
    """Whether the terms of a fraction, or the coefficients of an equation, share a factor.

    A square under a root counts too.
    """
    groups = [[int(n) for n in found if n] for found in re.findall(_FRACTION, text)]
    if "=" in text:
        groups += [[int(re.split(r"\D", t)[0] or 1) for t in split(text, "[-+=]")[0] if t]]
    roots = map(int, re.findall(r"\\sqrt ?\{(\d+)\}", text))
    has_square = any(root % factor**2 == 0 for root in roots for factor in range(2, 100))
    return has_square or any(gcd(*numbers) > 1 for numbers in groups)


def _handed_back(problem: str, reference: str, answer: str) -> Reply | None:
    """The verdict on an answer that has just the numbers and letters of a formula of the problem.

    It is false where that formula was to be worked out, and undecided where it may have been.
    """
    is_plain = is_number(answer) and not _can_cancel(answer)
    if is_plain and not _NAMES_A_FORM.search(problem):
        return None
    for words, operand in _OPERATIONS.items():
        problem = re.sub(words, operand, problem)
    problem = tidy(problem)
    tasks = [
        _formulas(_OPERATION_IN_WORDS.sub(" ", problem[verb.end() :]))[0]
        for verb in _TASK.finditer(problem)
        if not is_plain or re.match(_CONVERTS, verb[0], re.I)
    ]
    formulas = [] if is_plain else [text for text in _formulas(problem) if re.search(r"\d", text)]
    is_short = is_number(reference) and len(_WORD.findall(problem)) <= MOST_WORDS
    if len(formulas) == 1 and (is_short or _POINTS_BELOW.search(problem)):
        tasks += formulas[0].split("=")
    operands = _operands(answer)
    if operands and operands in map(_operands, tasks):
        return False, HANDED_BACK
    is_repeated = squeeze(answer) in map(squeeze, formulas) and not _CHOOSES.search(problem)
    return (None, OTHER_FORM) if is_repeated else None


def _formulas(text: str) -> list[str]:
    """The stretches between a tidy text's words and full stops."""

    def cut(found: re.Match[str]) -> str:
        return "\n" if has_words(found[0]) or found[0] in ("as", "at", *".?;") else found[0]

    return _WORD.sub(cut, text).split("\n")


def _operands(text: str) -> list[str]:
    """A formula's numbers, letters and functions. Ones are left out, as x/2 is 1/2 of x."""
    text = " ".join(_formulas((measured(text) or (text,))[0]))
    if not re.search("gcd|lcm", text):
        text = re.sub(r"(?<=\d),(?=\d{3})", "", text)
    found = _OPERAND.findall(re.sub(r"^ *[a-zA-Z] ?=", "", text))
    return sorted(str(float(t)) if t[0].isdigit() else t for t in found if t not in ("", "1"))
