"""How likely a model finds given tokens, whether it is local or at vLLM or SGLang.

Jobs tokenize and draw their conclusions above this interface, with one code for both.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wtv.engine.model.source import ModelLike, ModelSource, open_model
from wtv.errors import WtvError
from wtv.io.identity import Identity
from wtv.options import EndpointOptions, ModelOptions, Sampling
from wtv.problems.tokens import Tokens
from wtv.remote.chat import Chat, read_reply
from wtv.remote.engines import SGLANG
from wtv.remote.logprobs import KNOWN_RANKS, TokenScores
from wtv.remote.served import ServedModel
from wtv.remote.server import Server

# Each sequence's number and its (scored tokens, layers, statistics), in any order. Sequence i is
# scored from `first_scored[i]`, which is 1 or more. One with nothing to score is left out.
Scored = Iterator[tuple[int, np.ndarray]]

SEQUENCES_A_SAVE = {"cpu": 128, "cuda": 2048, "server": 1024}


class Scorer(ABC):
    """Nothing is loaded or sent until it is needed."""

    name: str
    source: ModelSource | None = None  # a server has none: it gives no states, and takes no hooks

    @property
    @abstractmethod
    def tokenizer(self) -> Any: ...

    @property
    @abstractmethod
    def context(self) -> int | None:
        """The most tokens in a scored sequence."""

    @property
    @abstractmethod
    def identity(self) -> Identity: ...

    @property
    @abstractmethod
    def sequences_a_save(self) -> int:
        """How many texts keep the model busy. A job saves its work after each such part."""

    @abstractmethod
    def standard_scores(self, tokens: Tokens, first_scored: np.ndarray) -> Scored:
        """log p, and its standard score under the next-token distribution: NaN at a server."""

    @abstractmethod
    def ranks(
        self, tokens: Tokens, first_scored: np.ndarray, layers: Sequence[str] = ("final",)
    ) -> Scored:
        """log p, the token's rank from 1, and the id of the likeliest token."""

    @abstractmethod
    def complete(
        self, prompts: Sequence[np.ndarray], limits: Sequence[int]
    ) -> Iterator[tuple[int, list[int]]]:
        """Each prompt's number and its greedy continuation, without an end token, in any order."""

    @property
    def standard_scores_note(self) -> str | None:
        """A finding that says what `standard_scores` lacks here, if it lacks anything."""
        return None

    @property
    def ranks_note(self) -> str | None:
        """The same for `ranks`."""
        return None

    def require_local(self, needed_by: str) -> ModelSource:
        """The model itself, for an option such as --ablate."""
        if self.source is None:
            raise WtvError(
                f"{needed_by} needs the model's states, which a server does not give. Leave out "
                "--base-url, and run the model here."
            )
        return self.source


def open_scorer(
    model: "ModelLike | Scorer",
    options: ModelOptions,
    endpoint: EndpointOptions | None = None,
    tokenizer: str | None = None,
) -> Scorer:
    """The scorer of a local model, or with `endpoint` of the model that has this name there.

    `tokenizer` is the hub name or folder of a served model's tokenizer: by default, its name.
    """
    if isinstance(model, Scorer):
        return model
    if endpoint is None:
        if tokenizer is not None:
            raise WtvError("--tokenizer needs --base-url. A local model has its own.")
        return LocalScorer(open_model(model, options))
    if not isinstance(model, str | os.PathLike):
        raise WtvError("An endpoint takes the name of its model, not a loaded model.")
    served = ServedModel(Server(endpoint), str(model), str(tokenizer or model), options)
    return ServerScorer(served)


class LocalScorer(Scorer):
    """Its methods import torch, which a job does not need until it scores."""

    source: ModelSource

    def __init__(self, source: ModelSource) -> None:
        self.name, self.source = source.name, source

    @property
    def tokenizer(self) -> Any:
        return self.source.tokenizer

    @property
    def context(self) -> int | None:
        return self.source.checkpoint.context

    @property
    def identity(self) -> Identity:
        return self.source.identity

    @property
    def sequences_a_save(self) -> int:
        return SEQUENCES_A_SAVE[self.source.load().device.type]

    def standard_scores(self, tokens: Tokens, first_scored: np.ndarray) -> Scored:
        from wtv.engine.score import score_tokens, standard_scores

        return score_tokens(self.source.load(), tokens, first_scored, standard_scores)

    def ranks(
        self, tokens: Tokens, first_scored: np.ndarray, layers: Sequence[str] = ("final",)
    ) -> Scored:
        from wtv.engine.score import ranks, score_tokens

        return score_tokens(self.source.load(), tokens, first_scored, ranks, layers)

    def complete(
        self, prompts: Sequence[np.ndarray], limits: Sequence[int]
    ) -> Iterator[tuple[int, list[int]]]:
        from wtv.engine.generate.engine import generate

        for made in generate(self.source.load(), prompts, Sampling(), limits=limits):
            yield made.index, made.ids


class ServerScorer(Scorer):
    """It sends ids, so the server's own reading of a text cannot change a score."""

    def __init__(self, model: ServedModel) -> None:
        self.name, self._model = model.name, model

    @property
    def tokenizer(self) -> Any:
        return self._model.checkpoint.tokenizer

    @property
    def context(self) -> int | None:
        return self._model.context

    @property
    def identity(self) -> Identity:
        """Without the address where the checkpoint is known: a new job gets another node."""
        server = self._model.server
        if checkpoint := server.card(self.name).checkpoint:
            return Identity(served=self.name, settings={"checkpoint": checkpoint})
        return server.identity(self.name)

    @property
    def sequences_a_save(self) -> int:
        return SEQUENCES_A_SAVE["server"]

    @property
    def standard_scores_note(self) -> str:
        return (
            "Min-K%++ is left out: it needs each token's whole distribution, which a server does "
            "not give."
        )

    @property
    def ranks_note(self) -> str | None:
        if self._model.engine != SGLANG:
            return None
        return (
            f"SGLang gives only the {KNOWN_RANKS} likeliest tokens, so a rank of "
            f"{KNOWN_RANKS + 1} stands for that or any worse one."
        )

    def standard_scores(self, tokens: Tokens, first_scored: np.ndarray) -> Scored:
        for row, own in self._scores(tokens, first_scored, ranked=False):
            yield row, np.stack([own.log_p, np.full(len(own.log_p), np.nan)], axis=1)[:, None]

    def ranks(
        self, tokens: Tokens, first_scored: np.ndarray, layers: Sequence[str] = ("final",)
    ) -> Scored:
        if list(layers) != ["final"]:
            self.require_local("--layers")
        for row, own in self._scores(tokens, first_scored, ranked=True):
            yield row, np.stack([own.log_p, own.rank, own.best], axis=1)[:, None]

    def _scores(
        self, tokens: Tokens, first_scored: np.ndarray, ranked: bool
    ) -> Iterator[tuple[int, TokenScores]]:
        rows = np.flatnonzero(tokens.lengths > first_scored).tolist()
        sequences = {row: (tokens[row], int(first_scored[row])) for row in rows}
        return self._model.scores(sequences, ranked)

    def complete(
        self, prompts: Sequence[np.ndarray], limits: Sequence[int]
    ) -> Iterator[tuple[int, list[int]]]:
        from wtv.engine.text.encoding import continuations

        # A server takes its default penalty from the checkpoint. A local run applies none.
        plain = {"repetition_penalty": 1.0}
        bodies = {}
        for row, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
            chat = Chat(self.name, Sampling(int(limit), 0.0, extra_body=plain), wants_ids=True)
            bodies[row] = chat.body(np.asarray(prompt), seed=None)
        for row, reply in self._model.server.stream(bodies, read_reply):
            ids = reply.get("model_token_ids")
            if ids is None:  # an older SGLang gives the text alone
                before = self.tokenizer.decode(prompts[row])
                (ids,) = continuations(self.tokenizer, [before], [reply["model_generation"]])
            yield row, ids
