"""The handle of a model on this machine. It imports torch only when the model runs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.engine.model.source import ModelSource
from wtv.io.identity import Identity
from wtv.jobs.handle.base import CHECKPOINT_INTERVAL, Key, ModelHandle, Query, Replies, TokenScores
from wtv.options import Sampling
from wtv.problems.tokens import Tokens
from wtv.remote.chat import LOGPROBS, as_columns
from wtv.remote.faults import Failed

if TYPE_CHECKING:
    from wtv.engine.forward.prefix_cache import PrefixCache
    from wtv.engine.model.checkpoint import Checkpoint


class LocalHandle(ModelHandle):
    source: ModelSource

    def __init__(self, source: ModelSource, batch_size: int | None = None) -> None:
        self.name, self.source, self._batch_size = source.name, source, batch_size
        self._caches_prompts = False
        self._prefixes: PrefixCache | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A task takes its handle to other workers, and leaves the cache behind."""
        return vars(self) | {"_prefixes": None}

    @property
    def model_identity(self) -> Identity:
        return self.source.identity

    @property
    def checkpoint(self) -> "Checkpoint":
        return self.source.checkpoint

    @property
    def context(self) -> int | None:
        return self.checkpoint.context

    @property
    def checkpoint_interval(self) -> int:
        return CHECKPOINT_INTERVAL[self.source.load().device.type]

    def cache_prompts(self) -> None:
        self._caches_prompts = True

    def release(self) -> None:
        self._prefixes = None
        self.source.release()

    def _prefix_cache(self) -> "PrefixCache | None":
        """A card's memory is better spent on more rows. Steering would change the keys."""
        from wtv.engine.forward.prefix_cache import PrefixCache

        model = self.source.load()
        can_cache = model.device.type == "cpu" and not (model.plain or model.group)
        if not (self._caches_prompts and can_cache) or model.is_hooked:
            return None
        if self._prefixes is None:
            self._prefixes = PrefixCache()
        return self._prefixes

    def score(
        self,
        tokens: Tokens,
        first_scored: np.ndarray,
        *,
        ranks: bool = False,
        z_scores: bool = False,
        layers: Sequence[str] | None = None,
    ) -> Iterator[tuple[int, TokenScores]]:
        from wtv.engine import score

        reduction, names = score.standard_scores, ["log_p", "z"] if z_scores else ["log_p"]
        if ranks:
            reduction = score.ranks_and_standard_scores if z_scores else score.ranks
            names[1:1] = ["rank", "best"]
        model, read = self.source.load(), layers or ["final"]
        scored = score.score_tokens(
            model, tokens, first_scored, reduction, read, self._prefix_cache()
        )
        for row, values in scored:
            statistics = values.T if layers else values[:, 0].T
            unknown = dict.fromkeys(TokenScores._fields, np.full(statistics.shape[1:], np.nan))
            yield row, TokenScores(**unknown | dict(zip(names, statistics, strict=False)))

    def generate(
        self,
        queries: Mapping[Key, Query],
        sampling: Sampling,
        template_args: Mapping[str, Any] | None = None,
        log_p: bool = False,
    ) -> Replies[Key]:
        replies = self._replies(queries, sampling)
        return self._with_log_p(queries, dict(replies)) if log_p else replies

    def _replies(self, queries: Mapping[Key, Query], sampling: Sampling) -> Replies[Key]:
        from wtv.engine.generate import engine

        keys, context = [], self.context or np.inf
        for key, query in queries.items():
            if len(query.prompt) < context:
                keys.append(key)
            else:
                fault = f"{len(query.prompt):,} tokens leave no room in the model's context"
                yield key, as_columns(Failed(fault))
        if not keys:
            return
        rows = [queries[key] for key in keys]

        def ends_at(row: int, text: str) -> int | None:
            find_end = rows[row].ends_at
            return find_end(text) if find_end else None

        generations = engine.generate(
            self.source.load(),
            [np.asarray(query.prompt) for query in rows],
            sampling,
            limits=[query.limit or sampling.max_new_tokens or 1 for query in rows],
            seeds=[query.seed or 0 for query in rows],
            ends_at=ends_at if any(query.ends_at for query in rows) else None,
            batch_size=self._batch_size,
            prefixes=self._prefix_cache(),
        )
        with closing(generations):
            for made in generations:
                reply = {
                    columns.GENERATION: made.text,
                    columns.TOKEN_IDS: made.ids,
                    columns.FINISH_REASON: made.finish_reason,
                    "prompt_tokens": len(rows[made.index].prompt),
                    "completion_tokens": len(made.ids),
                }
                yield keys[made.index], reply

    def _with_log_p(self, queries: Mapping[Key, Query], replies: dict[Key, Record]) -> Replies[Key]:
        """One more pass over the replies, which costs far less than generating them did."""
        keys = [key for key, reply in replies.items() if reply.get(columns.TOKEN_IDS)]
        if keys:
            prompts = [np.asarray(queries[key].prompt) for key in keys]
            answers = [replies[key][columns.TOKEN_IDS] for key in keys]
            tokens = Tokens.join([np.r_[pair] for pair in zip(prompts, answers, strict=True)])
            for row, scores in self.score(tokens, np.array(list(map(len, prompts)))):
                replies[keys[row]][LOGPROBS] = scores.log_p.tolist()
        yield from replies.items()
