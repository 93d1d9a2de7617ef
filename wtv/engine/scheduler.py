"""Fill batches to a token budget, and shrink the budget when memory runs out."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import psutil
import torch
from torch import nn

from wtv.engine.batch import Batch, Path
from wtv.engine.choice import fastest_exact_path
from wtv.engine.model import Model
from wtv.errors import WtvError
from wtv.problems.tokens import Tokens

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# Past these sizes a batch is no faster; on a CPU it only falls out of the cache.
MOST_TOKENS = {"cpu": 1024, "cuda": 16384}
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


def out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "bad_alloc")
    kinds = (torch.OutOfMemoryError, MemoryError)
    return isinstance(error, kinds) or any(sign in str(error) for sign in signs)


def token_budget(model: Model) -> int:
    """Tokens a batch, from the free memory of the fullest device and the widest activation."""
    width = max(site.width for site in model.anatomy.sites.values())
    inner = [
        m.out_features for b in model.anatomy.blocks for m in b.modules() if type(m) is nn.Linear
    ]
    per_token = (4 * max([4 * width, *inner]) + 16 * width) * model.dtype.itemsize
    cards = {p.device for p in model.module.parameters() if p.is_cuda} | {model.device}
    free = min(_free_bytes(device) for device in cards)
    return max(1, min(free // 2 // per_token, MOST_TOKENS[model.device.type]))


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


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
