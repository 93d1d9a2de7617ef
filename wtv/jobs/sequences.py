"""From the problem table to the token sequences that an extraction runs."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from wtv.answers.answer import Answer
from wtv.answers.columns import FINISH_REASON, PROMPT
from wtv.engine.text import encoding
from wtv.engine.text.prompts import Prompt, PromptStyle
from wtv.errors import WtvError, listing
from wtv.jobs.replay import recorded_prompts, recorded_responses
from wtv.messages import log
from wtv.problems.fields import is_missing
from wtv.problems.table import Problems
from wtv.problems.tokens import Tokens


@dataclass(frozen=True)
class Sequences:
    """One row of `problems`, and one prompt, for each sequence of `tokens`."""

    problems: Problems
    tokens: Tokens
    prompts: list[Prompt]

    @property
    def template(self) -> str:
        """The first prompt, with {problem} in the problem's place."""
        text, (start, end) = self.prompts[0].text, self.prompts[0].span
        return text[:start] + "{problem}" + text[end:]

    @property
    def cut_off(self) -> list[bool]:
        """Which responses ran into their limit on tokens."""
        records = self.problems.table.filter([FINISH_REASON]).to_dict("records")
        return [Answer(record).is_cut_off for record in records] or [False] * len(self.prompts)

    def shortened(self, most: int) -> "Sequences":
        """The sequences cut to `most` tokens, with a column that flags those that were longer."""
        cut = self.tokens.lengths > most
        if cut.any():
            log.warning("--max-tokens cuts row %s.", listing(np.flatnonzero(cut) + 1))
        return Sequences(
            flag_cut(self.problems, cut), encoding.shorten(self.tokens, most), self.prompts
        )


def flag_cut(problems: Problems, cut: np.ndarray) -> Problems:
    """The problems with the role `truncated`, in a column that the input does not have."""
    name = "truncated"
    while name in problems.table:
        name += "_"
    table = problems.table.assign(**{name: cut})
    return replace(problems, table=table, roles=problems.roles | {"truncated": name})


def corpus_windows(
    text: Problems, tokenizer: Any, size: int, limit: int | None, shuffle: int | None
) -> Sequences:
    tokens = encoding.windows(tokenizer, text.texts, size)
    order = np.arange(len(tokens))
    if shuffle is not None:
        order = np.random.default_rng(shuffle).permutation(order)
    tokens = tokens.take(np.sort(order[:limit]))
    texts = [tokenizer.decode(tokens[n]) for n in range(len(tokens))]
    problems = replace(text, table=pd.DataFrame({"problem": texts}), roles={"problem": "problem"})
    return Sequences(problems, tokens, [Prompt(text, (0, len(text)), False) for text in texts])


def problem_sequences(
    problems: Problems,
    tokenizer: Any,
    style: PromptStyle,
    max_tokens: int | None = None,
    causal: bool = True,
) -> Sequences:
    """Each problem's prompt and, in an answers file, its response as the model wrote it."""
    responses = None
    if "response" in problems.roles:
        problems = answered(problems)
    if "response" in problems.roles and PROMPT in problems.table:
        prompts = recorded_prompts(problems, tokenizer, style)
    else:
        prompts = style.render(tokenizer, problems.texts, problems.cells("system"))
    if "response" in problems.roles:
        responses = recorded_responses(problems, prompts, tokenizer)
    sequences = Sequences(problems, encoding.encode(tokenizer, prompts, responses, causal), prompts)
    return sequences.shortened(max_tokens) if max_tokens else sequences


def answered(problems: Problems) -> Problems:
    """Leave out failed requests. An empty response is an answer, and stays."""
    column = problems.roles["response"]
    cells = problems.table[column].tolist()
    failed = np.array([not isinstance(cell, str) and is_missing(cell) for cell in cells])
    if failed.all():
        raise WtvError(
            f"The column {column} holds no response. To extract the problems alone, add "
            "--column response=."
        )
    if failed.any():
        log.warning("Left out, having no response: row %s.", listing(np.flatnonzero(failed) + 1))
    return problems.take(np.flatnonzero(~failed))
