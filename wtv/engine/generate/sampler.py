"""The sampler: each row's next token from its logits, seed and position, without a sort."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wtv.engine.generate.sequence import NOT_FINITE

GREEDY_BELOW = 1e-6  # dividing by a smaller temperature could overflow
BLOCK = 256  # tokens

# Takes logits, seeds, positions, the temperature and top-p. Returns a token for each row.
Draw = Callable[[Tensor, Tensor, Tensor, float, float], Tensor]


def draw(
    logits: Tensor, seeds: Tensor, positions: Tensor, temperature: float, top_p: float
) -> Tensor:
    """The plain form of the kernel. A draw outside the nucleus is repeated among likelier tokens.

    A token is in the nucleus if the likelier tokens weigh less than `top_p`, so ties all stay.
    """
    pairs = zip(seeds.tolist(), positions.tolist(), strict=True)
    generators = [np.random.default_rng(pair) for pair in pairs]
    weights = (logits.float() - logits.amax(dim=1, keepdim=True)).div_(temperature).exp_()
    nucleus = top_p * weights.sum(dim=1).double()
    tokens = torch.empty(len(logits), dtype=torch.long, device=logits.device)
    rows = torch.arange(len(logits), device=logits.device)
    while len(rows):
        uniforms = np.array([generators[row].random(2) for row in rows.tolist()])
        drawn = _by_block(weights, torch.from_numpy(uniforms).to(logits.device))
        tokens[rows] = drawn
        if top_p == 1:
            break
        weights.masked_fill_(weights <= weights.gather(1, drawn[:, None]), 0)
        outside = weights.sum(dim=1) >= nucleus
        rows, weights, nucleus = rows[outside], weights[outside], nucleus[outside]
    return tokens


def _by_block(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draw a block of tokens, then a token in it. Two short running sums replace a long one."""
    rows, size = weights.shape
    if size % BLOCK:
        weights = functional.pad(weights, (0, -size % BLOCK))
    blocks = weights.view(rows, -1, BLOCK)
    block = _pick(blocks.sum(dim=2), uniforms[:, 0])
    within = _pick(blocks[torch.arange(rows), block], uniforms[:, 1])
    return (block * BLOCK + within).clamp(max=size - 1)


def _pick(weights: Tensor, uniforms: Tensor) -> Tensor:
    sums = weights.double().cumsum(dim=1)
    targets = uniforms[:, None] * sums[:, -1:]
    return torch.searchsorted(sums, targets, right=True)[:, 0].clamp(max=sums.shape[1] - 1)


def likeliest(logits: Tensor) -> Tensor:
    """The first of each row's largest logits, or of its NaNs. NumPy takes a fifth of the time."""
    if logits.is_cpu:
        return torch.from_numpy(logits.float().numpy().argmax(axis=1))
    return logits.argmax(dim=1)


@dataclass(frozen=True)
class Sampler:
    """The temperature, then top-k, then top-p of what is left: the order that transformers uses."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    draw: Draw = draw
    likeliest: Callable[[Tensor], Tensor] = likeliest

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    def __call__(self, logits: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        """(rows,) from logits (rows, vocabulary). A row of broken logits gets `NOT_FINITE`."""
        if self.greedy:
            tokens = self.likeliest(logits)
            best = logits.gather(1, tokens[:, None])[:, 0]
        else:
            best = logits.amax(dim=1)
            tokens = self.draw(self._top_k(logits), seeds, positions, self.temperature, self.top_p)
        return tokens.masked_fill(~best.isfinite(), NOT_FINITE)

    def _top_k(self, logits: Tensor) -> Tensor:
        if not 0 < self.top_k < logits.shape[1]:
            return logits
        least = logits.topk(self.top_k, dim=1, sorted=False).values.amin(dim=1, keepdim=True)
        return logits.masked_fill(logits < least, -torch.inf)
