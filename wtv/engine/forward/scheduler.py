"""The scheduler of forward passes: fill batches to a token budget, which shrinks if need be."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch

from wtv.engine.forward.batch import Batch, ForwardPath, Lineup
from wtv.engine.forward.choice import fastest_exact_path
from wtv.engine.forward.packed import Packed, Reusable
from wtv.engine.memory import Budget, Shrunk, token_budget
from wtv.engine.model.loading import Model
from wtv.problems.tokens import Tokens

Result = TypeVar("Result")
Job = Callable[[np.ndarray, Batch], Result]

# What one batch may hand to the writer, which holds up to three more.
MOST_RESULT_BYTES = {"cpu": 32 << 20, "cuda": 512 << 20}


@dataclass
class Scheduler:
    path: ForwardPath
    blocks: str  # "compiled", "fused" or "plain"
    tokens: Tokens
    token_budget: Budget
    most_result_bytes: int

    @property
    def budget(self) -> int:
        return self.token_budget.size

    def map(
        self,
        job: Job[Result],
        problems: np.ndarray | None = None,
        result_bytes: np.ndarray | None = None,
        private_from: np.ndarray | None = None,
    ) -> Iterator[Result]:
        """Yield `job(problems, batch)` for batches that hold each of `problems` once.

        `result_bytes`, for every problem of `tokens`, is the size of what `job` makes of it.
        `private_from`, likewise, is the position from which a problem shares no token, so that
        `job` may change those tokens' states in its tap.
        A job that runs out of memory is called again with fewer problems.
        """
        if problems is None:
            problems = np.arange(len(self.tokens))
        lineup = self.path.line_up(self.tokens, problems, private_from)
        start = 0
        while start < len(problems):
            costs = lineup.costs(start, start + self.budget)
            candidates = lineup.order[start : start + len(costs)]
            fits = costs <= self.budget
            if result_bytes is not None:
                fits &= np.cumsum(result_bytes[candidates]) <= self.most_result_bytes
            chosen = candidates[: max(1, fits.sum())]
            try:
                result = [self._run(job, lineup, start, len(chosen), int(costs[len(chosen) - 1]))]
            except Shrunk:
                if len(chosen) == 1:
                    lineup.keep_nothing()
                continue
            start += len(chosen)
            yield result.pop()  # a name for it would hold its buffers through the next batch

    def _run(self, job: Job[Result], lineup: Lineup, start: int, count: int, cost: int) -> Result:
        problems = lineup.order[start : start + count]
        alone = None
        if count == 1 and not lineup.may_keep:
            alone = f"Row {problems[0] + 1} ({self.tokens.lengths[problems[0]]:,} tokens)"

        def run() -> Result:
            with torch.inference_mode():
                return job(problems, lineup.batch(start, start + count))

        # What one row cost says little about the budget, since it may have shared nearly all.
        return self.token_budget.run(run, cost if count > 1 else self.budget, alone)


@contextmanager
def schedule(
    model: Model,
    tokens: Tokens,
    layers: Sequence[str],
    *,
    batch_tokens: int | None = None,
    pack: bool = True,
    compile: bool | None = None,
    reusable: Reusable | None = None,
) -> Iterator[Scheduler]:
    """Tune the model for these sequences. Inside the block, only the scheduler may run it."""
    budget = Budget(batch_tokens or token_budget(model), "tokens")
    tuning = fastest_exact_path(
        model, layers, tokens, budget.size, pack=pack, compile=bool(compile)
    )
    with torch.inference_mode(), tuning as choice:
        path, most_result_bytes = choice.path, MOST_RESULT_BYTES[model.device.type]
        if isinstance(path, Packed):
            path = replace(path, reusable=reusable)
        yield Scheduler(path, choice.blocks, tokens, budget, most_result_bytes)
