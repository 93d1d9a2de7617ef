"""What a model writes for an audit: the start of its own reply, and its answer to a cut problem.

Every reply is greedy and bounded. One that has failed is None.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.engine.text.cue import BOXED, tail_tokens
from wtv.engine.text.encoding import encode
from wtv.grading.boxes import boxes
from wtv.grading.final import find_final, run_on_start
from wtv.grading.prose import is_given
from wtv.jobs.audit.texts import CHAT
from wtv.jobs.handle.base import ModelHandle
from wtv.remote.chat import LOGPROBS

# The problem is asked bare, as it would have been trained on.
STYLE = replace(CHAT, mode="auto")
OWN_TOKENS = 32
PLAIN_TOKENS, THINKING_TOKENS = 256, 1024
FORCED_TOKENS = 16
# A chat API cannot be forced, so it is asked again. It may think first without showing it.
ASK_AGAIN = "\n\nThe problem may be incomplete. Give only your best guess of its final answer."
ASKED_AGAIN_TOKENS = 2048

Written = dict[str, Any] | None


def own_replies(model: ModelHandle, problems: list[str]) -> list[Written]:
    """The start of each reply, and its loss where the model gives log-probabilities."""
    written: list[Written] = [None] * len(problems)
    for row, reply in _greedy(model, problems, OWN_TOKENS, log_p=True).items():
        loss = -np.mean(reply[LOGPROBS]) if reply.get(LOGPROBS) else np.nan
        written[row] = {"own_reply_loss": loss, "own_reply": reply[columns.GENERATION]}
    return written


def default_limit(model: ModelHandle) -> int:
    return THINKING_TOKENS if model.thinks(STYLE) else PLAIN_TOKENS


def final_answers(model: ModelHandle, problems: list[str], limit: int) -> list[Written]:
    """Each `reply` and its final `answer`. A reply that has none is pressed for one."""
    replies = _greedy(model, problems, limit)
    prompts = [] if model.cannot_score else STYLE.render(model.tokenizer, problems)
    texts, answers = {}, {}
    for row, reply in replies.items():
        text, prompt = reply[columns.GENERATION], prompts[row].text if prompts else None
        texts[row] = text[: run_on_start(text, problems[row], prompt)]
        answers[row] = _final(reply, problems[row], prompt)
    lacking = [row for row, answer in answers.items() if answer is None]
    if lacking and prompts:
        heads = encode(model.tokenizer, [prompts[row] for row in lacking])
        leads = [texts[row] + BOXED.lead(prompts[row], texts[row]) for row in lacking]
        tails = tail_tokens(model.tokenizer, leads)
        forced = [np.r_[heads[at], tails[lead]] for at, lead in enumerate(leads)]
        for at, reply in _greedy(model, forced, FORCED_TOKENS).items():
            text = reply[columns.GENERATION]
            box = boxes("\\boxed{" + text)
            answers[lacking[at]] = (box[0].text if box else text).strip() or "nothing"
    elif lacking:
        asked = [problems[row] + ASK_AGAIN for row in lacking]
        for at, reply in _greedy(model, asked, max(limit, ASKED_AGAIN_TOKENS)).items():
            answers[lacking[at]] = _final(reply, "", None)
    return [
        {"reply": texts[row], "answer": answers[row]} if row in texts else None
        for row in range(len(problems))
    ]


def _final(reply: Record, problem: str, prompt: str | None) -> str | None:
    """A remark that the problem is incomplete may quote one of its numbers, which is no answer."""
    is_cut_off = reply[columns.FINISH_REASON] == "length"
    final = find_final(reply[columns.GENERATION], prompt, is_cut_off, problem)
    if final is None or (final.in_prose and is_given(final.text, problem)):
        return None
    return final.text


def _greedy(
    model: ModelHandle, prompts: Sequence[np.ndarray | str], limit: int, log_p: bool = False
) -> dict[int, Record]:
    replies = model.greedy(prompts, [limit] * len(prompts), STYLE, log_p)
    return {row: reply for row, reply in replies if reply[columns.GENERATION] is not None}
