"""A text as sentences, in one spelling for all the ways to type the same mathematics."""

import html
import re
import unicodedata
from typing import NamedTuple

from wtv.problems.number_words import VALUES

STEM = 6  # the letters of a word that count
CJK = "\u3040-\u9fff\uac00-\ud7af"  # in these scripts, each character counts as a word

_ORDINALS = "third fourth fifth sixth seventh eighth ninth tenth"
NUMBER_WORDS = {word: str(value) for word, value in VALUES.items()}
NUMBER_WORDS |= {word: str(value) for value, word in enumerate(_ORDINALS.split(), 3)}
NUMBER_WORDS |= dict.fromkeys(("twice", "double", "half", "squared"), "2")
NUMBER_WORDS |= dict.fromkeys(("thrice", "triple", "cubed"), "3")
NUMBER_WORDS |= {"quarter": "4", "dozen": "12", "hundred": "100", "thousand": "1000"}

# Each sign or name, and the other spellings of it. Those of "" only affect the typesetting.
_SPELLINGS = {
    "": r"\left \right \big \Big \bigg \Bigg \bigl \bigr \Bigl \Bigr \quad \qquad \displaystyle "
    r"\textstyle \limits \text \textbf \textit \textrm \emph \mbox \mathrm \mathbf \mathit \mathbb "
    r"\mathcal \boldsymbol \operatorname \dots \ldots \cdots \dotsb \dotsc \dotsm \hline \item "
    r"\prime \lbrace \rbrace \colon \allowbreak \boxed ⋯",
    "*": r"\cdot \times \ast × · ⋅ ∗",
    "/": r"\div \over ÷ ⁄",
    "-": r"\minus − – — ‐",
    "+": r"\plus",
    "=": r"\equal",
    "<": r"\lt",
    ">": r"\gt",
    "<=": r"\le \leq \leqslant ≤ ⩽",
    ">=": r"\ge \geq \geqslant ≥ ⩾",
    "!=": r"\ne \neq ≠",
    "|": r"\mid \vert \lvert \rvert",
    " to ": r"\rightarrow \longrightarrow →",
    " mod ": r"\bmod \pmod",
    " binom ": r"\dbinom \tbinom",
    " overline ": r"\bar",
    " circ ": r"\degree °",
}
_SAME = {other: sign for sign, others in _SPELLINGS.items() for other in others.split()}
_NAMES = "sqrt pi infty angle triangle in sum lfloor rfloor pm alpha beta gamma theta omega"
_SAME |= {sign: f" {name} " for sign, name in zip("√π∞∠△∈∑⌊⌋±αβγθω", _NAMES.split(), strict=True)}
SIGN_NAMES = {name.strip()[:STEM] for name in _SAME.values()}

# A figure, and a tag of HTML or of a chat template, is a sentence of its own.
_SENTENCE_END = re.compile(
    r"\[asy\].*?\[/asy\]|\[/?INST\]|<[/|｜]?[A-Za-z_▁]+[|｜]?>"
    r"|[.?:](?:\$*(?=\s)|(?=[A-Z]))|[\n。？！：]",
    re.S,
)
_ENTITY = re.compile(r"&#?\w+;")
_RAISED = re.compile("[⁰¹²³⁴-⁹⁻ⁿ]+")
_THOUSANDS = re.compile("(?<=[0-9])(?:[\u2009\u202f](?=[0-9]{3})|[ \xa0](?=000))")
_FRACTION_SIGN = re.compile("[¼-¾⅐-⅞]")
# A figure, an instruction about the answer, or a label such as `Problem 12.`
_STOCK = re.compile(
    r"\s*\[asy\]|\D*(?:(?:your|the) (?:final )?answer|step.by.step)\D*$"
    r"|\W*(?:problem|example|exercise|question|task)?[\s#]*\d[\d.]*[.:]\s*$"
)
_LAYOUT = re.compile(
    r"\\(?:begin|end)\{\w+\*?\}(?:\{[lcr| ]+\})?|\\[][()!,;:\\]|\*\*|\{,\}|\^\{\}"
    r"|!\[\]|\(http[^)\s\0]*\)|\(\d+ points?\)"  # an image, a link's address, a problem's worth
)
_NUMBERING = re.compile(r"\A\s*\d+\)")
_GROUP = r"\{(?:[^{}]|" * 5 + r"\{[^{}]*\}" + r")*\}" * 5  # braces, up to six deep
_FRACTION = re.compile(rf"\\[dtc]?frac\s*({_GROUP}|\\[a-z]+|\w)")
_SIGN = re.compile(r"\\[a-zA-Z]+|[" + "".join(sign for sign in _SAME if len(sign) == 1) + "]")
_UNSPELT = re.compile(r"[^\w\0+\-*/^=<>()|!%.]+|_|\.(?!\d)|\^(?=[\s{]*circ)")
# Dollars and percentages, but not the dollar sign that opens a formula.
_AMOUNT = re.compile(r"\$\d+(?![\d$]|\S{0,20}\$| [-+=*/<>]| *[{^])|(?<!\d)\d+%")
_TOKEN = re.compile(
    rf"[a-z]{{2,}}|\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d*\.?\d+|[+*/^=<>]|-(?![a-z]{{2}})|[{CJK}]"
    rf"|[^\W\d_{CJK}]{{2,}}"
)


class Sentence(NamedTuple):
    start: int  # in the text
    end: int
    spelling: str  # its letters, digits and signs, without spacing
    words: list[str]  # as stems
    numbers: list[str]  # in digits
    operators: list[str]
    amounts: list[str]  # the numbers that are dollars or percentages


def sentences(text: str) -> list[Sentence]:
    """A stock sentence has a spelling and nothing else."""
    ends = [0]
    for mark in _SENTENCE_END.finditer(text):
        ends += mark.span() if mark[0][0] in "[<" else [mark.end()]
    spans = list(zip(ends, [*ends[1:], len(text)], strict=True))
    # One pass respells all sentences. The null character keeps them apart.
    plain = _respelt("\0".join(text[start:end].replace("\0", " ") for start, end in spans))
    spellings = _UNSPELT.sub("", plain).split("\0")
    return [
        Sentence(*span, spelling, *_terms("" if _STOCK.match(part) else part))
        for span, part, spelling in zip(spans, plain.split("\0"), spellings, strict=True)
        if spelling
    ]


def spelling_of(text: str) -> str:
    """The spelling of all its sentences, for less work."""
    return _UNSPELT.sub("", _respelt(text.replace("\0", "")))


def _respelt(text: str) -> str:
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    if "000" in text or not text.isascii():
        text = _FRACTION_SIGN.sub(r" \g<0>", _THOUSANDS.sub("", text))
        text = unicodedata.normalize("NFKC", _RAISED.sub(r"^\g<0> ", text))
    text, fractions = _LAYOUT.sub("", _NUMBERING.sub("", text)), 1
    while fractions:
        text, fractions = _FRACTION.subn(r" \1/", text)
    return _SIGN.sub(lambda sign: _SAME.get(sign[0], f" {sign[0][1:]} "), text).lower()


def _terms(plain: str) -> tuple[list[str], list[str], list[str], list[str]]:
    words, numbers, operators = [], [], []
    for token in _TOKEN.findall(plain):
        if token in NUMBER_WORDS:
            numbers.append(NUMBER_WORDS[token])
        elif token.isalpha():
            words.append(token.removesuffix("s")[:STEM])
        elif token[-1].isdecimal():
            number = token.replace(",", "")
            numbers.append(f"{float(number):.12g}" if "." in number else number.lstrip("0") or "0")
        else:
            operators.append(token)
    plain = plain.replace("\\", "").replace(" percent", "%")
    return words, numbers, operators, _AMOUNT.findall(plain) if "$" in plain or "%" in plain else []
