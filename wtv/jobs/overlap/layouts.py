"""A row of training data, in whatever layout, as its prompt, its solution and its answer."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from wtv.labels.matching.matcher import Text
from wtv.problems.derive import unpacked

UNKNOWN, PROMPT, REPLY, ANSWER, OTHER, UNUSED = range(6)
SHORTEST_PROMPT = 40  # characters. Beside a shorter one, the problem may be in another field.
LONGEST_ANSWER = 100  # characters. A longer one is a solution.

# The role of a field or a speaker, by the first pattern that its name holds.
_ROLES = {
    UNUSED: r"^(original|seed)[_ ]|(^|[_ ])(id|idx|index|type|source|valid|style)$",
    OTHER: r"system|developer|rejected|tool|function",
    ANSWER: r"answer|ground.?truth|^gt$|^gold$",
    REPLY: r"solution|response|output|completion|chosen|generation|reasoning|target|assistant"
    r"|^(gpt|bot|model)$",
    PROMPT: r"problem|question|prompt|instruction|input|query|user|human|body|passage|context",
}
# Where the reply begins, in a conversation that was rendered as one text.
_REPLY = re.compile(
    r"\n[#* ]*(?:Answer|Solution|Response|Assistant|A)\**:|<\|im_start\|>assistant|\[/INST\]"
    r"|<\|start_header_id\|>assistant"
)


@lru_cache(maxsize=4096)
def _role(name: str) -> int:
    found = (role for role, pattern in _ROLES.items() if re.search(pattern, name.lower()))
    return next(found, UNKNOWN)


def text_of(row: Any, fields: Collection[str] = ()) -> Text:
    """Fields of unknown names are the prompt where the row has no other, as in `{"text": ...}`.

    Those that only record a row's origin, such as `original_question`, were not trained on.
    """
    parts: list[list[str]] = [[], [], [], [], [], []]
    turns: set[str] = set()
    if fields and isinstance(row, dict):
        row = {name: row[name] for name in fields if name in row}
    _gather(row, UNKNOWN, parts, turns)
    unknown, prompts, replies, answers, others, unused = parts
    if sum(map(len, prompts)) < SHORTEST_PROMPT:
        if not prompts and not any(" " in text for text in unknown):  # as in `source` and `target`
            prompts = [text for text in unused if len(text) >= SHORTEST_PROMPT and " " in text]
            prompts = prompts or replies + others
        prompts, unknown = prompts + unknown, []
    prompt = "\n".join(dict.fromkeys(prompts or unused))
    if not replies and len(halves := _REPLY.split(prompt, 2)) == 2 and len(halves[0]) < 3000:
        prompt, replies = halves[0], [prompt[len(halves[0]) :]]
    rest = "\n".join(others + unknown + replies)
    if len(turns) > 1:  # it is not known which problem an answer belongs to
        return Text(prompt, rest=rest)
    return Text(prompt, answers[0] if answers else "", replies[-1] if replies else "", rest)


def _gather(value: Any, role: int, parts: list[list[str]], turns: set[str]) -> None:
    if isinstance(value, dict):
        speaker = value.get("role") or value.get("from")
        if isinstance(speaker, str):
            own = _role(speaker) or PROMPT
            role = OTHER if role == OTHER and own == REPLY else own
        for name, item in value.items():
            if item is speaker:
                continue
            own = role if role >= OTHER else _role(name) or role
            if type(item) is str and own != ANSWER and item[:1] not in "[{":  # saves most calls
                parts[own].append(item)
            else:
                _gather(item, own, parts, turns)
        if speaker and role == PROMPT and parts[PROMPT]:
            turns.add(parts[PROMPT][-1])
    elif isinstance(value, str):
        if value[:1] in "[{" and (inner := unpacked(value)) is not value:
            _gather(inner, role, parts, turns)
        elif role == ANSWER and (len(value) > LONGEST_ANSWER or "####" in value):
            parts[REPLY].append(value)
        elif value:
            parts[role].append(value)
    elif isinstance(value, list):
        for item in value:
            _gather(item, role, parts, turns)
    elif role == ANSWER and isinstance(value, int | float):
        parts[ANSWER].append(str(value))
