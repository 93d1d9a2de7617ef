"""One model's statistics of problems, their solutions and their answers, raw or in chat form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from rapidfuzz.distance import LCSseq

from wtv.analysis.audit.exposure import text_statistics
from wtv.answers import columns
from wtv.engine.text import encoding
from wtv.engine.text.cue import Cue, Question, forced_tokens
from wtv.engine.text.prompts import Prompt, PromptStyle
from wtv.engine.text.spelling import spell, vocabulary
from wtv.errors import WtvError
from wtv.jobs.handle.base import ModelHandle, TokenScores
from wtv.problems.tokens import PROBLEM, RESPONSE, TEMPLATE, Tokens
from wtv.progress import count_tokens

PREFIX_SHARE = 0.6
PARTS = {"": PROBLEM, "solution_": RESPONSE}  # a column's prefix, and the role of its tokens
# Some chat templates write the date. A score must not depend on the day of its run.
CHAT = PromptStyle("chat", day="2025-01-01")
AS_REPLY = Cue("", "")
Statistics = dict[str, Any]  # of one problem, by column


class Texts(NamedTuple):
    """What is scored of one problem. A part that it lacks is empty."""

    problem: str
    solution: str = ""
    answer: str = ""
    chat: bool = False  # the problem is a user's turn, and the rest is the reply
    replies: tuple[str, ...] = ()  # forms of the solution's start, of which the likeliest counts


@dataclass(frozen=True)
class Scoring:
    """The settings that the statistics depend on."""

    cue: Cue
    max_tokens: int | None = None
    completion_tokens: int = 0


def _prompts(tokenizer: Any, texts: Sequence[Texts]) -> list[Prompt]:
    turns = [own.problem for own in texts if own.chat]
    rendered = iter(CHAT.render(tokenizer, turns) if turns else [])
    return [
        next(rendered) if own.chat else Prompt(own.problem, (0, len(own.problem)), chat=False)
        for own in texts
    ]


def text_tokens(tokenizer: Any, texts: Sequence[Texts]) -> Tokens:
    """Each problem and then its solution, if it has one: as the reply, or after a line break.

    A problem's tokens do not depend on its solution.
    """
    heads = encoding.encode(tokenizer, _prompts(tokenizer, texts))
    (gap,) = encoding.continuations(tokenizer, ["a"], ["\n"])
    solutions = [own.solution for own in texts]
    tails = encoding.continuations(tokenizer, ["\n"] * len(texts), solutions)
    ids, roles = [], []
    for row, tail in enumerate(tails):
        between = gap if tail and not texts[row].chat else []
        ids.append([*heads[row], *between, *tail])
        roles.append([*_roles(heads, row), *[TEMPLATE] * len(between), *[RESPONSE] * len(tail)])
    return Tokens.join(ids, roles)


def _roles(tokens: Tokens, row: int) -> np.ndarray:
    return tokens.role[tokens.offsets[row] : tokens.offsets[row + 1]]


def measure(model: ModelHandle, texts: Sequence[Texts], scoring: Scoring) -> list[Statistics]:
    """A text, its forced answer and its replies share one pass over the problem."""
    whole = text_tokens(model.tokenizer, texts)
    most = min(scoring.max_tokens or np.inf, model.context or np.inf, whole.lengths.max())
    rows, kept = range(len(whole)), slice(int(most))
    tokens = Tokens.join([whole[r][kept] for r in rows], [_roles(whole, r)[kept] for r in rows])
    uncut = [row for row in rows if PROBLEM not in _roles(whole, row)[kept.stop :]]
    answers = [(row, texts[row].answer) for row in uncut if texts[row].answer]
    replies = [(row, reply) for row in uncut for reply in texts[row].replies]
    forced = _forced(model, texts, answers, scoring.cue)
    replied = _forced(model, texts, replies, AS_REPLY)

    # A chat template's opening is the same for all, and needs no logits.
    starts = [max(1, int(np.argmax(_roles(tokens, row) == PROBLEM))) for row in rows]
    sequences = Tokens.join([*(tokens[row] for row in rows), *(f.ids for f in forced + replied)])
    first_scored = np.array(starts + [each.first for each in forced + replied])
    scored = {}
    for sequence, scores in model.score(sequences, first_scored, ranks=True, z_scores=True):
        scored[sequence] = scores
        count_tokens(len(scores.log_p))
    pieces = list(spell(model.tokenizer, sequences))

    spelled = vocabulary(model.tokenizer, tokens)
    digits = [token for token, text in spelled.items() if any(map(str.isdigit, text))]
    found: list[Statistics] = [{"truncated": bool(length > most)} for length in whole.lengths]
    for row, start in enumerate(starts):
        log_p, rank, _, z = scored[row] if row in scored else np.empty((4, 0))
        roles, is_number = _roles(tokens, row), np.isin(tokens[row][start:], digits)
        for prefix, role in PARTS.items():
            if role in roles:
                own = roles[start:] == role
                statistics = text_statistics(log_p[own], z[own], is_number[own])
                found[row] |= {prefix + name: value for name, value in statistics.items()}
        is_known = np.r_[np.zeros(start, bool), rank == 1]
        asked = np.flatnonzero(roles == PROBLEM)
        found[row] |= _known(texts[row].problem, [pieces[row][at] for at in asked], is_known[asked])
    for sequence, each in enumerate(forced, len(tokens)):
        found[each.row]["answer_loss"] = -scored[sequence].log_p.mean()
    for sequence, each in enumerate(replied, len(tokens) + len(forced)):
        reply = _reply(scored[sequence], pieces[sequence][each.first :])
        if reply["reply_loss"] < found[each.row].get("reply_loss", np.inf):
            found[each.row] |= reply
    if scoring.completion_tokens:
        raw = [row for row in rows if not texts[row].chat]
        _complete(model, tokens, scoring.completion_tokens, {row: found[row] for row in raw})
    return found


def _marks(pieces: list[str], is_known: np.ndarray, start: int = 0) -> list[list[int]]:
    """The ranges of characters of each run of known tokens."""
    offsets = np.cumsum([start, *map(len, pieces)]).clip(0)
    edges = np.flatnonzero(np.diff(is_known, prepend=False, append=False))
    return offsets[edges].reshape(-1, 2).tolist()


def _known(problem: str, pieces: list[str], is_known: np.ndarray) -> Statistics:
    """Where in a problem the model's likeliest token was the right one."""
    text = "".join(pieces)
    # A template may trim the problem, and a tokenizer may put a space before it.
    shift = (len(problem) - len(problem.lstrip())) - (len(text) - len(text.lstrip()))
    marks, end = _marks(pieces, is_known, shift), shift + len(text.rstrip())
    known_end = max((end - start for start, stop in marks if start < end <= stop), default=0)
    return {"known_end": known_end, "marks": marks}


def _reply(scores: TokenScores, pieces: list[str]) -> Statistics:
    is_known = scores.rank == 1
    return {
        "reply_loss": -scores.log_p.mean(),
        "reply_known": is_known.mean(),
        "reply": "".join(pieces),
        "reply_marks": _marks(pieces, is_known),
    }


class _Forced(NamedTuple):
    row: int
    ids: np.ndarray
    first: int  # the first scored position


def _forced(
    model: ModelHandle, texts: Sequence[Texts], endings: list[tuple[int, str]], cue: Cue
) -> list[_Forced]:
    """Each row's problem, followed by the cue and an ending, if that fits the context."""
    if not endings:
        return []
    prompts = _prompts(model.tokenizer, [texts[row] for row, _ in endings])
    heads = encoding.encode(model.tokenizer, prompts)
    questions = [
        Question(heads[at], cue.lead(prompts[at]), ending) for at, (_, ending) in enumerate(endings)
    ]
    forced, first = forced_tokens(model.tokenizer, cue, questions)
    fits = (first < forced.lengths) & (forced.lengths <= (model.context or np.inf))
    return [_Forced(row, forced[at], first[at]) for at, (row, _) in enumerate(endings) if fits[at]]


def _complete(
    model: ModelHandle, tokens: Tokens, longest: int, found: dict[int, Statistics]
) -> None:
    """Wu et al. 2025: continue the first 60% of a text greedily, and compare with the rest."""
    parts, prompts, rests = [], [], []
    for row in found:
        for prefix, role in PARTS.items():
            own = np.flatnonzero(_roles(tokens, row) == role)
            if len(own) > 1:
                split = own[int(len(own) * PREFIX_SHARE)]
                parts.append((row, prefix))
                prompts.append(tokens[row][:split])
                rests.append(tokens[row][split : own[-1] + 1][:longest].tolist())
    limits = [len(rest) for rest in rests]
    for at, reply in model.greedy(prompts, limits):
        if reply[columns.GENERATION] is None:
            raise WtvError(
                f"A request has failed: {reply[columns.ERROR]}. The same command resumes."
            )
        made = reply[columns.TOKEN_IDS]
        row, prefix = parts[at]
        found[row][f"{prefix}completion"] = LCSseq.similarity(made, rests[at]) / len(rests[at])
        found[row][f"{prefix}completion_exact"] = made == rests[at]
