"""From the problem table to the token sequences that an extraction runs."""

import json
import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from wtv.answers.answer import Answer
from wtv.answers.columns import FINISH_REASON, MESSAGES, PROMPT, REASONING, SETTINGS, TOKEN_IDS
from wtv.engine.text import encoding, reasoning
from wtv.engine.text.prompts import Prompt, PromptStyle
from wtv.engine.text.spelling import inside_sentence
from wtv.errors import WtvError, listing
from wtv.problems.fields import is_missing
from wtv.problems.table import Problems
from wtv.problems.tokens import Tokens

log = logging.getLogger(__name__)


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
        """With no sequence over `most` tokens, and a column that flags those that were cut."""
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
    return Sequences(problems, tokens, [Prompt(own, (0, len(own)), False) for own in texts])


def problem_sequences(
    problems: Problems,
    tokenizer: Any,
    style: PromptStyle,
    max_tokens: int | None = None,
    causal: bool = True,
) -> Sequences:
    """Each problem's prompt and, in an answers file, its response as the model wrote it."""
    responses = None
    if "response" not in problems.roles:
        prompts = _new_prompts(problems, tokenizer, style)
    else:
        problems = answered(problems)
        records = problems.table.to_dict("records")
        if PROMPT in problems.table:
            prompts = _recorded_prompts(problems, records, tokenizer, style)
        else:
            prompts = _new_prompts(problems, tokenizer, style)
        responses = _responses(problems, records, prompts, tokenizer)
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


def _responses(
    problems: Problems, records: list[dict], prompts: list[Prompt], tokenizer: Any
) -> list[str | list[int]]:
    """For each answer, the ids that were generated, or else the text of its whole turn."""
    markers = reasoning.markers_of(tokenizer) or reasoning.THINK
    responses: list[str | list[int]] = []
    for row, (record, prompt) in enumerate(zip(records, prompts, strict=True)):
        text = record[problems.roles["response"]]
        if isinstance(text, list | dict):
            raise WtvError(f"Row {row + 1} holds several responses. Give each a row of its own.")
        ids = _parsed(record.get(TOKEN_IDS))
        if isinstance(ids, list) and _spells(tokenizer, ids, str(text)):
            responses.append(ids)
        else:
            responses.append(_whole_turn(str(text), record, prompt.text, markers))
    return responses


def _whole_turn(text: str, record: dict, prompt: str, markers: reasoning.Markers) -> str:
    """The response with any reasoning that its server returned apart."""
    is_from_chat = isinstance(_messages(record.get(PROMPT)), list)
    repeated = reasoning.blank_after_marker(prompt) if is_from_chat else ""
    thought = record.get(REASONING)
    if not isinstance(thought, str) or not thought.strip() or _holds(text, thought):
        return text.removeprefix(repeated)
    finished = bool(text.strip()) or not Answer(record).is_cut_off
    return reasoning.join(thought.removeprefix(repeated), text, markers, prompt, finished)


def _holds(text: str, thought: str) -> bool:
    """Whether the text has its reasoning already. Some servers return it in both places."""
    has_markers = bool(reasoning.split(text).reasoning)
    return has_markers and thought.strip() in text


def _spells(tokenizer: Any, ids: list[int], text: str) -> bool:
    """Whether the ids are this text's. They are not for another tokenizer, or an edited text."""
    if not all(type(token) is int and token >= 0 for token in ids):
        return False
    whole, short = inside_sentence(tokenizer, [ids, ids[:-1]])
    # Where a stop text ends an answer, its last token may reach past the end.
    return whole == text or (whole.startswith(text) and len(short) < len(text))


def _parsed(cell: Any) -> Any:
    """A cell that holds a list or an object. CSV holds it as JSON, and Parquet as an array."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        try:
            return json.loads(cell)
        except ValueError:
            return cell
    return cell.tolist() if isinstance(cell, np.ndarray) else cell


def _new_prompts(problems: Problems, tokenizer: Any, style: PromptStyle) -> list[Prompt]:
    """--system, or else the system message that a row brings with it."""
    rows_by_system: dict[str | None, list[int]] = {}
    for row, own in enumerate(problems.cells("system")):
        system = style.system or (None if own is None else str(own))
        rows_by_system.setdefault(system, []).append(row)
    prompts: dict[int, Prompt] = {}
    texts = problems.texts
    for system, rows in rows_by_system.items():
        rendered = replace(style, system=system).render(tokenizer, [texts[row] for row in rows])
        prompts.update(zip(rows, rendered, strict=True))
    return [prompts[row] for row in range(len(texts))]


def _recorded_prompts(
    problems: Problems, records: list[dict], tokenizer: Any, style: PromptStyle
) -> list[Prompt]:
    if style.system or style.before or style.after:
        raise WtvError(
            "This answers file records its own prompts, in model_prompt. "
            "Leave out --system and --template."
        )
    style.check_template_args(tokenizer)
    prompts = []
    for row, (problem, record) in enumerate(zip(problems.texts, records, strict=True)):
        recorded, messages = _messages(record[PROMPT]), _messages(record.get(MESSAGES))
        prompt = None
        if not is_missing(recorded):
            messages = messages if isinstance(messages, list) else None
            own_style = _as_recorded(style, _parsed(record.get(SETTINGS)))
            prompt = own_style.recorded(tokenizer, problem, recorded, messages)
        if prompt is None:
            raise WtvError(
                f"Row {row + 1}: model_prompt does not hold the problem. "
                "Name the column that it was made from with --column problem=NAME."
            )
        prompts.append(prompt)
    return prompts


def _messages(cell: Any) -> Any:
    """The cell as a list of chat messages if it is one, and else as it is."""
    turns = _parsed(cell)
    is_chat = isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)
    return turns if is_chat else cell


def _as_recorded(style: PromptStyle, settings: Any) -> PromptStyle:
    """The style with the template's variables and the day that an answer was made with."""
    if not isinstance(settings, dict):
        return style
    sent = (settings.get("extra_body") or {}).get("chat_template_kwargs") or {}
    given = {"reasoning_effort": settings.get("reasoning_effort"), **sent}
    given |= settings.get("template_args") or {}
    recorded = {name: value for name, value in given.items() if value is not None}
    for name, value in style.template_args.items():
        if recorded.get(name, value) != value:
            raise WtvError(
                f"These answers were made with {name}={recorded[name]}. Leave out --template-args."
            )
    variables = {**style.template_args, **recorded}
    return replace(style, template_args=variables, day=settings.get("day") or style.day)
