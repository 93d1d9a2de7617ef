"""How likely a model finds an answer that it is forced to state."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wtv.engine.model.loading import Model
from wtv.engine.score import ranks, score_tokens
from wtv.engine.text.cue import Cue
from wtv.problems.tokens import Tokens


@dataclass(frozen=True)
class AnswerScore:
    """Each array is (layers,)."""

    log_p: np.ndarray  # of all the scored tokens together
    rank: np.ndarray  # the worst among them: at 1, greedy decoding writes this answer
    tokens: int


def score_answers(
    model: Model,
    cue: Cue,
    tokens: Tokens,
    first_scored: np.ndarray,
    layers: Sequence[str] = ("final",),
) -> Iterator[tuple[int, AnswerScore]]:
    """Yield the number and the score of each sequence from `forced_tokens`, in any order."""
    for row, values in score_tokens(model, tokens, first_scored, ranks, layers):
        log_p, rank, best = values.T  # each (layers, scored tokens)
        if cue.after:
            rank[_goes_on_from(model.tokenizer, tokens[row][-1], best[:, -1]), -1] = 1
        yield row, AnswerScore(log_p.sum(axis=1), rank.max(axis=1).astype(int), len(values))


def _goes_on_from(tokenizer: Any, last: int, others: np.ndarray) -> np.ndarray:
    """Which tokens begin with the cue's last one. A model that prefers `}.` to `}` agrees."""
    ending, *texts = tokenizer.convert_ids_to_tokens([int(last), *map(int, others)])
    return np.array([text is not None and text.startswith(ending) for text in texts])
