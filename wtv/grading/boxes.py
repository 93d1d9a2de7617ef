"""The boxes in a text. Every step here takes linear time."""

import re
from dataclasses import dataclass

BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*\{")
# TeX boxes the next token where there are no braces, as in `$\boxed 6$`.
_BARE_BOX = r"\\boxed +(?P<bare>(?:[-\d\\][^\s$]{0,60}?|[a-zA-Z]))(?=[.,]? ?(?:\$|\\[)\]]|$))"
ANY_BOX = re.compile(rf"{BOX.pattern}|{_BARE_BOX}", re.M)
_NOTHING = (
    r"\\[,;!_ ]|\\(?:q?quad|[lc]?dots|square|phantom\{\w*\})|[\s.?_~…<>]|your|final|answer|here|n/a"
)
# The box of the instruction, copied. One that opens at the very end holds nothing either.
EMPTY_BOX = (
    rf"(?:{BOX.pattern}(?:\\text\{{(?i:{_NOTHING})*+\}}|(?i:{_NOTHING}))*+(?:\}}|\Z)"
    r"|\\boxed[\s$.]*+\Z|<answer>\s*+</answer>)"
)
_BRACE = re.compile(r"\\.|[{}]", re.S)
_JOINER = re.compile(r"(?:[\s$,;{}]|\\[()\[\],; ]|\\q?quad|\\text|and|or|[a-zA-Z](?:_\d)? ?=)*+")
LONGEST_JOINER = 40


@dataclass(frozen=True)
class Span:
    """An answer's text. `start` is where it starts, and `end` is past whatever closes it."""

    text: str
    start: int
    end: int


def boxes(text: str) -> list[Span]:
    """Each \\boxed{...} in order. Boxes joined by only a comma, "and" or "or" are one answer.

    A text that breaks off inside a box has none: the model was about to say something else.
    """
    groups: list[list[Span]] = []
    position = 0
    while opening := ANY_BOX.search(text, position):
        box = _box_at(text, opening)
        if box is None:
            return []
        between = text[position : opening.start()]
        is_joined = len(between) <= LONGEST_JOINER and _JOINER.fullmatch(between)
        if not groups or not is_joined:
            groups.append([])
        if box.text:  # an empty box echoes the instruction
            groups[-1].append(box)
        position = box.end
    return [_as_one(group) for group in groups if group]


def _box_at(text: str, opening: re.Match[str]) -> Span | None:
    if opening["bare"]:
        return Span(opening["bare"], *opening.span("bare"))
    depth = 1
    for token in _BRACE.finditer(text, opening.end()):
        depth += {"{": 1, "}": -1}.get(token.group(), 0)
        if depth == 0:
            content = text[opening.end() : token.start()]
            return Span(content.strip(), token.start() - len(content.lstrip()), token.end())
    return None


def _as_one(group: list[Span]) -> Span:
    distinct = dict.fromkeys(box.text for box in group)
    return Span(", ".join(distinct), group[0].start, group[-1].end)
