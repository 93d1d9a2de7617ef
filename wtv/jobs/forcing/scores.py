"""How likely a model finds an answer that it is forced to state."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from wtv.engine.text.cue import tail_tokens
from wtv.engine.text.prompts import shared_length
from wtv.engine.text.spelling import inside_sentence
from wtv.jobs.handle.base import ModelHandle, TokenScores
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
    """The score of the spelling that the model prefers. Each array is (layers,)."""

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
    # The lead, a number and a point, and any token. The likeliest there tells 12. from 12.5.
    past_point: list[int] | None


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
            parts = (answer.lead, spelling, answer.after)
            if len(answer.start) + len(statements[parts].ids) <= (model.context or np.inf):
                askers[start, *parts].append(number)
    if not askers:
        return
    rows = [(answers[numbers[0]].start, statements[key[1:]]) for key, numbers in askers.items()]
    numbers_by_row = list(askers.values())
    waiting = Counter(number for numbers in numbers_by_row for number in numbers)
    found: dict[int, list[AnswerScore]] = defaultdict(list)
    for row, score in _score_statements(model, rows, layers):
        for number in numbers_by_row[row]:
            found[number].append(score)
            if len(found[number]) == waiting[number]:
                yield number, min(found.pop(number), key=lambda s: (s.rank[-1] > 1, -s.log_p[-1]))


def _score_statements(
    model: ModelHandle, rows: list[tuple[np.ndarray, _Statement]], layers: Sequence[str]
) -> Iterator[tuple[int, AnswerScore]]:
    """Each row is the tokens before a statement, and the statement."""
    owners, sequences, first_scored = [], [], []
    for row, (start, statement) in enumerate(rows):
        tails = [(statement.ids, statement.given)]
        if (ids := statement.past_point) and len(start) + len(ids) <= (model.context or np.inf):
            tails.append((ids, len(ids) - 1))
        for ids, given in tails:
            owners.append(row)
            sequences.append(np.concatenate([start, ids]))
            first_scored.append(len(start) + given)
    counts, endings = Counter(owners), _Endings(model.tokenizer)
    arrived: dict[int, dict[int, TokenScores]] = defaultdict(dict)
    tokens = Tokens.join(sequences)
    for at, scores in model.score(tokens, np.array(first_scored), ranks=True, layers=layers):
        row = owners[at]
        arrived[row][at] = scores
        if len(arrived[row]) == counts[row]:
            (_, (log_p, rank, best, _)), *past_point = sorted(arrived.pop(row).items())
            statement = rows[row][1]
            endings.forgive(statement, rank, best.astype(int))
            for _, further in past_point:
                endings.refuse_decimals(statement, rank, best.astype(int), further.best.astype(int))
            yield (
                row,
                AnswerScore(log_p.sum(axis=1), rank.max(axis=1).astype(int), statement.spelling),
            )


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


def forced_lengths(tokenizer: Any, answers: Sequence[Forced]) -> np.ndarray:
    """The tokens of each whole sequence, with its longest spelling."""
    statements = _statements(tokenizer, answers)
    return np.array(
        [
            len(answer.start)
            + max(len(statements[answer.lead, s, answer.after].ids) for s in answer.spellings)
            for answer in answers
        ]
    )


def _statements(
    tokenizer: Any, answers: Sequence[Forced]
) -> dict[tuple[str, str, str], _Statement]:
    """The statements by lead, spelling and end. A scored token may hold the end of the lead."""
    keys = {
        (answer.lead, spelling, answer.after) for answer in answers for spelling in answer.spellings
    }
    pointed = {key: key[0] + key[1] + _point(key[2]) for key in keys if _may_go_on(*key[1:])}
    texts = ("".join(key[:parts]) for key in keys for parts in (1, 2, 3))
    ids = tail_tokens(tokenizer, [*texts, *pointed.values()])
    found = {}
    for key in keys:
        lead, answered, whole = (ids["".join(key[:parts])] for parts in (1, 2, 3))
        answer_end = len(answered) if whole[: len(answered)] == answered else None
        past_point = [*ids[pointed[key]], whole[-1]] if key in pointed and answer_end else None
        given = shared_length(lead, whole)
        found[key] = _Statement(key[1], key[2], whole, given, answer_end, past_point)
    return found


def _may_go_on(spelling: str, after: str) -> bool:
    """Whether the point behind an answer may be a decimal point, or a comma one of thousands."""
    return spelling[-1:].isdigit() and after[:1] not in ("", "}")


def _point(after: str) -> str:
    return "," if after.startswith(",") else "."


class _Endings:
    """A model that would end the answer in another way than the cue does still agrees with it."""

    def __init__(self, tokenizer: Any) -> None:
        self._name = cache(lambda token: tokenizer.convert_ids_to_tokens(token) or "")
        self._text = cache(lambda token: inside_sentence(tokenizer, [[token]])[0])

    def forgive(self, statement: _Statement, rank: np.ndarray, best: np.ndarray) -> None:
        """Set `rank` to 1 at another ending. It and `best` are (layers, scored tokens)."""
        if not statement.after:
            return
        last = self._name(statement.ids[-1])
        rank[[self._name(token).startswith(last) for token in best[:, -1].tolist()], -1] = 1  # `}.`
        if statement.answer_end is not None:
            ends = UNIT if statement.after.startswith("}") else ENDS_AN_ANSWER
            at = statement.answer_end - statement.given
            texts = map(self._text, best[:, at].tolist())
            rank[[ends.match(text) is not None for text in texts], at:] = 1

    def refuse_decimals(
        self, statement: _Statement, rank: np.ndarray, best: np.ndarray, further: np.ndarray
    ) -> None:
        """A model that would write 12.5 does not agree with 12. `further` follows the point."""
        at = (statement.answer_end or 0) - statement.given
        pairs = zip(best[:, at].tolist(), further[:, 0].tolist(), strict=True)
        endings = [self._text(first) + self._text(second) for first, second in pairs]
        goes_on = [text[:1] == _point(statement.after) and text[1:2].isdigit() for text in endings]
        rank[goes_on, at] = np.maximum(rank[goes_on, at], 2)
