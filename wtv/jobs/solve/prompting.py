"""A run's prompts and its default sampling: in ids, or in text for a chat API."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.answers.writer import AnswersWriter
from wtv.engine.text.prompts import TODAY
from wtv.errors import WtvError
from wtv.grading.final import run_on_start
from wtv.jobs import asking
from wtv.jobs.handle.base import ModelHandle, Query, as_text
from wtv.jobs.solve.options import Posed, SolveOptions
from wtv.options import Sampling

if TYPE_CHECKING:
    from wtv.engine.model.checkpoint import Checkpoint

TOKENS = 2048
TEMPERATURE = 0.7  # for several samples; one sample is greedy


@dataclass(frozen=True)
class Prompting:
    """How a run asks its problems. Each mapping is by the problem's position."""

    problems: Posed
    prompts: dict[int, Any]  # as the model's handle takes them
    columns: dict[int, Record]  # what an answer records of its prompt
    sampling: Sampling
    day: str | None  # the date that a chat template may print, which extraction must repeat
    may_run_on: bool  # whether it is a base model, which goes on to invent another problem
    in_words: str | None = None
    guessed_limit: int | None = None  # the default limit of a chat model that seems not to reason

    def query(self, position: int, seed: int) -> Query:
        problem, prompt = self.problems[position].text, self.columns[position][columns.PROMPT]
        ends_at = partial(_run_on_start, problem, prompt) if self.may_run_on else None
        return Query(self.prompts[position], seed=seed, ends_at=ends_at)


def _run_on_start(problem: str, prompt: str, text: str) -> int | None:
    return run_on_start(text, problem, prompt)


def as_texts(options: SolveOptions, problems: Posed) -> Prompting:
    """The prompts for a server that applies its own template and defaults."""
    style = options.style
    prompts = {at: as_text(row.text, style.of_row(row.system)) for at, row in problems.items()}
    recorded = {position: {columns.PROMPT: prompt} for position, prompt in prompts.items()}
    return Prompting(problems, prompts, recorded, options.sampling, style.day, style.mode == "raw")


def as_ids(
    options: SolveOptions, problems: Posed, model: ModelHandle, writer: AnswersWriter
) -> Prompting:
    """The prompts as ids, locally or at a server. A resumed run keeps the day of its start."""
    from wtv.engine.text.encoding import check_context, encode  # transformers

    try:
        checkpoint, tokenizer = model.checkpoint, model.tokenizer
    except WtvError as error:
        advice = "\nA model behind an API needs --base-url." if model.source else ""
        raise WtvError(f"{error}{advice}") from error
    style = replace(options.style, day=writer.recorded("day") or options.style.day)
    style = asking.with_reasoning_effort(style, tokenizer, options.sampling)
    texts, systems = zip(*problems.values(), strict=True)
    prompts = style.render(tokenizer, texts, systems)
    tokens = encode(tokenizer, prompts)
    thinks = any(prompt.markers for prompt in prompts)
    plain = Sampling(TOKENS, TEMPERATURE if options.samples > 1 else 0.0)
    defaults = asking.thinking_defaults(checkpoint) if thinks else plain
    sampling = asking.with_defaults(options.sampling, defaults)
    if model.source:
        room = model.context and model.context - 1
        check_context(tokens, room, "Leave those out, or take another model.")
    elif writer.missing(sampling.max_new_tokens):  # a finished file needs no server
        check_context(tokens, model.context, "Start the server with a longer context.")
    may_run_on = not prompts[0].chat or not _ends_its_turn(checkpoint)
    is_guessed = options.sampling.max_new_tokens is None and not thinks and prompts[0].chat
    return Prompting(
        problems=problems,
        prompts={position: tokens[row] for row, position in enumerate(problems)},
        columns={
            position: {columns.PROMPT: prompt.text}
            | ({columns.MESSAGES: prompt.messages} if prompt.chat else {})
            for position, prompt in zip(problems, prompts, strict=True)
        },
        sampling=sampling,
        day=style.day if TODAY.search(str(tokenizer.chat_template)) else None,
        may_run_on=may_run_on,
        in_words=asking.in_words(sampling, thinks),
        guessed_limit=TOKENS if is_guessed else None,
    )


def _ends_its_turn(checkpoint: "Checkpoint") -> bool:
    """Some base models, such as Qwen's, ship a chat template whose end of turn they never learnt.

    Their end tokens are then none of the template's.
    """
    tokenizer = checkpoint.tokenizer
    template = str(tokenizer.chat_template or "")
    ids = np.ravel(checkpoint.generation_settings.get("eos_token_id") or []).tolist()
    ends = ["eos_token", tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(ids)]
    return any(end and end in template for end in ends)
