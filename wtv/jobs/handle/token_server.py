"""The handle of a model at vLLM or SGLang, with its tokenizer here. No weights are ever read.

It sends the very ids and settings of a local run, so the server's own reading of a text cannot
change a result.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from wtv.answers import columns
from wtv.engine.model.files import ModelFiles
from wtv.errors import WtvError
from wtv.jobs.handle.base import Key, Query, Replies, TokenScores, read_ids
from wtv.jobs.handle.chat_api import ChatApiHandle, cut_at_end
from wtv.options import ModelOptions, Sampling
from wtv.problems.tokens import Tokens
from wtv.remote import logprobs
from wtv.remote.chat import Chat
from wtv.remote.engines import LLAMA_CPP, OLLAMA, SGLANG, VLLM
from wtv.remote.faults import Failed, NotServed
from wtv.remote.server import Server

if TYPE_CHECKING:
    from wtv.engine.model.checkpoint import Checkpoint

SAMPLE_TEXT = "Find the sum of 12 and 345, and explain every step of your reasoning"
# What a request leaves open, a server takes from the checkpoint. A local run applies none of these.
NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "min_p": 0}


class CannotScore(WtvError):
    """The server gives no log-probabilities of a prompt."""


class TokenServerHandle(ChatApiHandle):
    def __init__(self, server: Server, name: str, tokenizer: str, options: ModelOptions) -> None:
        super().__init__(server, name)
        self._refusal, self.cannot_score = self.cannot_score, None
        self._tokenizer, self._options = tokenizer, options

    @cached_property
    def checkpoint(self) -> "Checkpoint":
        from wtv.engine.model.checkpoint import read_checkpoint

        try:
            files = ModelFiles.at(self._tokenizer, self._options.revision)
            return read_checkpoint(files, self._options.trust_remote_code)
        except WtvError as error:
            raise WtvError(
                f"{str(error).splitlines()[0]}\nThis needs the tokenizer of the server's model. "
                "Name it with --tokenizer: a hub name, or a folder with config.json and the "
                "tokenizer's files. No weights are read."
            ) from error

    @property
    def context(self) -> int | None:
        """A server is often started with less than the model's."""
        trained = self.checkpoint.context
        return self.server.card(self.name).context or (trained and trained - 1)

    @cached_property
    def sample(self) -> tuple[str, np.ndarray]:
        """The engine whose requests the server takes, and its ids for SAMPLE_TEXT."""
        card, faults = self.server.card(self.name), []
        engines = [str(card.engine)] if card.batches else [VLLM, SGLANG]  # behind a gateway
        is_text_only = self.server.is_openai or card.engine in (LLAMA_CPP, OLLAMA)
        for engine in [] if is_text_only else engines:
            body = logprobs.request(engine, self.name, card, SAMPLE_TEXT, first=1, ranked=False)
            try:
                read = partial(logprobs.read, engine)
                return engine, self.server.send(body, read, logprobs.ROUTES[engine]).ids
            except (Failed, NotServed) as fault:
                faults.append(f" It says: {fault}")
        raise CannotScore(f"{self._refusal}{''.join(faults[:1])}")

    @cached_property
    def _engine(self) -> str:
        """The engine, once the tokenizer is known to be its: other ids would score nonsense."""
        (engine, ids), tokenizer = self.sample, self.tokenizer
        text = tokenizer.decode(ids[ids < len(tokenizer)].tolist(), skip_special_tokens=True)
        if SAMPLE_TEXT.partition(" ")[2] not in text:  # the first token has no score, nor an id
            loaded = self.server.card(self.name).checkpoint or self.name
            raise WtvError(
                f"{self._tokenizer} has another tokenizer than the server's {loaded}: it reads "
                f"the server's ids for {SAMPLE_TEXT!r} as {text!r}. Mend --tokenizer."
            )
        return engine

    @property
    def worst_rank(self) -> int | None:
        return logprobs.KNOWN_RANKS + 1 if self.sample[0] == SGLANG else None

    def score(
        self,
        tokens: Tokens,
        first_scored: np.ndarray,
        *,
        ranks: bool = False,
        z_scores: bool = False,
        layers: Sequence[str] | None = None,
    ) -> Iterator[tuple[int, TokenScores]]:
        """A request that fails for good ends the run, once all the others have been yielded."""
        self.require_local_for(layers=layers and list(layers) != ["final"])
        engine, card = self._engine, self.server.card(self.name)
        bodies = {
            row: logprobs.request(engine, self.name, card, tokens[row], first_scored[row], ranks)
            for row in np.flatnonzero(tokens.lengths > first_scored).tolist()
        }
        read, failures = partial(logprobs.read, engine), []
        for row, found in self.server.stream(bodies, read, logprobs.ROUTES[engine]):
            if isinstance(found, Failed):
                failures.append(found)
                continue
            sent = tokens[row][first_scored[row] :]
            ids, *scores = (values[-len(sent) :] for values in found)
            # SGLang lists the vocabulary's last id as 0.
            if len(ids) != len(sent) or np.any((ids != sent) & (ids > 0)):
                raise WtvError(
                    f"{self.server.name} has scored other tokens than those that were sent. "
                    "Start it without any option that truncates prompts."
                )
            scores.append(np.full(len(sent), np.nan))
            yield row, TokenScores(*(values[None] if layers else values for values in scores))
        if failures:
            raise WtvError(
                f"A request to {self.server.name} has failed: {failures[0]}. What is stored is "
                "safe, and the same command resumes."
            )

    def generate(
        self,
        queries: Mapping[Key, Query],
        sampling: Sampling,
        template_args: Mapping[str, Any] | None = None,
        log_p: bool = False,
    ) -> Replies[Key]:
        _ = self._engine
        sampling = replace(
            sampling,
            top_p=sampling.top_p or 1.0,
            top_k=sampling.top_k or 0,
            reasoning_effort=None,  # it is in the prompt
            extra_body={**NO_PENALTIES, **sampling.extra_body},
        )
        most, fitted = (self.context or np.inf) + 1, {}
        for key, query in queries.items():
            limit = min(query.limit or sampling.max_new_tokens or 1, most - len(query.prompt))
            fitted[key] = query._replace(prompt=np.asarray(query.prompt), limit=max(1, int(limit)))
        for key, reply in self._ask(Chat(self.name, sampling, {}, False, True, log_p), fitted):
            if columns.TOKEN_IDS in reply:
                yield key, read_ids(self.tokenizer, fitted[key], reply, sampling.stop)
            else:
                yield key, cut_at_end(fitted[key], reply)

    def _greedy(
        self, queries: dict[int, Query], template_args: Mapping[str, Any], log_p: bool
    ) -> Replies[int]:
        from wtv.engine.text.encoding import continuations

        for row, reply in self.generate(queries, Sampling(temperature=0.0), log_p=log_p):
            text = reply[columns.GENERATION]
            if text is not None and columns.TOKEN_IDS not in reply:  # an older SGLang
                before = self.tokenizer.decode(queries[row].prompt)
                (reply[columns.TOKEN_IDS],) = continuations(self.tokenizer, [before], [text])
            yield row, reply
