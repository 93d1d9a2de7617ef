"""Find the final answer in a generation. Every step here takes linear time."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.S)
_JOINER = re.compile(r"(?:[\s$,;{}]|\\[()\[\],; ]|\\q?quad|\\text|and|or|[a-zA-Z](?:_\d)? ?=)*+")
_STATED = re.compile(
    r"^####(?= *[-$\d])|\b(?:the|final) answer is\b:?|^\W{0,6}(?:final )?answer\**:", re.I
)
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3}")
LONGEST_LINE = 400
LONGEST_JOINER = 40


def after_reasoning(text: str) -> str:
    """What follows `<think>...</think>`: nothing if the model is still thinking."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def boxes(text: str) -> list[str]:
    """Each \\boxed{...} in order. Boxes joined by only a comma, "and" or "or" are one answer.

    A text that breaks off inside a box has none: the model was about to say something else.
    """
    groups: list[dict[str, None]] = []
    position = 0
    while opening := _BOX.search(text, position):
        end = _closing(text, opening.end())
        if end is None:
            return []
        between = text[position : opening.start()]
        if not (groups and len(between) <= LONGEST_JOINER and _JOINER.fullmatch(between)):
            groups.append({})
        if content := text[opening.end() : end].strip():  # an empty box echoes the instruction
            groups[-1][content] = None
        position = end + 1
    return [", ".join(group) for group in groups if group]


def _closing(text: str, start: int) -> int | None:
    depth = 1
    for token in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token.group(), 0)
        if depth == 0:
            return token.start()
    return None


def final_answer(generation: str, cut_off: bool = False) -> str | None:
    """The last box, or else what the last line states as the answer, or else None."""
    text = after_reasoning(generation).strip()
    if found := boxes(text):
        return found[-1]
    line = text.rpartition("\n")[2]
    # "The answer is 12" at the token limit may have been on its way to 123.
    if cut_off or len(line) > LONGEST_LINE or _BOX.search(line):
        return None
    if stated := list(_STATED.finditer(line)):
        answer = line[stated[-1].end() :].removesuffix("I hope it is correct.")  # Minerva's form
        return answer.strip(" *").rstrip(".").strip(" *") or None
    return line if line and line == text and not _WORD.search(line) else None
