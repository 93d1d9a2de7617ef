"""The words after a number: a scale such as `million`, and a unit such as `cm` or `apples`."""

import re
from typing import NamedTuple

from wtv.grading.notation import LETTER_UNITS, has_words

_SCALE_WORDS = {
    12: "dozens? dutzend douzaines? docenas? 打",
    10**2: "hundreds? 百",
    10**3: "thousands? tausend mille mil тысяч[аи]? тыс 千 천 हज़?ार হাজার ألف",
    10**4: "万 萬 만",
    10**5: "lakhs? लाख লাখ",
    10**6: "millions? millionen mio mln millones millón milhões milioni "
    "миллион(?:а|ов)? млн 百万 مليون",
    10**7: "crores? 千万 करोड़ কোটি",
    10**8: "亿 億 억",
    10**9: "billions? bn milliarden? milliards? mrd миллиард(?:а|ов)? млрд",
    10**12: "trillions? 万亿",
}
_SCALES = {
    factor: re.compile(rf"(?:{'|'.join(words.split())})(?![a-zа-я])", re.I)
    for factor, words in reversed(_SCALE_WORDS.items())
}
_MEASURE = (
    r"(?:(?:square|sq\.?|cubic) )?"
    r"(?:[ckmdn]?m|kg|mg|kW|kWh|k?Hz|[kMG]B|k?Pa|k?J|eV|m[lL]|ft|in|yd|mi|lbs?|oz|mph|kph|hrs?"
    r"|min|sec|USD|erg|mol|[sghL]|[a-zA-Z]{2,}s)"
)
_MEASURES = re.compile(rf"{_MEASURE}(?: ?\^\d)?(?: ?(?:/|per) ?(?:{_MEASURE}|[a-z]+)(?:\^\d)?)?")
# A number in one of these may equal another number in another one.
MEASURE_WORD = re.compile(
    r"(?:(?:second|minute|hour|day|week|month|year|cent|(?:kilo|centi|milli)?(?:met(?:er|re)|gram|"
    r"lit(?:er|re))|mile|yard|pound|ounce)s?|feet|foot|inch(?:es)?|percent|degrees|[ckm]?m|[km]?g|"
    r"m[lL])\b"
)
# A larger unit, a smaller one that is named behind it, and how many of those it holds.
_PARTS = (
    ("dollar", "cent", 100),
    ("euro", "cent", 100),
    ("year", "month", 12),
    ("week", "day", 7),
    ("day", "hour", 24),
    ("(?:hour|hr)", "min(?:ute)?", 60),
    ("min(?:ute)?", "sec(?:ond)?", 60),
    ("(?:f[eo][eo]t|ft)", "inch(?:e)?", 12),
    ("(?:pound|lb)", "(?:ounce|oz)", 16),
    ("met(?:er|re)", "centimet(?:er|re)", 100),
)
_GAP = r"(?:\\text|\\[ ,]|[ ,{}]|and)*"  # it may be LaTeX
_IN_TWO_UNITS = {
    re.compile(
        rf"(?<![\d.,/])(?P<large>\d{{1,9}}){_GAP}{large}s?{_GAP}"
        rf"(?P<small>\d{{1,9}}){_GAP}{small}s?\b\}}?"
    ): factor
    for large, small, factor in _PARTS
}
_NUMBER_THEN_WORDS = re.compile(r"(?P<number>.*?[\d})!]|.*\\pi)(?P<gap> ?)(?P<words>[^\W\d_].*)")
_MOST_WORDS = 4
# These change what the number before them says.
QUALIFIER = re.compile(
    r"\b(?:or|and|not|no|if|when|unless|is|are|more|less|fewer|least|most|than|over|under|above|"
    r"below|plus|minus|squared|cubed|roots? of|factorial|mod|modulo|base|choose|negative|"
    r"multiples?|divid\w+|power|radians?|repeating|recurring|loss|decrease|ago|bce?|[ap]\.?m|"
    r"pi|half|halves|thirds?|quarters?|\w+(?<!mon)(?<!leng)ths?|tens|\w*illi[oa]\w*|\w*(?:cent)o|"
    r"oder|ou|или)\b"
    r"|[或半成折倍分之以多余十]",
    re.I,
)
_SHORT_NAMES = (
    "metre:m centimeter:cm centimetre:cm kilometer:km kilometre:km millimeter:mm kilogram:kg "
    "litre:L hr:h minute:min sec:s feet:ft foot:ft inch:in inche:in yard:yd mile:mi pound:lb lb:lb "
    "ounce:oz dollar:USD"
)
# Each name is without its plural's s.
_UNIT_NAMES = {name.removesuffix("s"): letter for letter, name in LETTER_UNITS.items()}
_UNIT_NAMES |= dict(pair.split(":") for pair in _SHORT_NAMES.split())


def measured(text: str) -> tuple[str, int, str] | None:
    """The number, the scale and the unit of tidy text such as `2.5 million dollars`."""
    found = _NUMBER_THEN_WORDS.fullmatch(text)
    if not found:
        return None
    scale, words = _scale(found["words"])
    if words and not is_unit(words, is_apart=bool(found["gap"]) or scale > 1):
        return None
    return found["number"], scale, _one_spelling(words)


class TwoUnits(NamedTuple):
    """One quantity in two units, such as `2 hours and 30 minutes`."""

    start: int
    end: int
    total: int  # in the smaller unit
    factor: int


def in_two_units(text: str) -> list[TwoUnits]:
    return [
        TwoUnits(*found.span(), int(found["large"]) * factor + int(found["small"]), factor)
        for form, factor in _IN_TWO_UNITS.items()
        for found in form.finditer(text)
        if 0 < int(found["small"]) < factor  # `2 hours, 120 minutes` says one thing twice
    ]


def in_one_unit(text: str, reference: str) -> str:
    """`2 hours and 30 minutes` is 150 beside a whole number, and 150/60 beside any other."""
    for found in in_two_units(text):
        if (found.start, found.end) == (0, len(text)):
            is_whole = not re.search(r"\.\d*[1-9]|/|frac", reference)
            return str(found.total) if is_whole else f"{found.total}/{found.factor}"
    return text


def _scale(words: str) -> tuple[int, str]:
    """The product of the scale words at the start, as in `hundred thousand`, and the rest."""
    for factor, pattern in _SCALES.items():
        if found := pattern.match(words):
            further, rest = _scale(words[found.end() :].lstrip(". "))
            return factor * further, rest
    return 1, words


def scale_at(words: str) -> str:
    """The scale words that the text starts with."""
    return words[: len(words) - len(_scale(words)[1])].rstrip(". ")


def has_scale(words: str) -> bool:
    return any(_scale(word)[0] > 1 for word in words.split())


def is_unit(words: str, is_apart: bool = True) -> bool:
    """Whether words only name what is counted. `is_apart` says that a space precedes them."""
    # `3m` and `2 h` are formulas, until the other side turns out to be a bare number.
    if re.fullmatch(r"[a-zA-Z](?: ?\^\d)?(?:/\w)?", words):
        return False
    if QUALIFIER.search(words.replace("分钟", "")) or has_scale(words):
        return False
    if _MEASURES.fullmatch(words) and (has_words(words) or not _is_product(words, is_apart)):
        return True
    parts = words.split()
    is_spelled_out = not re.search(r"[\d\\^_(){}\[\]=+<>|,:/*!-]", words)
    if not is_spelled_out or len(parts) > _MOST_WORDS or any(map(_is_variable, parts)):
        return False
    return has_words(words) and (is_apart or not words.isascii())


def _is_product(words: str, is_apart: bool) -> bool:
    """`2qrs` multiplies letters, while `2 CDs` and `2lbs` count things."""
    return not is_apart and bool(re.fullmatch(r"(?!lbs|hrs)[a-zA-Z]{2}s", words))


def _is_variable(word: str) -> bool:
    is_letter = len(word) == 1 and word.isascii() and word != "a"
    return is_letter or bool(re.fullmatch(r"[\u0370-\u03ff]", word))  # Greek


def _one_spelling(unit: str) -> str:
    """`square meters` and `m^2` are one unit."""
    unit = re.sub(r"\w+", lambda word: _UNIT_NAMES.get(word[0].removesuffix("s"), word[0]), unit)
    unit = re.sub(r"^cubic (\w+)", r"\1^3", unit)
    unit = re.sub(r"^(?:square|sq\.?) (\w+)", r"\1^2", unit)
    return unit.replace(" per ", "/").replace(" ", "")
