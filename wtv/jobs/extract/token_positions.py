"""Mark the tokens that matter in each sequence: steps, the answer, matches, and the reasoning."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wtv.engine.text import reasoning
from wtv.engine.text.spelling import spell
from wtv.grading.final import answer_start
from wtv.problems.tokens import MARKS, PROBLEM, REASONING, RESPONSE, Tokens

# What lies between a response's steps: the first of these that it has.
STEP_BREAKS = (
    re.compile(r"\n[ \t\r]*\n"),
    re.compile(r"\n"),
    re.compile(r"(?<=[.!?])\s|(?<=[。！？])"),
)


@dataclass(frozen=True)
class _Stretch:
    """The tokens of one role in a sequence, and their text."""

    text: str
    positions: np.ndarray  # of the tokens in their sequence
    ends: np.ndarray  # for each token, the characters up to its end

    @classmethod
    def of(cls, pieces: list[str], chosen: np.ndarray) -> "_Stretch":
        positions = np.flatnonzero(chosen)
        own = [pieces[position] for position in positions.tolist()]
        return cls("".join(own), positions, np.cumsum([len(piece) for piece in own]))

    def tokens_at(self, characters: Sequence[int]) -> np.ndarray:
        """The position of the token that holds each of these characters."""
        return self.positions[np.searchsorted(self.ends, characters, side="right")]


def with_marks(
    tokenizer: Any, tokens: Tokens, pools: Collection[str], at: str | None, cut_off: Sequence[bool]
) -> Tokens:
    """The tokens with the marks of these pools, and with that of reasoning."""
    if not MARKS.keys() & set(pools) and RESPONSE not in tokens.role:
        return tokens
    marks = np.zeros(len(tokens.ids), np.uint8)
    for row, pieces in enumerate(spell(tokenizer, tokens)):
        start, stop = tokens.offsets[row : row + 2]
        role, own = tokens.role[start:stop], marks[start:stop]
        prompt = _Stretch.of(pieces, role != RESPONSE).text
        problem = _Stretch.of(pieces, role == PROBLEM)
        response = _Stretch.of(pieces, role == RESPONSE)
        own[_reasoning(response, prompt)] |= REASONING
        if "steps" in pools:
            own[response.tokens_at(step_ends(response.text))] |= MARKS["steps"]
        if "answer" in pools:
            own[_before_answer(response, prompt, cut_off[row], problem.text)] |= MARKS["answer"]
        if at is not None:
            for stretch in (problem, response):
                own[stretch.tokens_at(_match_ends(at, stretch.text))] |= MARKS["marked"]
    return replace(tokens, marks=marks)


def step_ends(text: str) -> list[int]:
    """The last visible character of each paragraph, else of each line, else of each sentence."""
    ends: list[int] = []
    for pattern in STEP_BREAKS:
        breaks = [match.start() for match in pattern.finditer(text)]
        steps = zip([0, *breaks], [*breaks, len(text)], strict=True)
        visible = ((start, text[start:stop].rstrip()) for start, stop in steps)
        ends = [start + len(step) - 1 for start, step in visible if step]
        if len(ends) > 1:
            break
    return ends


def _match_ends(pattern: str, text: str) -> list[int]:
    return [match.end() - 1 for match in re.finditer(pattern, text) if match[0]]


def _reasoning(response: _Stretch, prompt: str) -> np.ndarray:
    length = len(reasoning.split(response.text, prompt).reasoning)
    if length == 0:
        return response.positions[:0]
    (last,) = response.tokens_at([length - 1])
    return response.positions[response.positions <= last]


def _before_answer(response: _Stretch, prompt: str, cut_off: bool, problem: str) -> np.ndarray:
    start = answer_start(response.text, prompt, cut_off, problem)
    return response.tokens_at([] if start is None else [start]) - 1
