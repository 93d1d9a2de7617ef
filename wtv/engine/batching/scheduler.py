"""Fill batches to a token budget, and shrink the budget when memory runs out."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from wtv.engine.batching.batch import Batch, Path
from wtv.engine.batching.choice import fastest_exact_path
from wtv.engine.batching.memory import out_of_memory, token_budget
from wtv.engine.model.loading import Model
from wtv.errors import WtvError
from wtv.problems.tokens import Tokens

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# What one batch may hand to the writer, which holds up to three more.
MOST_RESULT_BYTES = {"cpu": 32 << 20, "cuda": 512 << 20}


@dataclass
class Scheduler:
    path: Path
    tokens: Tokens
    budget: int
    most_result_bytes: int

    def map(
        self,
        job: Callable[[np.ndarray, Batch], Result],
        problems: np.ndarray | None = None,
        result_bytes: np.ndarray | None = None,
    ) -> Iterator[Result]:
        """Yield `job(problems, batch)` for batches that hold each of `problems` once.

        `result_bytes`, for every problem of `tokens`, is the size of what `job` makes of it.
        A job that runs out of memory is called again with fewer problems.
        """
        rest = np.arange(len(self.tokens)) if problems is None else problems
        rest = rest[self.path.order(self.tokens.lengths[rest])]
        while len(rest):
            head = rest[: self.budget]
            costs = self.path.costs(self.tokens.lengths[head])
            fits = costs <= self.budget
            if result_bytes is not None:
                fits &= np.cumsum(result_bytes[head[: len(fits)]]) <= self.most_result_bytes
            chosen = head[: max(1, fits.sum())]
            try:
                with torch.inference_mode():
                    result = [job(chosen, self.path.batch(self.tokens.take(chosen)))]
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                result = []
            if result:
                rest = rest[len(chosen) :]
                yield result.pop()
            else:  # out here, the traceback no longer holds the failed batch's tensors
                self._shrink(chosen, int(costs[len(chosen) - 1]))

    def _shrink(self, problems: np.ndarray, cost: int) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        if len(problems) == 1:
            raise WtvError(
                f"Row {problems[0] + 1} ({self.tokens.lengths[problems[0]]:,} tokens) does not fit "
                "in memory even alone. Use --max-tokens, a 16-bit --dtype or more GPUs."
            )
        self.budget = max(1, cost // 2)
        log.warning("Out of memory. Going on with %s tokens a batch.", f"{self.budget:,}")


@contextmanager
def schedule(
    model: Model,
    tokens: Tokens,
    layers: Sequence[str],
    *,
    batch_tokens: int | None = None,
    pack: bool = True,
    compile: bool | None = None,
) -> Iterator[Scheduler]:
    """Tune the model for these sequences. Inside the block, only the scheduler may run it."""
    budget = batch_tokens or token_budget(model)
    with (
        torch.inference_mode(),
        fastest_exact_path(model, layers, tokens, pack=pack, compile=compile) as path,
    ):
        yield Scheduler(path, tokens, budget, MOST_RESULT_BYTES[model.device.type])
