"""The prompts and responses of an answers file, as the model saw and wrote them."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from wtv.answers import columns
from wtv.answers.answer import Answer, Record
from wtv.answers.plan import settings_of
from wtv.engine.text import reasoning
from wtv.engine.text.prompts import Messages, Prompt, PromptStyle, find_problem
from wtv.engine.text.spelling import inside_sentence, spell
from wtv.engine.text.thinking import SWITCHES
from wtv.errors import WtvError, listing
from wtv.grading.final import find_final
from wtv.messages import log
from wtv.problems.table import Problems
from wtv.problems.tokens import Tokens

# What is left of gpt-oss's channels once a harness has dropped the special tokens.
_BARE_CHANNELS = re.compile(r"analysis(.*)assistantfinal(.*)", re.S)


def recorded_prompts(problems: Problems, tokenizer: Any, style: PromptStyle) -> list[Prompt]:
    """The prompt of each row of a file with the column `model_prompt`."""
    if style.system or style.before or style.after:
        raise WtvError(
            "This answers file records its own prompts, in model_prompt. "
            "Leave out --system and --template."
        )
    style.check_template_args(tokenizer)
    records = problems.table.to_dict("records")
    readers: dict[str, _PromptReader] = {}
    prompts, inexact = [], []
    rows = zip(problems.texts, records, _spelled_prompts(records, tokenizer), strict=True)
    for row, (problem, record, spelled) in enumerate(rows):
        recorded = _as_recorded(style, record)
        key = json.dumps([recorded.template_args, recorded.day], default=str)
        if key not in readers:
            readers[key] = _PromptReader(recorded, tokenizer)
        prompt = readers[key].from_ids(problem, record, spelled) if spelled else None
        if spelled and not prompt:
            inexact.append(row + 1)
        if not (prompt := prompt or readers[key].from_text(problem, record)):
            raise WtvError(
                f"Row {row + 1}: model_prompt does not hold the problem. "
                "Name the column that it was made from with --column problem=NAME."
            )
        prompts.append(prompt)
    if inexact:
        log.warning(
            f"The server ran another tokenizer or chat template than this model's, in row "
            f"{listing(inexact, 3)}. This model reads those prompts in its own."
        )
    return prompts


def _spelled_prompts(records: list[Record], tokenizer: Any) -> Iterator[str | None]:
    """Yield the text that this tokenizer reads in each row's prompt ids, or None without ids."""
    rows = [_ids(record.get(columns.PROMPT_TOKEN_IDS)) for record in records]
    given = [ids for ids in rows if ids]
    spelled = spell(tokenizer, Tokens.join(given)) if given else iter(())
    return ("".join(next(spelled)) if ids else None for ids in rows)


class _PromptReader:
    """Reads the prompts of the rows that were made with one set of template variables."""

    def __init__(self, style: PromptStyle, tokenizer: Any) -> None:
        self._style, self._tokenizer = style, tokenizer
        self._prompt_of = style.prompt_maker(tokenizer)
        # How this model's chat template ends a prompt. Another model's ends it otherwise.
        self._ending = style.frame(tokenizer)[1] if style.is_chat(tokenizer) else None

    def from_ids(self, problem: str, record: Record, text: str) -> Prompt | None:
        """The very ids that a server ran, unless they are another model's."""
        span, turns = find_problem(text, problem), _turns(record)
        if span is None:
            return None
        ids = _ids(record[columns.PROMPT_TOKEN_IDS])
        if turns is None:
            return Prompt(text, span, chat=False, ids=ids)
        names = (record.get(columns.MODEL), settings_of(record).get("checkpoint"))
        is_same_model = self._tokenizer.name_or_path in names and self._style.mode != "raw"
        if not (is_same_model or self._is_own(text)):
            return None
        return replace(self._prompt_of(text, span, turns), ids=ids)

    def from_text(self, problem: str, record: Record) -> Prompt | None:
        """A rendered text is taken as it is, unless another model's chat template made it."""
        text, turns = record[columns.PROMPT], _turns(record)
        is_rendered = isinstance(text, str) and _messages(text) is None
        if turns and not (is_rendered and self._is_own(text)):
            text = self._style.render_messages(self._tokenizer, turns)
        if not isinstance(text, str) or (span := find_problem(text, problem)) is None:
            return None
        return self._prompt_of(text, span, turns) if turns else Prompt(text, span, chat=False)

    def _is_own(self, text: str) -> bool:
        return self._ending is not None and text.endswith(self._ending)


def _as_recorded(style: PromptStyle, record: Record) -> PromptStyle:
    """The style with the template's variables and the day that an answer was made with."""
    settings = settings_of(record)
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
    has_both = _thought(record) and str(record.get(columns.GENERATION) or "").strip()
    if has_both and not _ids(record.get(columns.PROMPT_TOKEN_IDS)):
        # It has reasoned, so its server has ignored any switch that should have stopped that.
        variables |= {name: True for name in SWITCHES if variables.get(name) is False}
    return replace(style, template_args=variables, day=settings.get("day") or style.day)


def recorded_responses(
    problems: Problems, prompts: list[Prompt], tokenizer: Any
) -> list[str | list[int]]:
    """Each answer's generated ids, or else the text of its whole turn."""
    markers = reasoning.markers_of(tokenizer) or reasoning.THINK
    bare = _without_markup(tokenizer)
    responses: list[str | list[int]] = []
    records = problems.table.to_dict("records")
    for row, (record, prompt) in enumerate(zip(records, prompts, strict=True)):
        cell = record[problems.roles["response"]]
        if isinstance(cell, list | dict):
            raise WtvError(f"Row {row + 1} holds several responses. Give each a row of its own.")
        text, thought = str(cell), _thought(record)
        if reasoning.split(text).reasoning and thought.strip() in text:
            thought = ""  # some servers return it in both places
        ids = _ids(record.get(columns.TOKEN_IDS))
        if ids is not None:
            ids = _covering(tokenizer, ids, thought + text, bare)
        responses.append(_turn(text, thought, record, prompt, markers) if ids is None else ids)
    return responses


def _without_markup(tokenizer: Any) -> Callable[[str], str]:
    """A function that removes what a server may: special tokens, markers and blank space."""
    added = getattr(tokenizer, "added_tokens_decoder", {}).values()
    markup = {token.content for token in added if token.special}
    markup |= {*reasoning.ENDS, *(markers.begin for markers in reasoning.KNOWN)}
    pattern = re.compile("|".join(map(re.escape, sorted(markup, key=len, reverse=True))))
    return lambda text: "".join(pattern.sub("", text).split())


def _covering(
    tokenizer: Any, ids: list[int], text: str, bare: Callable[[str], str]
) -> list[int] | None:
    """The ids if they spell the text, and the fewest that cover it if it was cut, as at a stop.

    None if they are another tokenizer's, or the text was edited.
    """

    def spelled(count: int) -> str:
        return inside_sentence(tokenizer, [ids[:count]])[0]

    whole = spelled(len(ids))
    if whole == text or bare(whole) == bare(text):
        return ids
    reading = str if whole.startswith(text) else bare
    wanted = reading(text)
    if not reading(whole).startswith(wanted):
        return None
    counts = range(len(ids))
    return ids[: bisect_left(counts, True, key=lambda n: reading(spelled(n)).startswith(wanted))]


def _turn(
    text: str, thought: str, record: Record, prompt: Prompt, markers: reasoning.Markers
) -> str:
    """The whole turn, with the reasoning that a server returned apart, or without any."""
    is_from_chat = _messages(record.get(columns.PROMPT)) is not None
    repeated = reasoning.blank_after_marker(prompt.text) if is_from_chat else ""
    if not thought:
        text = text.removeprefix(repeated)
        is_verbatim = record.get(columns.PROMPT) == prompt.text  # it follows this very text
        return text if is_verbatim else _well_formed(text, record, prompt)
    thought = thought.removeprefix(repeated)
    if not text.strip() and prompt.text.rstrip().endswith(reasoning.ENDS):
        return thought  # the server's parser took the answer for reasoning
    return reasoning.join(thought, text, markers, prompt.text, finished=bool(text.strip()))


def _well_formed(text: str, record: Record, prompt: Prompt) -> str:
    """An answer whose reasoning was withheld, behind the markers that the model must write."""
    if prompt.markers is reasoning.CHANNELS and (bare := _BARE_CHANNELS.fullmatch(text)):
        return reasoning.join(bare[1], bare[2], prompt.markers, prompt.text)
    if not text.strip() or reasoning.split(text).reasoning:
        return text
    if reasoning.left_open(prompt.text):
        # Reasoning that broke off has no marker either.
        has_ended = record.get(columns.FINISH_REASON) == "stop" or find_final(text) is not None
        if Answer(record).is_cut_off or not has_ended:
            return text
    elif prompt.markers is not reasoning.CHANNELS:
        return text
    return reasoning.lead_to_final(prompt.text, "", prompt.markers) + text


def _thought(record: Record) -> str:
    thought = record.get(columns.REASONING)
    return thought if isinstance(thought, str) and thought.strip() else ""


def _turns(record: Record) -> Messages | None:
    return _messages(record[columns.PROMPT]) or _messages(record.get(columns.MESSAGES))


def _messages(cell: Any) -> Messages | None:
    turns = _parsed(cell)
    is_chat = isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)
    return turns if is_chat else None


def _ids(cell: Any) -> list[int] | None:
    ids = _parsed(cell)
    is_sound = isinstance(ids, list) and all(type(n) is int and 0 <= n < 2**31 for n in ids)
    return ids if is_sound else None


def _parsed(cell: Any) -> Any:
    """A cell that holds a list or an object. CSV holds it as JSON, and Parquet as an array."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        try:
            return json.loads(cell)
        except ValueError:
            return cell
    return cell.tolist() if isinstance(cell, np.ndarray) else cell
