"""Answers of the right value that do not do the task: it is handed back, or in the wrong form."""

import re
from math import gcd

from wtv.grading.notation import has_words, split, tidy
from wtv.grading.pool import LONGEST_ANSWER, Reply
from wtv.grading.units import is_number, measured

HANDED_BACK = "task handed back"
WRONG_FORM = "wrong form"
OTHER_FORM = "other form"
MOST_WORDS = 12  # of a problem that is little but its formula

_CONVERTS = r"convert|express|(?:re)?write|change"
_TASK = re.compile(
    rf"(?:\b(?:{_CONVERTS}|compute|calculate|evaluate|simplify|reduce|find|determine|what is|solve|"
    r"work out|expand|multiply|add|subtract|divide|factor\w*|rationali[sz]e|integrate|decompose|"
    r"combine)\b|计算|化简|求)"
    r"(?:[\s:,]|(?:the|exact|value|of|following|expression|fraction|number|decimal|polynomial|"
    r"integral|sum|product|equation|denominator|completely|fully|out|and|simplify|for [a-z])\b)*",
    re.I,
)
_OPERATION_IN_WORDS = re.compile(
    r"\b(?:(?:sum|product|difference|quotient|(?:square|cube) root) of|times|plus|minus|divided|"
    r"multiplied|by|choose|(?:and|of|from)(?= \d))\b"
)
_WORD = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]{2,}|[.?;](?!\d)")
_OPERAND = re.compile(r"\\(?:frac|cdot|div|sqrt|binom|limits)|(\d+(?:\.\d+)?|\\[a-z]+|[a-z|])")
_FRACTION = r"\\frac ?\{(-?\d+)\} ?\{(\d+)\}|(?<![\d.^_])(\d+) ?(?:[/:]|\\div) ?(\d+)(?![\d.^!])"
_WANTS_LOWEST_TERMS = re.compile(
    r"lowest terms|simpl(?:if|est)|reduced? (?:the )?(?:form|frac|\W*(?:\d+/|d?frac))|irreducible"
    r"|最简|化简|x ?\+ ?By.*(?:gcd|greatest common|relatively prime|coprime|no common factor)",
    re.I | re.S,
)
_WANTS_FACTORS = re.compile(
    r"(?:^|[.:,] |ly )factor(?:i[sz]e)?\b|factored form|因式分解|分解因式", re.I
)
_WANTS_TERMS = re.compile(r"\bexpand\b|expanded form|multiply out", re.I)
_WANTS_A_FORM = re.compile(
    r"lowest terms|(?:radical|vertex|intercept|decimal) form|rationali[sz]|partial fractions"
    r"|prime factori[sz]ation|product of (?:its )?prime|complet\w+ the square|scientific notation"
    r"|as an? (?:(?:common |improper )?fraction|decimal|mixed number)"
    rf"|{_WANTS_FACTORS.pattern}|{_WANTS_TERMS.pattern}",
    re.I,
)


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
    if _hands_back(problem, reference, answer):
        return False, HANDED_BACK
    for wish, flaw in (
        (_WANTS_LOWEST_TERMS, _can_cancel),
        (_WANTS_FACTORS, lambda text: len(split(text.lstrip("-"), "[-+]")[0]) > 1),
        (_WANTS_TERMS, lambda text: re.search(r"\([^()]+[-+][^()]+\)", text)),
    ):
        if wish.search(problem) and flaw(answer) and not flaw(reference):
            return False, WRONG_FORM
    # Benchmarks accept 0.75 for a common fraction, and teachers do not.
    return (None, OTHER_FORM) if _WANTS_A_FORM.search(problem) else None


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


def _hands_back(problem: str, reference: str, answer: str) -> bool:
    """Whether the answer has just the numbers and letters of the formula that was to be worked."""
    is_plain = is_number(answer) and not _can_cancel(answer)
    if is_plain and not re.search(_CONVERTS, problem, re.I):
        return False
    problem = tidy(problem.replace(" squared", "^2").replace(" cubed", "^3"))
    tasks = [
        _formulas(_OPERATION_IN_WORDS.sub(" ", problem[verb.end() :]))[0]
        for verb in _TASK.finditer(problem)
        if not is_plain or re.match(_CONVERTS, verb[0], re.I)
    ]
    if not is_plain and is_number(reference) and len(_WORD.findall(problem)) <= MOST_WORDS:
        formulas = [formula for formula in _formulas(problem) if re.search(r"\d", formula)]
        tasks += formulas[0].split("=") if len(formulas) == 1 else []
    return _operands(answer) in filter(None, map(_operands, tasks))


def _formulas(text: str) -> list[str]:
    """The stretches between a tidy text's words and full stops."""

    def cut(found: re.Match[str]) -> str:
        return "\n" if has_words(found[0]) or found[0] in ("as", "at", *".?;") else found[0]

    return _WORD.sub(cut, text).split("\n")


def _operands(text: str) -> list[str]:
    """A formula's numbers, letters and functions. Ones are left out, as x/2 is 1/2 of x."""
    text = " ".join(_formulas((measured(text) or (text,))[0]))
    found = _OPERAND.findall(re.sub(r"(?<=\d),(?=\d{3})|^ *[a-zA-Z] ?=", "", text))
    return sorted(str(float(t)) if t[0].isdigit() else t for t in found if t not in ("", "1"))
