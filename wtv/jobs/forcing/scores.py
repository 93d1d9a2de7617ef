"""How likely a model finds an answer that it is forced to state."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from wtv.engine.text.cue import tail_tokens
from wtv.engine.text.prompts import shared_length
from wtv.engine.text.spelling import inside_sentence
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.intervention import Intervention, replayed
from wtv.problems.table import Problems
from wtv.problems.tokens import Tokens

# Tokens that leave an answer as it is: a line break, a full stop, the end of the turn, or a unit.
# In a box, only a unit does.
_GOES_ON = r"(?:and|or|to|times|plus|minus|over|pi|hundred|thousand|\w+illion)\b"
UNIT = re.compile(rf" (?!{_GOES_ON})[^\W\d_]{{2}}")
ENDS_AN_ANSWER = re.compile(rf"\s*\n|[.;)](?!\d)|<\S+>|{UNIT.pattern}")


@dataclass(frozen=True)
class Forced:
    """An answer between a cue's `lead` and its `after`, behind the tokens `start`."""

    start: np.ndarray
    lead: str
    spellings: tuple[str, ...]  # of one value
    after: str


@dataclass(frozen=True)
class AnswerScore:
    """That of the spelling which the model prefers. Each array is (layers,)."""

    log_p: np.ndarray  # of all the scored tokens together
    rank: np.ndarray  # the worst among them: at 1, greedy decoding writes this answer
    spelling: str


@dataclass(frozen=True)
class _Statement:
    """The tokens of a lead, one spelling and the cue's end."""

    spelling: str
    after: str
    ids: list[int]
    given: int  # how many of them are not scored
    answer_end: int | None  # None if one token holds the answer's end and some of `after`


def score_answers(
    model: ModelHandle, answers: Sequence[Forced], layers: Sequence[str] = ("final",)
) -> Iterator[tuple[int, AnswerScore]]:
    """Yield the number and the score of each answer, in any order. The last layer decides.

    An answer that has no room in the model's context is left out.
    """
    statements = _statements(model.tokenizer, answers)
    askers: dict[tuple[bytes, str, str, str], list[int]] = defaultdict(list)
    for number, answer in enumerate(answers):
        start = answer.start.tobytes()
        for spelling in dict.fromkeys(answer.spellings):
            own = (answer.lead, spelling, answer.after)
            if len(answer.start) + len(statements[own].ids) <= (model.context or np.inf):
                askers[start, *own].append(number)
    if not askers:
        return
    rows = [(answers[own[0]].start, statements[key[1:]], own) for key, own in askers.items()]
    tokens = Tokens.join([np.concatenate([start, own.ids]) for start, own, _ in rows])
    first_scored = np.array([len(start) + own.given for start, own, _ in rows])
    waiting = Counter(number for numbers in askers.values() for number in numbers)
    found: dict[int, list[AnswerScore]] = defaultdict(list)
    endings = _Endings(model.tokenizer)
    for row, (log_p, rank, best, _) in model.score(tokens, first_scored, ranks=True, layers=layers):
        _, statement, numbers = rows[row]
        endings.forgive(statement, rank, best.astype(int))
        score = AnswerScore(log_p.sum(axis=1), rank.max(axis=1).astype(int), statement.spelling)
        for number in numbers:
            found[number].append(score)
            if len(found[number]) == waiting[number]:
                yield number, min(found.pop(number), key=lambda s: (s.rank[-1] > 1, -s.log_p[-1]))


def settled_from(ranks: np.ndarray) -> int | None:
    """The first entry from which an answer stays ranked first. None if it is not in the end."""
    start = int(np.flatnonzero(ranks != 1).max(initial=-1)) + 1
    return start if start < len(ranks) else None


def steering_of(problems: Problems, model: ModelHandle) -> Intervention | None:
    """The steering or ablation under which this model gave the answers of a file."""
    if "response" not in problems.roles:
        return None
    found = replayed(problems.table, model.name, model.identity.weights)
    if found:
        model.require_local("A replay of steered answers")
    return found


def under(intervention: Intervention | None, model: ModelHandle) -> AbstractContextManager[None]:
    return model.under(intervention)


def forced_lengths(tokenizer: Any, answers: Sequence[Forced]) -> np.ndarray:
    """The tokens of each whole sequence, with its longest spelling."""
    statements = _statements(tokenizer, answers)
    return np.array(
        [
            len(own.start) + max(len(statements[own.lead, s, own.after].ids) for s in own.spellings)
            for own in answers
        ]
    )


def _statements(
    tokenizer: Any, answers: Sequence[Forced]
) -> dict[tuple[str, str, str], _Statement]:
    """By lead, spelling and end. The first scored token may hold the lead's last characters."""
    keys = {(own.lead, spelling, own.after) for own in answers for spelling in own.spellings}
    ids = tail_tokens(tokenizer, ("".join(key[:parts]) for key in keys for parts in (1, 2, 3)))
    found = {}
    for key in keys:
        lead, answered, whole = (ids["".join(key[:parts])] for parts in (1, 2, 3))
        answer_end = len(answered) if whole[: len(answered)] == answered else None
        found[key] = _Statement(key[1], key[2], whole, shared_length(lead, whole), answer_end)
    return found


class _Endings:
    """A model that would end the answer in another way than the cue does still agrees with it."""

    def __init__(self, tokenizer: Any) -> None:
        self._name = cache(lambda token: tokenizer.convert_ids_to_tokens(token) or "")
        self._text = cache(lambda token: inside_sentence(tokenizer, [[token]])[0])

    def forgive(self, statement: _Statement, rank: np.ndarray, best: np.ndarray) -> None:
        """Changes `rank`. It and `best`, the likeliest ids, are (layers, scored tokens)."""
        if not statement.after:
            return
        last = self._name(statement.ids[-1])
        rank[[self._name(token).startswith(last) for token in best[:, -1].tolist()], -1] = 1  # `}.`
        if statement.answer_end is not None:
            ends = UNIT if statement.after.startswith("}") else ENDS_AN_ANSWER
            at = statement.answer_end - statement.given
            texts = map(self._text, best[:, at].tolist())
            rank[[ends.match(text) is not None for text in texts], at:] = 1
