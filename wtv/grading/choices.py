"""Multiple choice: the options in a problem's text, and the letters that an answer picks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from wtv.grading.notation import squeeze, tidy

MOST_OPTIONS = 10  # where they are not known. A lone capital may be any letter
LONGEST_PICK = 2000

_FONT = r"(?:\\(?:text(?:bf|rm|it)?|math(?:rm|bf)) ?\{ ?)"
_LABEL_STYLES = [
    re.compile(style)
    for style in (
        rf"(?:{_FONT}|(?<![\w\\])|(?<=quad))[(（]([A-Z])[)）](?:(?:\\? |\\,)*\}})?",
        rf"(?<![^\s$,;]){_FONT}?([A-Z])\)(?: ?\}})?",
        rf"(?<![^\s$,;]){_FONT}?([A-Z])[:：](?: ?\}})?",
        r"(?m)^[ \t*-]*([A-Z])[.．、]",
        rf"(?<![^\s$,;.)）。？]){_FONT}?([A-Z])[.．、](?: ?\}})?",
        r"(?<![\w\\])\(([a-z])\)",
        r"(?<![^\s$,;])([a-z]) ?\)",
    )
]
_NAMED = re.compile(r"^(?:the )?(?:(?:correct|answer) )?(?:option|choice|letter|选项?)s? ?", re.I)
_LETTER = r"(?:\( ?[A-Za-z] ?\)|[A-Za-z]\)|[A-Z])"
_SEVERAL = re.compile(rf"{_LETTER}(?:(?: ?[,;&] ?|,? and | )?{_LETTER})+")
_LETTER_FIRST = re.compile(r"(?:[(\[] ?[A-Za-z] ?[)\]][.:]?|[a-z]\)|[A-Z] ?[).:]) ?(?P<text>.*)")
_TEXT_IN_BRACKETS = re.compile(r"(?P<letter>[A-Z]) \((?P<text>.+)\)")
_LETTER_LAST = re.compile(r"(?P<text>.+?),? \((?:(?i:option|choice) )?(?P<letter>[A-Z])\)")
_NUMBERED = re.compile(r"(?:\\textcircled|10|[1-9(){},; 和]|\\[{}]|and)+")
_NUMERALS = ("I", "II", "III", "IV")
_ROMAN = re.compile(rf"\b(?:{'|'.join(_NUMERALS)})\b")
_STATEMENTS = re.compile(r"^(?:only )?(?:statement|claim)s? | only$", re.I)
_AFTER_A_MARK = re.compile(r"(?P<letter>[A-Z])(?:,| -| =)? (?P<text>\S.*)")


@dataclass(frozen=True)
class Pick:
    """The options that a text names by letter."""

    letters: str  # capitals, in the order written
    text: str = ""  # what stands beside a single letter

    @property
    def index(self) -> int:
        return ascii_uppercase.index(self.letters[0])


def options_in(problem: str) -> list[str]:
    """The options of a text such as `Which? (A) 7 (B) 12`, or none."""
    runs = [_last_run(list(style.finditer(problem))) for style in _LABEL_STYLES]
    labels = max(runs, key=len)
    if len(labels) < 2:
        return []
    ends = [label.start() for label in labels[1:]]
    texts = [problem[label.end() : end] for label, end in zip(labels, ends, strict=False)]
    # An instruction may follow the last option, on a line of its own.
    texts.append(problem[labels[-1].end() :].strip().partition("\n")[0])
    return [re.sub(r"(?:[\s,;]|\\\\|\bor)+$", "", text[:LONGEST_PICK]).strip() for text in texts]


def _last_run(labels: list[re.Match[str]]) -> list[re.Match[str]]:
    """The last labels that run A, B, ... without a gap. Earlier ones are worked examples'."""
    run: list[re.Match[str]] = []
    last: list[re.Match[str]] = []
    for label in labels:
        place = ascii_uppercase.index(label[1].upper())
        if place == 0:
            run = [label]
        elif place == len(run):
            run.append(label)
            last = run
    return last


def names_an_option(text: str) -> bool:
    """Whether a reference or an answer, as it was written, may hold an option's letter."""
    has_letter = len(text) <= LONGEST_PICK and re.search(r"[A-Z]|\b[a-z]\b", text)
    return bool(has_letter) and read_pick(tidy(text), ascii_uppercase) is not None


def read_pick(text: str, options: Sequence[str] = ()) -> Pick | None:
    """The letters in tidy text.

    Without `options`, a text that may as well be a formula, such as `b` or `A - 1`, has none.
    """
    if found := _LETTER_FIRST.fullmatch(re.sub(r"^.*= ?(?=\([A-J]\))", "", text)):
        last = Pick(found[0].lstrip("([ ")[0].upper(), found["text"])
        if last.index < len(options) and squeeze(options[last.index]) == squeeze(last.text):
            return last  # beside its own option's text, whatever that is, and after any working
    text, count = _NAMED.sub("", text), len(options)
    if re.fullmatch(r"(?:\\\{|\[)[A-Z, ]+(?:\\\}|\])", text) and "," in text:
        text = text.strip("\\{}[] ")
    pick = _letters_alone(text, count) or _letter_with_text(text, count)
    if pick is None:
        return None
    most = count or (len(ascii_uppercase) if len(text) == 1 else MOST_OPTIONS)
    return pick if set(pick.letters) <= set(ascii_uppercase[:most]) else None


def numbered_picks(reference: str, answer: str) -> list[Pick]:
    """Both sides as letters, where they pick among numbered statements: `①③` and `(1)(3)`."""
    both = f"{reference} {answer}"
    sides = [_STATEMENTS.sub("", text) for text in (reference, answer)]
    runs = [text for text in sides if re.fullmatch(r"(?:\(\d\) ?){2,}", text)]
    is_list = re.search(",|and", both)  # beside a number, (4)(5) is a product
    is_roman = all(map(_ROMAN.search, sides))
    if not ("circled" in both or len(runs) == 2 or (runs and is_list) or is_roman):
        return []
    sides = [_ROMAN.sub(lambda n: str(_NUMERALS.index(n[0]) + 1), text) for text in sides]
    if not all(map(_NUMBERED.fullmatch, sides)):
        return []
    picks = [[ascii_uppercase[int(n) - 1] for n in re.findall(r"10|\d", text)] for text in sides]
    return [Pick("".join(letters)) for letters in picks]


def _letters_alone(text: str, count: int) -> Pick | None:
    if re.fullmatch("[A-Za-z]" if count else "[A-Z]", text):
        return Pick(text.upper())
    if count and re.fullmatch(r"[a-z](?:(?:, ?|,? and )[a-z])+", text):
        text = re.sub(r"\b[a-z]\b", lambda letter: letter[0].upper(), text)
    if not _SEVERAL.fullmatch(text):
        return None
    letters = "".join(re.findall("[A-Za-z]", text.replace(" and ", ""))).upper()
    return Pick(letters) if len(set(letters)) == len(letters) else None


def _letter_with_text(text: str, count: int) -> Pick | None:
    if found := _LETTER_FIRST.fullmatch(text):
        letter, beside = text.lstrip("([ ")[0], found["text"]
    else:
        found = _TEXT_IN_BRACKETS.fullmatch(text) or _LETTER_LAST.fullmatch(text)
        found = found or (_AFTER_A_MARK.fullmatch(text) if count else None)
        if not found:
            return None
        letter, beside = found["letter"], found["text"]
    # `(A) or (B)` picks nothing, and `A:B` and `(A) + 1` are formulas.
    goes_on = re.match(r"(?:or|and|is not)\b|[+^,/]|\\cdot|[A-Z](?:$|:)", beside)
    if goes_on or re.search(r"(?<![\w\\])\([A-J]\)", beside):
        return None
    return Pick(letter.upper(), beside)
