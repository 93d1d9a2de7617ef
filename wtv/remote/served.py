"""A model at vLLM or SGLang together with its tokenizer, so that wtv can speak to it in ids."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from wtv.engine.model.files import ModelFiles
from wtv.errors import WtvError
from wtv.options import ModelOptions
from wtv.remote import logprobs
from wtv.remote.engines import SGLANG, VLLM
from wtv.remote.faults import Failed, NotServed
from wtv.remote.logprobs import TokenScores
from wtv.remote.server import Server

if TYPE_CHECKING:
    from wtv.engine.model.checkpoint import Checkpoint

SAMPLE_TEXT = "Find the sum of 12 and 345, and explain every step of your reasoning"


class ServedModel:
    """Nothing is read or sent until it is needed, and no weights ever are."""

    def __init__(self, server: Server, name: str, tokenizer: str, options: ModelOptions) -> None:
        self.server, self.name = server, name
        self._tokenizer, self._options = tokenizer, options

    @cached_property
    def checkpoint(self) -> "Checkpoint":
        """The configuration and the tokenizer."""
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
        """The most tokens in a prompt. A server is often started with less than the model's."""
        own = self.checkpoint.context
        return self.server.card(self.name).context or (own and own - 1)

    @cached_property
    def engine(self) -> str:
        """Which engine's requests the server takes. It refuses another model's tokenizer."""
        named = self.server.card(self.name)
        engines = [str(named.engine)] if named.batches else [VLLM, SGLANG]  # behind a gateway
        faults = []
        for engine in [] if self.server.is_openai else engines:
            body = logprobs.request(engine, self.name, SAMPLE_TEXT, first=1, ranked=False)
            try:
                ids = self.server.send(body, partial(logprobs.read, engine)).ids
            except (Failed, NotServed) as fault:
                faults.append(f" It says: {fault}")
                continue
            self._require_own_tokenizer(ids)
            return engine
        raise WtvError(
            f"{self.server.name} does not give the log-probabilities of a prompt's tokens for "
            f"{self.name}. This needs vLLM, SGLang or a local model.{''.join(faults[:1])}"
        )

    def _require_own_tokenizer(self, ids: np.ndarray) -> None:
        """With the ids of another vocabulary, a server would score nonsense without a word."""
        tokenizer = self.checkpoint.tokenizer
        text = tokenizer.decode(ids[ids < len(tokenizer)].tolist(), skip_special_tokens=True)
        if SAMPLE_TEXT.partition(" ")[2] not in text:  # the first token has no score, nor an id
            loaded = self.server.card(self.name).checkpoint or self.name
            raise WtvError(
                f"{self._tokenizer} has another tokenizer than the server's {loaded}: it reads "
                f"the server's ids for {SAMPLE_TEXT!r} as {text!r}. Mend --tokenizer."
            )

    def scores(
        self, sequences: Mapping[int, tuple[np.ndarray, int]], ranked: bool
    ) -> Iterator[tuple[int, TokenScores]]:
        """For each sequence's ids and first scored position, its scores, in any order."""
        bodies = {
            row: logprobs.request(self.engine, self.name, ids, first, ranked)
            for row, (ids, first) in sequences.items()
        }
        for row, found in self.server.stream(bodies, partial(logprobs.read, self.engine)):
            ids, first = sequences[row]
            own = TokenScores(*(values[first - len(ids) :] for values in found))
            # SGLang lists the vocabulary's last id as 0.
            if len(own.ids) != len(ids) - first or np.any((own.ids != ids[first:]) & (own.ids > 0)):
                raise WtvError(
                    f"{self.server.name} has scored other tokens than those that were sent. "
                    "Start it without any option that truncates prompts."
                )
            if not np.isfinite(own.log_p).all():
                raise WtvError(
                    f"The log-probabilities from {self.server.name} are not finite. Start it with "
                    "--dtype bfloat16."
                )
            yield row, own
