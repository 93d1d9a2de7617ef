"""The bodies of chat requests, and their replies as the columns of an answer."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wtv.engine.text.prompts import Messages
from wtv.engine.text.reasoning import split
from wtv.engine.text.thinking import SWITCHES
from wtv.errors import WtvError
from wtv.io.export import valid_unicode
from wtv.options import Sampling
from wtv.remote.connection import Body
from wtv.remote.engines import LLAMA_CPP, SGLANG, VLLM
from wtv.remote.faults import BadReply, Failed
from wtv.remote.logprobs import FLOOR, ROUNDING
from wtv.remote.server import Server

RAW_TOKENS = 2048  # the completions route would stop after 16
MOST_FOR_ONE_DIGIT = 3  # tokens: a start token, a space and the digit
FILTERED = "content_filter"
LOGPROBS = "token_logprobs"  # the column with those of a reply's tokens, where they were asked for
REASONING_MODEL = re.compile(r"(?:^|/)(?:o\d|gpt-[5-9])")
# The server gave up on the request. vLLM, SGLang and DeepSeek each have their own word.
_BROKEN_OFF = re.compile(r"error|abort|cancel|insufficient|timeout|overload", re.I)
# A filter has withheld the answer. Gemini's reasons read like "content_filter: RECITATION".
_WITHHELD = re.compile(r"filter|safety|recitation|refusal|blocklist|prohibited|sensitive", re.I)
_ORDINARY = re.compile(r"stop.*|end_turn|eos.*|length|max_\w+|model_length|none", re.I)


@dataclass(frozen=True)
class Chat:
    """The settings that the requests of one run share."""

    model: str
    sampling: Sampling
    template_args: Mapping[str, Any] = field(default_factory=dict)
    is_openai: bool = False
    wants_ids: bool = False  # vLLM and SGLang can return them. Other servers may refuse the field.
    wants_log_p: bool = False

    def body(
        self, prompt: str | np.ndarray | Messages, seed: int | None, limit: int | None = None
    ) -> Body:
        """A text or its ids go to the completions route, and messages go to the chat route."""
        sampling, is_raw = self.sampling, not isinstance(prompt, list)
        if is_raw and self.template_args:
            raise WtvError("--template-args needs a chat template, and this prompt is raw.")
        # Reasoning models refuse `max_tokens`, and some other servers ignore its successor.
        is_modern = not is_raw and (self.is_openai or REASONING_MODEL.search(self.model))
        limit = limit or sampling.max_new_tokens or (RAW_TOKENS if is_raw else None)
        body = {
            "model": self.model,
            "prompt" if is_raw else "messages": prompt,
            "max_completion_tokens" if is_modern else "max_tokens": limit,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            # SGLang refuses 0, and both engines read -1 as every token.
            "top_k": -1 if sampling.top_k == 0 and self.wants_ids else sampling.top_k,
            "stop": list(sampling.stop) or None,
            "reasoning_effort": sampling.reasoning_effort,
            "seed": seed,
            "return_token_ids": self.wants_ids or None,
            "logprobs": (1 if is_raw else True) if self.wants_log_p else None,
            # With ids, wtv has rendered the prompt, and reads a model's markers itself.
            "skip_special_tokens": False if isinstance(prompt, np.ndarray) else None,
            **sampling.extra_body,
            "chat_template_kwargs": None if is_raw else self._template_variables() or None,
        }
        return {name: value for name, value in body.items() if value is not None}

    def _template_variables(self) -> dict[str, Any]:
        variables = {}
        if self.sampling.reasoning_effort and not self.is_openai:
            # llama.cpp ignores the field of that name, and reads only the template's variable.
            variables["reasoning_effort"] = self.sampling.reasoning_effort
        variables |= self.sampling.extra_body.get("chat_template_kwargs") or {}
        return variables | dict(self.template_args)


def read_reply(request: Body, reply: Any) -> dict[str, Any]:
    """The columns that a completion gives to an answer.

    Raises BadReply if it is worth asking again, and Failed if this attempt was billed.
    """
    try:
        choice = reply["choices"][0]
        message = choice.get("message") or {"content": choice.get("text")}
        # A server that cuts a character in two may send half of it, which no tokenizer takes.
        text, reasoning = map(valid_unicode, _text_and_reasoning(message))
        finish, usage = choice.get("finish_reason"), _usage(reply.get("usage") or {})
        is_empty = not text.strip() and not reasoning
    except (LookupError, TypeError, AttributeError):
        raise BadReply(f"the reply holds no completion: {json.dumps(reply)}") from None
    is_billed = bool(usage["completion_tokens"])
    if _WITHHELD.search(str(finish)):
        finish = FILTERED
    elif _BROKEN_OFF.search(str(finish)) or (is_empty and not _ORDINARY.fullmatch(str(finish))):
        fault = f"the server broke the answer off (finish_reason: {finish})"
        raise Failed(fault, usage) if is_billed else BadReply(fault)
    # A model that ends at once, or spends its tokens on hidden reasoning, has answered.
    if is_empty and not is_billed and finish not in ("length", FILTERED):
        raise BadReply(f"the reply is empty (finish_reason: {finish})")
    columns = {"model_generation": text}
    if reasoning:
        columns["model_reasoning"] = reasoning
    if request.get("return_token_ids"):
        columns |= _token_ids(request, reply, choice, usage)
    if request.get("logprobs") and (log_p := _log_p(choice.get("logprobs"))):
        columns[LOGPROBS] = log_p
    return {**columns, "finish_reason": finish, **usage, "served_model": reply.get("model")}


def _token_ids(request: Body, reply: Body, choice: Body, usage: Body) -> dict[str, list[int]]:
    """The prompt's ids and the answer's, where the server has given them whole."""
    # vLLM's chat route gives the prompt's beside the choices. SGLang's has a name of its own.
    prompt = choice.get("prompt_token_ids") or reply.get("prompt_token_ids")
    if isinstance(request.get("prompt"), np.ndarray):
        prompt = request["prompt"].tolist()
    answer: Any = choice.get("token_ids") or choice.get("response_token_ids")
    found: dict[str, Any] = {}
    if _are_ids(prompt, usage["prompt_tokens"]):
        found["model_prompt_token_ids"] = prompt
    if _are_ids(answer, usage["completion_tokens"]):
        stop = choice.get("stop_reason") or choice.get("matched_stop")  # a text, an id or nothing
        has_end_token = choice.get("finish_reason") == "stop" and not isinstance(stop, str)
        found["model_token_ids"] = answer[:-1] if has_end_token else answer
    return found


def _log_p(given: Any) -> list[float] | None:
    """The log-probabilities of a reply's tokens, in either route's form, if they are sound."""
    with suppress(LookupError, TypeError, AttributeError):
        values = given.get("token_logprobs") or [token["logprob"] for token in given["content"]]
        return values if all(FLOOR < value < ROUNDING for value in values) else None
    return None


def _are_ids(ids: Any, count: int | None) -> bool:
    """Whether they are as many as the server says that it ran."""
    is_whole = isinstance(ids, list) and len(ids) == (count or len(ids))
    return is_whole and all(type(token) is int for token in ids)


def _text_and_reasoning(message: dict[str, Any]) -> tuple[str, str]:
    content = message.get("content") or message.get("refusal") or ""
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    if not isinstance(content, list):
        return content, reasoning
    # Mistral gives a list of parts, and the reasoning as a part that holds parts of its own.
    thoughts = [part["thinking"] for part in content if part.get("thinking")]
    return _joined(content), reasoning or "".join(map(_joined, thoughts))


def _joined(parts: str | list[dict[str, Any]]) -> str:
    return parts if isinstance(parts, str) else "".join(part.get("text") or "" for part in parts)


def _usage(usage: dict[str, Any]) -> dict[str, int | None]:
    details = usage.get("completion_tokens_details") or {}
    return {
        "prompt_tokens": usage.get("prompt_tokens"),
        "completion_tokens": usage.get("completion_tokens"),
        "reasoning_tokens": details.get("reasoning_tokens", usage.get("reasoning_tokens")),
    }


def require_no_reasoning(reply: dict[str, Any], variables: Mapping[str, Any]) -> None:
    """Stop a run whose server ignores a template variable that turns reasoning off."""
    off = [name for name in SWITCHES if variables.get(name) is False]
    # The engines that return ids do pass such variables on.
    if off and _has_reasoned(reply, passes_variables="model_token_ids" in reply):
        raise WtvError(
            f"The model reasons although {off[0]} is false: the server or its chat template "
            "ignores that variable. Leave it out of --template-args, or use the server's own "
            "switch, such as --reasoning-effort none for Ollama."
        )


def _has_reasoned(columns: dict[str, Any], passes_variables: bool) -> bool:
    """A reasoning parser that misses its marker gives a plain answer as reasoning, with no text."""
    text = columns["model_generation"]
    if columns.get("model_reasoning", "").strip() or columns["reasoning_tokens"]:
        return bool(text.strip()) or (columns["finish_reason"] == "length" and not passes_variables)
    return bool(re.sub(r"<[^<>]*>|\[/?THINK\]|\s", "", split(text).reasoning))


def require_raw_route(server: Server, model: str) -> None:
    """Ollama puts the chat template around a text on the completions route too."""
    if server.card().engine in (None, VLLM, SGLANG, LLAMA_CPP):
        return
    with suppress(Failed):
        body = Chat(model, Sampling(max_new_tokens=1)).body("1", seed=None)
        if (count := server.send(body, read_reply)["prompt_tokens"] or 0) > MOST_FOR_ONE_DIGIT:
            raise WtvError(
                f"{server.name} does not take a raw prompt as it is: it makes {count} tokens of "
                "one digit, so it adds a chat template. Leave out --prompt raw, or serve the model "
                "with the template {{ .Prompt }} in Ollama, or in llama.cpp, vLLM or SGLang."
            )


def as_columns(result: dict[str, Any] | Failed) -> dict[str, Any]:
    """A reply's columns as they are, or those that record a failure."""
    if not isinstance(result, Failed):
        return result
    return {"model_generation": None, "error": " ".join(str(result).split())[:500], **result.usage}
