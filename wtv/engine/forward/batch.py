"""What a path hands over: rows laid out for one forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from wtv.engine.model.anatomy import Tap
from wtv.problems.tokens import Tokens


@dataclass(frozen=True)
class Batch:
    """`run(tap)` calls `tap(layer, states)`, where token j of `tokens` is `states[rows[j]]`.

    The tokens of a shared beginning have one row between them.
    """

    tokens: Tokens
    rows: np.ndarray
    run: Callable[[Tap], None]

    def gather(self, states: Tensor, chosen: np.ndarray | None = None) -> Tensor:
        """A copy of the states of all tokens, or of those at `chosen` in `tokens.ids`."""
        rows = self.rows if chosen is None else self.rows[chosen]
        return states.index_select(0, upload(rows, states.device))


class Lineup(Protocol):
    """Problems in the order in which they run. `start` and `stop` count along `order`."""

    order: np.ndarray

    def costs(self, start: int, stop: int) -> np.ndarray:
        """The tokens that a batch of the first 1, 2, ... of them costs; inf if it cannot be."""

    def batch(self, start: int, stop: int) -> Batch: ...

    @property
    def may_keep(self) -> bool:
        """Whether a shared beginning may be held in memory from one batch to the next."""

    def keep_nothing(self) -> None: ...


class ForwardPath(Protocol):
    """A way to put several rows through the model at once."""

    @property
    def name(self) -> str: ...

    def line_up(
        self, tokens: Tokens, problems: np.ndarray, private_from: np.ndarray | None = None
    ) -> Lineup:
        """Problem i shares none of its tokens from position `private_from[i]` on.

        With `private_from`, a tap gets the model's own tensor, and may change those tokens in it.
        """


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy from pageable memory would make Python wait until the GPU has caught up."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
