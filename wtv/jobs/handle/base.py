"""What a job can ask of a model: who it is, to score tokens, to generate, and to free its memory.

A handle loads and sends nothing until it must, and refuses what its kind cannot do.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.engine.generate import sequence
from wtv.engine.model.source import ModelSource
from wtv.engine.text.prompts import Messages, PromptStyle
from wtv.errors import WtvError
from wtv.io.identity import Identity, digest
from wtv.jobs.intervention import Intervention, applied
from wtv.options import Sampling
from wtv.problems.tokens import Tokens
from wtv.remote.chat import LOGPROBS

if TYPE_CHECKING:
    from wtv.engine.model.checkpoint import Checkpoint

Key = TypeVar("Key")
Replies = Generator[tuple[Key, Record], None, None]

CHECKPOINT_INTERVAL = {"cpu": 128, "cuda": 2048, "server": 1024}


class TokenScores(NamedTuple):
    """One sequence's scores. Each is (scored tokens,), or with layers (layers, scored tokens).

    A statistic that was not asked for, or that a server does not give, is NaN.
    """

    log_p: np.ndarray
    rank: np.ndarray  # from 1
    best: np.ndarray  # the id of the likeliest token
    z: np.ndarray  # the z-score of log p under the next-token distribution, as in Min-K%++


class Query(NamedTuple):
    """One prompt to continue."""

    prompt: np.ndarray | str | Messages  # ids. A handle without a tokenizer takes the other two.
    limit: int | None = None  # on new tokens, in place of the sampling's
    seed: int | None = None
    ends_at: Callable[[str], int | None] | None = None  # finds where a text so far should end


class ModelHandle(ABC):
    name: str
    source: ModelSource | None = None  # a server has none: it gives no states, and takes no hooks
    cannot_score: str | None = None  # why this model gives text alone, and has no tokenizer here

    @property
    @abstractmethod
    def model_identity(self) -> Identity:
        """The weights, or the server's checkpoint. It does not cover the tokenizer."""

    @cached_property
    def identity(self) -> Identity:
        """The model's identity, with its tokenizer and its chat template."""
        if self.cannot_score:
            return self.model_identity
        return replace(self.model_identity, tokenizer=_fingerprint(self.tokenizer))

    @property
    def checkpoint(self) -> "Checkpoint":
        """The configuration and the tokenizer. No weights are read."""
        raise WtvError(self.cannot_score)

    @property
    def tokenizer(self) -> Any:
        return self.checkpoint.tokenizer

    @property
    def context(self) -> int | None:
        """The most tokens in a scored sequence, if that is known."""
        return None

    @property
    def checkpoint_interval(self) -> int:
        """How many texts keep the model busy. A job that works in parts takes this many."""
        return CHECKPOINT_INTERVAL["server"]

    @property
    def worst_rank(self) -> int | None:
        """The rank that stands for any worse one too, where only the best ranks are known."""
        return None

    @property
    def is_chat(self) -> bool:
        """Whether it has a chat template. A chat API applies one of its own."""
        return bool(self.cannot_score or self.tokenizer.chat_template)

    def thinks(self, style: PromptStyle | None = None) -> bool | None:
        """Whether it reasons before it answers such a prompt. None at a chat API."""
        if self.cannot_score:
            return None
        (prompt,) = (style or PromptStyle()).render(self.tokenizer, ["1+1"])
        return prompt.markers is not None

    def score(
        self,
        tokens: Tokens,
        first_scored: np.ndarray,
        *,
        ranks: bool = False,
        z_scores: bool = False,
        layers: Sequence[str] | None = None,
    ) -> Iterator[tuple[int, TokenScores]]:
        """Yield each sequence's number and its scores, from one pass and in any order.

        Sequence i is scored from the position `first_scored[i]`, which is 1 or more. One with
        nothing to score is left out. `ranks` adds `rank` and `best`, and `z_scores` adds `z`.
        """
        raise WtvError(self.cannot_score)

    @abstractmethod
    def generate(
        self,
        queries: Mapping[Key, Query],
        sampling: Sampling,
        template_args: Mapping[str, Any] | None = None,
        log_p: bool = False,
    ) -> Replies[Key]:
        """Yield each query's key and its reply, in any order, as the columns of an answer.

        A reply that has failed has None as its `model_generation`, and an `error`. `log_p` adds
        `token_logprobs`, where the model gives them. `template_args` are for a server's template.
        """

    def greedy(
        self,
        prompts: Sequence[np.ndarray | str],
        limits: Sequence[int],
        style: PromptStyle | None = None,
        log_p: bool = False,
    ) -> Replies[int]:
        """Generate greedily, by each prompt's number. A prompt is ids, or a problem to ask."""
        style = style or PromptStyle()
        problems = [prompt for prompt in prompts if isinstance(prompt, str)]
        rendered = iter(self._render(problems, style) if problems else ())
        queries = {
            row: Query(next(rendered) if isinstance(prompt, str) else prompt, int(limit))
            for row, (prompt, limit) in enumerate(zip(prompts, limits, strict=True))
        }
        return self._greedy(queries, style.template_args, log_p)

    def _greedy(
        self, queries: dict[int, Query], template_args: Mapping[str, Any], log_p: bool
    ) -> Replies[int]:
        return self.generate(queries, Sampling(temperature=0.0), template_args, log_p)

    def _render(self, problems: list[str], style: PromptStyle) -> list[Any]:
        if self.cannot_score:
            return [as_text(problem, style) for problem in problems]
        from wtv.engine.text.encoding import encode  # transformers, which a chat API does not need

        tokens = encode(self.tokenizer, style.render(self.tokenizer, problems))
        return [tokens[row] for row in range(len(tokens))]

    def cache_prompts(self) -> None:  # noqa: B027
        """Say that the job will run its prompts again, so that their keys are worth keeping."""

    def release(self) -> None:  # noqa: B027
        """Free the memory for another model. The weights are loaded again if they are needed."""

    def under(self, intervention: Intervention | None) -> AbstractContextManager[None]:
        """A block in which the model runs steered or ablated. With None it runs as it is."""
        if intervention is None:
            return nullcontext()
        return applied(intervention, self.require_local("Changing the states").load())

    def require_local(self, needed_by: str) -> ModelSource:
        """The model itself, for an option such as --ablate."""
        if self.source is None:
            raise WtvError(f"{needed_by} needs a local model. Leave out --base-url.")
        return self.source

    def require_local_for(self, **options: object) -> None:
        """Refuse those of these options that are set, unless the model is local."""
        for name, value in options.items():
            if value:
                self.require_local("--" + name.replace("_", "-"))

    def require_scores(self) -> None:
        if self.cannot_score:
            raise WtvError(self.cannot_score)


def as_text(problem: str, style: PromptStyle) -> str | Messages:
    """The prompt for a server that tokenizes it: messages, or with --prompt raw their text."""
    turns = style.messages(problem)
    return style.render_messages(None, turns) if style.mode == "raw" else turns


def read_ids(tokenizer: Any, query: Query, reply: Record, stop: Sequence[str]) -> Record:
    """The reply as a local run reads it in its ids: up to a stop text or the query's end."""
    find_end, start = query.ends_at, len(query.prompt)
    ends_at = (lambda _, text: find_end(text)) if find_end else None
    ids = np.asarray(query.prompt).tolist() + reply[columns.TOKEN_IDS]
    whole = sequence.Sequence(0, ids, start, len(ids), 0, reply[columns.FINISH_REASON])
    made = sequence.Ending(tokenizer, frozenset(), stop, ends_at).result(whole)
    del reply.get(LOGPROBS, [])[len(made.ids) :]
    return reply | {
        columns.GENERATION: made.text,
        columns.TOKEN_IDS: made.ids,
        columns.FINISH_REASON: made.finish_reason,
    }


def _fingerprint(tokenizer: Any) -> str:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_padding()  # transformers sets these two anew for each call
        backend.no_truncation()
    rules = backend.to_str() if backend else tokenizer.get_vocab()
    shipped = getattr(tokenizer, "shipped_system_prompt", None)
    return digest([rules, tokenizer.chat_template, str(tokenizer.special_tokens_map), shipped])[:16]
