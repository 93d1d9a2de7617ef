"""Edits that keep a problem's answer. Each gives None where it cannot be sure of that."""

import random
import re
from collections.abc import Callable

from wtv.problems.people import MEN, WOMEN

Edit = Callable[[str, str, random.Random], str | None]  # text, answer, random -> new text

_MATH = re.compile(
    r"(\$\$.+?\$\$|(?<!\\)\$(?:[^$\\]|\\.)+?\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\])", re.DOTALL
)
# Commands, and the arguments that hold words or column letters and not variables.
_MARKUP = re.compile(
    r"(\\begin\{(?:array|tabular)\}\s*\{[^}]*\}"
    r"|\\(?:text\w*|math\w+|mbox|hbox|operatorname\*?|begin|end|label|tag|[hv]space)\s*\{[^}]*\}"
    r"|\\(?:math\w+|rm|bf)\s+\w+|\\[a-zA-Z]+|\\.)"
)
_VERBATIM = re.compile(r"\[asy\]|```|\\verb|tikzpicture|https?://")
_ABOUT_TEXT = re.compile(
    r"\b(letters?|alphabet\w*|spel[lt]\w*|initials?|vowels?|consonants?|anagrams?|characters?"
    r"|words?|strings?|names|this (sentence|problem|question|statement|text))\b",
    re.IGNORECASE,
)
# Here a letter means something by convention: x is the first coordinate, b a hexadecimal digit.
_CONVENTIONS = re.compile(
    r"\b(ax[ie]s|coordinates?|graph\w*|lines?|planes?|slopes?|intercepts?|curves?|parabola\w*"
    r"|ellipse\w*|hyperbola\w*|circles?|spheres?|points?|regions?|polar|vertex|asymptotes?"
    r"|domain|range|amplitude|period|base|hexadecimal|quadrants?|triangles?)\b",
    re.IGNORECASE,
)
# Here x, y and z are axes, and k is the third unit vector.
_SPACE = re.compile(
    r"\b(flux|solids?|rotat\w*|revol\w*|vertical\w*|horizontal\w*|origin|areas?|volumes?|surfaces?"
    r"|gradients?|curl|divergence|tangent to|bounded|enclosed|reflect\w*|translat\w*|shift\w*)\b"
    r"|\\(vec|hat|nabla|iint|oint)",
    re.IGNORECASE,
)
# In physics and chemistry a letter may be a constant that the problem does not define.
_SCIENCE = re.compile(
    r"\b(photons?|electrons?|protons?|wavelengths?|energy|momentum|electric|magnetic|entropy"
    r"|molecul\w*|moles?|gas|relativ(ity|istic)|speed of light|eV)\b",
    re.IGNORECASE,
)
_UNIT = re.compile(
    r"[\d}](?:\s|\\[,; ])*([kMGTnp]?(?:Hz|Pa|eV|cal|Wh)|k[JNWVB]|[np][msF]|[mk]ph)\b"
)
_NAMED_TUPLE = re.compile(r"[(\[{] ?[a-z](?:_\w)? ?[,;] ?[a-z]")
_VARIABLES = "xyznkpqtbc"
_NEW_VARIABLES = "uvwhj"
_SENTENCE_BREAK = re.compile(r"(?:(?<=[a-z]{4}[.?!])|(?<=[\d$][.?!])) +(?=[A-Z])")

# The subject words of each sentence must not occur in the problem.
_CLAUSES = {
    "lighthouse|coast|stair|step": "A lighthouse on a distant coast has {} stairs.",
    "novel|chapter|shelf|book": "A novel on a nearby shelf has {} chapters.",
    "orchestra|violin|musician": "An orchestra in another city has {} violinists.",
    "glacier|crevasse": "A faraway glacier has {} crevasses.",
    "castle|turret|window": "An old castle abroad has {} windows.",
    "aquarium|jellyfish|fish": "An aquarium overseas keeps {} jellyfish.",
}


def _split_math(text: str) -> list[str] | None:
    """Prose at the even positions and formulas at the odd, or None if they cannot be told apart."""
    parts = _MATH.split(text)
    if _VERBATIM.search(text) or any(re.search(r"[$\\^_]", prose) for prose in parts[::2]):
        return None
    # A word inside means that two dollar signs were prices.
    return (
        None
        if any(re.search("[a-z]{4}| (and|or|to|the) ", _bare(f)) for f in parts[1::2])
        else parts
    )


def _bare(formula: str) -> str:
    return _MARKUP.sub(" ", formula)


def _in_formulas(parts: list[str], change: Callable[[str], str]) -> str:
    """Join the parts, changing what is neither prose nor markup."""

    def formula(text: str) -> str:
        return "".join(p if i % 2 else change(p) for i, p in enumerate(_MARKUP.split(text)))

    return "".join(formula(part) if i % 2 else part for i, part in enumerate(parts))


def names(text: str, answer: str, rng: random.Random) -> str | None:
    """Give people other first names of the same gender."""
    if _ABOUT_TEXT.search(text) or _VERBATIM.search(text):
        return None
    words = dict.fromkeys(re.findall(r"\w+", text))
    taken = {word.casefold() for word in re.findall(r"\w+", f"{text} {answer}")}
    formulas = " ".join(parts[1::2]) if (parts := _split_math(text)) else ""
    swaps: dict[str, str] = {}
    for group in (WOMEN, MEN):
        spare = [name for name in group if name.casefold() not in taken]
        old = [word for word in words if word in group]
        if len(old) > len(spare) or not all(_is_free(n, text, answer, formulas) for n in old):
            return None
        swaps |= dict(zip(old, rng.sample(spare, len(old)), strict=True))
    return re.sub(r"\w+", lambda word: swaps.get(word[0], word[0]), text) if swaps else None


def _is_free(name: str, text: str, answer: str, formulas: str) -> bool:
    """Whether nothing else hangs on a name: no answer, initial, other spelling or full name."""
    forms = set(re.findall(rf"\b{name}\w*", text, re.IGNORECASE)) - {*WOMEN, *MEN}
    initial = re.search(rf"(?<![a-zA-Z]){name[0]}(?![a-z])", _bare(formulas) + " " + answer)
    full_name = re.search(rf"\b{name} [A-Z]|\b(St|Saint|King|Queen|Lake)\.? {name}\b", text)
    return not (forms or initial or full_name or name.casefold() in answer.casefold())


def variables(text: str, answer: str, rng: random.Random) -> str | None:
    """Call one variable by a letter that the problem does not use."""
    parts = _split_math(text)
    if not parts or _ABOUT_TEXT.search(text) or _CONVENTIONS.search(text):
        return None
    formulas = " ".join(parts[1::2])
    runs = set(re.findall("[a-zA-Z]+", _bare(formulas)))
    # Letters that also stand where they would not be renamed.
    kept = " ".join([*parts[::2], *_MARKUP.findall(formulas)])
    fixed = set(re.findall(r"(?<![a-zA-Z\\'’])([a-z])(?:th)?\b", kept)) | set(_bare(answer))
    fixed |= {letter for run in runs & {"ln", "lg", "cm", "km", "kg", "ft", "tg"} for letter in run}
    fixed |= {letter for run in runs if len(run) > 2 and not set(run) <= runs for letter in run}
    used = set("".join(runs))
    old = [v for v in _VARIABLES if v in used and v not in fixed and v.upper() not in used]
    new = [v for v in _NEW_VARIABLES if not {v, v.upper()} & (used | fixed)]
    if not old or not new:
        return None
    before, after = rng.choice(old), rng.choice(new)
    bound = _bound_letters(text, parts, answer)
    if before in bound:
        free = [letter for letter in old if letter not in bound]
        if not free:
            return None
        before = rng.choice(free)
    return _in_formulas(parts, lambda formula: formula.replace(before, after))


def _bound_letters(text: str, parts: list[str], answer: str) -> set[str]:
    """The letters whose name bears on the answer, though the answer does not hold them."""
    formulas = " ".join(parts[1::2])
    letters = set(re.findall("[a-z]", _bare(formulas)))
    # Unless the problem names the tuple, the alphabet gives the order of the values in (4, 3).
    is_tuple = re.search(r"\([^()\[\]]*[,;][^()\[\]]*\)|pmatrix", answer) and "infty" not in answer
    has_tuple = is_tuple or ("," in answer and re.search(r"(?i)\b(system|solve)\b", text))
    if has_tuple and len(letters) > 1 and not _NAMED_TUPLE.search(_bare(formulas)):
        return letters
    if _SCIENCE.search(text):
        return letters
    bound = set("".join(_UNIT.findall(formulas)))
    bound |= set(re.findall(r"(?<![a-zA-Z'’])[a-z](?![a-zA-Z])", " ".join(parts[::2])))
    # The words that tell of axes are known only in English.
    if len(letters & set("xyz")) > 1 and (_SPACE.search(text) or not _is_english(text)):
        bound |= set("xyzk")
    return bound


def _is_english(text: str) -> bool:
    prose = re.sub(r"(?s)\[asy\].*?\[/asy\]|```.*?```", " ", text)
    return bool(re.search(r"(?i)\b(the|of|is|are|how|what|find|and|for)\b", prose))


def spacing(text: str, answer: str, rng: random.Random) -> str | None:
    """Respace the operators in formulas, or else start each sentence on a new line."""
    if _ABOUT_TEXT.search(text) or _VERBATIM.search(text):
        return None
    options = []
    if parts := _split_math(text):
        options = [
            _in_formulas(parts, lambda formula: re.sub(r" *([+=]) *", r"\1", formula)),
            _in_formulas(parts, lambda formula: re.sub(r" *([+=]) *", r" \1 ", formula)),
        ]
    if parts or "\\" not in text:
        options += [_SENTENCE_BREAK.sub(gap, text) for gap in ("\n", "  ")]
    changed = [option for option in options if option != text]
    return rng.choice(changed) if changed else None


def clause(text: str, answer: str, rng: random.Random) -> str | None:
    """Put a sentence with a number, about something else, before an English problem."""
    unrelated = [s for words, s in _CLAUSES.items() if not re.search(words, text, re.IGNORECASE)]
    if not _is_english(text) or not unrelated or _ABOUT_TEXT.search(text):
        return None
    # A number that is the answer would hand it to a model that only copies.
    numbers = [n for n in range(11, 100) if str(n) not in text and str(n) not in answer]
    return f"{rng.choice(unrelated).format(rng.choice(numbers))} {text}" if numbers else None


EDITS: dict[str, Edit] = {edit.__name__: edit for edit in (names, variables, spacing, clause)}
