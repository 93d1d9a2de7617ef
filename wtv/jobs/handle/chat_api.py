"""The handle of a model at any OpenAI-compatible server, which is asked in text."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.errors import WtvError
from wtv.io.identity import Identity
from wtv.jobs.handle.base import Key, ModelHandle, Query, Replies
from wtv.messages import log
from wtv.options import Sampling
from wtv.remote.chat import (
    RAW_TOKENS,
    REASONING_MODEL,
    Chat,
    as_columns,
    read_reply,
    require_raw_route,
)
from wtv.remote.connection import Body
from wtv.remote.engines import OLLAMA
from wtv.remote.faults import Failed, NotServed
from wtv.remote.server import Server

SPECIAL_TOKENS = 4  # at most this many are added to a text


class ChatApiHandle(ModelHandle):
    def __init__(self, server: Server, name: str) -> None:
        self.server, self.name = server, name
        self.cannot_score = (
            f"{server.name} does not give the log-probabilities of a prompt's tokens for {name}. "
            "This needs vLLM, SGLang or a local model."
        )
        self._has_lacked_ids = False

    @property
    def model_identity(self) -> Identity:
        """The checkpoint, or the address if that is unknown: a new job gets another node."""
        card = self.server.card(self.name)
        return Identity(
            server=None if card.checkpoint else self.server.name,
            served=self.name,
            # Under its bare name, an adapter is not the model that a server answers with unasked.
            adapter=card.adapter if card.adapter == self.name else None,
            settings={"checkpoint": card.checkpoint, "loaded": card.loaded},
        )

    def _greedy(
        self, queries: dict[int, Query], template_args: Mapping[str, Any], log_p: bool
    ) -> Replies[int]:
        if REASONING_MODEL.search(self.name):  # OpenAI's take no temperature, and give no log p
            return self.generate(queries, Sampling(), template_args)
        return super()._greedy(queries, template_args, log_p)

    def generate(
        self,
        queries: Mapping[Key, Query],
        sampling: Sampling,
        template_args: Mapping[str, Any] | None = None,
        log_p: bool = False,
    ) -> Replies[Key]:
        server, card = self.server, self.server.card(self.name)
        if card.engine == OLLAMA and sampling.top_k is not None:
            raise WtvError(
                "Ollama ignores --top-k in a request. Leave it out, and set PARAMETER top_k in the "
                "model's Modelfile."
            )
        chat = Chat(self.name, sampling, template_args or {}, server.is_openai, card.batches, log_p)
        if any(isinstance(query.prompt, str) for query in queries.values()):
            require_raw_route(server, self.name)
            queries = self._within_context(queries, sampling.max_new_tokens or RAW_TOKENS)
        shifted = {}
        for key, reply in self._ask(chat, queries):
            if card.engine == OLLAMA and (room := self._room_if_shifted(reply)):
                shifted[key] = queries[key]._replace(limit=room)
            else:
                yield key, cut_at_end(queries[key], reply)
        if shifted:
            log.warning(
                f"{len(shifted):,} answers outgrew Ollama's context, which then drops the problem. "
                "They are asked for again, to end there. OLLAMA_CONTEXT_LENGTH gives more room."
            )
            for key, reply in self._ask(chat, shifted):
                yield key, cut_at_end(queries[key], reply)

    def _ask(self, chat: Chat, queries: Mapping[Key, Query]) -> Replies[Key]:
        bodies = {
            key: chat.body(query.prompt, query.seed, query.limit) for key, query in queries.items()
        }
        for key, reply in self.server.stream(bodies, read_reply):
            if chat.wants_ids and not isinstance(reply, Failed):
                self._notice_missing_ids(reply)
            yield key, as_columns(reply)

    def _notice_missing_ids(self, reply: Record) -> None:
        if self._has_lacked_ids or {columns.PROMPT_TOKEN_IDS, columns.TOKEN_IDS} <= reply.keys():
            return
        self._has_lacked_ids = True
        log.warning(
            f"{self.server.name} has not returned an answer's token ids. Extraction will tokenize "
            "such an answer's text, which may not give the tokens that ran. A newer vLLM or SGLang "
            "returns them."
        )

    def _within_context(self, queries: Mapping[Key, Query], limit: int) -> dict[Key, Query]:
        """vLLM and SGLang refuse a limit past their context. They count the tokens of a text."""
        card, fitted = self.server.card(self.name), dict(queries)
        if not card.batches or card.context is None:
            return fitted
        most = card.context + 1
        counting: dict[Any, Body] = {
            query.prompt: {"model": self.name, "prompt": query.prompt}
            for query in queries.values()
            if isinstance(query.prompt, str)  # a token has at least one byte
            and len(query.prompt.encode()) + SPECIAL_TOKENS + (query.limit or limit) > most
        }
        counts = {}
        with suppress(NotServed):  # behind a gateway
            counts = dict(self.server.stream(counting, lambda _, got: got["count"], "/tokenize"))
        for key, query in queries.items():
            if isinstance(query.prompt, str) and type(count := counts.get(query.prompt)) is int:
                fitted[key] = query._replace(limit=max(1, min(query.limit or limit, most - count)))
        return fitted

    def _room_if_shifted(self, reply: Record) -> int | None:
        """Ollama drops the start of a full context, goes on, and reports an ordinary end."""
        prompt, answer = (reply.get(name) or 0 for name in ("prompt_tokens", "completion_tokens"))
        context = self.server.ollama_context(self.name) if answer else None
        return max(1, context - prompt) if context and prompt + answer > context else None


def cut_at_end(query: Query, reply: Record) -> Record:
    """The reply up to the place where its query says that it ends."""
    text = reply[columns.GENERATION]
    if not text or not query.ends_at or (end := query.ends_at(text)) is None:
        return reply
    return reply | {columns.GENERATION: text[:end], columns.FINISH_REASON: "stop"}
