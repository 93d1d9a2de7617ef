"""One model's statistics of problems and their solutions, as raw text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wtv.analysis.exposure import overlap, text_statistics
from wtv.engine.generate import generate
from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.loading import Model
from wtv.engine.score import score_tokens
from wtv.engine.text import encoding
from wtv.engine.text.prompts import Prompt
from wtv.options import Sampling
from wtv.problems.tokens import PROBLEM, RESPONSE, TEMPLATE, Tokens

PREFIX_SHARE = 0.6
PARTS = {"": PROBLEM, "solution_": RESPONSE}  # a column's prefix, and the role of its tokens
Row = dict[str, Any]


def raw_tokens(tokenizer: Any, problems: Sequence[str], solutions: Sequence[str]) -> Tokens:
    """Each problem with no chat template, then a line break and its solution, if it has one.

    The parts are tokenized apart, so a problem's tokens do not depend on its solution.
    """
    heads = encoding.encode(tokenizer, [Prompt(text, (0, len(text)), False) for text in problems])
    with quiet():
        gap, *tails = tokenizer(["\n", *solutions], add_special_tokens=False)["input_ids"]
    ids, roles = [], []
    for row, tail in enumerate(tails):
        role = heads.role[heads.offsets[row] : heads.offsets[row + 1]]
        end = np.flatnonzero(role == PROBLEM)[-1] + 1  # an added end token would part the two
        between = gap if tail else []
        ids.append([*heads[row][:end], *between, *tail])
        roles.append([*role[:end], *[TEMPLATE] * len(between), *[RESPONSE] * len(tail)])
    return Tokens.join(ids, roles)


def measure(
    model: Model, whole: Tokens, texts: Sequence[tuple[str, str]], most: int, completion: int
) -> list[Row]:
    """A row for each (problem, solution), from its first `most` tokens."""
    roles = [role[:most] for role in np.split(whole.role, whole.offsets[1:-1])]
    tokens = Tokens.join([whole[row][:most] for row in range(len(whole))], roles)
    scores = score_tokens(model, tokens)
    rows: list[Row] = [{"truncated": bool(length > most)} for length in whole.lengths]
    for row, pair in enumerate(texts):
        for (part, role), text in zip(PARTS.items(), pair, strict=True):
            own = tokens.offsets[row] + np.flatnonzero(roles[row] == role)
            if len(own):
                text = (
                    model.tokenizer.decode(tokens.ids[own])
                    if _is_cut(whole, row, most, role)
                    else text
                )
                found = text_statistics(text, scores.log_p[own], scores.standard[own])
                rows[row] |= {part + name: value for name, value in found.items()}
    if completion:
        _complete(model, tokens, roles, completion, rows)
    return rows


def _is_cut(whole: Tokens, row: int, most: int, role: int) -> bool:
    return role in whole.role[whole.offsets[row] + most : whole.offsets[row + 1]]


def _complete(
    model: Model, tokens: Tokens, roles: list[np.ndarray], longest: int, rows: list[Row]
) -> None:
    """Wu et al. 2025: continue the first 60% of a text greedily, and compare with the rest."""
    places, prompts, rests = [], [], []
    for row in range(len(tokens)):
        for part, role in PARTS.items():
            own = np.flatnonzero(roles[row] == role)
            if len(own) > 1:
                split = own[int(len(own) * PREFIX_SHARE)]
                places.append((row, part))
                prompts.append(tokens[row][:split])
                rests.append(tokens[row][split : own[-1] + 1][:longest].tolist())
    for made in generate(model, prompts, Sampling(), limits=[len(rest) for rest in rests]):
        (row, part), rest = places[made.index], rests[made.index]
        rows[row][f"{part}completion"] = overlap(made.ids, rest)
        rows[row][f"{part}completion_exact"] = made.ids == rest
