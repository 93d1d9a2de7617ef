"""The numbers of an English word problem: those it states, and those it takes as known."""

import re
from dataclasses import dataclass
from fractions import Fraction

from wtv.problems.number_words import IN_WORDS, value_of

_NUMBER = re.compile(
    r"(?P<digits>\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d*\.\d+|\d+)"
    rf"|{IN_WORDS}",
    re.IGNORECASE,
)
_PERCENT = re.compile(r"\s*(%|per ?cent)", re.IGNORECASE)
# A fraction, a time, a date, a ratio, an ordinal or a range is more than its one number.
_JOINED_BEFORE = re.compile(
    r"(\d ?[/:–-] ?|[A-Za-z#]|\b(grade|room|number|no\.|day|week|year|level|floor|chapter|page|size"
    r"|january|february|march|april|may|june|july|august|september|october|november|december) )\Z",
    re.IGNORECASE,
)
_JOINED_AFTER = re.compile(
    r" ?[/:–-] ?\d| \d+/\d|(st|nd|rd|th)\b| ?([ap]\.?m\b|o.clock)|( and a)? (half|hundred)",
    re.IGNORECASE,
)

# What a solution may use without the problem stating it, by the words that bring it in.
_KNOWN = {
    r"": "1",
    r"half|halves|twice|doubl|pair|both|couple|round.?trip|back|each way|every other|twin|parent"
    r"|bi.?(weekly|cycle|ke)|weekend|perimeter|triang|average|leg|feet|hand|pint|split|equal": "2",
    r"half|halves": "0.5 1.5 50",
    r"third|thrice|tripl|tri.?cycle|yard|quarter|meal": "3",
    r"quart|fourth|quadrupl|month|leg|wheel|tire|square|gallon": "4",
    r"quarter|fourth": "0.25 0.75 25",
    r"fifth|quintupl|week.?day|work.?(day|week)|friday|nickel": "5",
    r"sixth|half.a.dozen|insect|half a year": "6",
    r"week|seventh": "7",
    r"eighth|spider|octop|pint|ounce": "8",
    r"tenth|dime|decade|finger|toe": "10",
    r"nickel|dime|penn": "0.01 0.05 0.1",
    r"dozen|year|annual|inch|foot|feet|noon|[ap]\.?m\b": "12",
    r"fortnight|two weeks": "14",
    r"ounce": "16",
    r"hour.*day|day.*hour|daily": "24",
    r"month|half.(an.)?hour|april|june|september|november": "30",
    r"january|march|\bmay\b|july|august|october|december": "31",
    r"year|annual": "52 365",
    r"hour|minute": "60",
    r"%|cent|penn|hundred|meter": "100 0.01",
    r"thousand|kilo|milli|\bk[gm]\b|\bml\b|liter": "1000",
    r"\btons?\b": "2000",
}
# The most of a unit that fits in a larger one.
_CEILINGS = {
    (r"days?|times|nights?", r"week"): 7,
    (r"hours?", r"day|daily|night"): 16,
    (r"days?", r"month"): 28,
    (r"months?", r"year"): 12,
    (r"weeks?", r"year"): 52,
    (r"minutes?", r"hour"): 60,
}


@dataclass(frozen=True)
class Quantity:
    """A number as a problem states it."""

    value: Fraction
    span: tuple[int, int]
    written: str
    is_percent: bool
    is_plain: bool  # it is in digits, and is no part of a fraction, a time or a name

    @property
    def forms(self) -> set[Fraction]:
        """The numbers that a solution may write for it: 20% is also 0.2, 0.8, 1.2 and 80."""
        if not self.is_percent:
            return {self.value}
        shares = {self.value, 100 - self.value, 100 + self.value}
        return shares | {share / 100 for share in shares}


def stated(problem: str) -> list[Quantity]:
    quantities = []
    for match in _NUMBER.finditer(problem):
        if match["digits"]:
            value = Fraction(match[0].replace(",", ""))
        else:
            value = Fraction(value_of(match[0]))
        before = problem[max(0, match.start() - 12) : match.start()]
        is_percent = bool(_PERCENT.match(problem, match.end()))
        is_joined = _JOINED_BEFORE.search(before) or _JOINED_AFTER.match(problem, match.end())
        is_year = re.fullmatch(r"(19|20)\d\d", match[0]) and not before.endswith("$")
        is_plain = bool(match["digits"]) and not (is_percent or is_joined or is_year)
        quantities.append(Quantity(value, match.span(), match[0], is_percent, is_plain))
    return quantities


def taken_as_known(problem: str) -> set[Fraction]:
    """The 7 of a week, the 2 of "twice", 0.75 for 3/4, and so on."""
    known = {
        Fraction(number)
        for words, numbers in _KNOWN.items()
        if re.search(words, problem, re.IGNORECASE)
        for number in numbers.split()
    }
    for top, bottom in re.findall(r"(\d{1,3})/([1-9]\d{0,2})", problem):
        known.add(Fraction(int(top), int(bottom)))
    return known


def ceiling(problem: str, quantity: Quantity) -> int | None:
    """The most that a number may become: nobody works 9 days a week."""
    after = problem[quantity.span[1] :]
    for (unit, whole), most in _CEILINGS.items():
        is_unit = re.match(rf"[ -]({unit})\b", after, re.IGNORECASE)
        if is_unit and re.search(whole, problem, re.IGNORECASE) and quantity.value <= most:
            return most
    return None
