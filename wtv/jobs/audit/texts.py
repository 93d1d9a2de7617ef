"""One model's statistics of problems, their solutions and their answers, as raw text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from wtv.engine.generate.engine import generate
from wtv.engine.model.loading import Model
from wtv.engine.score import score_tokens, standard_scores
from wtv.engine.text import encoding
from wtv.engine.text.cue import Cue, Question, forced_tokens
from wtv.engine.text.prompts import Prompt
from wtv.engine.text.spelling import vocabulary
from wtv.jobs.audit.exposure import overlap, text_statistics
from wtv.options import Sampling
from wtv.problems.tokens import PROBLEM, RESPONSE, TEMPLATE, Tokens

PREFIX_SHARE = 0.6
PARTS = {"": PROBLEM, "solution_": RESPONSE}  # a column's prefix, and the role of its tokens
Statistics = dict[str, Any]  # of one problem, by column


class Texts(NamedTuple):
    """What is scored of one problem. A part that it lacks is empty."""

    problem: str
    solution: str = ""
    answer: str = ""

    @property
    def prompt(self) -> Prompt:
        return Prompt(self.problem, (0, len(self.problem)), chat=False)


@dataclass(frozen=True)
class Scoring:
    """The settings that the statistics depend on."""

    cue: Cue
    max_tokens: int | None = None
    completion_tokens: int = 0


def raw_tokens(tokenizer: Any, texts: Sequence[Texts]) -> Tokens:
    """Each problem with no chat template, then a line break and its solution, if it has one.

    A problem's tokens do not depend on its solution.
    """
    heads = encoding.encode(tokenizer, [own.prompt for own in texts])
    (gap,) = encoding.continuations(tokenizer, ["a"], ["\n"])
    solutions = [own.solution for own in texts]
    tails = encoding.continuations(tokenizer, ["\n"] * len(texts), solutions)
    ids, roles = [], []
    for row, tail in enumerate(tails):
        between = gap if tail else []
        ids.append([*heads[row], *between, *tail])
        roles.append([*_roles(heads, row), *[TEMPLATE] * len(between), *[RESPONSE] * len(tail)])
    return Tokens.join(ids, roles)


def _roles(tokens: Tokens, row: int) -> np.ndarray:
    return tokens.role[tokens.offsets[row] : tokens.offsets[row + 1]]


def measure(model: Model, texts: Sequence[Texts], scoring: Scoring) -> list[Statistics]:
    """A text and its forced answer share one pass over the problem."""
    whole = raw_tokens(model.tokenizer, texts)
    most = min(scoring.max_tokens or np.inf, model.context or np.inf, whole.lengths.max())
    rows, kept = range(len(whole)), slice(int(most))
    tokens = Tokens.join([whole[r][kept] for r in rows], [_roles(whole, r)[kept] for r in rows])
    uncut = [row for row in rows if PROBLEM not in _roles(whole, row)[kept.stop :]]
    forced = _forced(model, tokens, {row: texts[row] for row in uncut}, scoring.cue)

    sequences = [*(tokens[row] for row in rows), *(ids for ids, _ in forced.values())]
    first_scored = np.array([1] * len(tokens) + [first for _, first in forced.values()])
    scored = dict(score_tokens(model, Tokens.join(sequences), first_scored, standard_scores))

    spelled = vocabulary(model.tokenizer, tokens)
    digits = [token for token, text in spelled.items() if any(map(str.isdigit, text))]
    found: list[Statistics] = [{"truncated": bool(length > most)} for length in whole.lengths]
    for row in rows:
        log_p, standard = scored[row][:, 0].T if row in scored else np.empty((2, 0))
        roles, is_number = _roles(tokens, row), np.isin(tokens[row][1:], digits)
        for prefix, role in PARTS.items():
            if role in roles:
                own = roles[1:] == role
                statistics = text_statistics(log_p[own], standard[own], is_number[own])
                found[row] |= {prefix + name: value for name, value in statistics.items()}
    for sequence, row in enumerate(forced, len(tokens)):
        found[row]["answer_loss"] = -scored[sequence][:, 0, 0].mean()
    if scoring.completion_tokens:
        _complete(model, tokens, scoring.completion_tokens, found)
    return found


def _forced(
    model: Model, tokens: Tokens, texts: dict[int, Texts], cue: Cue
) -> dict[int, tuple[np.ndarray, int]]:
    """By row, the problem followed by the cue and its answer, and the first scored position."""
    questions = {}
    for row, own in texts.items():
        if own.answer:
            end = np.flatnonzero(_roles(tokens, row) == PROBLEM)[-1] + 1
            questions[row] = Question(tokens[row][:end], cue.lead(own.prompt), own.answer)
    if not questions:
        return {}
    forced, first_scored = forced_tokens(model.tokenizer, cue, list(questions.values()))
    fits = forced.lengths <= (model.context or np.inf)
    return {row: (forced[at], first_scored[at]) for at, row in enumerate(questions) if fits[at]}


def _complete(model: Model, tokens: Tokens, longest: int, found: list[Statistics]) -> None:
    """Wu et al. 2025: continue the first 60% of a text greedily, and compare with the rest."""
    places, prompts, rests = [], [], []
    for row in range(len(tokens)):
        for prefix, role in PARTS.items():
            own = np.flatnonzero(_roles(tokens, row) == role)
            if len(own) > 1:
                split = own[int(len(own) * PREFIX_SHARE)]
                places.append((row, prefix))
                prompts.append(tokens[row][:split])
                rests.append(tokens[row][split : own[-1] + 1][:longest].tolist())
    limits = [len(rest) for rest in rests]
    for made in generate(model, prompts, Sampling(), limits=limits):
        (row, prefix), rest = places[made.index], rests[made.index]
        found[row][f"{prefix}completion"] = overlap(made.ids, rest)
        found[row][f"{prefix}completion_exact"] = made.ids == rest
