"""The one result that a plain sentence states: 79 in `Of her 89 stickers, Mary has 79 left.`"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from wtv.grading.boxes import Span
from wtv.grading.choices import options_in
from wtv.grading.units import MEASURE_WORD, asked, in_two_units, scale_at
from wtv.problems.number_words import IN_WORDS, VALUES, value_of

_IN_WORDS = re.compile(rf"{IN_WORDS}(?!-|'s| another)", re.I)
# A dollar sign opens mathematics by Pandoc's rule, so that `$5 and $6` are two prices.
_MATH = r"\$\$(?:.+?)\$\$|\\\[.+?\\\]|\\\(.+?\\\)|(?<!\\)\$(?=\S)(?:\\.|[^$\n\\])+?(?<=\S)\$(?!\d)"
_PIECE = r"[!-~£€¥₹°π√×÷−²³½¼¾\d]"
_OPERATOR = r"(?:[-+*/x×÷·−^:≈]|\\(?:times|cdot|div|approx))"
_TERM = rf"(?:(?![,;=]){_PIECE}|(?<=\d),(?=\d))"
_NUMBER = (
    rf"(?:(?<![^\s=*(])(?:[-−] ?(?=\\?\$)|(?:negative|minus) ))?(?<!{_TERM})(?={_TERM}*\d){_TERM}+"
    rf"(?:(?<=[\d)}}%]) (?:{_OPERATOR} |(?=\d{{3}}\b(?!-)|\d+/\d|[π\\√]))"
    rf"(?={_TERM}*[\dπ]){_TERM}+)*"
)
_VALUE = re.compile(rf"⟨[^⟩]+⟩|{_MATH}|{_NUMBER}", re.S)
_OPTION = re.compile(
    r"(?<![\w$\\])(?:\([A-J]\)|(?<=[oO]ption )[A-J]|(?<=[cC]hoice )[A-J]|(?<=\S )[B-H]|"
    r"(?<=[a-z*] )A(?! [a-z])|(?<=\*\*)[A-J](?=[*.)]))(?![\w$'-])"
)
_IS_NO_RESULT = re.compile(
    r"\d+(?:st|nd|rd|th)|[A-Za-z]+\d+|\d[dD]|(?:\\[a-z]+ ?)?(?!\\pi)[A-Za-z]+(?:_\{?\w\}?)?"
)
_AROUND = re.compile(
    r"""(?:[\s*_"'`$~⟨]|[A-Za-z]+:|\\[(\[$]|[£€¥₹])*+(?P<core>.*?)"""
    r"""(?:[\s*_"'`.,:;!$⟩]|\\[)\]]|(?<=\d)[-/][a-z]{3}[-/a-z]*)*""",
    re.S,
)
# What stands beside the sentence's claim: a remark in brackets, a reason, and earlier steps.
_ASIDES = re.compile(
    r"(?<=\s)\((?!or\b)(?=[^()]*(?:[a-z]{2}|\d ?[-+*/x×] ?\$?\d))[^()]*\)|^\W*Step \d+"
    r"|(?:^\W*(?:As|Given)|\b(?:[Ss]ince|[Bb]ecause))\b(?!.* is [^a-z]*=)"
    r".*?(?:, (?!and\b|\d+,|\d+ and)|$)"
    r"|(?<=\w), (?:which is [^,]*\b(?:than|as|of)|as|compared|instead of|rather than|not)\b[^=]*$"
    r"|^.*=.*[,;](?= [(\d.,$ ]+[-+*/x×÷][^=a-wyz]*\d\)? ?=)"
    r"|^.*(?:(?:[,;]| and) (?:so|therefore|thus|hence|giving|leaving|making|for a total)"
    r"|\bwhich (?:makes|gives|leaves|means|comes)|, we (?:get|find|have|obtain)"
    r"|\bround(?:s|ed|ing)(?: up| down)?(?=[^\d.]*\d))\b(?=.*\d)",
    re.S,
)
_EQUALS = re.compile(r"(?<![<>!])=")
_JOINS_EQUATIONS = re.compile(r", |;|,[a-zA-Z]|\b(?:and|or)\b|\\quad|\\\\")
_UNSURE = re.compile(
    r"[?？]|或|不是|\b(?:maybe|perhaps|probably|possibly|might|guess|either|oder|nicht|или)\b"
    r"|\b(?:between|try) \W*\d|^\W*(?:(?:so|now|then),? )?(?:let(?!['’]s| us| me)|suppose|assume)\b"
    r"|^\W*(?:let|(?:first|next|now),? (?:we|I|find))\b[^=]*$"
    # In `The maximum is 20, at x = 5` either may be what was asked for.
    r"|\b(?:is|be|of) \W*[\d\\][^=]*\b(?:when|at|for|if|where|with|and) \W*[a-z](?:, ?[a-z])*\W*=",
    re.I,
)
_QUALIFIED_BEFORE = re.compile(
    r"(?:\b(?:not|never|cannot)|n't)(?: (?:be|equal|to|have|get|need))* \W*$"
    r"|(?:\b(?:or|ou|than|except|root of|multiples? of|mod(?:ulo)?|divisible by|(?:half|third|"
    r"quarter) of|twice|(?:all|any) [a-z ]+ and)|[<>≤≥≠+×÷^]) \W*$",
    re.I,
)
_BOUND_BEFORE = re.compile(r"\b(?:at (?:least|most)|up to) \W*$")
_ASKS_FOR_A_BOUND = re.compile(r"\b(?:least|most|minim|maxim|fewest|smallest|largest|greatest)")
_QUALIFIED_AFTER = re.compile(
    r"[\s*]*(?:(?:\w+ )?or (?!so\b)|(?:ou|o|to) \$?\d|[<>≤≥≠+×÷^]|(?:squared|cubed|factorial|"
    r"and a|halves|thirds?|quarters? of|\w+(?<!mon)(?<!leng)ths?|[ap]\.?m|"
    r"(?:more|less|fewer) than (?:that|\W*\d+|[b-z])|plus|minus|pi|root|fails|"
    r"(?:is|does|can) ?(?:not|n't|wrong|incorrect|impossible))\b)"
)
# A number here sets the scene: `in 4 weeks`, `of the 20 apples`, `when Bella turns 14`.
_IN_A_CLAUSE = re.compile(
    r"\b(?:when|if|after|before|while|once|until|unless)\b(?:[^,]|,\d)*$", re.I
)
_AFTER_A_PREPOSITION = re.compile(
    r"\b(?:in|for|per|each|every|over|during|within|among|across|from|with|at|on|by|to|out of|"
    r"all|the|these|those|his|her|their|its|last \w+|first|next|other|day|week|year|month)"
    r" [\\$*£€]*$|^\W*of \W*$",
    re.I,
)
_AFTER_A_COPULA = re.compile(r"(?:\b(?:is|are|was|were|be|equals|equal to)|:)[\s*]*$")
_NEXT_WORD = re.compile(r"[\s*$%-]*([^\W\d_]+)")


@dataclass(frozen=True)
class _Value:
    """A number or formula in a sentence."""

    span: Span
    before: str
    after: str
    is_money: bool

    @property
    def noun(self) -> str:
        found = _NEXT_WORD.match(
            re.sub("^ (?:more|additional|extra|fewer|total) ", " ", self.after)
        )
        return found[1].lower() if found else ""

    @property
    def sets_the_scene(self) -> bool:
        return bool(_IN_A_CLAUSE.search(self.before) or _AFTER_A_PREPOSITION.search(self.before))


def result_in(sentence: str, problem: str = "") -> Span | None:
    """The sentence's one result. None if it has none or several, or if it qualifies the result."""
    claim = _claim(sentence)
    if claim is None:
        return None
    letters = _values(claim, _OPTION)
    letters = letters if letters and options_in(problem) else []
    values = letters or _joined(_values(claim, _VALUE), claim)
    if not values and not re.search(r"\d", sentence):
        values = _spelled_values(claim)
    total = _total(values)
    if not values or any(_is_qualified(value, total is not None) for value in values):
        return None
    values = _narrowed(values, problem, total)
    if len({value.span.text for value in values}) > 1:
        return None
    value = values[-1]
    if _BOUND_BEFORE.search(value.before) and not _ASKS_FOR_A_BOUND.search(problem):
        return None
    if is_given(value.span.text, problem) and re.search(
        r"\b(?:in|after|for|each|per) \W*$", value.before
    ):
        return None
    return value.span if letters else _with_unit(value, problem)


def _claim(sentence: str) -> str | None:
    """The sentence with its asides and its working blanked, so that offsets keep their meaning."""
    formulas = [found.span() for found in re.finditer(_MATH, sentence, re.S)]

    def is_in_a_formula(position: int) -> bool:
        return any(start < position < end for start, end in formulas)

    def blank(aside: re.Match[str]) -> str:
        return aside[0] if any(map(is_in_a_formula, aside.span())) else " " * len(aside[0])

    claim = _ASIDES.sub(blank, _ASIDES.sub(blank, sentence))  # one aside may hide another
    if _UNSURE.search(claim):
        return None
    signs = [sign.start() for sign in _EQUALS.finditer(claim)]
    if not signs:
        return claim
    if _JOINS_EQUATIONS.search(claim, signs[0], signs[-1]):
        return None
    rest = claim[signs[-1] + 1 :]
    if is_in_a_formula(signs[-1]):  # what is left of it stays one value
        rest = re.sub(r"(?<!\\)\$\$?|\\[)\]]", lambda end: "⟩".ljust(len(end[0])), rest, count=1)
        return " " * signs[-1] + "⟨" + rest
    return " " * signs[-1] + "=" + rest


def _values(text: str, form: re.Pattern[str]) -> list[_Value]:
    values = []
    for found in form.finditer(text):
        parts = _AROUND.fullmatch(found[0])
        assert parts is not None
        core, start = parts["core"], found.start() + parts.start("core")
        if not core or (form is _VALUE and _IS_NO_RESULT.fullmatch(core) and core != r"\pi"):
            continue
        shown = re.sub(r"^(?:negative |minus |[-−] ?\\?\$)", "-", core)
        is_money = bool(re.search(r"[£€¥₹]|\\\$", found[0])) or found[0].count("$") == 1
        after = found[0][parts.end("core") :].lstrip("$\\)]⟩") + text[found.end() :]
        span = Span(shown, start, start + len(core))
        values.append(_Value(span, text[: found.start()], after, is_money))
    return values


def _joined(values: list[_Value], text: str) -> list[_Value]:
    """Both numbers of `2 hours and 30 minutes` are one value."""
    for start, end in map(re.Match.span, in_two_units(text)) if len(values) > 1 else ():
        parts = [value for value in values if start <= value.span.start < end]
        if len(parts) == 2:
            whole = _Value(Span(text[start:end], start, end), text[:start], text[end:], False)
            values = [whole if own is parts[0] else own for own in values if own is not parts[1]]
    return values


def _spelled_values(text: str) -> list[_Value]:
    values = []
    for found in _IN_WORDS.finditer(text):
        before, after = text[: found.start()], text[found.end() :]
        is_pronoun = found[0].lower() == "one" and (
            re.search(
                r"(?:\b(?:the|each|this|that|no|which|any|a|an)(?: \w+)? |^\W*)$", before, re.I
            )
            or re.match(r" (?:of|who|that|which)\b", after)
        )
        value = _Value(Span(str(value_of(found[0])), *found.span()), before, after, is_money=False)
        if re.match(r" (?:hundred|thousand)\W+(?:and|\w+ty|" + "|".join(VALUES) + r")\b", after):
            return []
        if not is_pronoun and not re.search(r"\b(?:the|these|those|all|his|her|their) $", before):
            values.append(value)
    return values


def _total(values: list[_Value]) -> _Value | None:
    """The value that the others add up to, as in `4 goats and 7 hens, or 11 animals`."""
    counts = {value: _key(value.span.text) for value in values if value.noun not in ("or", "")}
    if len(counts) < 3 or not all(re.fullmatch(r"\d{1,15}", count) for count in counts.values()):
        return None
    twice = sum(map(int, counts.values()))
    return next((v for v in (values[-1], values[0]) if 2 * int(counts.get(v, -1)) == twice), None)


def _is_qualified(value: _Value, has_total: bool) -> bool:
    before, after = value.before, value.after
    if has_total:  # its `or` only restates
        before, after = (re.sub(r"\bor ", "", text) for text in (before, after))
    return bool(_QUALIFIED_BEFORE.search(before) or _QUALIFIED_AFTER.match(after))


def _narrowed(values: list[_Value], problem: str, total: _Value | None) -> list[_Value]:
    """Each test in turn sets some values aside, unless that would leave none."""

    def given(value: _Value) -> bool:
        return is_given(value.span.text, problem)

    tests: list[Callable[[_Value, list[_Value]], bool]] = [
        lambda value, _: total not in (None, value) and value.noun not in asked(problem),
        lambda value, _: given(value) and value.sets_the_scene,
        lambda value, rest: given(value) and _is_computed(rest[0]) and value is not rest[0],
        lambda value, rest: given(value) and _ends_the_claim(rest[-1]) and value is not rest[-1],
        lambda value, rest: not _is_bold(value) and any(map(_is_bold, rest)),
        lambda value, _: (_key(value.span.text), value.noun) in _given(problem),
        lambda value, rest: _counts_another_thing(value, rest, problem),
        lambda value, _: _IN_A_CLAUSE.search(value.before) is not None and "," in value.after,
        lambda value, rest: (
            given(value) and not any(other.sets_the_scene for other in rest if not given(other))
        ),
    ]
    for is_beside_the_point in tests:
        values = [value for value in values if not is_beside_the_point(value, values)] or values
    return values


def _is_bold(value: _Value) -> bool:
    return value.after.count("**") % 2 == 1


def _is_computed(value: _Value) -> bool:
    return value.before.strip() == "="


def _ends_the_claim(value: _Value) -> bool:
    return _AFTER_A_COPULA.search(value.before) is not None


def _counts_another_thing(value: _Value, values: list[_Value], problem: str) -> bool:
    """As 120 does in `8 packs for 120 pieces`, where the problem asks how many packs."""
    if not value.noun.endswith("s") or value.noun in asked(problem) or value.is_money:
        return False
    wants_money = "how much" in problem.lower() and not asked(problem)
    return any(other.is_money if wants_money else other.noun in asked(problem) for other in values)


def _key(number: str) -> str:
    return re.sub(r"[\s,]|\.0+$", "", number)


def is_given(number: str, problem: str) -> bool:
    key = _key(number)
    is_formula = not re.fullmatch(r"[-\d.%]+", key)
    if is_formula and key in _key(problem):
        return True
    return any(key == given for given, _ in _given(problem))


@lru_cache(maxsize=64)  # the samples of a problem follow each other
def _given(problem: str) -> frozenset[tuple[str, str]]:
    """Each number of the problem, with the word after it."""
    pairs = set()
    for found in re.finditer(rf"\d+(?:[,./]\d+)*%?|{_IN_WORDS.pattern}", problem, re.I):
        number = found[0] if found[0][0].isdigit() else str(value_of(found[0]))
        noun = _NEXT_WORD.match(problem, found.end())
        pairs.add((_key(number), noun[1].lower() if noun else "."))
    return frozenset(pairs)


def _with_unit(value: _Value, problem: str) -> Span:
    """A scale or a measure stays with the number, unless it is the one that was asked for."""
    span, units = value.span, asked(problem)
    gap = len(value.after) - len(value.after.lstrip(" "))
    unit = scale_at(value.after[gap:])
    if not unit and (found := MEASURE_WORD.match(value.after, gap)):
        unit = found[0]
    if not unit and (value.is_money or value.noun == "dollars") and units & {"cents", "pence"}:
        return Span(f"{span.text} dollars", span.start, span.end)
    if not unit or {unit, f"{unit}s"} & units:
        return span
    return Span(f"{span.text} {unit}", span.start, span.end)
