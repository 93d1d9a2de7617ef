"""How much fits in memory, and the one reaction to running out of it."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import psutil
import torch
from torch import nn

from wtv.engine.model.loading import Model
from wtv.engine.model.placement import free_unused_memory
from wtv.errors import WtvError
from wtv.messages import log

Made = TypeVar("Made")
Arguments = ParamSpec("Arguments")

# Past these sizes a batch is no faster; on a CPU it only falls out of the cache.
MOST_TOKENS = {"cpu": 1024, "cuda": 16384}
PATIENCE = 16  # batches that must fit before a halved budget doubles again


class Shrunk(Exception):
    """A batch ran out of memory and its budget has been halved. Plan the batch again."""


class Budget:
    """How much one batch may hold. It is halved whenever a batch runs out of memory.

    The cause may pass: one long row, or another program. So the budget grows back, and each time
    that fails it waits four times as long.
    """

    def __init__(self, size: int, unit: str) -> None:
        self.size = size
        self.unit = unit  # "tokens", "rows" or "pages"
        self._most = size
        self._patience = PATIENCE
        self._fitted = 0  # batches since the size last changed
        self._has_grown = False

    def run(self, job: Callable[[], Made], used: int, alone: str | None = None) -> Made:
        """The result of `job`, a batch that uses this much of the budget. May raise `Shrunk`.

        `alone` names the batch if it cannot be made any smaller. Running out is then an error.
        """
        try:
            made = job()
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
        else:
            self._grow_back()
            return made
        # Out here, the traceback no longer holds the failed batch's tensors.
        free_unused_memory()
        if alone:
            raise WtvError(
                f"{alone} does not fit in memory even alone. "
                "Use shorter texts, a 16-bit --dtype or more GPUs."
            )
        if self._has_grown:
            self._patience *= 4
        self.size, self._fitted, self._has_grown = max(1, used // 2), 0, False
        log.warning("Out of memory. Going on with %s %s a batch.", f"{self.size:,}", self.unit)
        raise Shrunk

    def _grow_back(self) -> None:
        self._fitted += 1
        if self._fitted >= self._patience and self.size < self._most:
            self.size, self._fitted, self._has_grown = min(self._most, 2 * self.size), 0, True


def out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "bad_alloc")
    kinds = (torch.OutOfMemoryError, MemoryError)
    return isinstance(error, kinds) or any(sign in str(error) for sign in signs)


def retried_once(check: Callable[Arguments, Made]) -> Callable[Arguments, Made]:
    """For the self-check, where a passing lack of memory would cost the whole run its fast path."""

    @wraps(check)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Made:
        try:
            return check(*args, **kwargs)
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
        free_unused_memory()
        log.warning("Out of memory in the self-check. Trying once more.")
        return check(*args, **kwargs)

    return run


def token_budget(model: Model) -> int:
    """Tokens a batch, from the free memory of the fullest device and the widest activation."""
    width = max(site.width for site in model.anatomy.sites.values())
    modules = [module for block in model.anatomy.blocks for module in block.modules()]
    inner = [module.out_features for module in modules if type(module) is nn.Linear]
    widest = max([4 * width, *inner])
    bytes_a_token = (4 * widest + 16 * width) * model.dtype.itemsize
    fitting = free_bytes(model) // 2 // bytes_a_token
    return max(1, min(fitting, MOST_TOKENS[model.device.type]))


def free_bytes(model: Model) -> int:
    """The free memory of the model's fullest device."""
    cards = {weight.device for weight in model.module.parameters() if weight.is_cuda}
    return model.least(min(free_bytes_on(device) for device in cards | {model.device}))


def free_bytes_on(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
