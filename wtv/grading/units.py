"""The words after a number: a scale such as `million`, and a unit such as `cm` or `apples`."""

import re
from fractions import Fraction
from typing import NamedTuple

from wtv.grading.notation import LETTER_UNITS, has_words, tidy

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
_SYMBOL = (
    r"(?:[kcdmnMGT] ?|\\mu ?)?(?:[mgsLlNJWVAKCTFH]|Hz|Pa|eV(?:/c)?|mol|Wh|cal|pc|rad|bar|\\Omega)"
    r"|[kMGT][bB]|h|hr|min|sec|\\min|\\sec|ft|in|yd|mi|lb|oz|[mk]ph|USD|erg|atm|yr|sr|dyn|dB|rpm"
    r"|psi|mmHg|AU|ly|Jy|pcs|\\AA|Å|[MLR]_\{?\\odot\}?"
)
_MEASURE = rf"(?:(?:square|sq\.?|cubic) )?(?:{_SYMBOL}|[a-zA-Z]{{2,}}s)(?: ?\^(?:\d|\{{-\d\}}))?"
# Such as `m/s^2`, `erg s^{-1}` and `J/(mol \cdot K)`.
_MEASURES = re.compile(
    rf"{_MEASURE}(?:(?: | ?\\cdot ?| ?/ ?\(? ?){_MEASURE} ?\)?| ?(?:/|per) ?[a-z]+){{0,4}}"
)
# Without a word among them, only these are no product of letters.
_SHORT_MEASURE = re.compile(
    r"(?:[ckmdn]m|kg|mg|kW|kWh|k?Hz|[kMG]B|k?Pa|kJ|eV|m[lL]|ft|yd|mi|lb|oz|[mk]ph|hr|\\min)s?"
    r"(?![a-zA-Z])|sq"
)
_AMOUNT = re.compile(r"(?P<number>-?[\d.,]*\d(?: ?\\cdot ?10\^(?:\d|\{-?\d+\}))?) ?(?P<unit>.*)")
_ASKED = re.compile(r"[Hh]ow many ((?:[a-z]+ ?){1,3})|\bin ([a-z]+s|pence)\b(?=[^.?]*[.?]?\W*$)")
_NUMBER = re.compile(
    r"[\s$\\]*-?[$\\]*(?:\d+(?:(?:,|\{,\}|,\\!)\d{3})*(?:\.\d+)?(?:/\d+)?|[dt]?frac\{\d+\}\{\d+\})"
    r"(?: ?\\?%|\^\{?\\circ\}?| \(?[a-z]{2,}\)?| ?\\text\{ ?[a-z ]+\})?[\s$]*"
)
# A row for each kind of quantity: its units' names, without a plural's s, and their sizes.
_KINDS = (
    "cent|pence=1 USD|dollar=100 euro=100",
    "s|sec|second=1 min|minute=60 h|hr|hour=3600 day=86400 week=604800",
    "month=1 year=12",
    "mm|millimeter=1 cm|centimeter=10 m|meter=1000 km|kilometer=1000000",
    "in|inch|inche=1 ft|foot|feet=12 yd|yard=36 mi|mile=63360",
    "mg|milligram=1 g|gram=1000 kg|kilogram=1000000",
    "oz|ounce=1 lb|pound=16",
    "mL|ml|milliliter=1 L|liter=1000",
)


class _Unit(NamedTuple):
    symbol: str
    kind: str
    size: int


_UNITS = {
    spelling + plural: _Unit(names.split("|")[0], kind, int(size))
    for kind in _KINDS
    for names, size in re.findall(r"(\S+)=(\d+)", kind)
    for name in names.split("|")
    for spelling in (name, name.replace("ter", "tre"))
    for plural in (("", "s") if len(name) > 1 else ("",))
}
_NAME = rf"(?:{'|'.join(name for name in _UNITS if name != 'in')})\b"
# A number in one of these may equal another number in another one.
MEASURE_WORD = re.compile(rf"{_NAME}|percent\b|degrees\b")
_GAP = r"(?:\\text|\\[ ,]|[ ,{}]|and)*"  # it may be LaTeX
_IN_TWO_UNITS = re.compile(
    rf"(?<![\d.,/])(\d{{1,9}}){_GAP}({_NAME}){_GAP}(\d{{1,9}}){_GAP}({_NAME})\}}?"
)
_NUMBER_THEN_WORDS = re.compile(
    r"(?P<number>.*?[\d})!]|.*\\pi)(?P<gap> ?)(?P<words>(?:[^\W\d_]|\\(?:mu|Omega|min)\b).*)"
)
_MOST_WORDS = 4
_LONGEST_AMOUNT = 100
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


def measured(text: str) -> tuple[str, int, str] | None:
    """The number, the scale and the unit of tidy text such as `2.5 million dollars`."""
    found = _NUMBER_THEN_WORDS.fullmatch(text)
    if not found:
        return None
    scale, words = _scale(found["words"])
    if words and not is_unit(words, is_apart=bool(found["gap"]) or scale > 1):
        return None
    return found["number"], scale, _one_spelling(words)


def in_two_units(text: str) -> list[re.Match[str]]:
    """The quantities in two units, such as `2 hours and 30 minutes`."""
    return [
        found
        for found in _IN_TWO_UNITS.finditer(text)
        if 0 < int(found[3]) < _ratio(found[2], found[4])  # `2 hours, 120 minutes` is said twice
    ]


def _ratio(unit: str, other: str) -> Fraction:
    """How many of the other unit one unit holds, or 0 if they measure different things."""
    a, b = _UNITS.get(unit), _UNITS.get(other)
    return Fraction(a.size, b.size) if a and b and a.kind == b.kind else Fraction(0)


def is_number(reference: str) -> bool:
    """Whether a reference is one plain number or fraction, with or without a unit."""
    return _NUMBER.fullmatch(reference) is not None


def asked(problem: str) -> set[str]:
    """What the problem wants counted, or the unit that it wants."""
    found = _ASKED.findall(problem[-400:])
    return {word for groups in found[-2:] for word in " ".join(groups).split()}


def in_one_unit(text: str, reference: str, problem: str) -> str:
    """An answer to a reference that is a number, in the unit of the reference or the problem.

    `2 hours and 30 minutes` is 150 beside a whole number, and 150/60 beside any other.
    """
    if text == reference or text.isdigit() or len(text) > _LONGEST_AMOUNT:
        return text
    for found in in_two_units(text):
        if found[0] == text:
            factor = _ratio(found[2], found[4])
            total = int(found[1]) * factor + int(found[3])
            return f"{total}/{factor}" if re.search(r"\.\d*[1-9]|/|frac", reference) else str(total)
    amount, wanted = _AMOUNT.fullmatch(tidy(text)), _AMOUNT.fullmatch(tidy(reference))
    if not amount:
        return text
    number, unit = amount["number"], amount["unit"] or _currency(text)
    units = {wanted and wanted["unit"] or _currency(reference)} - {""} or asked(problem)
    ratios = {_ratio(unit, word) for word in units - {"in", "second"}} - {0}
    if len(ratios) == 1 and ratios != {1}:
        return f"{number.replace(',', '')} \\cdot {ratios.pop()}"
    if (
        unit == "dollars"
        and not ratios
        and number.replace(".", "").lstrip("0") == reference != number
    ):
        return f"{number} dollars"  # the reference may be in cents
    if problem and _MEASURES.fullmatch(unit) and not (has_words(unit) or is_unit(unit)):
        # The g of `1300g` is a unit, unless the problem has a variable of that name.
        variables = re.findall(r"(?<![\w\\'/])(?<!\d )(?<!\bin )[a-zA-Z](?![a-zA-Z])", problem)
        if not set(re.findall("[a-zA-Z]", unit)) <= set(variables):
            return f"{number} {LETTER_UNITS.get(unit, 'units')}"
    return text


def _currency(text: str) -> str:
    return "dollars" if re.search(r"\\\$|[£€]|\\pounds", text) or text.count("$") == 1 else ""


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
    is_plural = is_apart and re.fullmatch("[a-zA-Z]{2,}s", words)  # `2 CDs`, but not `2qrs`
    if _MEASURES.fullmatch(words) and (
        has_words(words) or is_plural or _SHORT_MEASURE.match(words)
    ):
        return True
    parts = words.split()
    is_spelled_out = not re.search(r"[\d\\^_(){}\[\]=+<>|,:/*!-]", words)
    if not is_spelled_out or len(parts) > _MOST_WORDS or any(map(_is_variable, parts)):
        return False
    return has_words(words) and (is_apart or not words.isascii())


def _is_variable(word: str) -> bool:
    is_letter = len(word) == 1 and word.isascii() and word != "a"
    return is_letter or bool(re.fullmatch(r"[\u0370-\u03ff]", word))  # Greek


def _one_spelling(unit: str) -> str:
    """`square meters` and `m^2` are one unit."""
    unit = re.sub(rf"\b{_NAME}", lambda name: _UNITS[name[0]].symbol, unit)
    unit = re.sub(r"^cubic (\w+)", r"\1^3", unit)
    unit = re.sub(r"^(?:square|sq\.?) (\w+)", r"\1^2", unit)
    return unit.replace(" per ", "/").replace(" ", "").replace("\\", "")
