"""What a path hands over: problems laid out for one forward pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from wtv.engine.model.anatomy import Tap
from wtv.problems.tokens import Tokens


@dataclass(frozen=True)
class Batch:
    """`run(tap)` calls `tap(layer, states)`, with the states as the model holds them.

    Token j of `tokens` is row `rows[j]` of the layer's `prefix` followed by those states.
    """

    tokens: Tokens
    rows: np.ndarray
    run: Callable[[Tap], None]
    prefix: Mapping[str, Tensor] = field(default_factory=dict)  # by layer, (shared tokens, width)

    @property
    def shared(self) -> int:
        return next((len(states) for states in self.prefix.values()), 0)

    def by_token(self, layer: str, states: Tensor, rows: Tensor | None = None) -> Tensor:
        """A copy as (tokens, width), in the order of `tokens`. `rows` may be uploaded already."""
        whole = torch.cat([self.prefix[layer], states]) if self.prefix else states
        return whole.index_select(0, upload(self.rows, states.device) if rows is None else rows)


class Path(Protocol):
    """A way to put several sequences through the model at once."""

    @property
    def name(self) -> str: ...

    def order(self, lengths: np.ndarray) -> np.ndarray:
        """The order in which to take sequences of these lengths."""

    def costs(self, lengths: np.ndarray) -> np.ndarray:
        """Tokens computed for the first 1, 2, ... sequences as a batch; inf if they cannot be."""

    def batch(self, tokens: Tokens) -> Batch: ...


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy from pageable memory would make Python wait until the GPU has caught up."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
