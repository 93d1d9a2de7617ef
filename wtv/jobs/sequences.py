"""From the problem table to the token sequences that an extraction runs."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from wtv.engine.text import encoding
from wtv.engine.text.prompts import Prompt, PromptStyle
from wtv.errors import WtvError, listing
from wtv.problems.fields import is_missing
from wtv.problems.table import Problems
from wtv.problems.tokens import Tokens

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sequences:
    """One row of `problems` for each sequence of `tokens`."""

    problems: Problems
    tokens: Tokens
    template: str  # the prompt, with {problem} in the problem's place


def corpus_windows(text: Problems, tokenizer: Any, size: int, limit: int | None) -> Sequences:
    tokens = encoding.windows(tokenizer, text.texts, size)
    tokens = tokens.take(np.arange(len(tokens))[:limit])
    table = pd.DataFrame({"problem": [tokenizer.decode(tokens[n]) for n in range(len(tokens))]})
    return Sequences(Problems(table, {"problem": "problem"}), tokens, "{problem}")


def problem_sequences(
    problems: Problems, tokenizer: Any, style: PromptStyle, max_tokens: int | None
) -> Sequences:
    """Each problem's prompt and, in an answers file, its response."""
    responses = None
    if "response" in problems.roles:
        problems = _answered(problems)
        responses = [_response(row, cell) for row, cell in enumerate(_cells(problems, "response"))]
    if responses is not None and "model_prompt" in problems.table:
        prompts = _recorded_prompts(problems, tokenizer, style)
    else:
        prompts = _new_prompts(problems, tokenizer, style)
    tokens = encoding.encode(tokenizer, prompts, responses)
    if max_tokens:
        problems = _flagged(problems, tokens.lengths > max_tokens)
        tokens = encoding.shorten(tokens, max_tokens)
    text, (start, end) = prompts[0].text, prompts[0].span
    return Sequences(problems, tokens, text[:start] + "{problem}" + text[end:])


def _cells(problems: Problems, role: str) -> list[Any]:
    column = problems.column(role)
    return [None] * len(problems) if column is None else column.tolist()


def _answered(problems: Problems) -> Problems:
    """Leave out failed requests. An empty response is an answer, and stays."""
    failed = [not isinstance(c, str) and is_missing(c) for c in _cells(problems, "response")]
    if all(failed):
        raise WtvError(
            f"The column {problems.roles['response']} holds no response. To extract the "
            "problems alone, add --column response=."
        )
    if any(failed):
        log.warning("Left out, having no response: row %s.", listing(np.flatnonzero(failed) + 1))
    return replace(problems, table=problems.table[~np.array(failed)].reset_index(drop=True))


def _response(row: int, cell: Any) -> str:
    if isinstance(cell, list | dict):
        raise WtvError(f"Row {row + 1} holds several responses. Give each a row of its own.")
    return str(cell)


def _new_prompts(problems: Problems, tokenizer: Any, style: PromptStyle) -> list[Prompt]:
    """--system, or else the system message that a row brings with it."""
    rows_by_system: dict[str | None, list[int]] = {}
    for row, own in enumerate(_cells(problems, "system")):
        system = style.system or (None if is_missing(own) else str(own))
        rows_by_system.setdefault(system, []).append(row)
    prompts: dict[int, Prompt] = {}
    texts = problems.texts
    for system, rows in rows_by_system.items():
        rendered = replace(style, system=system).render(tokenizer, [texts[row] for row in rows])
        prompts.update(zip(rows, rendered, strict=True))
    return [prompts[row] for row in range(len(texts))]


def _recorded_prompts(problems: Problems, tokenizer: Any, style: PromptStyle) -> list[Prompt]:
    if style.system or style.before or style.after:
        raise WtvError(
            "This answers file records its own prompts, in model_prompt. "
            "Leave out --system and --template."
        )
    prompts = []
    for row, (problem, record) in enumerate(
        zip(problems.texts, problems.table.to_dict("records"), strict=True)
    ):
        recorded, messages = record["model_prompt"], record.get("model_messages")
        prompt = None
        if not is_missing(recorded):
            messages = messages if isinstance(messages, list) else None
            prompt = style.recorded(tokenizer, problem, recorded, messages)
        if prompt is None:
            raise WtvError(
                f"Row {row + 1}: model_prompt does not hold the problem. "
                "Name the column that it was made from with --column problem=NAME."
            )
        prompts.append(prompt)
    return prompts


def _flagged(problems: Problems, cut: np.ndarray) -> Problems:
    if cut.any():
        log.warning("--max-tokens cuts row %s.", listing(np.flatnonzero(cut) + 1))
    name = "truncated"
    while name in problems.table:
        name += "_"
    return Problems(problems.table.assign(**{name: cut}), problems.roles | {"truncated": name})
