"""The ways in which a model may write one answer, so that `0.5` gets credit for `\\frac12`."""

import re
from collections import defaultdict
from fractions import Fraction
from importlib.util import find_spec

from wtv.answers import columns
from wtv.answers.answer import Answer
from wtv.grading.rules import Attempt, Rules
from wtv.jobs.references import stated_answers
from wtv.problems.table import Problems

Spellings = tuple[str, ...]

MOST_OWN = 3  # spellings of a reference that are taken from the model's right answers
MOST_DECIMALS = 6
_ARGUMENT = r"\s*(?:\{([^{}]*)\}|(\w))"
_FRACTION = re.compile(rf"\\[dt]?frac{_ARGUMENT}{_ARGUMENT}")
_ROOT = re.compile(r"\\sqrt\s*(\w)")
_SIZES_AND_SPACES = re.compile(r"\\(?:left|right)(?![a-z])|(?<!\\)\\[!,;]")
_UNIT = re.compile(r"^\\?\$|(?<=[\d}])\s*(?:\\?%|\^\{?\\circ\}?|°|\\(?:text|mbox)\{ [a-z ]+\})$")
_SCALE = re.compile(r"illion|thousand|hundred|dozen")  # these look like units
# A formula closes its dollar sign soon, and with no space before the second one.
_MONEY = re.compile(r"(?<!\S)\\?\$(?=\d)(?![^$]{0,40}[^\s\\]\$)|\bdollars?\b")
_NUMBER = re.compile(r"-?(?:\d{1,3}(?:,\d{3}){1,9}|\d{0,30})(?:\.\d{1,30})?(?:/[1-9]\d{0,30})?")


def spellings(answer: str, problem: str = "") -> Spellings:
    """The answer as it stands, and the usual other ways to write it."""
    tidy = _tidy(answer)
    found = [answer, tidy]
    if (value := _value(tidy)) is not None:
        found += _of_number(value)
        if _MONEY.search(problem):
            found += [sign + amount for sign in ("\\$", "$") for amount in _of_money(value)]
    elif not re.search(r"[a-zA-Z\d] +[a-zA-Z\d]", tidy):  # these spaces carry meaning
        tight = tidy.replace(" ", "")
        spaced = re.sub(r"(?<=[\w})])([-+=])", r" \1 ", tight).replace(",", ", ")
        found += [tight, spaced]
    return tuple(dict.fromkeys(filter(None, found)))


def _tidy(answer: str) -> str:
    """LaTeX as models write it: with its braces, and without sizes or a unit."""
    text = _SIZES_AND_SPACES.sub("", answer).replace("{,}", ",").strip()
    text = _ROOT.sub(r"\\sqrt{\1}", text)
    text = _FRACTION.sub(r"\\frac{\1\2}{\3\4}", text)
    text = re.sub(r"\\[dt]frac", r"\\frac", text)
    return text if _SCALE.search(text) else _UNIT.sub("", text)


def _value(tidy: str) -> Fraction | None:
    text = re.sub(r"^(-?)\\frac\{(-?\d+)\}\{(\d+)\}$", r"\1\2/\3", tidy)
    try:
        return Fraction(text.replace(",", "")) if _NUMBER.fullmatch(text) else None
    except ValueError:
        return None


def _of_number(value: Fraction) -> list[str]:
    top, bottom = value.numerator, value.denominator
    if bottom == 1:
        return [str(top), f"{top:,}"]
    sign = "-" if top < 0 else ""
    found = [f"{sign}\\frac{{{abs(top)}}}{{{bottom}}}", f"{top}/{bottom}"]
    if 10**MOST_DECIMALS % bottom == 0:
        whole, rest = divmod(abs(top) * 10**MOST_DECIMALS // bottom, 10**MOST_DECIMALS)
        found.append(f"{sign}{whole}.{rest:0{MOST_DECIMALS}}".rstrip("0"))
    return found


def _of_money(value: Fraction) -> list[str]:
    if value.denominator == 1:
        return _of_number(value)
    return [f"{float(value):.2f}"] if 100 % value.denominator == 0 else []


def reference_spellings(problems: Problems) -> list[Spellings]:
    """The spellings of each row's reference, with those of the model's right answers."""
    references = stated_answers(problems)
    written: dict[str, list[str]] = defaultdict(list)
    if "response" in problems.roles:
        for reference, answer in _right_answers(problems, references):
            written[reference].append(answer)
    return [
        (*spellings(reference, problem), *sorted(written[reference], key=len)[:MOST_OWN])
        if reference
        else ()
        for reference, problem in zip(references, problems.texts, strict=True)
    ]


def _right_answers(problems: Problems, references: list[str | None]) -> list[tuple[str, str]]:
    """Pairs of a reference and a right answer that is none of its usual spellings."""
    records, responses = problems.table.to_dict("records"), problems.cells("response")
    pairs = set()
    for record, response, problem, reference in zip(
        records, responses, problems.texts, references, strict=True
    ):
        final = Answer(record | {columns.GENERATION: response, columns.PROBLEM: problem}).final
        if not reference or not final or final.text in spellings(reference, problem):
            continue
        values = {_value(_tidy(text)) for text in (reference, final.text)}
        if None in values or len(values) == 1:  # two different numbers need no grader
            pairs.add((reference, final.text))
    if not pairs or find_spec("sympy") is None:  # grading is an extra
        return []
    ordered = sorted(pairs)
    with Rules() as rules:
        verdicts = rules.grade([Attempt(one, f"\\boxed{{{other}}}") for one, other in ordered])
    return [pair for pair, verdict in zip(ordered, verdicts, strict=True) if verdict.correct]
